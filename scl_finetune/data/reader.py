"""The one reader: any source of rows becomes tables, a chunk at a time, with every value as it was typed."""

import io
import json
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import python_calamine
from pyarrow import parquet

from ..errors import SCLError, first_line, listing, log
from ..options import Source
from . import grid, names
from .streams import decoded, opened

SHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")
DAMAGE = (
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pa.ArrowException,
    python_calamine.CalamineError,
)


def is_path(source: Source) -> bool:
    return isinstance(source, str | os.PathLike)


def describe(source: Source) -> str:
    if not is_path(source):
        return f"the {type(source).__name__}"
    return "stdin" if source == "-" else str(source)


def is_saved_dataset(source: Source) -> bool:
    return is_path(source) and any((Path(source) / file).is_file() for file in SAVED_DATASET_FILES)


def _from_arrow(rows: pa.Table | pa.RecordBatch, schema: pa.Schema) -> pd.DataFrame:
    """A ClassLabel's numbers become its names, in their order; its -1 becomes missing."""
    table = rows.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    for column, feature in features.items():
        if not isinstance(feature, dict) or column not in table:
            continue
        if classes := feature.get("names"):
            table[column] = pd.Categorical.from_codes(table[column].fillna(-1).astype(int), classes, ordered=True)
        elif isinstance(feature.get("feature"), dict) and (classes := feature["feature"].get("names")):
            table[column] = [[classes[at] for at in cell or []] for cell in rows[column].to_pylist()]
    return table.drop(columns="__index_level_0__", errors="ignore")


def _parquet(stream: IO[bytes]) -> Iterator[pd.DataFrame]:
    file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    size = sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))
    rows = min(grid.CHUNK_ROWS, 1 + grid.CHUNK_CHARACTERS * file.metadata.num_rows // max(size, 1))
    return (_from_arrow(batch, file.schema_arrow) for batch in file.iter_batches(rows))


def _sheet(stream: IO[bytes], name: str, known: frozenset[str]) -> Iterator[pd.DataFrame]:
    book = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(stream.read()))
    cells = ((title, book.get_sheet_by_name(title, load_merged_cells=False).to_python()) for title in book.sheet_names)
    sheets = {title: rows for title, rows in cells if rows}
    if not sheets:
        return iter([])
    headed = [
        title
        for title, rows in sheets.items()
        if any(grid.names_a_column(row, known) for row in rows[: grid.TITLE_ROWS])
    ]
    title = (headed or list(sheets))[0]
    if len(sheets) > 1:
        log.info(f"{name}: read the sheet {title!r}, and not {listing(other for other in sheets if other != title)}")
    # A sheet stores every number as a float.
    whole = (
        [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row] for row in sheets[title]
    )
    return grid.tables(enumerate(whole, 1), name, known, object)


def _records(rows: list[Any], name: str) -> pd.DataFrame:
    """Dicts, (text, label) rows, or bare texts."""
    if all(isinstance(row, Mapping) for row in rows):
        return pd.DataFrame(rows, dtype=object)
    if not any(isinstance(row, Mapping | list | tuple) for row in rows):
        return pd.DataFrame({"text": rows}, dtype=object)
    if all(isinstance(row, list | tuple) and len(row) == len(rows[0]) in (2, 3) for row in rows):
        return pd.DataFrame(rows, columns=["text", *["pair"][: len(rows[0]) - 2], "label"], dtype=object)
    raise SCLError(f"The rows of {name} must be all objects, all texts, or all (text, label) pairs.")


def _is_list_of_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _from_python(content: Any, name: str) -> pd.DataFrame:
    if isinstance(content, pd.DataFrame):
        if not content.columns.is_unique:
            raise SCLError(f"{name} has two columns of one name: {listing(content.columns)}. Rename one.")
        return content.rename(columns=str)
    if isinstance(content, Mapping):
        lists = {key: value for key, value in content.items() if pd.api.types.is_list_like(value)}
        tables = list(filter(_is_list_of_rows, lists.values()))
        if len(tables) == 1:
            return _records(tables[0], name)
        if tables or len(lists) < len(content) or len({len(value) for value in lists.values()}) > 1:
            raise SCLError(f"{name} must be a list of rows, or columns of one length. Its keys: {listing(content)}.")
        return pd.DataFrame(
            {key: list(value.values() if isinstance(value, Mapping) else value) for key, value in lists.items()},
            dtype=object,
        )
    if not pd.api.types.is_list_like(content):
        raise SCLError(f"Cannot read rows from {name}. Give a path, a DataFrame, a Dataset or a list.")
    return _records(content.tolist() if hasattr(content, "tolist") else list(content), name)


