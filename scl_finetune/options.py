"""Every option once: its type, default and help. The command, YAML files, the estimator and the docs derive from it."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from .errors import SCLError

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

Source = Any  # a path, a DataFrame, a Dataset, a dict of lists or a list of rows
Pooling = Literal["cls", "mean"]
Reduction = Literal["mean", "sum"]
Distance = Literal["cosine", "euclidean"]
Mining = Literal["batch-hard", "semi-hard", "all", "given"]

BOUNDS: dict[str, Callable[[float], bool]] = {
    "from 0 to 1": lambda value: 0 <= value <= 1,
    "above 0 and below 1": lambda value: 0 < value < 1,
    "above 0": lambda value: 0 < value < float("inf"),
    "0 or more": lambda value: 0 <= value < float("inf"),
    "from 0 to 4294967295": lambda value: 0 <= value < 2**32,
}


def option(default: Any, help: str, bound: str | None = None, *, auto: bool = False, **more: Any) -> Any:
    """`auto`: the command's recipe picks it. `needs=(name, values, default)`: it applies only beside those values."""
    return field(default=default, metadata={"help": help, "bound": bound, "auto": auto, **more})


def flag(name: str) -> str:
    return "--" + name.removeprefix("scl_").replace("_", "-")


def _triplet(default: object) -> tuple[str, list[str], object]:
    return "loss", ["triplet"], default


@dataclass
class DataOptions:
    """data"""

    task: str | None = option(None, "a preset such as sst2 or banking77; demo needs no download")
    data_dir: str | None = option(None, "read the task from DIR/TASK/{train,validation,test}.parquet, not the Hub")
    dataset: str | None = option(None, "a data set on the Hub, or a saved datasets folder")
    dataset_config: str | None = option(None, "the data set's configuration")
    train: Source = option(None, "a CSV, TSV, JSON, JSONL, Parquet, Excel or text file, or a folder per class")
    validation: Source = option(None, "rows that pick the checkpoint and calibrate it (default: split from train)")
    test: Source = option(None, "rows that are only scored")
    text_column: list[str] | None = option(None, "the text; several are joined (default: inferred)")
    pair_column: str | None = option(None, "the second text of a pair")
    negative_column: str | None = option(None, "the hard negative of a triplet, with --mode simcse")
    label_column: str | None = option(None, "the label (default: inferred)")
    group_column: str | None = option(None, "rows that share this value stay on one side of a split")
    multi_label: bool = option(False, "a label cell lists several labels, divided by , ; or |")
    exact_labels: bool = option(False, "keep labels apart that differ only in letter case or outer spaces")
    label_descriptions: Source = option(None, "a YAML, JSON or two-column file from label to description")
    label_examples: bool = option(True, "train on label names and descriptions too, where they fit the rows", auto=True)
    shots: int | None = option(None, "train on a seeded sample of this many rows a class", "above 0")
    validation_share: float | None = option(None, "the share of train to hold out (default: by size)", "from 0 to 1")
    encoding: str | None = option(None, "the encoding of text files (default: detected)")


@dataclass
class ModelOptions:
    """model"""

    model: str = option(DEFAULT_MODEL, "a model on the Hub, or a folder")
    head: Literal["centres", "random"] = option("random", "how the classification head starts", auto=True)
    max_length: int | None = option(None, "longer texts are cut to this many tokens", "above 0", auto=True)
    crop: int | None = option(
        None, "train on this many tokens of each text; the model still reads more", "above 0", auto=True
    )
    freeze_embeddings: bool = option(False, "leave the word embeddings as they are", auto=True)
    dropout: bool = option(True, "train with the model's dropout", auto=True)
    lora: bool = option(False, "train LoRA adapters, merged on saving")
    lora_rank: int | None = option(None, "the adapters' rank", "above 0", needs=("lora", [True], 16))
    device: Literal["auto", "cpu", "cuda", "mps"] = option("auto", "where to compute")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option("auto", "auto is bf16 or fp16 on a GPU, else fp32")
    trust_remote_code: bool = option(False, "run code that comes with the model")


