"""After the last step: merge adapters, settle the head, calibrate it, and score the result."""

from typing import Any

import numpy as np
import torch

from .contrastive.pairs import unit
from .data.corpus import Split
from .data.labels import strata
from .data.splits import per_class
from .inference import Decisions, Predictor, typicality
from .metrics import Scorer
from .model.features import Features
from .model.surgery import last_linear
from .training import calibration
from .training.gradcache import joined
from .training.head import centre_head, class_means, fit_logistic, head_inputs, set_head
from .training.job import Job
from .training.objective import class_weights

CALIBRATION_ROWS = 5000


def score(
    predictor: Predictor, split: Split, scorers: list[Scorer], decisions: Decisions | None = None
) -> dict[str, float]:
    if predictor.manifest.classes is None:
        return predictor.score_pairs(split.texts, split.labels)
    return predictor.score(split.labels, decisions or predictor.decisions(split.texts), scorers)


def _settle_head(job: Job) -> None:
    classes, labels = len(job.corpus.classes or []), job.rows.labels
    assert labels is not None
    sample = per_class(strata(labels), max(4, min(1024 // classes, 128), 16 * (classes <= 200)), job.options.seed)
    embeddings, inputs = head_inputs(job.model, job.rows.tokens, job.manifest.pooling, sample)
    job.manifest.arrays["centres"] = unit(class_means(unit(embeddings), labels[sample], classes)).numpy()
    if job.options.scl_lambda == 1 or (job.options.head == "centres" and len(sample) == len(labels)):
        set_head(job.model, *centre_head(inputs, labels[sample], classes))


@torch.no_grad()
def _calibrate(job: Job, predictor: Predictor, validation: Split) -> Decisions | None:
    """Fold a temperature into the head, so that stock loaders give the same probabilities."""
    rows = np.sort(np.random.default_rng(job.options.seed).permutation(len(validation))[:CALIBRATION_ROWS])
    sample = validation.take(rows)
    embeddings, logits = joined(list(predictor.features(sample.texts)))
    scale = calibration.logit_scale(logits, sample.labels)
    for parameter in last_linear(job.model).parameters():
        parameter.mul_(scale)
    arrays = job.manifest.arrays
    arrays["typicality"] = np.sort(typicality(embeddings, arrays)[sample.strata >= 0])
    if predictor.classes.multi_label:
        arrays["thresholds"] = calibration.thresholds(predictor.probabilities(logits * scale), sample.labels)
    return predictor.decide(logits * scale) if len(sample) == len(validation) else None


def finish(job: Job, scorers: list[Scorer]) -> tuple[Predictor, dict[str, Any], dict[str, Decisions]]:
    """The final model, its scores for each split, and its decisions there."""
    if job.options.lora:
        job.model = job.model.merge_and_unload()
    predictor = Predictor.of(job.model.eval(), job.tokenizer, job.manifest)
    scored = {name: split for name, split in job.corpus.splits.items() if name != "train"}
    decisions: dict[str, Decisions] = {}
    if job.corpus.classes:
        _settle_head(job)
        known = _calibrate(job, predictor, scored["validation"]) if "validation" in scored else None
        decisions = {
            name: (name == "validation" and known) or predictor.decisions(split.texts) for name, split in scored.items()
        }
    return (
        predictor,
        {name: score(predictor, split, scorers, decisions.get(name)) for name, split in scored.items()},
        decisions,
    )
