"""A path, or - for stdin, becomes a stream of bytes and then of text."""

import io
import sys
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import IO

import chardet
from fsspec.compression import compr
from fsspec.utils import infer_compression

from ..errors import SCLError, listing

HEAD_BYTES = 4 * 2**20


@contextmanager
def opened(path: str | Path) -> Iterator[tuple[IO[bytes], str]]:
    """The content, unpacked, and the suffix that says its format."""
    if str(path) == "-":
        yield sys.stdin.buffer, ""
        return
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(open(path, "rb"))
        inner = PurePath(str(path).lower())
        compression = infer_compression(inner.name)
        if compression == "zip":
            archive = stack.enter_context(zipfile.ZipFile(stream))
            members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
            if len(members) != 1:
                raise SCLError(f"{path} holds {len(members)} files ({listing(members)}). Unpack it and name one.")
            stream, inner = stack.enter_context(archive.open(members[0])), PurePath(members[0].lower())
        elif compression:
            stream, inner = stack.enter_context(compr[compression](stream, mode="rb")), PurePath(inner.stem)
        yield stream, inner.suffix


def decoded(stream: IO[bytes], encoding: str | None) -> tuple[str, IO[str]]:
    """A sample from the start, and the whole text."""
    buffered = io.BufferedReader(stream, HEAD_BYTES)  # type: ignore[type-var]
    head = buffered.peek()  # a pipe cannot seek
    encoding = (
        encoding or chardet.detect(head, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=HEAD_BYTES)["encoding"]
    )
    if encoding == "ascii":  # so far, at least
        encoding = "utf-8"
    if encoding is None:
        raise UnicodeError("it is not text")
    text = io.TextIOWrapper(buffered, encoding, newline="")
    return head[: HEAD_BYTES // 4].decode(encoding, errors="ignore"), text
