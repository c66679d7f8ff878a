"""An exported model, run by ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import require
from .features import Features

PIECE_TOKENS = 512


class Exported:
    """A large batch goes in pieces, a thread to each, which beats sharing every operator among the threads."""

    def __init__(self, path: Path) -> None:
        self.runtime, self.path = require("onnxruntime", "onnx"), path
        self.threads = torch.get_num_threads()
        self.token_budget = 16 * PIECE_TOKENS * self.threads
        self.sessions: dict[int, Any] = {}

    def _session(self, threads: int) -> Any:
        if threads not in self.sessions:
            options = self.runtime.SessionOptions()
            options.intra_op_num_threads = threads
            self.sessions[threads] = self.runtime.InferenceSession(self.path, options, ["CPUExecutionProvider"])
        return self.sessions[threads]

    def __call__(self, batch: dict[str, torch.Tensor]) -> Features:
        rows, width = batch["input_ids"].shape
        size = max(1, PIECE_TOKENS // width)
        in_pieces = rows >= size * self.threads
        session = self._session(1 if in_pieces else self.threads)
        zeros = torch.zeros_like(batch["input_ids"])
        inputs = {spec.name: batch.get(spec.name, zeros).numpy() for spec in session.get_inputs()}

        def run(some: slice) -> list[np.ndarray]:
            longest = inputs["attention_mask"][some].sum(1).max()
            piece = {name: ids[some, :longest] for name, ids in inputs.items()}
            return session.run(["sentence_embedding", "logits"], piece)

        if not in_pieces:
            return Features(*map(torch.from_numpy, run(slice(None))))
        with ThreadPoolExecutor(self.threads) as pool:
            pieces = pool.map(run, (slice(start, start + size) for start in range(0, rows, size)))
        return Features(*(torch.from_numpy(np.concatenate(parts)) for parts in zip(*pieces, strict=True)))
