"""Tables go to a file, whole or not at all, or to stdout. In a spreadsheet, their texts stay texts."""

import csv
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from ..errors import SCLError, first_line, listing
from ..storage import whole
from .columns import is_missing

Tables = Iterable[pd.DataFrame]
FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")  # noqa: RUF001
NUMBER = re.compile(r"\s*[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?%?\s*")
# Unquoted, a spreadsheet that expects another separator would start a new cell here.
SPLITS_INTO_FORMULA = re.compile(r"\r|[,;\t]\s*[=+\-@]")
SHEET_ROWS, SHEET_CELL = 1_048_576, 32_767


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _flat(cell: Any) -> Any:
    if isinstance(cell, str | int):
        return cell
    if is_missing(cell):
        return ""
    return json.dumps(cell, ensure_ascii=False, default=_plain) if pd.api.types.is_list_like(cell) else cell


def _inert(cell: Any) -> Any:
    return "'" + cell if isinstance(cell, str) and FORMULA.match(cell) and not NUMBER.fullmatch(cell) else cell


def _one_shape(tables: Tables) -> Iterator[pd.DataFrame]:
    columns = None
    for table in tables:
        columns = table.columns if columns is None else columns
        if len(new := table.columns.difference(columns)):
            raise SCLError(f"Later rows have the new fields {listing(new)}. Write JSONL, which allows that.")
        yield table.reindex(columns=columns)


def _grid(tables: Tables) -> Iterator[Iterable[Any]]:
    for at, table in enumerate(_one_shape(tables)):
        if at == 0:
            yield table.columns
        yield from zip(*(map(_flat, table[column].tolist()) for column in table), strict=True)


def _delimited(tables: Tables, stream: IO[str], delimiter: str = ",") -> None:
    writer = csv.writer(stream, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_MINIMAL)
    quoting = csv.writer(stream, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in _grid(tables):
        cells = list(map(_inert, row))
        risky = any(isinstance(cell, str) and SPLITS_INTO_FORMULA.search(cell) for cell in cells)
        (quoting if risky else writer).writerow(cells)


def _jsonl(tables: Tables, stream: IO[str]) -> None:
    for table in tables:
        for cells in zip(*(table[column].tolist() for column in table), strict=True):
            row = {column: None if is_missing(cell) else cell for column, cell in zip(table, cells, strict=True)}
            stream.write(json.dumps(row, ensure_ascii=False, default=_plain) + "\n")


def _parquet(tables: Tables, path: Path) -> None:
    writer = None
    try:
        for table in _one_shape(tables):
            rows = pa.Table.from_pandas(table, preserve_index=False).replace_schema_metadata()
            if writer is None:
                fields = [field.with_type(pa.string()) if field.type == pa.null() else field for field in rows.schema]
                writer = parquet.ParquetWriter(path, pa.schema(fields))
            writer.write_table(rows.cast(writer.schema))
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise SCLError(
            f"A column mixes types, which Parquet cannot hold ({first_line(error)}). Write JSONL."
        ) from error
    finally:
        if writer is not None:
            writer.close()


def _sheet(tables: Tables, path: Path) -> None:
    import xlsxwriter

    settings = {
        "constant_memory": True,
        "default_date_format": "yyyy-mm-dd hh:mm:ss",
        "remove_timezone": True,
        "nan_inf_to_errors": True,
    }
    with xlsxwriter.Workbook(path, settings) as book:
        sheet = book.add_worksheet()
        for row, cells in enumerate(_grid(tables)):
            for column, cell in enumerate(cells):
                if (sheet.write_string if isinstance(cell, str) else sheet.write)(row, column, cell):
                    limits = f"{SHEET_ROWS:,} rows and {SHEET_CELL:,} characters a cell"
                    raise SCLError(f"Row {row + 1} does not fit a sheet, which holds {limits}. Write CSV or Parquet.")


def _npy(tables: Tables, path: Path) -> None:
    """The column `embedding` as one matrix. The header is padded to a fixed size, so it can be written again."""
    header = {"descr": "<f4", "fortran_order": False, "shape": (0, 0)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        rows = width = 0
        for table in tables:
            for vector in table["embedding"]:
                rows, width = rows + 1, len(vector)
                file.write(np.asarray(vector, "<f4").tobytes())
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, width)})


def _to_text_file(write: Callable[..., None], *settings: str) -> Callable[[Tables, Path], None]:
    def writer(tables: Tables, path: Path) -> None:
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
            write(tables, stream, *settings)

    return writer


WRITERS = {
    ".csv": _to_text_file(_delimited),
    ".tsv": _to_text_file(_delimited, "\t"),
    ".jsonl": _to_text_file(_jsonl),
    ".parquet": _parquet,
    ".xlsx": _sheet,
    ".npy": _npy,
}


def check_output(output: str | Path | None, overwrite: bool, embeddings: bool = False) -> None:
    if output is None or output == "-":
        return
    formats = [suffix for suffix in WRITERS if embeddings or suffix != ".npy"]
    if Path(output).suffix.lower() not in formats:
        raise SCLError(f"Cannot write {output}. Its name must end in one of {', '.join(formats)}.")
    if Path(output).exists() and not overwrite:
        raise SCLError(f"{output} exists. Choose another name, or add --overwrite.")


def write(tables: Tables, output: str | Path | None, stdout_format: str = "csv") -> None:
    if output is None or output == "-":
        (_jsonl if stdout_format == "jsonl" else _delimited)(tables, sys.stdout)
        return
    with whole(Path(output)) as draft:
        WRITERS[Path(output).suffix.lower()](tables, draft)


def beside(table: pd.DataFrame, results: dict[str, Any]) -> pd.DataFrame:
    """The input's columns, then the results. An input column with a result's name is kept as input_NAME."""
    for name in results.keys() & set(table.columns):
        free = f"input_{name}"
        while free in table:
            free = f"input_{free}"
        table = table.rename(columns={name: free})
    return table.assign(**results)
