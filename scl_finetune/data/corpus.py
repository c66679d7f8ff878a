"""Options become a corpus: clean splits of one shape, with notes on what was done to get them."""

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from ..errors import SCLError, listing
from ..options import Options, flag
from . import columns as roles
from . import labels as labelling
from . import names, splits
from .columns import Columns
from .labels import Classes
from .reader import read_table
from .tasks import sources, task_of


@dataclass
class Split:
    texts: pd.DataFrame  # text, and where they apply pair, negative and group; the index is the source's row
    targets: np.ndarray | None = None  # class numbers, multi-hot rows or similarity scores

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, rows: np.ndarray) -> "Split":
        return Split(self.texts.iloc[rows], None if self.targets is None else self.targets[rows])

    @property
    def labels(self) -> np.ndarray:
        assert self.targets is not None
        return self.targets

    @property
    def strata(self) -> np.ndarray:
        return labelling.strata(self.labels)


@dataclass
class Corpus:
    splits: dict[str, Split]
    columns: Columns
    classes: Classes | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def train(self) -> Split:
        return self.splits["train"]

    @property
    def sizes(self) -> np.ndarray:
        return labelling.class_sizes(self.train.labels, len(self.classes or []))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.classes and self.classes.values).encode())
        for name, split in self.splits.items():
            digest.update(name.encode() + splits.row_hashes(split.texts).tobytes())
            digest.update(b"" if split.targets is None else split.targets.tobytes())
        return digest.hexdigest()[:16]


def given_columns(options: Options) -> Columns:
    given = Columns(
        options.text_column, options.pair_column, options.negative_column, options.label_column, options.group_column
    )
    preset = task_of(options).columns
    columns = replace(preset, **{role: name for role, name in vars(given).items() if name})
    if len(set(map(names.plain, columns.named()))) < len(columns.named()):
        raise SCLError(f"One column has two roles: {columns}. Name a different column for each.")
    return columns


def _resolved(table: pd.DataFrame, columns: Columns) -> Columns:
    """With each name as the table spells it."""
    single = {role: roles.find(table, name, role) for role, name in vars(columns).items() if isinstance(name, str)}
    return replace(columns, text=columns.text and [roles.find(table, name, "text") for name in columns.text], **single)


def _kept(name: str, split: str, reasons: dict[str, np.ndarray], notes: list[str]) -> np.ndarray:
    keep = np.ones(len(next(iter(reasons.values()))), dtype=bool)
    for reason, mask in reasons.items():
        if dropped := int((mask & keep).sum()):
            notes.append(f"{split}: dropped {dropped:,} of {len(keep):,} rows with {reason}")
        keep &= ~mask
    if not keep.any():
        raise SCLError(f"Every row of {name} has {' or '.join(reasons)}. Check --text-column and --label-column.")
    return np.flatnonzero(keep)


def _labelled(
    table: pd.DataFrame, split: str, columns: Columns, multi_label: bool, notes: list[str]
) -> tuple[pd.DataFrame, list]:
    texts = roles.texts(table, columns)
    if split == "train" and columns.group:
        texts["group"] = roles.as_text(table[columns.group]).str.strip().str.lower()
    labels = labelling.parse(table[roles.find(table, columns.label or "label", "label")], multi_label)
    reasons = {"no text": roles.lacks_text(texts), "no label": np.array([label is None for label in labels])}
    keep = _kept(table.attrs["name"], split, reasons, notes)
    return texts.iloc[keep], [labels[row] for row in keep]


def labelled_train(table: pd.DataFrame, options: Options) -> Corpus:
    """Every usable row of the table, as the train split."""
    given = _resolved(table, given_columns(options))
    columns = roles.infer_label(table, roles.infer_texts(table, given))
    columns = columns if given.text else roles.with_heading(table, columns)
    if columns.negative:
        raise SCLError("--negative-column has an effect only with --mode simcse. Add that, or leave it out.")
    cells, notes = table[columns.label], list[str]()
    multi_label = options.multi_label or labelling.holds_lists(cells)
    texts, labels = _labelled(table, "train", columns, multi_label, notes)
    order = list(cells.cat.categories) if isinstance(cells.dtype, pd.CategoricalDtype) else None
    classes = Classes.of(labels, multi_label, options.exact_labels, order)
    classes.check(len(labels), f"The column {columns.label!r} of {table.attrs['name']}")
    if classes.merged:
        merged = "; ".join(listing(same, 4) for same in classes.merged[:8])
        notes.append(f"merged label spellings (--exact-labels keeps them apart): {merged}")
    return Corpus({"train": Split(texts, classes.encode(labels)[0])}, columns, classes, notes)


