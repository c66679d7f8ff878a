"""The losses, from pairs to one value for each anchor. Anchors that lack what a formula needs are left out."""

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from ..options import Distance, Mining, Reduction
from .pairs import Pairs, selection


def reduce(losses: Tensor, reduction: Reduction) -> Tensor:
    """With no anchor this is 0, and still part of the graph."""
    return losses.sum() / (max(len(losses), 1) if reduction == "mean" else 1)


def _usable(pairs: Pairs, needs_negative: bool = False) -> Pairs:
    keep = pairs.positive.sum(1) > 0
    if needs_negative:
        keep &= pairs.negative.any(1)
    rows = selection(keep)
    return Pairs(*(part[rows] for part in pairs))


def _log_sum_exp(scores: Tensor, included: Tensor) -> Tensor:
    # A finite floor, where -inf would give an empty row a NaN gradient.
    return scores.masked_fill(~included, torch.finfo(scores.dtype).min).logsumexp(1, keepdim=True)


def _over_positives(values: Tensor, positive: Tensor) -> Tensor:
    return (values * positive).sum(1) / positive.sum(1)


def supcon(pairs: Pairs, temperature: float) -> Tensor:
    similarity, positive, negative = _usable(pairs)
    scores = similarity / temperature
    return _over_positives(_log_sum_exp(scores, (positive > 0) | negative) - scores, positive)


def supcon_in(pairs: Pairs, temperature: float) -> Tensor:
    similarity, positive, negative = _usable(pairs)
    scores = similarity / temperature
    log_mean_positive = (scores + (positive / positive.sum(1, keepdim=True)).log()).logsumexp(1)
    return _log_sum_exp(scores, (positive > 0) | negative)[:, 0] - log_mean_positive


def infonce(pairs: Pairs, temperature: float) -> Tensor:
    similarity, positive, negative = _usable(pairs)
    scores = similarity / temperature
    return _over_positives(softplus(_log_sum_exp(scores, negative) - scores, threshold=40), positive)


SOFTMAX_LOSSES = {"supcon": supcon, "supcon-in": supcon_in, "infonce": infonce}


def triplet(pairs: Pairs, margin: float, distance: Distance, mining: Mining) -> Tensor:
    """Negatives are sorted once, so that no anchors × positives × negatives tensor is built."""
    similarity, positive, negative = _usable(pairs, needs_negative=True)
    apart = 1 - similarity if distance == "cosine" else (2 - 2 * similarity).clamp(min=1e-12).sqrt()
    beyond_reach = 3 + margin
    negatives = apart.masked_fill(~negative, beyond_reach).sort(1).values
    count = negative.sum(1, keepdim=True)
    if mining == "batch-hard":
        farthest = (apart * (positive > 0)).sort(1).values[:, -1:]
        return (farthest - negatives[:, :1] + margin).relu().sum(1)
    if mining == "semi-hard":
        next_beyond = torch.searchsorted(negatives, apart, right=True).minimum(count - 1)
        return _over_positives((apart - negatives.gather(1, next_beyond) + margin).relu(), positive)
    too_near = torch.searchsorted(negatives, apart + margin)
    their_sum = pad(negatives.cumsum(1), (1, 0)).gather(1, too_near)
    return _over_positives((too_near * (apart + margin) - their_sum) / count, positive)
