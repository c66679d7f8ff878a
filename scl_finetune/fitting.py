"""Training a job, and short training runs whose models stay in memory."""

import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from .data import splits
from .data.corpus import Corpus
from .errors import SCLError, explaining_memory, listing, log, only_warnings
from .finish import finish, score
from .inference import Predictor
from .metrics import Scorer, extra_scorers
from .options import Options
from .training import calibration
from .training.job import Job, prepare
from .training.loop import Outcome, arguments, train

LESS_MEMORY = (
    "Add --chunk-size 8, which keeps the batch and its gradients, or lower --max-length or --batch-size, "
    "or add --set activation_checkpointing=true."
)
# Each trial run that estimates confidence takes this share of the real run's steps, up to a limit.
TRIAL_SHARE, MOST_TRIAL_STEPS = 0.25, 200
ENOUGH_TRIAL_ROWS, MOST_TRIAL_ROWS = 150, 1000


class Fitted(NamedTuple):
    predictor: Predictor
    metrics: dict[str, Any]
    options: Options  # as the recipe settled them


def scorers_of(job: Job) -> list[Scorer]:
    """Loaded and tried before training, with the score that is to pick the checkpoint."""
    classes, best = job.corpus.classes, job.options.best_metric
    scorers = extra_scorers(job.options.metric, len(classes), classes.multi_label) if classes else []
    if best != "last" and (validation := job.corpus.splits.get("validation")):
        trial = validation.take(validation.labels.argsort(0)[[0, -1]] if not classes else [0])  # type: ignore[arg-type]
        known = score(Predictor.of(job.model, job.tokenizer, job.manifest), trial, scorers)
        if best not in known:
            raise SCLError(f"--best-metric cannot be {best!r}. The scores are {listing(known)}; or give last.")
    return scorers


def train_job(job: Job, folder: Path, scorers: list[Scorer], resumable: bool) -> Outcome:
    def validate() -> dict[str, float]:
        predictor = Predictor.of(job.model, job.tokenizer, job.manifest, job.options.precision)
        return score(predictor, job.corpus.splits["validation"], scorers)

    return train(job, arguments(job, folder), validate, resumable)


def fit(corpus: Corpus, given: dict[str, Any], sharpness: float | None = None) -> Fitted:
    """Train and score, and keep nothing on disk."""
    with tempfile.TemporaryDirectory() as folder, explaining_memory(LESS_MEMORY):
        job = prepare(corpus, given)
        scorers = scorers_of(job)
        outcome = train_job(job, Path(folder), scorers, resumable=False)
        predictor, scores, _ = finish(job, scorers, sharpness)
    return Fitted(predictor, scores | {"train": outcome.figures}, job.options)


def estimate_sharpness(job: Job, steps: int) -> float | None:
    """With no validation rows: train briefly on each half of the rows, and see how sure one may be on the other."""
    corpus, seed = job.corpus, job.options.seed
    if corpus.classes is None or corpus.classes.multi_label or "validation" in corpus.splits:
        return None
    log.info("Estimating confidence from short runs on halves of the rows.")
    rows, logits, labels = corpus.train, list[torch.Tensor](), list[np.ndarray]()
    half = splits.folds(rows.labels, splits.units(rows.texts), 2, seed)
    brief = {"max_steps": min(math.ceil(TRIAL_SHARE * steps), MOST_TRIAL_STEPS), "best_metric": "last"}
    # From the settled options, so that a resumed run and one from run.yaml get the same estimate.
    trial = vars(job.options) | brief | {"model": str(job.source), "resume": False}
    trial |= dict.fromkeys(["epochs", "set", "metric", "save_steps"])
    for side in (0, 1):
        known = rows.take(np.flatnonzero(half == side))
        unseen = np.flatnonzero((half != side) & np.isin(rows.labels, known.labels))
        held = rows.take(np.random.default_rng(seed).permutation(unseen)[:MOST_TRIAL_ROWS])
        if len(held) and sum(map(len, labels)) < ENOUGH_TRIAL_ROWS:
            with only_warnings():
                fitted = fit(Corpus({"train": known}, corpus.columns, corpus.classes), trial, sharpness=1.0)
            logits += [outputs.logits for outputs in fitted.predictor.features(held.texts)]
            labels.append(held.labels)
    measured = calibration.logit_scale(torch.cat(logits), np.concatenate(labels)) if labels else 1.0
    return calibration.likely_sharpness(measured, sum(map(len, labels)), len(corpus.classes))
