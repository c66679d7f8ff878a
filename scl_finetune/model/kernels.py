"""Faster CPU routes for linear layers, dropout and embeddings. They apply only inside `kernels()`."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Below this many multiplications, setting up a oneDNN call costs more than it saves.
SMALL_PRODUCT = 2**22
# In inference on fewer tokens than this, routing each operator through Python costs more than oneDNN saves.
FEW_TOKENS = 32


@cache
def onednn_is_faster() -> bool:
    """torch sends float32 products to MKL, which leaves AVX-512 unused on AMD's processors."""
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f"))


if onednn_is_faster():
    # oneDNN and torch's layer over it each keep 1,024 kernels, and almost every packed batch has a new shape: that
    # holds hundreds of megabytes. They read these settings on their first use.
    for setting in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(setting, "32")


def _times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _times_transposed(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            _times_transposed(gradient, weight.T) if for_inputs else None,
            _times_transposed(gradient.T, inputs.T) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    plain = input.ndim == 2 and input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if plain and len(input) * weight.numel() >= SMALL_PRODUCT and onednn_is_faster():
        return _Linear.apply(input, weight, bias)
    return functional.linear(input, weight, bias)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Four 16-bit draws from each random number, where torch's CPU dropout spends a whole one on each element."""
    dropped = round(p * 2**16)
    if not training or not 0 < dropped < 2**16:
        return functional.dropout(input, p, training)
    bits = torch.empty((input.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: input.numel()].view(input.shape)
    keep = draws.clamp_(dropped - 2**15 - 1, dropped - 2**15).sub_(dropped - 2**15 - 1)
    return input * keep.to(input.dtype).mul_(2**16 / (2**16 - dropped))


def _embedding(input: Tensor, weight: Tensor, **settings: Any) -> Tensor:
    """Where a dense gradient is kept, add the batch's few rows to it, and build no second table of zeros."""
    kept = weight.is_leaf and weight.grad is not None and not weight.grad.is_sparse
    return functional.embedding(input, weight, **settings | ({"sparse": True} if kept else {}))


_ROUTES: dict[Callable, Callable] = {
    functional.linear: _linear,
    functional.dropout: dropout,
    functional.embedding: _embedding,
}


class _CpuKernels(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return _ROUTES.get(func, func)(*args, **kwargs or {})


def kernels(tokens: Tensor, training: bool) -> AbstractContextManager:
    """`tokens` has a row for each. The routing costs a Python call an operator, so it is on only where it can gain."""
    gains = training or (onednn_is_faster() and len(tokens) >= FEW_TOKENS)
    return _CpuKernels() if tokens.is_cpu and gains else nullcontext()
