"""Labels that are likely wrong, judged by models that did not train on them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..config import gather
from ..data import splits
from ..data.corpus import Corpus, given_columns, labelled_train
from ..data.labels import Classes, class_sizes
from ..data.reader import read_table
from ..data.tasks import sources
from ..data.writer import beside
from ..errors import SCLError, log, only_warnings
from ..fitting import fit
from ..inference import Predictor
from ..options import Options
from ..training.job import settled
from ..training.views import differ_by_dropout
from .jury import MultiLabelJury, SingleLabelJury
from .ledger import refuse_run_options

# Two classes may be one when this share of each one's rows lie nearest to a row of the other.
MERGE_SHARE = 0.2
# A judge need not be the best model: on a large fold it sees so many rows, and each at least once.
LARGE_FOLD, ROWS_SEEN = 5500, 12_000
# The jury's constants were fitted to judges that train with plain gradients.
JUDGE = {"shared_gradient": 1.0}


@dataclass
class Audit:
    rows: pd.DataFrame  # the input's rows, most suspect first
    conflicts: pd.DataFrame  # equal texts with different labels
    merges: pd.DataFrame  # pairs of classes that are taken for each other
    summary: str


def _out_of_fold(corpus: Corpus, given: dict[str, Any], asked: Options, count: int) -> pd.DataFrame:
    rows, units = corpus.train, splits.units(corpus.train.texts)
    fold, verdicts = splits.folds(rows.strata, units, count, asked.seed), []
    if len(np.unique(fold)) < count:
        raise SCLError(f"There are too few distinct texts or groups for {count} folds. Lower --folds.")
    kind = MultiLabelJury if rows.labels.ndim > 1 else SingleLabelJury
    jury = kind(rows, units, Predictor(asked.model, asked.device, asked.precision, asked.trust_remote_code), asked.seed)
    teaches = jury.fit_to_teach()
    for number in range(count):
        log.info(f"Fold {number + 1} of {count}")
        known = rows.take(np.flatnonzero((fold != number) & teaches))
        shorten = len(known) > LARGE_FOLD and not given.keys() & {"epochs", "max_steps"}
        brief = {"epochs": max(1, ROWS_SEEN / len(known))} if shorten else {}
        sharp = {"dropout": differ_by_dropout(asked)}  # dropout blurs the unlikely classes, which rank the suspects
        settings = JUDGE | sharp | brief | given
        with only_warnings():
            predictor = fit(Corpus({"train": known}, corpus.columns, corpus.classes), settings).predictor
        verdict = jury.judge(predictor, np.flatnonzero(fold == number))
        # A class that no other fold has gives no evidence either way.
        unseen = class_sizes(known.strata, rows.strata.max() + 1)[rows.strata[fold == number]] == 0
        verdicts.append(verdict.assign(suspicion=verdict["suspicion"].mask(unseen)))
    return pd.concat(verdicts).loc[rows.texts.index]


def _merges(labels: np.ndarray, nearest: np.ndarray, classes: Classes) -> pd.DataFrame:
    """`nearest` is the label of each row's nearest neighbour."""
    counts = pd.DataFrame({"a": labels, "b": nearest}).value_counts()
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
    verdicts = _out_of_fold(corpus, given, asked, folds)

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

    first = rows.texts.index.get_indexer(nearest[0])
    merges = pd.DataFrame() if classes.multi_label else _merges(rows.labels, rows.labels[first], classes)
    lines = [
        *corpus.notes,
        f"{(results['suspicion'] > 0.75).sum():,} of {len(rows):,} labels are likely wrong (suspicion above 0.75).",
        f"{conflict.sum():,} rows share their text with a row of another label (the column `conflict`).",
        *(
            f"Perhaps merge {a!r} and {b!r}: {share:.0%} or more of each lie nearest to a row of the other."
            for a, b, share in merges.to_numpy()[:20]
        ),
    ]
    return Audit(ranked, ranked.loc[conflict.index[conflict]], merges, "\n".join(lines))
