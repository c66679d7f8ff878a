"""How suspect a label is, from a model that did not train on its row and a vote of the rows around it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.special import expit, logsumexp, softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor

from ..contrastive.pairs import unit
from ..data.corpus import Split
from ..inference import Predictor
from ..model.batching import joined
from ..training.head import centre_sample

# So that time grows in step with the data.
MOST_VOTERS, SPELLED_CHARACTERS = 20_000, 300
SLICE_ROWS = 1024
SHOWN_NEIGHBOURS = 3
# A vote loses a factor of e over this much cosine: of the two encoders, of the untrained one, and of the spelling.
MEANING_WIDTH, UNTRAINED_WIDTH, SPELLING_WIDTH = 0.03, 0.05, 0.06
# It loses nearly all its weight if the model doubts the voter's own label.
DOUBTED_WEIGHT = 0.01
# A label with less of the untrained vote than this teaches no judge, up to this share of its class.
LEAST_SUPPORT, MOST_LEFT_OUT = 0.02, 1 / 3
# Classes are alike as far as they share the model's likeliest few, with its logits softened.
LIKELIEST, LOGIT_SOFTENING = 8, 1.5
# Likeness to a row's likely classes counts as this many votes, and no two classes are less alike than the floor.
LIKENESS_WEIGHT, LIKENESS_FLOOR, EVIDENCE_SOFTENING = 2, 1e-4, 4
# The evidence is sharper than the truth; this brings log-odds to a scale that people can read.
ODDS_SCALE = 12
MULTI_LABEL_VOTE_SHARE = 0.3

# From some rows' positions, logits and similarity to the voters: their suspicion and suggested labels.
Weigh = Callable[[np.ndarray, np.ndarray, Tensor], tuple[np.ndarray, list]]


def _likeliest(logits: Tensor) -> sparse.csr_array:
    shares, classes = (logits / LOGIT_SOFTENING).softmax(1).topk(min(LIKELIEST, logits.shape[1]))
    starts = np.arange(len(logits) + 1) * shares.shape[1]
    return sparse.csr_array((shares.flatten().numpy(), classes.flatten().numpy(), starts), shape=logits.shape)


def _against(labels: np.ndarray, evidence: np.ndarray) -> tuple[np.ndarray, list]:
    """In log-odds, since probabilities cannot tell a label that is a close second from one that is absurd."""
    suggested, rows = list(evidence.argmax(1)), np.arange(len(labels))
    own, evidence[rows, labels] = evidence[rows, labels], -np.inf
    return expit((logsumexp(evidence, axis=1) - own) / ODDS_SCALE), suggested


def _slices(positions: np.ndarray) -> list[np.ndarray]:
    return np.split(positions, range(SLICE_ROWS, len(positions), SLICE_ROWS))


def _votes(similarity: Tensor, width: float, ballots: sparse.csr_array) -> np.ndarray:
    return (similarity / width).softmax(1).numpy() @ ballots


class Jury(ABC):
    """Nearness is judged by the trained encoder together with the untrained one, which saw no wrong label."""

    def __init__(self, rows: Split, units: np.ndarray, untrained: Predictor, seed: int) -> None:
        self.rows, self.units = rows, torch.tensor(units)
        self.untrained = torch.cat([unit(part.embedding).half() for part in untrained.features(rows.texts)])
        self.voters = centre_sample(rows.labels, rows.strata.max() + 1, seed, MOST_VOTERS)

    def fit_to_teach(self) -> np.ndarray:
        """A mask of the rows that a judge may train on."""
        return np.ones(len(self.rows), dtype=bool)

    @abstractmethod
    def _weigher(self, beliefs: sparse.csr_array) -> Weigh:
        """`beliefs` are each voter's likeliest classes, as the judge sees them."""

    def _of_others(self, similarity: Tensor, positions: np.ndarray) -> Tensor:
        """A row, its copies and its group cannot vouch for it."""
        return similarity.masked_fill_(self.units[positions, None] == self.units[self.voters], -2)

    def _seen_by(self, model: Predictor, positions: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """Positions, joint embeddings and logits, a slice at a time."""
        for some in _slices(positions):
            embeddings, logits = joined(model.features(self.rows.texts.iloc[some]))
            yield some, unit(torch.cat([unit(embeddings), self.untrained[some]], 1)), logits

    def _panel(self, model: Predictor) -> tuple[Tensor, Weigh]:
        seen = [(vectors, _likeliest(logits)) for _, vectors, logits in self._seen_by(model, self.voters)]
        return torch.cat([part[0] for part in seen]), self._weigher(sparse.vstack([part[1] for part in seen]))

    def judge(self, model: Predictor, positions: np.ndarray) -> pd.DataFrame:
        """The columns suspicion, suggested and neighbours, for the rows at `positions`."""
        (voters, weigh), verdicts = self._panel(model), []
        for some, vectors, logits in self._seen_by(model, positions):
            similarity = self._of_others(vectors @ voters.T, some)
            suspicion, suggested = weigh(some, logits.numpy(), similarity)
            nearest = self.voters[similarity.topk(min(SHOWN_NEIGHBOURS, len(self.voters))).indices.numpy()]
            neighbours = list(self.rows.texts.index.to_numpy()[nearest])
            verdicts.append(pd.DataFrame({"suspicion": suspicion, "suggested": suggested, "neighbours": neighbours}))
        return pd.concat(verdicts).set_axis(self.rows.texts.index[positions])


class MultiLabelJury(Jury):
    def _weigher(self, beliefs: sparse.csr_array) -> Weigh:
        ballots = sparse.csr_array(self.rows.labels[self.voters])

        def weigh(some: np.ndarray, logits: np.ndarray, similarity: Tensor) -> tuple[np.ndarray, list]:
            votes = _votes(similarity, MEANING_WIDTH, ballots)
            belief = (1 - MULTI_LABEL_VOTE_SHARE) * expit(logits) + MULTI_LABEL_VOTE_SHARE * votes
            return abs(belief - self.rows.labels[some]).max(1), [np.flatnonzero(row >= 0.5) for row in belief]

        return weigh


class SingleLabelJury(Jury):
    """The rows nearest in spelling vote too."""

    def __init__(self, rows: Split, units: np.ndarray, untrained: Predictor, seed: int) -> None:
        super().__init__(rows, units, untrained, seed)
        self.ballots = sparse.eye_array(rows.labels.max() + 1).tocsr()[rows.labels[self.voters]]
        self.speller = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True, dtype=np.float32)
        self.spellings = self.speller.fit_transform(self._openings(self.voters)).T.tocsr()

    def _openings(self, positions: np.ndarray) -> pd.Series:
        texts = self.rows.texts.iloc[positions]
        opening = texts["text"].str[:SPELLED_CHARACTERS]
        return opening + " " + texts["pair"].str[:SPELLED_CHARACTERS] if "pair" in texts else opening

    def fit_to_teach(self) -> np.ndarray:
        """Leaves out the rows whose neighbours all but never share their label."""
        labels = self.rows.labels
        voters, support = self.untrained[self.voters].float(), pd.Series(0.0, range(len(labels)))
        for some in _slices(np.arange(len(labels))):
            similarity = self._of_others(self.untrained[some].float() @ voters.T, some)
            votes = _votes(similarity, UNTRAINED_WIDTH, self.ballots)
            support.iloc[some] = votes[np.arange(len(some)), labels[some]]
        return ((support > LEAST_SUPPORT) | (support.groupby(labels).rank(pct=True) > MOST_LEFT_OUT)).to_numpy()

    def _weigher(self, beliefs: sparse.csr_array) -> Weigh:
        trust = np.where(beliefs.argmax(1) == self.rows.labels[self.voters], 1, DOUBTED_WEIGHT)
        ballots = self.ballots * trust[:, None]
        likeness = beliefs.T @ beliefs / beliefs.sum(0).clip(1e-6)[:, None]

        def weigh(some: np.ndarray, logits: np.ndarray, similarity: Tensor) -> tuple[np.ndarray, list]:
            spelled = torch.from_numpy((self.speller.transform(self._openings(some)) @ self.spellings).toarray())
            by_meaning = _votes(similarity, MEANING_WIDTH, ballots)
            by_spelling = _votes(self._of_others(spelled, some), SPELLING_WIDTH, ballots)
            evidence = logits + np.log(by_meaning + 1e-12) + np.log(by_spelling + 1e-12)
            # A label that is often taken for the likeliest class is less suspect than one that never is.
            near_miss = softmax(evidence / EVIDENCE_SOFTENING, axis=1) @ likeness
            return _against(self.rows.labels[some], evidence + LIKENESS_WEIGHT * np.log(near_miss + LIKENESS_FLOOR))

        return weigh
