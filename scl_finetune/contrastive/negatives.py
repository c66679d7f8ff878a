"""Keys from earlier steps: the queue behind the memory bank and MoCo, and MoCo's momentum update."""

import torch
from torch import Tensor, nn

from .pairs import Batch


class Queue:
    """The last `size` keys. It starts empty and grows, so there is no unfilled slot to mask."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.keys: Batch | None = None

    def push(self, keys: Batch) -> None:
        # One overflow in half precision must not spoil every later step.
        keys = keys._replace(embeddings=keys.embeddings.detach()).rows(keys.embeddings.isfinite().all(1))
        if self.keys is not None:
            keys = Batch(*(torch.cat(parts) for parts in zip(self.keys, keys, strict=True)))
        self.keys = keys.rows(slice(-self.size, None))

    def draw(self, count: int | None, seed: int) -> Batch | None:
        """All keys, or a sample of them that is the same on every process."""
        if self.keys is None or count is None:
            return self.keys
        return self.keys.rows(torch.randperm(len(self.keys.ids), generator=torch.Generator().manual_seed(seed))[:count])

    def state(self) -> dict[str, Tensor]:
        return self.keys._asdict() if self.keys is not None else {}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.keys = Batch(**state) if state else None


@torch.no_grad()
def follow(key_encoder: nn.Module, query_encoder: nn.Module, momentum: float) -> None:
    """θ_k ← m·θ_k + (1−m)·θ_q"""
    for key, query in zip(key_encoder.parameters(), query_encoder.parameters(), strict=True):
        if query.requires_grad:
            key.lerp_(query, 1 - momentum)
