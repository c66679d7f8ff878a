"""The two terms of (1−λ)·CE + λ·SCL, for one batch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..contrastive import formulas
from ..contrastive.pairs import Pairs
from ..options import Objective

# `rare` weights lift a class to this share of the mean class size.
RARE_SHARE = 0.2


def class_weights(sizes: np.ndarray, rows: int, kind: str, multi_label: bool) -> Tensor | None:
    """They average 1 over the rows, so that λ keeps its meaning. For multi-label rows they weigh the positives."""
    if kind == "none":
        return None
    balanced = sizes[sizes > 0].mean() / np.maximum(sizes, 1)
    weights = balanced if kind == "balanced" else np.maximum(1, RARE_SHARE * balanced)
    return torch.tensor(weights if multi_label else weights * rows / (weights * sizes).sum(), dtype=torch.float32)


def label_loss(
    logits: Tensor, labels: Tensor, weights: Tensor | None, smoothing: float, problem_type: str | None
) -> Tensor:
    """The stock model's loss: the batch mean of CE, BCE for multi-hot rows, or squared error for scores."""
    weights = None if weights is None else weights.to(logits)
    if is_regression(logits.shape[1], problem_type):
        return functional.mse_loss(logits, labels.to(logits).view_as(logits))
    if labels.ndim > 1:
        return functional.binary_cross_entropy_with_logits(logits, labels.to(logits), pos_weight=weights)
    losses = functional.cross_entropy(logits, labels.long(), weights, reduction="none", label_smoothing=smoothing)
    return formulas.reduce(losses, "mean")


def is_regression(outputs: int, problem_type: str | None) -> bool:
    return problem_type == "regression" or (outputs == 1 and problem_type is None)


def contrastive_loss(pairs: Pairs, objective: Objective) -> Tensor:
    if objective.loss == "triplet":
        assert objective.margin is not None and objective.distance and objective.mining
        losses = formulas.triplet(pairs, objective.margin, objective.distance, objective.mining)
    else:
        losses = formulas.SOFTMAX_LOSSES[objective.loss](pairs, objective.temperature)
    return formulas.reduce(losses, objective.reduction)
