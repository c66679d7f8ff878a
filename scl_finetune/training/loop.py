"""A job goes through SCLTrainer."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from transformers import PrinterCallback, TrainingArguments

from ..config import convert
from ..errors import SCLError, first_line, suggestion
from ..metrics import LOWER_IS_BETTER
from ..model.devices import process_count
from ..options import Objective
from ..record import checkpoints
from ..storage import remove
from .arguments import SCLTrainingArguments
from .callbacks import Progress, Saver, on_signals
from .checkpoints import is_complete, last_complete
from .job import Job
from .recipe import for_optimiser
from .rows import as_collated
from .trainer import SCLTrainer

EVALUATIONS = 4
LOG_POINTS = 60


class Outcome(NamedTuple):
    figures: dict[str, Any]  # for metrics.json
    history: list[dict[str, Any]]


class _JobTrainer(SCLTrainer):
    """Evaluates as the saved run will be scored."""

    validate: Callable[[], dict[str, float]]
    control: Any

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        scores = {f"eval_{name}": value for name, value in self.validate().items()}
        self.log(scores)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, scores)
        return scores


def typed_arguments(settings: dict[str, Any] | None) -> dict[str, Any]:
    types = {spec.name: spec.type for spec in fields(TrainingArguments) if spec.init}
    result = {}
    for name, value in (settings or {}).items():
        if name not in types:
            raise SCLError(f"--set: TrainingArguments has no field {name!r}.{suggestion(name, types)}")
        if (
            isinstance(value, str)
            and value.lower() in ("null", "none")
            and "None" in str(types[name])
            and name != "report_to"
        ):
            value = None
        elif isinstance(value, str) and value.startswith(("[", "{")):
            value = yaml.safe_load(value)
        result[name] = convert(f"--set {name}", value, types[name])
    return result


def arguments(job: Job, folder: Path) -> SCLTrainingArguments:
    options, extra = job.options, typed_arguments(job.options.set)
    rows_a_step = options.batch_size * extra.get("gradient_accumulation_steps", 1) * process_count()
    steps = options.max_steps or math.ceil((options.epochs or 1) * math.ceil(len(job.rows) / rows_a_step))
    settings: dict[str, Any] = {spec.name: getattr(options, spec.name) for spec in fields(Objective)} | {
        "pooling": job.manifest.pooling,
        "learning_rate": options.learning_rate,
        "per_device_train_batch_size": options.batch_size,
        "max_steps": options.max_steps or -1,
        "num_train_epochs": options.epochs or 0,
        **for_optimiser(options, steps),
        "seed": options.seed,
        "use_cpu": options.device == "cpu",
        "bf16": options.precision == "bf16",
        "fp16": options.precision == "fp16",
        "logging_steps": max(1, steps // LOG_POINTS),
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "save_total_limit": 2,
        "remove_unused_columns": False,
        "dataloader_pin_memory": options.device == "cuda",
        "ddp_find_unused_parameters": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    if options.best_metric != "last":
        when = extra.get("eval_strategy", "steps")
        every = extra.get("eval_steps", math.ceil(steps / EVALUATIONS))
        settings |= {"eval_strategy": when, "save_strategy": when, "eval_steps": every, "save_steps": every}
        settings |= {"metric_for_best_model": options.best_metric, "load_best_model_at_end": True}
        settings["greater_is_better"] = options.best_metric not in LOWER_IS_BETTER
    try:
        args = SCLTrainingArguments(str(folder), **settings | extra)
    except (ValueError, TypeError) as error:
        raise SCLError(f"--set: {first_line(error)}") from error
    if args.eval_strategy != "no" and "validation" not in job.corpus.splits:
        raise SCLError(
            "There are no validation rows to pick a checkpoint by. Give --validation, or --best-metric last."
        )
    return args


def train(job: Job, args: SCLTrainingArguments, validate: Callable[[], dict[str, float]], resumable: bool) -> Outcome:
    progress, saver = Progress(), Saver(job.options.save_steps)
    validation = job.corpus.splits.get("validation")
    trainer = _JobTrainer(
        job.model, args, as_collated, job.rows, validation, job.tokenizer, callbacks=[progress, *[saver] * resumable]
    )
    trainer.validate = validate
    trainer.remove_callback(PrinterCallback)
    checkpoint = last_complete(str(args.output_dir)) if job.options.resume else None
    trainer.accelerator.wait_for_everyone()
    for broken in checkpoints(str(args.output_dir)) if args.should_save else []:
        if not is_complete(broken):
            remove(broken)
    start = time.perf_counter()
    try:
        with on_signals(saver.note) if resumable else nullcontext():
            trainer.train(checkpoint and str(checkpoint))  # type: ignore[arg-type]
    finally:
        progress.close()
    figures = {
        "rows": len(job.corpus.train),
        "steps": trainer.state.global_step,
        "seconds": round(time.perf_counter() - start, 2),
    }
    if checkpoint:
        figures["resumed_from"] = int(checkpoint.name.removeprefix("checkpoint-"))
    if args.load_best_model_at_end:
        figures["best_step"] = trainer.state.best_global_step
    outcome = Outcome(figures, trainer.state.log_history)
    trainer.__dict__.clear()  # its cycles would keep the optimiser's state alive until the next collection
    return outcome
