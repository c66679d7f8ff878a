"""Labels that are likely wrong, judged by models that did not train on them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from ..config import gather
from ..data import splits
from ..data.corpus import Corpus, Split, given_columns, labelled_train
from ..data.labels import Classes, class_sizes
from ..data.reader import read_table
from ..data.tasks import sources
from ..data.writer import beside
from ..errors import SCLError, log, only_warnings
from ..fitting import fit
from ..inference import Predictor
from ..training.job import settled
from .ledger import refuse_run_options

VOTERS, SHOWN_NEIGHBOURS = 10, 3
# Neighbours are sought among at most this many rows, so that time grows in step with the data.
MOST_REFERENCES = 20_000
VOTE_WEIGHT = 0.3
# Two classes may be one when each loses this share of its rows to the other.
MERGE_SHARE = 0.2


@dataclass
class Audit:
    rows: pd.DataFrame  # the input's rows, most suspect first
    conflicts: pd.DataFrame  # equal texts with different labels
    merges: pd.DataFrame  # pairs of classes that are taken for each other
    summary: str


def _judge(predictor: Predictor, judged: Split, known: Split) -> pd.DataFrame:
    """The model's probabilities, blended with a vote of the nearest rows that it trained on."""
    classes, results, start = predictor.classes, [], 0
    references = torch.from_numpy(predictor.embeddings(known.texts))
    hot = (
        sparse.csr_array(known.labels)
        if classes.multi_label
        else sparse.eye_array(len(classes), format="csr")[known.labels]
    )
    for outputs in predictor.features(judged.texts):
        for embeddings, logits in zip(outputs.embedding.split(1024), outputs.logits.split(1024), strict=True):
            nearest = (embeddings @ references.T).topk(min(VOTERS, len(known))).indices.numpy()
            votes = sum(hot[column] for column in nearest.T).toarray() / nearest.shape[1]  # type: ignore[union-attr]
            belief = (1 - VOTE_WEIGHT) * predictor.probabilities(logits) + VOTE_WEIGHT * votes
            labels, start = judged.labels[start : start + len(belief)], start + len(belief)
            if classes.multi_label:
                suspicion, suggested = abs(belief - labels).max(1), [np.flatnonzero(row >= 0.5) for row in belief]
            else:
                rows, suggested = np.arange(len(belief)), list(belief.argmax(1))
                own, belief[rows, labels] = belief[rows, labels], 0
                suspicion = (1 + belief.max(1) - own) / 2
            neighbours = known.texts.index.to_numpy()[nearest[:, :SHOWN_NEIGHBOURS]]
            results.append(
                pd.DataFrame({"suspicion": suspicion, "suggested": suggested, "neighbours": list(neighbours)})
            )
    return pd.concat(results).set_axis(judged.texts.index)


def _out_of_fold(corpus: Corpus, given: dict[str, Any], count: int) -> pd.DataFrame:
    rows, seed = corpus.train, given.get("seed", 0)
    fold, verdicts = splits.folds(rows.strata, splits.units(rows.texts), count, seed), []
    if len(np.unique(fold)) < count:
        raise SCLError(f"There are too few distinct texts or groups for {count} folds. Lower --folds.")
    for number in range(count):
        log.info(f"Fold {number + 1} of {count}")
        known = rows.take(np.flatnonzero(fold != number))
        with only_warnings():
            predictor, _ = fit(Corpus({"train": known}, corpus.columns, corpus.classes), given)
        references = known.take(np.random.default_rng(seed).permutation(len(known))[:MOST_REFERENCES])
        judged = rows.take(np.flatnonzero(fold == number))
        verdict = _judge(predictor, judged, references)
        # A class that no other fold has gives no evidence either way.
        unseen = class_sizes(known.strata, rows.strata.max() + 1)[judged.strata] == 0
        verdicts.append(verdict.assign(suspicion=verdict["suspicion"].mask(unseen)))
    return pd.concat(verdicts).loc[rows.texts.index]


def _merges(labels: np.ndarray, suggested: np.ndarray, classes: Classes) -> pd.DataFrame:
    counts = pd.DataFrame({"a": labels, "b": suggested}).value_counts()
    share = counts / np.bincount(labels)[counts.index.get_level_values("a")]
    mutual = [(a, b, min(value, share.get((b, a), 0))) for (a, b), value in share.items() if a < b and counts[a, b] > 1]
    pairs = [(classes.values[a], classes.values[b], value) for a, b, value in mutual if value >= MERGE_SHARE]
    return pd.DataFrame(pairs, columns=["label", "other_label", "share"]).sort_values("share", ascending=False)


def audit(folds: int = 3, **options: Any) -> Audit:
    """Takes `finetune`'s options. Adds suspicion (0 to 1), suggested_label, conflict and the nearest neighbours."""
    given = gather(options)
    refuse_run_options(given, "audit", "output_dir", "validation", "test", "shots", "validation_share")
    asked = settled(given)
    if folds < 2 or asked.mode == "simcse":
        raise SCLError("An audit needs labels, and --folds 2 or more.")
    table = read_table(sources(asked)["train"], asked.encoding, given_columns(asked).named())
    corpus = labelled_train(table, asked)
    classes, rows = corpus.classes, corpus.train
    assert classes is not None
    verdicts = _out_of_fold(corpus, given, folds)

    values = np.array(classes.values, dtype=object)
    labels = pd.Series(
        [values[row > 0].tolist() for row in rows.labels] if classes.multi_label else values[rows.labels],
        rows.texts.index,
    )
    conflict = labels.astype(str).groupby(splits.text_keys(rows.texts)).transform("nunique") > 1
    shown = rows.texts["text"] + " ‖ " + rows.texts["pair"] if "pair" in rows.texts else rows.texts["text"]
    results = pd.DataFrame({"suspicion": verdicts["suspicion"].astype(float).round(6)})
    results["suggested_label"] = pd.Series(
        [np.asarray(values[at], object).tolist() for at in verdicts["suggested"]], results.index, object
    )
    results["conflict"] = conflict
    nearest = pd.DataFrame(verdicts["neighbours"].tolist()).dropna(axis=1).astype(int)
    for rank, column in enumerate(nearest.to_numpy().T, 1):
        results[f"neighbour_{rank}"] = shown.str[:300].loc[column].to_numpy()
        results[f"neighbour_{rank}_label"] = labels.loc[column].to_numpy()
    order = results["suspicion"].reindex(table.index).sort_values(ascending=False, kind="stable").index
    ranked = beside(table, dict(results.reindex(table.index).items())).loc[order]

    merges = (
        pd.DataFrame() if classes.multi_label else _merges(rows.labels, verdicts["suggested"].to_numpy(int), classes)
    )
    lines = [
        *corpus.notes,
        f"{(results['suspicion'] > 0.75).sum():,} of {len(rows):,} labels are likely wrong (suspicion above 0.75).",
        f"{conflict.sum():,} rows share their text with a row of another label (the column `conflict`).",
        *(
            f"Perhaps merge {a!r} and {b!r}: each loses {share:.0%} or more of its rows to the other."
            for a, b, share in merges.to_numpy()[:20]
        ),
    ]
    return Audit(ranked, ranked.loc[conflict.index[conflict]], merges, "\n".join(lines))
