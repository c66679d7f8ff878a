"""Setting the last linear layer from the rows themselves, at the class centres."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..contrastive.pairs import unit
from ..data.labels import strata
from ..data.splits import per_class
from ..data.tokenize import Tokens
from ..model.batching import forward_of, run_batches, token_budget
from ..model.features import Features
from ..model.surgery import last_linear
from ..options import Pooling
from .calibration import sharpness

# A cosine of 1 with a class's centre gives this logit.
LOGIT_SCALE = 10.0
SHORT_TEXT_TOKENS = 32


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


def centre_sample(targets: np.ndarray, classes: int, seed: int, budget: int) -> np.ndarray:
    """All rows if they fit the budget, else each class's share of it, and at least four."""
    return per_class(strata(targets), budget if len(targets) <= budget else max(4, budget // classes), seed)


def affordable_rows(short_texts: int, tokens: Tokens) -> int:
    """How many of these texts cost as much to encode as so many short ones."""
    return int(short_texts * min(1, SHORT_TEXT_TOKENS / tokens.lengths.mean()))


def separation(embeddings: Tensor, targets: np.ndarray) -> float:
    """A ridge regression's AUC on rows left out one at a time, weighted by class size. Chance is 0.5."""
    labels, inputs = torch.from_numpy(targets), unit(embeddings).double()
    inputs = unit(inputs - inputs.mean(0))
    wanted = functional.one_hot(labels).double()
    wanted -= wanted.mean(0)
    precision = torch.linalg.inv(inputs @ inputs.T + torch.eye(len(inputs)))
    scores = (wanted - precision @ wanted / precision.diag()[:, None]).T[labels]
    rivals = labels[:, None] != labels
    return float((((scores.diag()[:, None] > scores) & rivals).sum(1) / rivals.sum(1).clamp(min=1)).mean())


def _prior(shares: np.ndarray, multi_label: bool) -> Tensor:
    prior = torch.from_numpy(shares).float().clamp(1e-4, 1 - 1e-4)
    return prior.logit() if multi_label else prior.log() - prior.log().mean()


def centre_head(inputs: Tensor, targets: np.ndarray, classes: int, shares: np.ndarray) -> tuple[Tensor, Tensor]:
    """Weights and biases for the cosine with each centre, seen from their middle: untrained, they lie close."""
    centres = class_means(inputs, targets, classes)
    present = centres.any(1, keepdim=True)
    middle = centres.sum(0) / present.sum()
    weight = LOGIT_SCALE * present * unit(centres - middle) / (inputs - middle).norm(dim=1).mean().clamp(min=1e-6)
    return weight, _prior(shares, targets.ndim > 1) - weight @ middle


def final_head(inputs: Tensor, targets: np.ndarray, classes: int, shares: np.ndarray) -> tuple[Tensor, Tensor]:
    """The plain cosine with each centre, which scores better once training has moved them apart."""
    if targets.ndim > 1:
        return centre_head(inputs, targets, classes, shares)
    centres = class_means(inputs, targets, classes)
    weight = unit(centres - centres.mean(1, keepdim=True))  # blind to the shift that straightens a ReLU
    return weight * LOGIT_SCALE / max(sharpness(inputs @ weight.T, targets), 1e-3), _prior(shares, False)


@torch.no_grad()
def set_head(model: Any, weight: Tensor, bias: Tensor) -> None:
    layer = last_linear(model)
    layer.weight.copy_(weight)
    if layer.bias is not None:
        layer.bias.copy_(bias)
