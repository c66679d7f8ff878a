"""Where to compute, and in what precision."""

import os
from contextlib import AbstractContextManager, nullcontext

import torch

from ..errors import SCLError, log


def pick_device(device: str) -> str:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device == "auto":
        return next(name for name, present in available.items() if present)
    if not available.get(device.partition(":")[0]):
        raise SCLError(f"torch finds no {device} device here. Use --device cpu, or install torch for your GPU.")
    return device


def pick_precision(precision: str, device: str) -> str:
    if precision == "auto":
        if device != "cuda":
            return "fp32"
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if precision == "fp16" and device == "cpu":
        raise SCLError("fp16 needs a GPU. On a CPU use fp32, or bf16 if the processor has it.")
    if precision == "bf16" and device == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        log.warning("This processor has no bf16 instructions: fp32 will be faster.")
    return precision


def autocast(precision: str, device: str) -> AbstractContextManager:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.partition(":")[0], torch.bfloat16 if precision == "bf16" else torch.float16)


def process_count() -> int:
    """As torchrun and accelerate launch announce it."""
    return int(os.environ.get("WORLD_SIZE", 1))
