"""Presets for public data sets, and the splits that each kind of source brings."""

from dataclasses import dataclass, field
from pathlib import Path

from ..errors import SCLError, first_line, listing, suggestion
from ..network import hub_has
from ..options import DataOptions, Source, flag
from .columns import Columns
from .reader import is_saved_dataset

DEMO = Path(__file__).with_name("demo.csv")
SPLIT_NAMES = {
    "train": ["train"],
    "validation": ["validation", "validation_matched", "dev", "valid", "val"],
    "test": ["test"],
}


@dataclass
class Task:
    hub: str | None
    config: str | None = None
    columns: Columns = field(default_factory=Columns)
    metric: str | None = None


def _glue(name: str, text: str, pair: str | None = None, metric: str | None = None) -> Task:
    return Task("nyu-mll/glue", name, Columns([text], pair, label="label"), metric)


TASKS = {
    "demo": Task(None),
    "cola": _glue("cola", "sentence", metric="matthews_correlation"),
    "sst2": _glue("sst2", "sentence"),
    "mrpc": _glue("mrpc", "sentence1", "sentence2", "f1"),
    "qqp": _glue("qqp", "question1", "question2", "f1"),
    "mnli": _glue("mnli", "premise", "hypothesis"),
    "qnli": _glue("qnli", "question", "sentence"),
    "rte": _glue("rte", "sentence1", "sentence2"),
    "wnli": _glue("wnli", "sentence1", "sentence2"),
    "stsb": _glue("stsb", "sentence1", "sentence2"),
    "sst2_sentences": Task("SetFit/sst2", columns=Columns(label="label_text")),
    "sst5": Task("SetFit/sst5", columns=Columns(label="label_text")),
    "cr": Task("SetFit/CR", columns=Columns(label="label_text")),
    "trec": Task("CogComp/trec", columns=Columns(label="coarse_label")),
    "ag_news": Task("fancyzhx/ag_news"),
    "banking77": Task("PolyAI/banking77"),
    "clinc150": Task("clinc/clinc_oos", "plus"),
    "emotion": Task("dair-ai/emotion"),
    "go_emotions": Task("google-research-datasets/go_emotions", "simplified"),
    "waimai_10k": Task(None),
    "bbc_news": Task(None, columns=Columns(label="label_text")),
    "wiki_sentences": Task(None),
    "nli_triplets": Task("sentence-transformers/all-nli", "triplet"),
}


def task_of(options: DataOptions) -> Task:
    if options.task is None:
        return Task(None)
    if options.task.lower() not in TASKS:
        hint = suggestion(options.task.lower(), TASKS)
        raise SCLError(
            f"There is no task {options.task!r}.{hint} The tasks: {', '.join(TASKS)}. For a file, use --train."
        )
    return TASKS[options.task.lower()]


def _from_hub(name: str, config: str | None) -> Source:
    import datasets

    download = datasets.DownloadConfig(local_files_only=not Path(name).is_dir() and not hub_has(name, "dataset"))
    try:
        try:
            return datasets.load_dataset(name, config, download_config=download)
        except RuntimeError as error:
            if "scripts are no longer supported" not in str(error):
                raise
            return datasets.load_dataset(name, data_dir=config, revision="refs/convert/parquet")
    except Exception as error:  # datasets raises FileNotFoundError, ValueError and its client's own types
        raise SCLError(
            f"Cannot load the data set {name!r}: {first_line(error)} See --dataset and --dataset-config."
        ) from error


def _by_split(content: Source, name: str) -> dict[str, Source]:
    if not isinstance(content, dict):
        return {"train": content}
    if "train" not in content:
        raise SCLError(f"{name} has no train split, only {listing(content)}. Save one as a file, and use --train.")
    found = {split: [key for key in spellings if key in content] for split, spellings in SPLIT_NAMES.items()}
    return {split: content[keys[0]] for split, keys in found.items() if keys}


def _own_splits(options: DataOptions) -> dict[str, Source]:
    if options.task is not None:
        name, task = options.task.lower(), task_of(options)
        if name == "demo":
            return {"train": DEMO}
        if options.data_dir:
            files = {split: Path(options.data_dir, name, f"{split}.parquet") for split in SPLIT_NAMES}
            return {split: file for split, file in files.items() if split == "train" or file.exists()}
        if task.hub is None:
            raise SCLError(
                f"The task {name} has no copy on the Hub. Give --data-dir DIR, with DIR/{name}/train.parquet."
            )
        return _by_split(_from_hub(task.hub, task.config), task.hub)
    source = options.train if options.dataset is None else options.dataset
    if is_saved_dataset(source):
        from datasets import load_from_disk

        return _by_split(load_from_disk(source), source)
    if options.dataset is not None:
        return _by_split(_from_hub(options.dataset, options.dataset_config), options.dataset)
    return _by_split(source, "The DatasetDict") if type(source).__name__ == "DatasetDict" else {"train": source}


def sources(options: DataOptions) -> dict[str, Source]:
    """Where each split comes from. --validation and --test take the place of a data set's own."""
    given = [flag(name) for name in ("task", "dataset", "train") if getattr(options, name) is not None]
    if len(given) != 1:
        problem = f"{' and '.join(given)} each name the data" if given else "There is no data to train on"
        raise SCLError(f"{problem}. Give one of --train FILE, --task NAME and --dataset ID, or try --task demo.")
    for name, owner in [("data_dir", "task"), ("dataset_config", "dataset")]:
        if getattr(options, name) and not getattr(options, owner):
            raise SCLError(f"{flag(name)} has an effect only with {flag(owner)}. Leave it out.")
    extra = {"validation": options.validation, "test": options.test}
    return _own_splits(options) | {split: source for split, source in extra.items() if source is not None}
