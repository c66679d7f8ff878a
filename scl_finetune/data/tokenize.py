"""Texts are tokenised once, into flat arrays from which batches are cut."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch

from .grid import chunked

# Few tokens are longer than this, so the rest of a long document need not be tokenised.
CHARACTERS_A_TOKEN = 12


@dataclass
class Tokens:
    inputs: dict[str, np.ndarray]  # input_ids, and token_type_ids for pairs: all texts end to end
    lengths: np.ndarray
    pad_id: int

    def __post_init__(self) -> None:
        self.starts = np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def batch(self, rows: Sequence[int] | np.ndarray) -> dict[str, torch.Tensor]:
        """Padded on the right."""
        columns = np.arange(self.lengths[rows].max())
        real = columns < self.lengths[rows][:, None]
        positions = (self.starts[rows][:, None] + columns) * real
        padded = {
            name: np.where(real, flat[positions], self.pad_id * (name == "input_ids"))
            for name, flat in self.inputs.items()
        }
        return {name: torch.from_numpy(values).long() for name, values in (padded | {"attention_mask": real}).items()}

    @staticmethod
    def join(parts: Sequence["Tokens"]) -> "Tokens":
        inputs = {name: np.concatenate([part.inputs[name] for part in parts]) for name in parts[0].inputs}
        return Tokens(inputs, np.concatenate([part.lengths for part in parts]), parts[0].pad_id)


def _encode(tokenizer: Any, rows: list[tuple[str, ...]], max_length: int) -> Tokens:
    def run(some: list[tuple[str, ...]]) -> Any:
        return tokenizer(
            *map(list, zip(*some, strict=True)), truncation=True, max_length=max_length, return_attention_mask=False
        )

    paired = len(rows[0]) > 1
    enough = max_length * CHARACTERS_A_TOKEN
    may_cut = not paired and tokenizer.truncation_side == "right"
    starts = [(row[0][:enough].rpartition(" ")[0],) if may_cut and len(row[0]) > enough else row for row in rows]
    encoded = run(starts)
    ids = encoded["input_ids"]
    if fell_short := [at for at, row in enumerate(rows) if starts[at] is not row and len(ids[at]) < max_length]:
        for at, whole in zip(fell_short, run([rows[at] for at in fell_short])["input_ids"], strict=True):
            ids[at] = whole
    # A tokenizer with no special tokens gives nothing for an empty text.
    columns = {"input_ids": [row or [tokenizer.pad_token_id] for row in ids]}
    if paired and "token_type_ids" in encoded:
        columns["token_type_ids"] = [row or [0] for row in encoded["token_type_ids"]]
    inputs = {name: np.fromiter(chain.from_iterable(column), np.int32) for name, column in columns.items()}
    return Tokens(inputs, np.array([len(row) for row in columns["input_ids"]]), tokenizer.pad_token_id)


def tokenize(tokenizer: Any, texts: pd.DataFrame | Sequence[str], max_length: int) -> Tokens:
    """Single texts, or a table with the column text and perhaps pair."""
    columns = (
        [texts[name] for name in ("text", "pair") if name in texts] if isinstance(texts, pd.DataFrame) else [texts]
    )
    rows = ((row, sum(map(len, row)) * 4) for row in zip(*columns, strict=True))
    return Tokens.join([_encode(tokenizer, chunk, max_length) for chunk in chunked(rows)])
