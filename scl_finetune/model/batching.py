"""Many texts through a model: in batches of like length under a token budget, and back in their own order."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ..data.tokenize import Tokens
from ..options import Pooling
from .features import Features, features

# A CPU is fastest while a batch's activations fit its cache; a GPU needs large batches to be busy.
CPU_TOKEN_BUDGET, GPU_TOKEN_BUDGET = 2048, 32768

Forward = Callable[[dict[str, torch.Tensor]], Features]


def batches(lengths: np.ndarray, budget: int) -> Iterator[np.ndarray]:
    order, start = np.argsort(-lengths, kind="stable"), 0
    while start < len(order):
        count = max(1, budget // int(lengths[order[start]]))
        yield order[start : start + count]
        start += count


def chunks(batch: dict[str, torch.Tensor], size: int | None) -> list[dict[str, torch.Tensor]]:
    rows = len(next(iter(batch.values())))
    return [
        {name: values[at : at + (size or rows)] for name, values in batch.items()}
        for at in range(0, rows, size or rows)
    ]


def joined(parts: Iterable[Features]) -> Features:
    return Features(*map(torch.cat, zip(*parts, strict=True)))


def run_batches(forward: Forward, tokens: Tokens, budget: int, rows: np.ndarray | None = None) -> Features:
    rows = np.arange(len(tokens)) if rows is None else rows
    results: list[torch.Tensor] = []
    for positions in batches(tokens.lengths[rows], budget):
        outputs = forward(tokens.batch(rows[positions]))
        results = results or [torch.empty(len(rows), output.shape[1]) for output in outputs]
        for result, output in zip(results, outputs, strict=True):
            result[positions] = output.to(result)
    return Features(*results)


def token_budget(device: torch.device) -> int:
    return CPU_TOKEN_BUDGET if device.type == "cpu" else GPU_TOKEN_BUDGET


def forward_of(model: Any, pooling: Pooling, packing: bool = True) -> Forward:
    @torch.no_grad()
    def forward(batch: dict[str, torch.Tensor]) -> Features:
        if model.training:
            model.eval()
        return features(model, {name: values.to(model.device) for name, values in batch.items()}, pooling, packing)

    return forward
