"""Honest confidence: a temperature for the logits, and a threshold for each label of a multi-label model."""

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional

# With fewer validation rows of a label than this, its own threshold would fit noise.
ROWS_FOR_OWN_THRESHOLD = 30
# The usual sharpness counts for this many trial rows. Its formula was fitted on few-shot runs of MiniLM.
PRIOR_ROWS = 10
# With thousands of classes, one temperature is found as well from fewer rows.
MOST_LOGITS, LEAST_ROWS = 2**22, 500


def logit_scale(logits: Tensor, targets: np.ndarray) -> float:
    """The factor, 1 / temperature, with the best likelihood. Smoothing keeps it finite when every row is right."""
    stride = 1 + min(logits.numel() // MOST_LOGITS, len(logits) // LEAST_ROWS) * (targets.ndim == 1)
    logits, labels = logits[::stride], torch.from_numpy(targets[::stride])
    smoothing = 1 / (len(labels) + 2)

    def loss(log_scale: float) -> float:
        scaled = logits * np.exp(log_scale)
        if labels.ndim > 1:
            share = smoothing / labels.shape[1]
            return functional.binary_cross_entropy_with_logits(scaled, labels * (1 - 2 * share) + share).item()
        return functional.cross_entropy(scaled, labels, label_smoothing=smoothing, ignore_index=-1).item()

    return float(np.exp(minimize_scalar(loss, bounds=(-4, 4), method="bounded", options={"xatol": 1e-3}).x))


def sharpness(logits: Tensor, targets: np.ndarray) -> float:
    """How far a row's own logit stands above the others. On training rows it is a scale that two models can share."""
    own = logits[np.arange(len(targets)), targets]
    return float((own - (logits.sum(1) - own) / (logits.shape[1] - 1)).mean())


def likely_sharpness(measured: float, rows: int, classes: int) -> float:
    """A trial's sharpness, drawn towards what is usual for so many classes, less its error: too sure is the worse."""
    usual = 1 + 2.6 * np.log(classes)
    trust = rows / (rows + PRIOR_ROWS)
    return float((trust * measured + (1 - trust) * usual) * (1 - (rows + PRIOR_ROWS) ** -0.5))


def _best_cut(probabilities: np.ndarray, truth: np.ndarray) -> float:
    """The threshold with the best F1, halfway between the last row that it takes and the first that it leaves."""
    order = np.argsort(-probabilities, kind="stable")
    ranked, hits = np.append(probabilities[order], 0), np.cumsum(truth[order], dtype=float)
    best = np.argmax(hits / (np.arange(1, len(hits) + 1) + hits[-1]))
    return float((ranked[best] + ranked[best + 1]) / 2)


def thresholds(probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Each label's own best threshold, drawn towards the shared one as far as its rows are few."""
    shared = _best_cut(probabilities.ravel(), truth.ravel()) if truth.any() else 0.5
    own = np.array([_best_cut(*columns) for columns in zip(probabilities.T, truth.T, strict=True)])
    trust = np.minimum(truth.sum(0) / ROWS_FOR_OWN_THRESHOLD, 1)
    return (trust * own + (1 - trust) * shared).astype(np.float32)