def _parse_json(text: str, name: str, line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise SCLError(
            f"{name}, line {line + error.lineno - 1}: not valid JSON ({error.msg}). Is it cut off?"
        ) from None


def _starts_with_record(sample: str) -> bool:
    """Whether the first line is a whole row by itself, as in JSONL."""
    line, _, rest = sample.strip().partition("\n")
    try:
        first = json.loads(line)
    except json.JSONDecodeError:
        return False
    values = list(first.values()) if isinstance(first, dict) else []
    return any(isinstance(value, str) for value in values) and (bool(rest) or not any(map(_is_list_of_rows, values)))


def _text(
    stream: IO[bytes], suffix: str, name: str, encoding: str | None, known: frozenset[str]
) -> Iterator[pd.DataFrame]:
    sample, text = decoded(stream, encoding)
    sample, lines = sample.removeprefix("\ufeff"), chain([text.readline().removeprefix("\ufeff")], text)
    # After a quote mark, a fence may be part of a text.
    if suffix not in (".txt", "") and re.search(r"(^\s*|[\r\n])```\w*[\r\n]", sample.partition('"')[0]):
        raise SCLError(f"{name} is wrapped in a Markdown code fence. Delete the ``` lines at its top and bottom.")
    if suffix in (".jsonl", ".ndjson") and re.match(r"\s*\[\s*\{", sample):
        suffix = ".json"  # a list of rows under the other format's name
    if suffix in (".jsonl", ".ndjson") or _starts_with_record(sample):
        records = (
            (_parse_json(line.rstrip(), name, at), len(line)) for at, line in enumerate(lines, 1) if line.strip()
        )
        return (_records(chunk, name) for chunk in grid.chunked(records))
    if suffix == ".json":
        return iter([_from_python(_parse_json("".join(lines), name), name)] if sample.strip() else [])
    dialect, has_header = grid.pick_dialect(sample, known)
    if suffix in (".txt", "") and not (has_header and grid.is_table(sample, dialect, known)):
        texts = ((line.rstrip("\r\n"), len(line)) for line in lines)
        return (pd.DataFrame({"text": chunk}, dtype="str") for chunk in grid.chunked(texts))
    return grid.tables(grid.delimited_rows(lines, dialect, name), name, known, "str")


def _class_folders(folder: Path, encoding: str | None) -> Iterator[pd.DataFrame]:
    def documents() -> Iterator[tuple[dict[str, str], int]]:
        for path in sorted(folder.glob("*/**/*")):
            parts = path.relative_to(folder).parts
            if path.is_file() and not any(
                part.startswith((".", "__MACOSX")) or part in ("Thumbs.db", "desktop.ini") for part in parts
            ):
                with _reading(str(path)), opened(path) as (stream, _):
                    text = decoded(stream, encoding)[1].read().strip()
                yield {"file": "/".join(parts), "text": text, "label": parts[0]}, len(text)

    return (pd.DataFrame(chunk, dtype="str") for chunk in grid.chunked(documents()))


def _chunks(source: Source, name: str, encoding: str | None, known: frozenset[str]) -> Iterator[pd.DataFrame]:
    if is_saved_dataset(source):
        from datasets import load_from_disk

        source = load_from_disk(str(source))
    if type(source).__name__ == "DatasetDict":
        raise SCLError(f"{name} has the splits {listing(source)}. Give one of them, or use --dataset.")
    if hasattr(source, "with_format"):
        for batch in source.with_format("arrow").iter(grid.CHUNK_ROWS):
            yield _from_arrow(batch, source.features.arrow_schema if source.features else batch.schema)
    elif not is_path(source):
        yield _from_python(source, name)
    elif Path(source).is_dir():
        yield from _class_folders(Path(source), encoding)
    else:
        with opened(source) as (stream, suffix):
            if suffix in (".parquet", ".pq"):
                yield from _parquet(stream)
            elif suffix in SHEETS:
                yield from _sheet(stream, name, known)
            else:
                yield from _text(stream, suffix, name, encoding, known)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise SCLError(f"Cannot read {name} as text: {error}. Name its encoding, such as --encoding cp1252.") from error
    except DAMAGE as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        is_sentence = isinstance(error, OSError) and " " in name and not Path(name).suffix[1:].isalnum()
        hint = " From Python, give texts in a list." if is_sentence else ""
        raise SCLError(f"Cannot read {name}: {cause}. Check the path, and that the file is whole.{hint}") from error


def read_chunks(source: Source, encoding: str | None = None, expected: Iterable[str] = ()) -> Iterator[pd.DataFrame]:
    """`expected` are column names that the user gave: they help to find the header."""
    name = describe(source)
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise SCLError(f"There is no encoding {encoding!r}. Common ones are utf-8, utf-16, cp1252 and gbk.") from None
    with _reading(name):
        for table in _chunks(source, name, encoding, names.KNOWN | {names.plain(column) for column in expected}):
            table.attrs = {"name": name}
            yield table


def read_table(source: Source, encoding: str | None = None, expected: Iterable[str] = ()) -> pd.DataFrame:
    chunks = list(read_chunks(source, encoding, expected))
    if not sum(map(len, chunks)):
        layout = " A folder needs one subfolder for each class." if is_path(source) and Path(source).is_dir() else ""
        raise SCLError(f"There are no rows in {describe(source)}. Check that it is the file you meant.{layout}")
    return pd.concat(chunks, ignore_index=True)