def _add_scored_split(corpus: Corpus, classes: Classes, split: str, table: pd.DataFrame) -> None:
    columns = roles.match(table, corpus.columns)
    label = roles.label_for(table, columns)
    if (split == "test" and label is None) or (
        label and labelling.is_unlabelled(labelling.parse(table[label], classes.multi_label))
    ):
        corpus.notes.append(f"{split}: has no labels, so it is not scored")
        return
    texts, labels = _labelled(
        table, split, replace(columns, label=label or columns.label), classes.multi_label, corpus.notes
    )
    targets, unseen = classes.encode(labels)
    if unseen and not labelling.class_sizes(targets, len(classes)).any():
        raise SCLError(
            f"{table.attrs['name']} has the labels {listing(unseen, 5)}, and the training rows have "
            f"{listing(classes.values, 5)}. Spell them the same way in both."
        )
    if unseen:
        fate = "are left out" if classes.multi_label else "count as mistakes"
        corpus.notes.append(f"{split}: {listing(unseen)} never occur in training; they {fate}")
    corpus.splits[split] = Split(texts, targets)


def _divide(corpus: Corpus, classes: Classes, options: Options) -> None:
    """Take the shots, and a validation split where none was given."""
    rows, share = corpus.train, options.validation_share
    wanted = "validation" not in corpus.splits and share != 0
    if options.shots:
        chosen = splits.per_class(rows.strata, options.shots, options.seed)
        corpus.splits["train"] = rows.take(chosen)
        unit = splits.units(rows.texts)
        spare = np.flatnonzero(~np.isin(unit, unit[chosen]))
        held = np.sort(np.random.default_rng(options.seed).permutation(spare)[: splits.SPARE_ROWS])
    elif wanted and (share := share or splits.default_share(len(rows), len(classes))):
        mask = splits.hold_out(rows.strata, splits.units(rows.texts), share, options.seed)
        corpus.splits["train"], held = rows.take(np.flatnonzero(~mask)), np.flatnonzero(mask)
    else:
        return
    if wanted and len(held):
        corpus.splits["validation"] = rows.take(held)


def scored_pairs(table: pd.DataFrame, split: str, notes: list[str], required: bool) -> Split | None:
    """Pairs with a similarity score each. A data set's own split of another kind is passed over."""
    pair = next((pair for pair in names.PAIRS if all(roles.lookup(table, name) for name in pair)), None)
    score = next(filter(None, (roles.lookup(table, name) for name in names.SCORE)), None)
    cells = roles.as_text(table[score]).str.replace(",", ".") if pair and score else pd.Series([])
    scores = pd.to_numeric(cells, errors="coerce").to_numpy(float)
    if pair and len(np.unique(scores[~np.isnan(scores)])) > 1:
        texts = roles.texts(table, Columns([pair[0]], pair[1]))
        reasons = {"no text": roles.lacks_text(texts), "no score": np.isnan(scores)}
        return Split(texts, scores).take(_kept(table.attrs["name"], split, reasons, notes))
    if required:
        raise SCLError(
            f"An encoder is scored on pairs, so {table.attrs['name']} needs the columns sentence1, sentence2 "
            f"and score (a number). It has {listing(table.columns)}."
        )
    return None


def _unlabelled(tables: dict[str, pd.DataFrame], options: Options) -> Corpus:
    for name in (
        "shots",
        "multi_label",
        "label_column",
        "label_descriptions",
        "group_column",
        "validation_share",
        "metric",
    ):
        if getattr(options, name):
            raise SCLError(
                f"--mode simcse uses no labels and makes no split, so {flag(name)} has no effect. Leave it out."
            )
    table = tables.pop("train")
    columns = roles.infer_texts(table, _resolved(table, replace(given_columns(options), label=None)))
    if columns.pair and not options.pair_column and any(roles.lookup(table, name) for name in names.SCORE):
        raise SCLError(
            f"--mode simcse takes every pair as alike, but {table.attrs['name']} labels or scores its pairs. "
            "Keep only the alike ones, or confirm with --text-column and --pair-column."
        )
    columns.negative = columns.negative or (roles.lookup(table, "negative") if columns.pair else None)
    if not (columns.pair and columns.negative) and (options.mining == "given" or columns.negative):
        raise SCLError("Given triplets need three columns: --text-column, --pair-column and --negative-column.")
    corpus, texts = Corpus({}, columns), roles.texts(table, columns)
    corpus.splits["train"] = Split(texts).take(
        _kept(table.attrs["name"], "train", {"no text": roles.lacks_text(texts)}, corpus.notes)
    )
    if corpus.train.texts["text"].nunique() < 2:
        raise SCLError(f"{table.attrs['name']} has only one distinct text. SimCSE needs others to tell it from.")
    for split, other in tables.items():
        if scored := scored_pairs(other, split, corpus.notes, required=getattr(options, split) is not None):
            corpus.splits[split] = scored
    return corpus


def load_corpus(options: Options) -> Corpus:
    expected = given_columns(options).named()
    tables = {split: read_table(source, options.encoding, expected) for split, source in sources(options).items()}
    if options.mode == "simcse":
        return _unlabelled(tables, options)
    corpus = labelled_train(tables.pop("train"), options)
    assert corpus.classes is not None
    for split, table in tables.items():
        _add_scored_split(corpus, corpus.classes, split, table)
    _divide(corpus, corpus.classes, options)
    corpus.splits = {name: corpus.splits[name] for name in ("train", "validation", "test") if name in corpus.splits}
    return corpus
