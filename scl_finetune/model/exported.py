"""An exported model, run by ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ..errors import require
from .batching import chunks, joined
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
        inputs = {spec.name: batch.get(spec.name, zeros) for spec in session.get_inputs()}

        def run(piece: dict[str, torch.Tensor]) -> Features:
            longest = piece["attention_mask"].sum(1).max()
            arrays = {name: ids[:, :longest].numpy() for name, ids in piece.items()}
            return Features(*map(torch.from_numpy, session.run(["sentence_embedding", "logits"], arrays)))

        if not in_pieces:
            return run(inputs)
        with ThreadPoolExecutor(self.threads) as pool:
            return joined(pool.map(run, chunks(inputs, size)))
