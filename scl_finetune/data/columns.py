"""Which column is the text, and which the label. Where that is not plain, the user is asked."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ..errors import SCLError, listing, suggestion
from . import names
from .grid import MAX_CELL

SAMPLE_ROWS = 2000


@dataclass
class Columns:
    text: list[str] | None = None
    pair: str | None = None
    negative: str | None = None
    label: str | None = None
    group: str | None = None

    def named(self) -> list[str]:
        return [name for name in [*(self.text or []), self.pair, self.negative, self.label, self.group] if name]

    def __str__(self) -> str:
        roles = vars(self) | {"text": " + ".join(self.text or [])}
        return ", ".join(f"{role} = {name}" for role, name in roles.items() if name)


def is_missing(cell: Any) -> bool:
    return not pd.api.types.is_list_like(cell) and bool(pd.isna(cell))


def as_text(cells: pd.Series) -> pd.Series:
    if cells.dtype != object and pd.api.types.is_string_dtype(cells.dtype):
        return cells.fillna("").astype("str")
    # Half of a surrogate pair, which JSON allows and tweets have, is no valid text.
    texts = ["" if is_missing(cell) else str(cell).encode(errors="replace").decode() for cell in cells.tolist()]
    return pd.Series(texts, index=cells.index, dtype="str")


def lookup(table: pd.DataFrame, name: str) -> str | None:
    return (
        name if name in table else next((column for column in table if names.plain(column) == names.plain(name)), None)
    )


def _refusal(table: pd.DataFrame, problem: str, way_out: str) -> SCLError:
    first = {column: as_text(table[column].head(1)).tolist() for column in table.columns[:20]}
    shown = "".join(f"\n  {column}: {listing(cells)}" for column, cells in first.items())
    return SCLError(f"{table.attrs['name']}: {problem}. {way_out}. Its columns, with their first values:{shown}")


def find(table: pd.DataFrame, name: str, role: str) -> str:
    if (column := lookup(table, name)) is None:
        raise _refusal(
            table,
            f"there is no column {name!r}",
            f"{suggestion(name, table.columns)} Name one with --{role}-column".strip(),
        )
    return column


def _known(table: pd.DataFrame, choices: Iterable[str], taken: Iterable[str]) -> list[str]:
    return [column for name in choices if (column := lookup(table, name)) and column not in taken]


def _sample(table: pd.DataFrame, column: str) -> pd.Series:
    cells = as_text(table[column].iloc[:: 1 + len(table) // SAMPLE_ROWS]).str.strip().str[:200]
    return cells[cells != ""]


def _is_prose(cells: pd.Series) -> bool:
    words = cells.str.count(r"[^\s\d.,:/+-]{2,}") + cells.str.count("[\u0e00-\u0e7f\u3040-\u9fff]") / 2
    return len(cells) > 0 and words.mean() >= 2.5 and cells.nunique() > min(len(cells) / 2, 200)


def infer_texts(table: pd.DataFrame, given: Columns) -> Columns:
    if given.text:
        return given
    taken = given.named()
    for pair in [] if given.pair else names.PAIRS:
        if len(found := _known(table, pair, taken)) == 2:
            return replace(given, text=found[:1], pair=found[1])
    if found := _known(table, ["text"], taken):
        return replace(given, text=found)
    prose = [column for column in table if column not in taken and _is_prose(_sample(table, column))]
    likely = prose or _known(table, names.TEXT, taken)
    if len(likely) == 1:
        return replace(given, text=likely)
    problem = f"the text could be {listing(likely)}" if likely else "no column looks like text"
    raise _refusal(
        table, problem, "Name it with --text-column (several are joined), and a pair's second with --pair-column"
    )


def infer_label(table: pd.DataFrame, given: Columns) -> Columns:
    if given.label:
        return given
    taken = given.named()
    free = [column for column in table if column not in taken]
    repeating = [column for column in free if 2 <= (cells := _sample(table, column)).nunique() <= len(cells) / 2]
    likely = _known(table, ["label"], taken) or _known(table, names.LABEL, taken) or repeating or free
    if len(likely) == 1:
        return replace(given, label=likely[0])
    if not likely:
        raise _refusal(table, "there is no label column", "Add one, or train on unlabelled text with --mode simcse")
    raise _refusal(table, f"the label could be {listing(likely)}", "Name it with --label-column")


def with_heading(table: pd.DataFrame, columns: Columns) -> Columns:
    """A subject or title is too short to pass for prose, but it is part of the text."""
    headings = [] if columns.pair else _known(table, names.HEADING, columns.named())
    return replace(columns, text=[*headings[:1], *(columns.text or [])])


def match(table: pd.DataFrame, trained: Columns) -> Columns:
    """The columns of a later file: the training file's names where it has them, else the usual names."""
    if trained.text and all(lookup(table, name) for name in [*trained.text, *filter(None, [trained.pair])]):
        return trained
    if len(table.columns) == 1 and not trained.pair and _known(table, names.TEXT, []):
        return replace(trained, text=list(table.columns))
    usual = [list(pair) for pair in names.PAIRS] if trained.pair else [[name] for name in names.TEXT]
    found = [columns for wanted in usual if len(columns := _known(table, wanted, [])) == len(wanted)]
    if found and len(trained.text or [""]) == 1 and (len(found) == 1 or names.plain(found[0][0]) == "text"):
        return replace(trained, text=found[0][:1], pair=found[0][1] if trained.pair else None)
    wanted = listing([*(trained.text or ["text"]), *filter(None, [trained.pair])])
    flags = "--text-column and --pair-column" if trained.pair else "--text-column"
    raise _refusal(table, f"it does not have what the model reads, {wanted}", f"Name the columns with {flags}")


def for_model(table: pd.DataFrame, trained: Columns, named: Columns) -> Columns:
    """The text columns to predict from: those that the user names, else those that fit the model."""
    if named.text:
        return replace(named, pair=named.pair or trained.pair)
    if trained.text:
        return match(table, replace(trained, pair=named.pair or trained.pair))
    return infer_texts(table, named)


def lacks_text(texts: pd.DataFrame) -> np.ndarray:
    return texts.filter(["text", "pair", "negative"]).eq("").any(axis=1).to_numpy()


def label_for(table: pd.DataFrame, trained: Columns) -> str | None:
    """A later file's label column: by the training file's name, else by a usual one."""
    usual = _known(table, names.LABEL, [])
    return lookup(table, trained.label or "label") or (usual[0] if len(usual) == 1 else None)


def texts(table: pd.DataFrame, columns: Columns) -> pd.DataFrame:
    """The columns text, and pair and negative where there are any, without outer spaces."""
    roles: dict[str, list[Any]] = {"text": columns.text or [], "pair": [columns.pair], "negative": [columns.negative]}
    result = {}
    for role, sources in roles.items():
        if parts := [as_text(table[find(table, name, role)]).str.strip() for name in sources if name]:
            joined = parts[0].str.cat(parts[1:], sep=" ").str.strip() if parts[1:] else parts[0]
            if (too_long := joined.str.len().to_numpy() > MAX_CELL).any():
                row = int(too_long.argmax()) + 1
                raise SCLError(f"{table.attrs['name']}, row {row}: the text is over 10 MB. Shorten it.")
            result[role] = joined.str.replace("\r\n", "\n", regex=False).array
    return pd.DataFrame(result, table.index)