@dataclass
class Objective:
    """objective"""

    scl_lambda: float = option(0.9, "λ in (1−λ)·CE + λ·SCL", "from 0 to 1", auto=True)
    temperature: float = option(0.3, "τ, which divides the similarities", "above 0", auto=True)
    loss: Literal["supcon", "supcon-in", "infonce", "triplet"] = option("supcon", "the contrastive term")
    reduction: Reduction = option("mean", "over anchors; sum is the form that Gunel et al. print", auto=True)
    margin: float | None = option(None, "the triplet margin", "0 or more", needs=_triplet(0.2))
    distance: Distance | None = option(None, "the triplet distance", needs=_triplet("cosine"))
    mining: Mining | None = option(None, "which triplets count", needs=_triplet("batch-hard"))
    pooling: Pooling = option("cls", "the embedding: [CLS] (a decoder's last token) or the tokens' mean", auto=True)
    mode: Literal["supervised", "simcse"] = option("supervised", "simcse trains an encoder with no class labels")
    views: int | None = option(None, "views of each text (default: 2 with --augment or simcse, else 1)", "above 0")
    augment: str | Callable[[str], str] | None = option(
        None, "how views differ: dropout, delete, repeat, mask, or MODULE:FUNCTION from text to text"
    )
    projection: bool | None = option(None, "a projection head, used in training only", auto=True)
    negatives: Literal["batch", "bank", "moco"] = option("batch", "the batch alone, a memory bank or a MoCo queue")
    queue_size: int | None = option(None, "keys kept", "above 0", needs=("negatives", ["bank", "moco"], 1024))
    queue_sample: int | None = option(
        None, "draw this many of the kept keys each step", "above 0", needs=("negatives", ["bank", "moco"], None)
    )
    momentum: float | None = option(None, "of the key encoder", "from 0 to 1", needs=("negatives", ["moco"], 0.99))
    class_weights: Literal["none", "rare", "balanced"] = option(
        "none", "weights in CE; rare lifts only classes under a fifth of the mean size", auto=True
    )
    sampler: Literal["auto", "class-aware", "random"] = option(
        "auto", "auto is class-aware when random batches would lack positives", auto=True
    )
    head_learning_rate: float | None = option(None, "the last linear layer's own learning rate", "0 or more", auto=True)
    embedding_learning_rate: float | None = option(
        None, "the word embeddings' own learning rate", "0 or more", auto=True
    )
    decay_to_start: float = option(
        0.0, "weight decay towards the encoder's starting weights, apart from word embeddings", "0 or more", auto=True
    )
    shared_gradient: float = option(
        1.0, "a factor on the part of the encoder's gradients that moves all tokens alike", "0 or more", auto=True
    )
    chunk_size: int | None = option(None, "the gradient cache: texts encoded at a time", "above 0", auto=True)
    packing: bool = option(True, "skip padding, for the model families where that is proven")
    cuda_graphs: bool = option(True, "on one GPU, replay small packed steps in place of launching each kernel")


@dataclass
class ScheduleOptions:
    """schedule"""

    recipe: Literal["auto", "paper"] = option("auto", "what picks the options marked auto; paper is Gunel et al.")
    epochs: float | None = option(None, "passes over the training rows", "above 0", auto=True)
    max_steps: int | None = option(None, "optimiser steps, in place of --epochs", "above 0", auto=True)
    batch_size: int = option(32, "rows a step, for each process", "above 0", auto=True)
    learning_rate: float = option(2e-5, "the peak learning rate", "above 0", auto=True)
    seed: int = option(0, "for samples, splits, batches and weights", "from 0 to 4294967295")


@dataclass
class RunOptions:
    """run"""

    output_dir: str | None = option(None, "the run folder (default: a new one under runs/)")
    overwrite: bool = option(False, "replace the run in the output folder, once the new one is whole")
    resume: bool = option(False, "carry on from the output folder's last complete checkpoint")
    save_steps: int | None = option(None, "keep a checkpoint every N steps (default: every five minutes)", "above 0")
    config: str | None = option(None, "a YAML file of options, such as a run.yaml; flags win over it")
    set: dict[str, Any] | None = option(None, "any TrainingArguments field, as key=value")
    metric: list[str] | None = option(None, "more scores, by their name or path in the evaluate library")
    best_metric: str | None = option(None, "the validation score that picks the checkpoint, or last", auto=True)
    report: bool = option(True, "write report.html")
    push_to_hub: str | None = option(None, "upload the model to this repository")
    public: bool = option(False, "let that repository be public")


GROUPS = [DataOptions, ModelOptions, Objective, ScheduleOptions, RunOptions]


@dataclass
class Options(RunOptions, ScheduleOptions, Objective, ModelOptions, DataOptions):
    """All options of a training run."""


def check_bound(name: str, value: float | None, bound: str | None) -> None:
    if value is not None and bound and not BOUNDS[bound](value):
        raise SCLError(f"{flag(name)} must be {bound}, not {value}.")


def complete(options: Objective) -> None:
    """Refuse values out of range and combinations with no meaning; fill in the defaults that depend on others."""
    for spec in fields(options):
        value = getattr(options, spec.name)
        check_bound(spec.name, value, spec.metadata["bound"])
        if "needs" in spec.metadata:
            switch, settings, default = spec.metadata["needs"]
            if getattr(options, switch) in settings:
                setattr(options, spec.name, default if value is None else value)
            elif value is not None:
                wanted = " or ".join(f"{flag(switch)} {setting}".removesuffix(" True") for setting in settings)
                raise SCLError(f"{flag(spec.name)} has an effect only with {wanted}. Add that, or leave it out.")
    if options.mining == "given" and (options.mode != "simcse" or options.negatives != "batch"):
        raise SCLError("--mining given uses each row's own negative: it needs --mode simcse and --negatives batch.")
    if options.augment and options.views == 1:
        raise SCLError("--augment changes the second and later views, so it needs --views 2 or more.")
    if options.mode == "simcse" and options.class_weights != "none":
        raise SCLError("--mode simcse has no classes to weigh. Leave out --class-weights.")
    if options.mode == "simcse" and options.scl_lambda == 0:
        raise SCLError("--mode simcse has only the contrastive term, so --lambda 0 would train nothing. Leave it out.")
    if options.projection is None:
        options.projection = options.mode == "simcse"
