"""What the benchmarks share: public data as frames, and results that are saved as they come."""

import argparse
import json
import multiprocessing
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import pandas as pd
from datasets import ClassLabel, Dataset

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "bert-base-uncased"
RESULTS = Path(__file__).parent / "results"
MAXRSS_A_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10
ROLES = {
    **dict.fromkeys(["sentence", "sentence1", "question", "premise", "review"], "text"),
    **dict.fromkeys(["sentence2", "hypothesis"], "pair"),
    **dict.fromkeys(["coarse_label", "intent", "labels"], "label"),
}


def arguments(description: str | None, *parts: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="a folder of TASK/{train,validation,test}.parquet")
    parser.add_argument("--results", type=Path, default=RESULTS, help="finished runs here are not redone")
    if parts:
        parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    return parser


def load(data: Path, task: str, split: str) -> pd.DataFrame:
    """Columns text, (pair,) label, with labels as names. A task with no test split answers with validation."""
    path = data / task / f"{split}.parquet"
    rows = Dataset.from_parquet(str(path if path.exists() else path.with_stem("validation")))
    frame = rows.to_pandas()
    for name, feature in rows.features.items():
        if isinstance(feature, ClassLabel):
            frame[name] = frame[name].map(dict(enumerate(feature.names)))
    if "label_text" in frame:
        frame["label"] = frame["label_text"]
    if "question" in frame:
        frame = frame.rename(columns={"sentence": "pair"})
    return frame.rename(columns=ROLES).filter(["text", "pair", "label"])


@cache
def _scratch_root() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def scratch() -> str:
    """A new folder, removed when the process ends."""
    return tempfile.mkdtemp(dir=_scratch_root().name)


def in_fresh_process(function: Callable[..., dict], *args: object) -> dict:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["scl_finetune.run"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def peak_megabytes() -> float:
    import torch

    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MAXRSS_A_MEGABYTE


class Results:
    """A JSONL file with one line for each finished run."""

    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{name}.jsonl"
        self.path.touch()

    def rows(self) -> list[dict]:
        return [json.loads(line) for line in self.path.read_text().splitlines()]

    def measure(self, run: Callable[..., dict], *args: object, **key: object) -> None:
        """Record `run(*args)` under `key`, unless that is done already."""
        if any(key.items() <= row.items() for row in self.rows()):
            return
        figures = {name: round(value, 4) for name, value in run(*args).items()}
        line = json.dumps(key | figures)
        print(line, flush=True)
        with self.path.open("a") as file:
            print(line, file=file)

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows())


def whole_process(*words: object, memory_cap: int = 0) -> dict:
    """The seconds and peak memory of `python WORDS`, start-up included."""
    command = [sys.executable, Path(__file__).with_name("stopwatch.py"), memory_cap, *words]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{words} failed:\n{done.stderr[-3000:]}")
    seconds, peak = map(float, done.stdout.split())
    return {"seconds": seconds, "megabytes": peak / MAXRSS_A_MEGABYTE}


def tiny_model() -> str:
    """One narrow layer with MiniLM's tokenizer, so that the largest inputs time all but the model."""
    import transformers

    folder = scratch()
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder)
    return folder


def made_up(data: Path, rows: int, classes: int = 20, characters: int = 0) -> str:
    """A CSV file of real sentences, numbered to make them distinct, with labels that mean nothing."""
    texts = load(data, "banking77", "train").text.sample(rows, replace=True, random_state=0).reset_index(drop=True)
    table = pd.DataFrame(
        {"text": texts + " " + texts.index.astype(str), "label": "c" + (texts.index % classes).astype(str)}
    )
    if characters:
        table["text"] = [((text + " ") * (characters // len(text)))[:characters] for text in table.text]
    table.to_csv(path := f"{scratch()}/rows.csv", index=False)
    return path
