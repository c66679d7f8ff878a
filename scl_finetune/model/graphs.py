"""The packed pass as CUDA graphs.

On short texts a GPU finishes each kernel before Python can launch the next. A graph launches them all at once.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..options import Pooling
from .families import Bert
from .layout import Layout
from .packing import packed_pass
from .walk import modules_of

# Recording costs a few steps' time, so a shape must first come this often.
SIGHTINGS = 3
# A graph holds its activations for good. Batches that need a larger share of the memory keep the GPU busy anyway.
MEMORY_SHARE = 0.05
BYTES_AN_ACTIVATION = 64  # for each token, layer and hidden unit
# Code from elsewhere may branch on values or wait for the device, and a graph would not repeat that.
KNOWN_MODULES = ("torch.nn.modules.", "transformers.", "peft.tuners.lora.layer", "peft.utils.other")

Pass = Callable[[Layout, Tensor], tuple[Tensor, Tensor]]


class _Call(nn.Module):
    """`functional_call` takes only a module's forward."""

    def __init__(self, model: nn.Module, forward: Pass) -> None:
        super().__init__()
        self.model, self.forward = model, forward


class _Recording:
    """One shape's forward and backward graphs. The backward one adds to each weight's `grad` in place."""

    def __init__(self, model: nn.Module, run: Pass, layout: Layout, tokens: Tensor, pool: Any) -> None:
        self.inputs = [part.clone() for part in (*layout[1:], tokens)]
        call = _Call(model, run)
        trained = {name: weight for name, weight in call.named_parameters() if weight.requires_grad}
        # The weights' own autograd nodes belong to another stream, which a recording must not touch.
        aliases = {name: weight.detach().requires_grad_() for name, weight in trained.items()}
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        record = partial(torch.cuda.graph, pool=pool, capture_error_mode="thread_local")
        half = torch.is_autocast_enabled("cuda")
        with record(self.forward), torch.autocast("cuda", enabled=half, cache_enabled=False):
            arguments = Layout(layout.blocks, *self.inputs[:-1]), self.inputs[-1]
            outputs = torch.func.functional_call(call, aliases, arguments)
        self.outputs = [output.detach() for output in outputs]
        self.output_gradients = [torch.empty_like(output) for output in outputs]
        with record(self.backward), torch.autocast("cuda", enabled=False):
            live = [pair for pair in zip(outputs, self.output_gradients, strict=True) if pair[0].requires_grad]
            ends, seeds = zip(*live, strict=True)
            gradients = torch.autograd.grad(ends, list(aliases.values()), seeds, materialize_grads=True)
            totals: list[Any] = [weight.grad for weight in trained.values()]
            torch._foreach_add_(totals, list(gradients))


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: _Recording, inputs: list[Tensor], _needs_gradient: Tensor) -> tuple[Tensor, ...]:
        ctx.recording = recording
        torch._foreach_copy_(recording.inputs, inputs)
        recording.forward.replay()
        return tuple(output.clone() for output in recording.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None]:
        torch._foreach_copy_(ctx.recording.output_gradients, gradients)
        ctx.recording.backward.replay()
        return None, None, None


def _fingerprint(model: nn.Module) -> list[Any] | None:
    """All that a recording takes as fixed, or None if the model now does something that one would miss."""
    facts: list[Any] = [torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")]
    for module in modules_of(model):
        state = vars(module)
        if (
            not type(module).__module__.startswith(KNOWN_MODULES)
            or state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or state.get("gradient_checkpointing")
        ):
            return None
        facts += state["training"], state.get("p")
        for weight in state["_parameters"].values():
            if weight is None:
                continue
            gradient = weight.grad
            if weight.requires_grad and (
                gradient is None or weight._backward_hooks or weight._post_accumulate_grad_hooks
            ):
                return None
            facts += weight.data_ptr(), weight.requires_grad and gradient.data_ptr()
    return facts


class Graphs:
    """Stands in for `packed_pass` in training. All shapes share memory, so each backward must follow its forward."""

    def __init__(self, device: torch.device) -> None:
        self.most_bytes = MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
        self._start_over(None)

    def _start_over(self, fingerprint: list[Any] | None) -> None:
        self.fingerprint, self.pool = fingerprint, torch.cuda.graph_pool_handle()
        self.sightings: Counter[tuple] = Counter()
        self.recordings: dict[tuple, _Recording] = {}

    def packed_pass(self, family: Bert, layout: Layout, tokens: Tensor, pooling: Pooling) -> tuple[Tensor, Tensor]:
        run = partial(packed_pass, family, pooling=pooling)
        activations = len(layout.owners) * len(family.layers) * family.config.hidden_size
        if activations * BYTES_AN_ACTIVATION > self.most_bytes:
            return run(layout, tokens)
        if (fingerprint := _fingerprint(family.model)) != self.fingerprint:
            self._start_over(fingerprint)
        shape = (*layout.blocks, len(layout.lengths), pooling)
        self.sightings[shape] += 1
        if fingerprint is None or self.sightings[shape] < SIGHTINGS:
            return run(layout, tokens)
        if shape not in self.recordings:
            self.recordings[shape] = _Recording(family.model, run, layout, tokens, self.pool)
        return _Replay.apply(self.recordings[shape], [*layout[1:], tokens], torch.empty(0, requires_grad=True))
