"""The user's label values, and the class numbers that stand for them."""

import json
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..errors import SCLError, listing
from .columns import is_missing

MAX_CLASSES = 100_000
Label = str | int | float | bool


def _value(cell: Any) -> Label:
    """A plain Python value; a whole float, as one blank cell makes of a column of integers, is an integer."""
    value = cell.item() if isinstance(cell, np.generic) else cell
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, str | int | float) else str(value)


def key(value: Label, exact: bool = False) -> str:
    """Equal for two spellings of one class."""
    if exact:
        return str(value)
    folded = " ".join(unicodedata.normalize("NFC", str(value)).split()).casefold()
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", folded)


def _split(cell: str) -> list[Any]:
    if cell.lstrip().startswith("["):
        try:
            return list(json.loads(cell))
        except json.JSONDecodeError:  # Python's spelling of a list, as pandas writes it
            return [part.strip(" '\"") for part in cell.strip("[] ").split(",")]
    return [part.strip() for part in re.split("[,;|]", cell)]


def holds_lists(cells: pd.Series) -> bool:
    return any(map(pd.api.types.is_list_like, cells.head(1000).tolist()))


def parse(cells: pd.Series, multi_label: bool) -> list[Any]:
    """Each row's label, or list of labels. None for a row with no label; an empty list means that none applies."""

    def single(cell: Any) -> Label | None:
        if isinstance(cell, str):
            return cell if cell.strip() else None
        if pd.api.types.is_list_like(cell):
            raise SCLError(f"The label {cell!r} is a list, among single labels. Train with --multi-label.")
        return None if is_missing(cell) else _value(cell)

    def several(cell: Any) -> list[Label] | None:
        if not pd.api.types.is_list_like(cell) and single(cell) is None:
            return None
        parts = _split(cell) if isinstance(cell, str) else cell if pd.api.types.is_list_like(cell) else [cell]
        return [label for part in parts if (label := single(part)) is not None]

    return list(map(several if multi_label else single, cells.tolist()))


def is_unlabelled(labels: list[Any]) -> bool:
    """A benchmark's hidden test labels are all -1."""
    return all(label is None or key(label) == "-1" for label in labels)


def _natural_order(label: Label) -> list[Any]:
    text = key(label)
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        return ["", float(text), str(label)]
    return [float(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", text))]


@dataclass
class Classes:
    values: list[Label]
    multi_label: bool = False
    exact: bool = False
    merged: list[list[Label]] = field(default_factory=list, compare=False)

    @classmethod
    def of(cls, labels: list[Any], multi_label: bool, exact: bool, order: list[str] | None = None) -> "Classes":
        """Each class keeps its most common spelling."""
        counts = Counter((label for row in labels for label in row) if multi_label else labels)
        spellings: dict[str, list[Label]] = {}
        for label, _ in counts.most_common():
            spellings.setdefault(key(label, exact), []).append(label)
        values = [same[0].strip() if isinstance(same[0], str) and not exact else same[0] for same in spellings.values()]
        rank = {name: at for at, name in enumerate(order or [])}
        values.sort(key=lambda value: (rank.get(str(value), 0), _natural_order(value), str(value)))
        return cls(values, multi_label, exact, [same for same in spellings.values() if len(same) > 1])

    @property
    def names(self) -> list[str]:
        return [str(value) for value in self.values]

    def __len__(self) -> int:
        return len(self.values)

    def parse(self, cells: pd.Series) -> list[Any]:
        """A model trained with no id2label calls its classes LABEL_0 and so on. Numbers and ClassLabels mean those."""
        if self.multi_label or not all(value == f"LABEL_{number}" for number, value in enumerate(self.values)):
            return parse(cells, self.multi_label)
        if isinstance(cells.dtype, pd.CategoricalDtype) and cells.cat.ordered:
            cells = cells.cat.codes.where(cells.notna())
        return [f"LABEL_{key(label)}" if key(label).isdigit() else label for label in parse(cells, False)]

    def encode(self, labels: list[Any]) -> tuple[np.ndarray, list[Label]]:
        """Class numbers or multi-hot rows, and the labels that are no class. Those get the number -1."""
        numbers = {key(value, self.exact): number for number, value in enumerate(self.values)}
        flat = [label for row in labels for label in row] if self.multi_label else labels
        found = {label: numbers.get(key(label, self.exact), -1) for label in dict.fromkeys(flat)}
        targets: np.ndarray = np.array([found[label] for label in flat], dtype=np.int64)
        if self.multi_label:
            rows = np.repeat(np.arange(len(labels)), [len(row) for row in labels])
            hot = np.zeros((len(labels), len(self)), dtype=np.uint8)
            hot[rows[targets >= 0], targets[targets >= 0]] = 1
            targets = hot
        return targets, [label for label, number in found.items() if number < 0]

    def check(self, rows: int, place: str) -> None:
        """Refuse a column that cannot be class labels."""
        other_column = "If another column holds the classes, name it with --label-column."
        shown = f"{len(self):,} values in {rows:,} rows ({listing(self.values, 3)})"
        if len(self) < 2:
            raise SCLError(f"{place} has only one class, {listing(self.values)}; it takes two or more. {other_column}")
        if len(self) > MAX_CLASSES:
            raise SCLError(f"{place} has {shown}; the limit is {MAX_CLASSES:,} classes. {other_column}")
        fractions = sum(bool(re.fullmatch(r"-?\d*[.,]\d+", key(value))) for value in self.values)
        numbers = all(re.fullmatch(r"-?[\d.,e-]+", key(value)) for value in self.values)
        if numbers and fractions and len(self) > min(11, rows / 2):
            raise SCLError(f"{place} looks like a score, with {shown}. Round it into classes. {other_column}")
        numbered = all(re.search(r"\d", name) for name in self.names)
        if not self.multi_label and len(self) > 0.9 * rows and rows >= (8 if numbered else 200):
            raise SCLError(f"{place} looks like an id or a text, with {shown}. {other_column}")


def class_sizes(targets: np.ndarray, classes: int) -> np.ndarray:
    return (targets > 0).sum(0) if targets.ndim > 1 else np.bincount(targets[targets >= 0], minlength=classes)


def strata(targets: np.ndarray) -> np.ndarray:
    """One number for each row, to stratify by: its class, or the rarest of its labels."""
    if targets.ndim == 1:
        return targets
    rarest_first = np.argsort(class_sizes(targets, targets.shape[1]), kind="stable")
    return np.where(targets.any(1), rarest_first[targets[:, rarest_first].argmax(1)], targets.shape[1])
