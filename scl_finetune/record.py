"""The run folder: claimed before training, and filled only when the result is whole."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from .config import FORMAT_VERSION, overlay, read_config, typed
from .data.reader import is_path
from .errors import SCLError
from .manifest import model_files
from .options import Options, flag
from .storage import flush, remove, write_text, writing

SETTINGS, PENDING, METRICS, REPORT = "run.yaml", "unfinished.yaml", "metrics.json", "report.html"
EXPORTS = ("onnx", "onnx-int8")
DRAFT = ".draft"
# These say what to do with a run, not what it is.
UNRECORDED = ("output_dir", "overwrite", "resume", "config", "push_to_hub", "public")
DATA = ("train", "validation", "test", "label_descriptions", "dataset", "data_dir")
# A resumed run may differ in these. The data is compared by its content.
FREE_ON_RESUME = (*DATA, "task", "dataset_config", "encoding", "save_steps", "report", "device", "data_fingerprint")


def function_name(function: Any) -> str:
    return f"{function.__module__}:{getattr(function, '__qualname__', type(function).__name__)}"


def settings_of(options: dict[str, Any]) -> dict[str, Any]:
    """Options as YAML can hold them. Paths are absolute, so that the file works from anywhere."""
    settings = {}
    for name, value in options.items():
        if name in (*DATA, "model") and is_path(value) and os.path.exists(value):
            value = os.path.abspath(value)
        elif name in DATA and not is_path(value) and name != "label_descriptions":
            value = None
        if value is not None and name not in UNRECORDED:
            settings["lambda" if name == "scl_lambda" else name] = function_name(value) if callable(value) else value
    return settings


# A record lacks the options that are newer than it. They had these values, whatever the recipe would pick.
DEFAULTS = settings_of(vars(Options()))


def to_yaml(settings: dict[str, Any]) -> str:
    plain = json.loads(json.dumps(settings, default=str))
    return yaml.safe_dump({"format_version": FORMAT_VERSION, **plain}, sort_keys=False, allow_unicode=True)


def checkpoints(folder: str | Path) -> list[Path]:
    found = [path for path in Path(folder).glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit()]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def new_folder(name: str) -> Path:
    with writing("runs"):
        Path("runs").mkdir(exist_ok=True)
        for number in count(1):
            with suppress(FileExistsError):
                (folder := Path("runs", f"{name}-{number}")).mkdir()
                break
    return folder


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    @property
    def is_unfinished(self) -> bool:
        return (self.path / PENDING).is_file()

    @property
    def is_finished(self) -> bool:
        return (self.path / METRICS).is_file() and (self.path / SETTINGS).is_file() and not self.is_unfinished

    @property
    def _record(self) -> Path:
        return self.path / (PENDING if self.is_unfinished else SETTINGS)

    def check(self, overwrite: bool, resume: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise SCLError(f"{self.path} is a file. Choose another --output-dir.")
        if overwrite or (resume and self._record.is_file()):
            return
        if self.is_unfinished:
            raise SCLError(
                f"{self.path} holds an unfinished run. Add --resume to carry on, or --overwrite to start again."
            )
        with writing(self.path):
            occupied = self.path.exists() and any(not path.name.startswith(".writing-") for path in self.path.iterdir())
        if occupied:
            content = "a finished run" if self.is_finished else "other files"
            raise SCLError(f"{self.path} holds {content}. Choose another --output-dir, or add --overwrite.")

    def recorded_options(self, given: dict[str, Any]) -> dict[str, Any]:
        """For a resume: what the run was started with, under what is given now."""
        if not self._record.is_file():
            return given
        return overlay(typed(DEFAULTS) | read_config(self._record), given)

    def check_same(self, options: Options, fingerprint: str) -> None:
        if not self._record.is_file():
            return
        way_out = "Resume with the same, or start again with --overwrite in place of --resume."
        old = DEFAULTS | yaml.safe_load(self._record.read_bytes())
        now = yaml.safe_load(to_yaml(settings_of(vars(options))))
        names = [name for name in old | now if name not in FREE_ON_RESUME and old.get(name) != now.get(name)]
        if names:
            changes = "; ".join(f"{flag(name)} was {old.get(name)}, now {now.get(name)}" for name in names)
            raise SCLError(f"{self.path} was started with other settings: {changes}. {way_out}")
        if old.get("data_fingerprint") != fingerprint:
            raise SCLError(f"{self.path} was started with other data: the texts or labels have changed. {way_out}")

    def claim(self, options: Options, fingerprint: str) -> None:
        with writing(self.path):
            if not options.resume:
                self._remove_checkpoints()
            write_text(self.path / PENDING, to_yaml(settings_of(vars(options)) | {"data_fingerprint": fingerprint}))

    def _remove_checkpoints(self) -> None:
        for checkpoint in checkpoints(self.path):
            remove(checkpoint / "trainer_state.json")  # first, so that no half-removed one counts as complete
            remove(checkpoint)

    @contextmanager
    def filling(self, keep_checkpoints: bool) -> Iterator[Path]:
        """Gives a draft folder. An earlier run stays until the draft is whole, and files of others always stay."""
        draft = self.path / DRAFT
        with writing(self.path):
            remove(draft)
            draft.mkdir(parents=True)
            try:
                yield draft
                flush(draft)
                exports = [self.path / name for name in EXPORTS if (self.path / name / "scl.json").exists()]
                for old in [self.path / METRICS, self.path / REPORT, *model_files(self.path), *exports]:
                    remove(old)
                for new in sorted(draft.rglob("*"), key=lambda path: path.name in ("config.json", METRICS)):
                    if new.is_file():
                        target = self.path / new.relative_to(draft)
                        target.parent.mkdir(exist_ok=True)
                        new.replace(target)
            finally:
                remove(draft)
            remove(self.path / PENDING)
            if not keep_checkpoints:
                self._remove_checkpoints()

    def metrics(self) -> dict[str, Any]:
        return json.loads((self.path / METRICS).read_bytes())
