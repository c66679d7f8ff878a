"""The losses as plain functions on tensors.

All take `embeddings` (N × D, normalised here) and `labels` (N class numbers, or N × C multi-hot). `references` and
`reference_labels` are more candidates, such as a queue's: they serve as positives and negatives but are not anchors.
"""

from typing import Literal

import torch
from torch import Tensor

from ..config import convert, typed
from ..errors import SCLError
from ..options import Distance, Reduction
from . import formulas
from .pairs import Batch, Pairs, extend, within


def _batch(embeddings: Tensor, labels: Tensor | None, first_id: int) -> Batch:
    if labels is None or embeddings.ndim != 2 or len(labels) != len(embeddings):
        got = "no" if labels is None else len(labels)
        raise SCLError(f"Give N × D embeddings with N labels, not {tuple(embeddings.shape)} with {got} labels.")
    labels = torch.as_tensor(labels, device=embeddings.device)
    ids = first_id + torch.arange(len(embeddings), device=embeddings.device)
    return Batch(embeddings, labels.squeeze(1) if labels.ndim > 1 else labels, ids)


def _pairs(
    embeddings: Tensor, labels: Tensor, references: Tensor | None, reference_labels: Tensor | None, **settings: object
) -> Pairs:
    typed(settings)
    anchors = _batch(embeddings, labels, 0)
    if references is None:
        return within(anchors)
    return extend(within(anchors), anchors, _batch(references, reference_labels, len(embeddings)))


def supcon_loss(
    embeddings: Tensor,
    labels: Tensor,
    temperature: float = 0.3,
    reduction: Reduction = "mean",
    references: Tensor | None = None,
    reference_labels: Tensor | None = None,
) -> Tensor:
    """Khosla et al.'s L_out. With example ids as labels over two views, it is NT-Xent."""
    pairs = _pairs(embeddings, labels, references, reference_labels, temperature=temperature, reduction=reduction)
    return formulas.reduce(formulas.supcon(pairs, temperature), reduction)


def supcon_in_loss(
    embeddings: Tensor,
    labels: Tensor,
    temperature: float = 0.3,
    reduction: Reduction = "mean",
    references: Tensor | None = None,
    reference_labels: Tensor | None = None,
) -> Tensor:
    """Khosla et al.'s L_in: the mean over positives is inside the logarithm."""
    pairs = _pairs(embeddings, labels, references, reference_labels, temperature=temperature, reduction=reduction)
    return formulas.reduce(formulas.supcon_in(pairs, temperature), reduction)


def infonce_loss(
    embeddings: Tensor,
    labels: Tensor,
    temperature: float = 0.3,
    reduction: Reduction = "mean",
    references: Tensor | None = None,
    reference_labels: Tensor | None = None,
) -> Tensor:
    """Each positive against the negatives alone, averaged over the positives."""
    pairs = _pairs(embeddings, labels, references, reference_labels, temperature=temperature, reduction=reduction)
    return formulas.reduce(formulas.infonce(pairs, temperature), reduction)


def triplet_loss(
    embeddings: Tensor,
    labels: Tensor,
    margin: float = 0.2,
    reduction: Reduction = "mean",
    references: Tensor | None = None,
    reference_labels: Tensor | None = None,
    distance: Distance = "cosine",
    mining: Literal["batch-hard", "semi-hard", "all"] = "batch-hard",
) -> Tensor:
    """The mean hinge of each anchor's mined triplets."""
    convert("mining", mining, Literal["batch-hard", "semi-hard", "all"])
    pairs = _pairs(
        embeddings, labels, references, reference_labels, margin=margin, reduction=reduction, distance=distance
    )
    return formulas.reduce(formulas.triplet(pairs, margin, distance, mining), reduction)
