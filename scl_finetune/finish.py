"""After the last step: merge adapters, settle the head, calibrate it, and score the result."""

from typing import Any

import numpy as np
import torch

from .contrastive.pairs import unit
from .data.corpus import Split
from .inference import Decisions, Predictor, typicality
from .metrics import Scorer
from .model.batching import joined
from .model.surgery import last_linear
from .training import calibration
from .training.head import affordable_rows, centre_sample, class_means, final_head, head_inputs, set_head
from .training.job import Job
from .training.recipe import FEW_ROWS, final_prior

CALIBRATION_ROWS = 5000
# A trained class lies close together, so these place its centre well enough to judge typicality by.
ROWS_A_CENTRE = 64


def score(
    predictor: Predictor, split: Split, scorers: list[Scorer], decisions: Decisions | None = None
) -> dict[str, float]:
    if predictor.manifest.classes is None:
        return predictor.score_pairs(split.texts, split.labels)
    return predictor.score(split.labels, decisions or predictor.decisions(split.texts), scorers)


@torch.no_grad()
def _scale_logits(job: Job, factor: float) -> None:
    """A temperature lives in the head's weights, so that stock loaders give the same probabilities."""
    for parameter in last_linear(job.model).parameters():
        parameter.mul_(factor)


@torch.no_grad()
def _settle_head(job: Job, sharpness: float | None) -> None:
    """Note the class centres, and put the head there if nothing trained it or the rows are few."""
    classes, labels = len(job.corpus.classes or []), job.rows.labels
    assert labels is not None
    few = len(job.corpus.train) <= FEW_ROWS and labels.ndim == 1 and job.options.head == "centres"
    sets_head = few or job.options.scl_lambda == 1
    budget = FEW_ROWS if sets_head else affordable_rows(FEW_ROWS, job.rows.tokens)
    if not (sets_head or sharpness):
        budget = min(budget, ROWS_A_CENTRE * classes)
    sample = centre_sample(labels, classes, job.options.seed, budget)
    embeddings, inputs = head_inputs(job.model, job.rows.tokens, job.manifest.pooling, sample)
    job.manifest.arrays["centres"] = unit(class_means(unit(embeddings), labels[sample], classes)).numpy()
    if sets_head:
        shares = job.class_shares()
        prior = shares if labels.ndim > 1 else final_prior(job.corpus.sizes, shares, job.separation)
        set_head(job.model, *final_head(inputs, labels[sample], classes, prior))
    if sharpness:
        some = slice(None, None, 1 + len(sample) // CALIBRATION_ROWS)
        head = last_linear(job.model)
        logits, own = head(inputs[some].to(head.weight)).cpu(), labels[sample][some]
        # No surer than its own training rows bear out.
        _scale_logits(
            job, min(sharpness / max(calibration.sharpness(logits, own), 1e-6), calibration.logit_scale(logits, own))
        )


@torch.no_grad()
def _calibrate(job: Job, predictor: Predictor, validation: Split) -> Decisions | None:
    """Fit the temperature, thresholds and rejection rates. Gives the decisions if it saw every row."""
    rows = np.sort(np.random.default_rng(job.options.seed).permutation(len(validation))[:CALIBRATION_ROWS])
    sample = validation.take(rows)
    embeddings, logits = joined(predictor.features(sample.texts))
    scale = calibration.logit_scale(logits, sample.labels)
    _scale_logits(job, scale)
    arrays = job.manifest.arrays
    arrays["typicality"] = np.sort(typicality(embeddings, arrays)[sample.strata >= 0])
    if predictor.classes.multi_label:
        arrays["thresholds"] = calibration.thresholds(predictor.probabilities(logits * scale), sample.labels)
    return predictor.decide(logits * scale) if len(sample) == len(validation) else None


def finish(
    job: Job, scorers: list[Scorer], sharpness: float | None = None
) -> tuple[Predictor, dict[str, Any], dict[str, Decisions]]:
    """The final model, its scores for each split, and its decisions there."""
    if job.options.lora:
        job.model = job.model.merge_and_unload()
    predictor = Predictor.of(job.model.eval(), job.tokenizer, job.manifest)
    scored = {name: split for name, split in job.corpus.splits.items() if name != "train"}
    decisions: dict[str, Decisions] = {}
    if job.corpus.classes:
        _settle_head(job, sharpness)
        known = _calibrate(job, predictor, scored["validation"]) if "validation" in scored else None
        decisions = {
            name: (name == "validation" and known) or predictor.decisions(split.texts) for name, split in scored.items()
        }
    return (
        predictor,
        {name: score(predictor, split, scorers, decisions.get(name)) for name, split in scored.items()},
        decisions,
    )
