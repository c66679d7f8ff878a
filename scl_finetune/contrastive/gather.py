"""Joining the batches of several processes."""

import torch
from torch import Tensor, distributed


def gather(local: Tensor) -> Tensor:
    """Every process's rows, in rank order. Each process then computes the whole loss.

    The gradient reaches only the local rows and DDP averages over processes, so it is multiplied by their number.
    """
    if not distributed.is_available() or not distributed.is_initialized():
        return local
    parts = [torch.empty_like(local) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, local.detach().contiguous())
    if local.requires_grad:
        parts[distributed.get_rank()] = local.detach() + len(parts) * (local - local.detach())
    return torch.cat(parts)
