"""Setting the last linear layer from the rows themselves: at the class centres, or by logistic regression."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..contrastive.pairs import unit
from ..data.tokenize import Tokens
from ..model.batching import forward_of, run_batches, token_budget
from ..model.features import Features
from ..model.surgery import last_linear
from ..options import Pooling
from .objective import label_loss

# A cosine of 1 with a class's centre gives this logit.
LOGIT_SCALE = 10.0


def head_inputs(model: Any, tokens: Tokens, pooling: Pooling, rows: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
    """The embeddings, and what the last linear layer is given."""
    forward, given = forward_of(model, pooling), list[Tensor]()

    def capturing(batch: dict[str, Tensor]) -> Features:
        embedding = forward(batch).embedding
        inputs = given.pop()
        if inputs.ndim == 3:  # a decoder scores every token, and reads the last
            inputs = inputs[torch.arange(len(inputs)), batch["attention_mask"].sum(1) - 1]
        return Features(embedding, inputs)

    with last_linear(model).register_forward_pre_hook(lambda _, inputs: given.append(inputs[0])):
        embeddings, inputs = run_batches(capturing, tokens, token_budget(model.device), rows)
    return embeddings, inputs


def class_means(vectors: Tensor, targets: np.ndarray, classes: int) -> Tensor:
    labels = torch.from_numpy(targets)
    if labels.ndim > 1:
        return labels.T.float() @ vectors / labels.sum(0).clamp(min=1)[:, None]
    sums = vectors.new_zeros(classes, vectors.shape[1]).index_add_(0, labels, vectors)
    return sums / labels.bincount(minlength=classes).clamp(min=1)[:, None]


def centre_head(inputs: Tensor, targets: np.ndarray, classes: int) -> tuple[Tensor, Tensor]:
    """Weights and biases that give each class's cosine with an input, measured from the middle of all classes."""
    centres = class_means(inputs, targets, classes)
    middle = centres.mean(0)
    weight = LOGIT_SCALE * unit(centres - middle) / (inputs - middle).norm(dim=1).mean().clamp(min=1e-6)
    return weight, -weight @ middle


@torch.no_grad()
def set_head(model: Any, weight: Tensor, bias: Tensor) -> None:
    layer = last_linear(model)
    layer.weight.copy_(weight)
    if layer.bias is not None:
        layer.bias.copy_(bias)


def fit_logistic(
    inputs: Tensor, targets: np.ndarray, classes: int, weights: Tensor | None, ridge: float
) -> tuple[Tensor, Tensor]:
    """Logistic regression that starts at the centres and is pulled towards them, so that it holds with two rows a class."""
    start, start_bias = centre_head(inputs, targets, classes)
    middle = inputs.mean(0)
    spread = (inputs - middle).norm(dim=1).mean().clamp(min=1e-6)
    scaled, labels = (inputs - middle) / spread, torch.from_numpy(targets)
    base = functional.linear(inputs, start, start_bias)
    change, shift = torch.zeros_like(start, requires_grad=True), torch.zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([change, shift], max_iter=40, history_size=8, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        fit = label_loss(base + functional.linear(scaled, change, shift), labels, weights, 0.0, None)
        total = fit + ridge * change.square().sum() / (2 * len(inputs) * (classes if labels.ndim > 1 else 1))
        total.backward()
        return total

    with torch.enable_grad():
        optimizer.step(loss)
    return start + change.detach() / spread, start_bias + (shift - change @ middle / spread).detach()
