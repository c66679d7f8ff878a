"""Writing to disk so that a file is whole or absent, and a failure has a clear message."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from .errors import SCLError, first_line

# torch.save and tokenizers report a failed write in exceptions that have no type of their own.
_WRITE_FAILURES = ("file write failed", "unexpected pos", "cannot be opened", "open file failed", "os error")


@contextmanager
def writing(place: str | Path) -> Iterator[None]:
    try:
        yield
    except (SCLError, BrokenPipeError):
        raise
    except Exception as error:
        if isinstance(error, OSError | SafetensorError) or any(sign in str(error) for sign in _WRITE_FAILURES):
            cause = getattr(error, "strerror", None) or first_line(error)
            raise SCLError(f"Cannot write {place}: {cause}. Free some space, or choose a writable folder.") from error
        raise


def flush(path: Path) -> None:
    """Wait until a file, or each file in a folder, is on the disk: a pre-empted machine loses its caches."""
    for file in [path, *path.rglob("*")]:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Gives a temporary path for a file or a folder, which takes `path`'s place if the block ends well."""
    with writing(path):
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as folder:
            draft = Path(folder) / path.name
            yield draft
            flush(draft)
            if draft.is_dir():
                remove(path)
            draft.replace(path)


def write_text(path: Path, text: str) -> None:
    with whole(path) as draft:
        draft.write_text(text, encoding="utf-8")
