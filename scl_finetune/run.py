"""options → data → model → train → evaluate → save"""

import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from .config import gather
from .data.corpus import load_corpus
from .data.reader import is_path
from .data.summary import summarise
from .errors import Interrupted, SCLError, explaining_memory, log
from .finish import finish, score
from .fitting import LESS_MEMORY, estimate_sharpness, scorers_of, train_job
from .hub.upload import Repository, facts_of, open_repository, upload
from .inference import Predictor
from .manifest import save_for_sentence_transformers, write_json
from .metrics import Scorer
from .model.devices import process_count
from .model.load import save_pretrained
from .options import Options
from .record import METRICS, PENDING, REPORT, SETTINGS, RunFolder, new_folder
from .training.callbacks import on_signals, stop_at_once
from .training.job import Job, prepare, settled
from .training.loop import arguments, typed_arguments


@dataclass
class Run:
    """A finished run. `figures` are the report's plotly figures, by title."""

    path: Path
    metrics: dict[str, Any]
    options: Options = field(repr=False)
    figures: dict[str, Any] = field(default_factory=dict, repr=False)
    url: str | None = None

    def predictor(self) -> Predictor:
        return Predictor(self.path, self.options.device, trust_remote_code=self.options.trust_remote_code)

    def show(self) -> None:
        """Draw the report's figures in a notebook."""
        for figure in self.figures.values():
            figure.show()


def _announce(job: Job) -> None:
    options = job.options
    summarise(
        job.corpus,
        job.rows.tokens,
        job.tokenizer,
        min(job.manifest.max_length, options.crop or job.manifest.max_length),
    )
    count, unit = (options.max_steps, "step") if options.max_steps else (options.epochs, "epoch")
    length = f"{count:,.9g} {unit}{'s' * (count != 1)}"
    head = f", {options.head} head, λ {options.scl_lambda:g}" if job.corpus.classes else ""
    log.info(
        f"Recipe ({options.recipe})\n  {options.model} on {options.device} in {options.precision}; "
        f"{options.pooling} pooling{head}, {options.loss}, τ {options.temperature:g}\n"
        f"  {length} in batches of {options.batch_size}, at a learning rate of {options.learning_rate:g}"
    )


def _new_folder(options: Options) -> Path:
    source = options.task or options.dataset or options.train
    name = Path(source).name.partition(".")[0] if is_path(source) else ""
    chosen: list[Any] = [new_folder(name.strip("-") or "run") if _is_main(options) else None]
    return (broadcast_object_list(chosen) if process_count() > 1 else chosen)[0]


def _is_main(options: Options) -> bool:
    """Also waits for the other processes."""
    if process_count() == 1:
        return True
    state = PartialState(cpu=options.device == "cpu")
    state.wait_for_everyone()
    return bool(state.is_main_process)


def _save(job: Job, draft: Path, metrics: dict[str, Any]) -> None:
    # An encoder's head was never trained, and must not pass for one that was.
    save_pretrained(job.model if job.corpus.classes else job.model.base_model, job.tokenizer, draft)
    job.manifest.save(draft)
    save_for_sentence_transformers(draft, job.model, job.manifest.pooling, job.manifest.max_length)
    write_json(draft / METRICS, metrics)


@contextmanager
def _telling_how_to_resume(folder: RunFolder, options: Options) -> Iterator[None]:
    try:
        with on_signals(stop_at_once):
            yield
    except Interrupted as stop:
        again = f"scl-finetune --resume --output-dir {shlex.quote(str(folder.path))}"
        if options.push_to_hub:
            again += f" --push-to-hub {options.push_to_hub}" + " --public" * options.public
        if not all(source is None or is_path(source) for source in (options.train, options.validation, options.test)):
            again = f"the same call, with resume=True and output_dir={str(folder.path)!r}"
        raise Interrupted(f"{stop} To carry on, run:\n  {again}", stop.signal_number) from None


def _train_and_save(job: Job, folder: RunFolder, scorers: list[Scorer], is_main: bool) -> Run:
    from .publish.report import Report

    options = job.options
    untrained = Predictor.of(job.model, job.tokenizer, job.manifest)
    report = Report(job.corpus, untrained) if options.report and is_main else None
    validation = job.corpus.splits.get("validation")
    before = {"untrained": score(untrained, validation, [])} if validation and not job.corpus.classes else {}
    outcome = train_job(job, folder.path, scorers, resumable=True)
    sharpness = estimate_sharpness(job, outcome.figures["steps"])
    if not is_main:
        return Run(folder.path, {}, options)
    predictor, scores, decisions = finish(job, scorers, sharpness)
    run = Run(folder.path, scores | before | {"train": outcome.figures}, options)
    keep_checkpoints = bool(options.save_steps or {"save_strategy", "save_total_limit"} & set(options.set or {}))
    with folder.filling(keep_checkpoints) as draft:
        _save(job, draft, run.metrics)
        shutil.copyfile(folder.path / PENDING, draft / SETTINGS)
        if report:
            run.figures = report.write(draft / REPORT, predictor, run.metrics, decisions, outcome.history, options)
    return run


def _push(run: Run, repository: Repository) -> None:
    try:
        run.url = str(upload(run.path, repository, facts_of(run.path)).repo_url)
    except SCLError as error:
        again = f"scl-finetune push {shlex.quote(str(run.path))} {repository.name}" + " --public" * run.options.public
        raise SCLError(f"{error} The run is saved; to push it alone, run:\n  {again}") from error


def finetune(**options: Any) -> Run:
    """Train a model and write its run folder. The keywords are the command's flags, with `scl_lambda` for --lambda."""
    given = gather(options)
    asked = Options(**given)
    folder = RunFolder(asked.output_dir) if asked.output_dir else None
    if asked.resume and (asked.overwrite or not folder):
        raise SCLError("--resume needs the --output-dir of the run to carry on, and no --overwrite.")
    if folder:
        folder.check(asked.overwrite, asked.resume)
        given = folder.recorded_options(given) if asked.resume else given
    asked = settled(given)
    typed_arguments(asked.set)

    with explaining_memory(LESS_MEMORY):
        job = prepare(load_corpus(asked), given)
        scorers, fingerprint, is_main = scorers_of(job), job.corpus.fingerprint(), _is_main(asked)
        arguments(job, Path())
        if folder and asked.resume:
            folder.check_same(job.options, fingerprint)
        repository = open_repository(asked.push_to_hub, asked.public) if asked.push_to_hub and is_main else None
        folder = folder or RunFolder(_new_folder(asked))
        done = asked.resume and folder.is_finished
        if _is_main(asked) and not done:
            _announce(job)
            folder.claim(job.options, fingerprint)
        if done:
            run = Run(folder.path, folder.metrics(), job.options)
        else:
            with _telling_how_to_resume(folder, asked):
                run = _train_and_save(job, folder, scorers, is_main)
    if repository:
        _push(run, repository)
    return run
