"""Runs of an experiment, each recorded when it ends, so that an interrupted experiment carries on."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..config import FIELDS
from ..data.corpus import Corpus, load_corpus
from ..errors import SCLError, listing, log, only_warnings
from ..fitting import fit
from ..model.devices import process_count
from ..options import flag
from ..record import settings_of
from ..storage import write_text
from ..training.job import settled

# With few labels and nothing to score on, each seed holds out this share.
HELD_OUT_SHARE = 0.25


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:12]


def refuse_run_options(given: dict[str, Any], command: str, *more: str) -> None:
    names = ("resume", "push_to_hub", "public", "save_steps", *more)
    if unused := [flag(name) for name in names if given.get(name, False) is not False]:
        raise SCLError(f"{unused[0]} has no effect in `{command}`. Leave it out.")
    if process_count() > 1:
        raise SCLError(f"`{command}` runs in one process. Start it without torchrun.")


def scorable_corpus(given: dict[str, Any], splits: tuple[str, ...]) -> Corpus:
    """With one of `splits` to score on, and no other scored split but validation."""
    corpus = load_corpus(settled(given))
    if not any(split in corpus.splits for split in splits) and corpus.classes:
        corpus = load_corpus(settled(given | {"validation_share": HELD_OUT_SHARE}))
    if not any(split in corpus.splits for split in splits):
        raise SCLError("There are no held-out rows to score on. Give --validation FILE.")
    corpus.splits = {name: split for name, split in corpus.splits.items() if name in ("train", "validation", *splits)}
    return corpus


def default_score(corpus: Corpus) -> str:
    return "spearman" if corpus.classes is None else "macro_f1" if corpus.classes.multi_label else "accuracy"


class Result(NamedTuple):
    score: float
    chosen: dict[str, Any]  # the options that the recipe filled in


@dataclass
class Ledger:
    folder: Path

    @classmethod
    def open(cls, command: str, given: dict[str, Any], design: Any) -> "Ledger":
        """The default folder is named by the experiment, so that the same command finds it again."""
        refuse_run_options(given, command)
        default = Path("runs", f"{command}-{_digest([settings_of(given), design])[:6]}")
        folder, overwrite = Path(given.pop("output_dir", default)), given.pop("overwrite", False)
        if (
            folder.exists()
            and not overwrite
            and not (folder / "results").is_dir()
            and (folder.is_file() or any(folder.iterdir()))
        ):
            raise SCLError(f"{folder} holds other files. Choose another --output-dir, or add --overwrite.")
        return cls(folder)

    def run(self, corpus: Corpus, given: dict[str, Any], split: str, name: str, title: str) -> Result:
        """A run is known by its options, its rows and its model's files, so a changed file is never served stale."""
        settings = settings_of(given)
        files = [Path(str(settings.get(option))) for option in ("model", "label_descriptions") if option in settings]
        stamps = [path.stat().st_mtime_ns for file in files for path in [file, *file.glob("*")] if path.is_file()]
        path = self.folder / "results" / f"{_digest([settings, corpus.fingerprint(), stamps])}.json"
        done = path.exists()
        if not done:
            with only_warnings():
                _, metrics, options = fit(corpus, given)
            auto = {key: value for key, value in vars(options).items() if FIELDS[key].metadata["auto"]}
            chosen = settings_of({key: value for key, value in auto.items() if key not in given})
            record = {"options": settings, "chosen": chosen, "metrics": metrics}
            write_text(path, json.dumps(record, indent=2, default=str))
        record = json.loads(path.read_bytes())
        scores = record["metrics"][split]
        if name not in scores:
            raise SCLError(f"--score cannot be {name!r}. The scores are {listing(scores)}.")
        log.info(f"{title}: {split} {name} {scores[name]:.4f}" + " (done before)" * done)
        return Result(scores[name], record.get("chosen", {}))
