"""Which candidates are an anchor's positives, and which its negatives."""

from typing import NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    """Embeddings with their labels (class numbers or multi-hot rows) and ids, which are equal for equal texts."""

    embeddings: Tensor
    labels: Tensor
    ids: Tensor

    def rows(self, index: Tensor | slice) -> "Batch":
        return Batch(*(part[index] for part in self))


class Pairs(NamedTuple):
    """Three matrices of anchors × candidates. A pair that is neither positive nor negative is left out."""

    similarity: Tensor
    positive: Tensor  # a weight: 1, or the label overlap of multi-label rows
    negative: Tensor


def selection(mask: Tensor) -> Tensor | slice:
    """Indexing by a mask copies, and waits for a GPU each time. Most masks here keep everything."""
    return slice(None) if mask.all() else mask


def unit(embeddings: Tensor) -> Tensor:
    """l2-normalise in at least float32. A zero vector stays zero, with a finite gradient."""
    embeddings = embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))
    length = embeddings.norm(dim=-1, keepdim=True)
    return embeddings / torch.where(length > 0, length, 1)


def _overlap(labels: Tensor, others: Tensor) -> Tensor:
    if labels.ndim == 1:
        return labels[:, None] == others
    shared = labels @ others.T
    union = labels.sum(1, keepdim=True) + others.sum(1) - shared
    return torch.where(union > 0, shared / union, 1)


def relate(anchors: Batch, candidates: Batch, without: Tensor | None = None) -> Pairs:
    """Compare every anchor with every candidate, except the pairs marked in `without`."""
    with torch.autocast(anchors.embeddings.device.type, enabled=False):
        queries = unit(anchors.embeddings)
        similarity = queries @ unit(candidates.embeddings).to(queries.dtype).T
        labels = (
            batch.labels.to(queries.dtype) if batch.labels.ndim > 1 else batch.labels for batch in (anchors, candidates)
        )
        positive = _overlap(*labels).to(queries.dtype)
    negative = (positive == 0) & (anchors.ids[:, None] != candidates.ids)
    if without is not None:
        positive, negative = positive * ~without, negative & ~without
    return Pairs(similarity, positive, negative)


def within(batch: Batch) -> Pairs:
    """Each row against every other row."""
    return relate(batch, batch, torch.eye(len(batch.ids), dtype=torch.bool, device=batch.ids.device))


def extend(pairs: Pairs, anchors: Batch, references: Batch) -> Pairs:
    """Add more candidates. An anchor never meets a stored embedding of its own text."""
    more = relate(anchors, references, anchors.ids[:, None] == references.ids)
    return Pairs(*(torch.cat(parts, dim=1) for parts in zip(pairs, more, strict=True)))


def separation(pairs: Pairs) -> Tensor:
    """Mean cosine of positives less that of negatives: near 0 when the embedding has collapsed, NaN if undefined."""
    similarity = pairs.similarity.detach()
    together = (similarity * pairs.positive).sum() / pairs.positive.sum()
    return together - (similarity * pairs.negative).sum() / pairs.negative.sum()
