"""Rows of cells, from a delimited file or a sheet, become tables: find the dialect and the header, check the shape."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import pandas as pd

from ..errors import SCLError
from .names import plain

Row = tuple[int, list[Any]]  # its line number and its cells

MAX_CELL = 10 * 2**20
CHUNK_ROWS = 8192
CHUNK_CHARACTERS = 8 * 2**20
TITLE_ROWS = 30
ONE_COLUMN = {"delimiter": "\x1f"}
DIALECTS: list[dict[str, Any]] = [
    {"delimiter": ","},
    {"delimiter": ";"},
    {"delimiter": "\t"},
    {"delimiter": "\t", "quoting": csv.QUOTE_NONE},
    {"delimiter": "|"},
]


def _filled(cells: list[Any]) -> int:
    return sum(bool(str(cell).strip()) for cell in cells)


def names_a_column(cells: list[Any], known: frozenset[str], at_least: int = 1) -> bool:
    return sum(plain(cell) in known for cell in cells) >= at_least


def _header_position(rows: list[list[Any]], known: frozenset[str]) -> int:
    """A title fills fewer cells than the table under it."""
    usual = Counter(filled for cells in rows if (filled := _filled(cells))).most_common(1)[0][0]
    top = list(enumerate(rows[:TITLE_ROWS]))
    first_full = next((at for at, cells in top if _filled(cells) >= usual), 0)
    # Below a full row, one known name is more likely a label, such as "question", than a header.
    named = (at for at, cells in top if names_a_column(cells, known, 1 if at <= first_full else 2))
    return next((at for at in named if _filled(rows[at]) >= min(usual, 2)), first_full)


def delimited_rows(lines: Iterable[str], dialect: dict[str, Any], name: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL + 1))
    reader = csv.reader(lines, strict=True, skipinitialspace=True, **dialect)
    line = 1
    try:
        for cells in reader:
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise SCLError(
                f"{name}, line {line}: a cell is over 10 MB, or a quote is not closed. Shorten it."
            ) from None
        raise SCLError(
            f"{name}, line {line}: a quote is not closed, or stands inside a cell ({error}). "
            "The file may be cut off. Mend that line, or export it again."
        ) from None


def pick_dialect(sample: str, known: frozenset[str]) -> tuple[dict[str, Any], bool]:
    """The dialect under which most rows are as wide as the header, and whether that header has a known name."""
    if plain(sample.lstrip().partition("\n")[0].partition("\r")[0].strip('"')) in known:
        return ONE_COLUMN, True
    best, best_fit = ONE_COLUMN, (False, 0.5, 0)
    for dialect in DIALECTS:
        rows: list[list[str]] = []
        try:
            rows.extend(cells for _, cells in delimited_rows(io.StringIO(sample, newline=""), dialect, ""))
            broken = 0
        except SCLError:
            broken = 1
        if not (rows := [cells for cells in rows if "".join(cells).strip()]):
            continue
        header, *body = rows[_header_position(rows[:200], known) :]
        regular = 1 + sum(len(cells) == len(header) for cells in body)
        fit = (names_a_column(header, known), regular / (1 + len(body) + broken), regular)
        if len(header) > 1 and fit > best_fit:
            best, best_fit = dialect, fit
    return best, best_fit[0]


def _is_header(row: list[Any], below: list[list[Any]], known: frozenset[str]) -> bool:
    """It is not when its values come again below it, or when the user names columns by number."""
    numbered = {f"column{at + 1}" for at in range(len(row))}
    if names_a_column(row, known, at_least=min(2, len(row))):
        return True
    others = (zip(row, cells, strict=False) for cells in below if cells != row)
    recurs = any(str(cell).strip() and cell == again for pairs in others for cell, again in pairs)
    return not recurs and (names_a_column(row, known) or not numbered & known)


def _column_names(header: list[Any]) -> list[str]:
    names: list[str] = []
    for at, cell in enumerate(header):
        name = str(cell).strip() or f"column{at + 1}"
        names.append(name if name not in names else f"{name}.{at + 1}")
    return names


def chunked(rows: Iterable[tuple[Any, int]]) -> Iterator[list[Any]]:
    """Groups of (row, size) that stay small in memory, however long the texts."""
    chunk, total = [], 0
    for row, size in rows:
        chunk.append(row)
        total += size
        if len(chunk) == CHUNK_ROWS or total > CHUNK_CHARACTERS:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def tables(rows: Iterable[Row], name: str, known: frozenset[str], dtype: Any) -> Iterator[pd.DataFrame]:
    rows = iter(rows)
    top = list(islice((row for row in rows if len(row[1]) == 1 or _filled(row[1])), 200))
    if not any(_filled(cells) for _, cells in top):
        return
    position = _header_position([cells for _, cells in top], known)
    header = top[position][1]
    is_header = _is_header(header, [cells for _, cells in top[position + 1 :]], known)
    columns = _column_names(header if is_header else [""] * len(header))
    width = len(columns)

    def body() -> Iterator[tuple[list[Any], int]]:
        for line, cells in chain(top[position + is_header :], rows):
            content = "".join(map(str, cells))
            if (width > 1 and not content.strip()) or (is_header and width > 1 and cells == header):
                continue
            if len(cells) != width:
                if _filled(cells[width:]) or _filled(header[len(cells) :]):
                    raise SCLError(
                        f"{name}, line {line}: {len(cells)} cells where the header has {width}. A text with a "
                        "separator in it needs quotes; a short last line means a file that is cut off, or a footer."
                    )
                cells = (cells + [""] * width)[:width]
            yield cells, len(content)

    empty = True
    for chunk in chunked(body()):
        empty = False
        yield pd.DataFrame(chunk, columns=columns, dtype=dtype)
    if empty:
        yield pd.DataFrame(columns=columns, dtype=dtype)


def is_table(sample: str, dialect: dict[str, Any], known: frozenset[str]) -> bool:
    """For a .txt file or stdin, which hold a text a line unless the first line is a header of short names."""
    cells = [cell.strip('" ') for cell in sample.lstrip().splitlines()[0].split(dialect["delimiter"])]
    return names_a_column(cells, known) and all(len(cell.split()) <= 3 or plain(cell) in known for cell in cells)
