"""The optimiser's side of a step: a module's own rate, decay towards the start, and cheaper clipping."""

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


class Start:
    """The weights that training began with. Decay towards them keeps the changes that many batches ask for."""

    def __init__(self, model: Any) -> None:
        words = model.get_input_embeddings().weight
        named = model.base_model.named_parameters("start")
        self.trained = {name: weight for name, weight in named if weight.requires_grad and weight is not words}
        self.weights = {name: weight.detach().clone() for name, weight in self.trained.items()}

    @torch.no_grad()
    def pull(self, share: float) -> None:
        if self.weights:
            torch._foreach_lerp_(list(self.trained.values()), list(self.weights.values()), min(share, 1.0))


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
