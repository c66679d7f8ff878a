"""The optimiser's side of a step: a module's own rate, decay towards the start, shared gradients and clipping."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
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


class InputMeans:
    """The mean input of each linear layer that trains, on the first batch.

    A weight's gradient has a shared part, its bias's gradient times that mean, which moves every token alike.
    """

    def __init__(self, model: Any) -> None:
        self.layers = {
            name: layer
            for name, layer in model.base_model.named_modules(prefix="input_mean")
            if isinstance(layer, nn.Linear) and layer.bias is not None
            if layer.weight.requires_grad and layer.bias.requires_grad
        }
        self.means = {name: layer.weight.new_zeros(layer.in_features) for name, layer in self.layers.items()}
        self.measured = False

    def measure(self, forward: Callable[[], Any], over_processes: Callable[[Tensor], Tensor]) -> None:
        sums: dict[str, Any] = defaultdict(int)
        counts = Counter[str]()

        def note(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            tokens = inputs[0].flatten(0, -2)
            sums[name] += tokens.sum(0, dtype=torch.float32)
            counts[name] += len(tokens)

        with ExitStack() as hooks:
            for name, layer in self.layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name)))
            forward()
        for name, count in counts.items():
            self.means[name].copy_(over_processes(sums[name] / count))
        self.measured = True

    def scale_shared_gradient(self, factor: float) -> None:
        for name, layer in self.layers.items():
            if layer.weight.grad is not None and layer.bias.grad is not None:
                layer.weight.grad.addr_(layer.bias.grad, self.means[name], alpha=factor - 1)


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
