"""The optimiser's side of a step: the head's own rate, and cheaper clipping."""

from typing import Any

import torch
from torch import Tensor, nn

from ..model.walk import weights_of


def give_own_rate(optimizer: Any, module: nn.Module, learning_rate: float) -> None:
    own = set(module.parameters())
    for group in list(optimizer.param_groups):
        if moved := [parameter for parameter in group["params"] if parameter in own]:
            group["params"] = [parameter for parameter in group["params"] if parameter not in own]
            optimizer.add_param_group(group | {"params": moved, "lr": learning_rate})


def can_clip_in_step(optimizer: Any) -> bool:
    return type(optimizer) is torch.optim.AdamW and all(group["fused"] for group in optimizer.param_groups)


def clip_in_step(optimizer: Any, model: nn.Module, max_norm: float) -> Tensor:
    """Fused AdamW divides gradients by `grad_scale` as it reads them, which saves a pass. Gives their norm."""
    gradients = [gradient for weight in weights_of(model) if (gradient := weight.grad) is not None]
    if all(gradient.is_cpu and gradient.dtype == torch.float32 for gradient in gradients):
        # BLAS's dot product is threaded and vectorised, which torch's CPU norm is not.
        norm = torch.stack([flat @ flat for flat in map(torch.flatten, gradients)]).sum().sqrt()
    else:
        norm = nn.utils.get_total_norm(gradients).float()
    optimizer.grad_scale = ((norm + 1e-6) / max_norm).clamp(min=1)
    return norm


def end_clipping(optimizer: Any) -> None:
    if hasattr(optimizer, "grad_scale"):
        del optimizer.grad_scale
