"""How the package speaks to its user: one kind of error, and notes on stderr."""

import difflib
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


class SCLError(Exception):
    """A refusal. Its message names the cause and the way out."""


class Interrupted(SCLError):
    """A signal stopped the run."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


class _Notes(logging.Handler):
    """Prints to the current stderr, unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # it keeps a note off a progress bar's line

        if not logging.getLogger().handlers:
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


log = logging.getLogger("scl_finetune")
log.setLevel(logging.INFO)
log.addHandler(_Notes())


def listing(values: Iterable[object], most: int = 12) -> str:
    items = list(values)
    shown = ", ".join(repr(item[:40] if isinstance(item, str) else item) for item in items[:most])
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def suggestion(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def require(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise SCLError(f'This needs {module}. In the project\'s folder, run: pip install ".[{extra}]"') from error


@contextmanager
def explaining_memory(way_out: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = ("out of memory", "can't allocate memory", "bad_alloc", "could not create a primitive")
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            raise SCLError(f"Out of memory. {way_out}") from error
        raise


@contextmanager
def only_warnings() -> Iterator[None]:
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(level)
