"""How suspect a label is, from a model that did not train on its row and a vote of the rows around it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.special import expit, logsumexp

from ..contrastive.pairs import unit
from ..data.corpus import Split
from ..inference import Predictor
from ..training.gradcache import joined
from ..training.head import centre_sample

# So that time grows in step with the data.
MOST_VOTERS = 20_000
SHOWN_NEIGHBOURS = 3
# A vote loses a factor of e over this much cosine, and nearly all its weight if the model doubts the voter's own label.
VOTE_WIDTH, DOUBTED_WEIGHT = 0.03, 0.01
# The votes are sharper than the truth; this brings log-odds to a scale that people can read.
ODDS_SCALE = 8
MULTI_LABEL_VOTE_SHARE = 0.3


def _single_label(logits: np.ndarray, votes: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, list]:
    """In log-odds, since probabilities cannot tell a label that is a close second from one that is absurd."""
    evidence, rows = logits + np.log(votes + 1e-12), np.arange(len(labels))
    suggested = list(evidence.argmax(1))
    own, evidence[rows, labels] = evidence[rows, labels], -np.inf
    return expit((logsumexp(evidence, axis=1) - own) / ODDS_SCALE), suggested


def _multi_label(logits: np.ndarray, votes: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, list]:
    belief = (1 - MULTI_LABEL_VOTE_SHARE) * expit(logits) + MULTI_LABEL_VOTE_SHARE * votes
    return abs(belief - labels).max(1), [np.flatnonzero(row >= 0.5) for row in belief]


class Jury:
    """Nearness is judged by the trained and the untrained encoder together: the untrained one saw no wrong label."""

    def __init__(self, rows: Split, units: np.ndarray, untrained: Predictor, seed: int) -> None:
        self.rows, self.units = rows, torch.tensor(units)
        self.untrained = torch.cat([unit(part.embedding).half() for part in untrained.features(rows.texts)])
        self.voters = centre_sample(rows.labels, rows.strata.max() + 1, seed, MOST_VOTERS)

    def _seen_by(
        self, model: Predictor, positions: np.ndarray
    ) -> Iterator[tuple[np.ndarray, torch.Tensor, np.ndarray]]:
        """Positions, joint embeddings and logits, a slice at a time."""
        for start in range(0, len(positions), 1024):
            some = positions[start : start + 1024]
            embeddings, logits = joined(list(model.features(self.rows.texts.iloc[some])))
            yield some, unit(torch.cat([unit(embeddings), self.untrained[some]], 1)), logits.numpy()

    def judge(self, model: Predictor, positions: np.ndarray) -> pd.DataFrame:
        """The columns suspicion, suggested and neighbours, for the rows at `positions`."""
        labels, multi_label = self.rows.labels, model.classes.multi_label
        seen = [(vectors, logits.argmax(1)) for _, vectors, logits in self._seen_by(model, self.voters)]
        voters, predicted = torch.cat([part[0] for part in seen]), np.concatenate([part[1] for part in seen])
        if multi_label:
            ballots = sparse.csr_array(labels[self.voters])
        else:
            weights = np.where(predicted == labels[self.voters], 1, DOUBTED_WEIGHT)
            ballots = sparse.eye_array(len(model.classes), format="csr")[labels[self.voters]] * weights[:, None]
        verdicts = []
        for some, vectors, logits in self._seen_by(model, positions):
            # A row, its copies and its group cannot vouch for it.
            similarity = (vectors @ voters.T).masked_fill_(self.units[some, None] == self.units[self.voters], -2)
            votes = (similarity / VOTE_WIDTH).softmax(1).numpy() @ ballots
            suspicion, suggested = (_multi_label if multi_label else _single_label)(logits, votes, labels[some])
            nearest = self.voters[similarity.topk(min(SHOWN_NEIGHBOURS, len(voters))).indices.numpy()]
            neighbours = list(self.rows.texts.index.to_numpy()[nearest])
            verdicts.append(pd.DataFrame({"suspicion": suspicion, "suggested": suggested, "neighbours": neighbours}))
        return pd.concat(verdicts).set_axis(self.rows.texts.index[positions])
