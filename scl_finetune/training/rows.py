"""Training rows: the command's own data set, and what the trainer needs to know of a user's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from ..data.tokenize import Tokens
from .views import EXTRA_TEXTS, TEXTS_A_ROW


@dataclass
class Rows(torch.utils.data.Dataset):
    """Cuts whole batches from flat arrays. For pairs and triplets, `tokens` holds one column after another."""

    tokens: Tokens
    labels: np.ndarray | None
    texts_a_row: int = 1

    def __len__(self) -> int:
        return len(self.tokens) // self.texts_a_row

    def __getitems__(self, rows: list[int]) -> dict[str, Any]:
        batch = self.tokens.batch([row + column * len(self) for column in range(self.texts_a_row) for row in rows])
        if self.labels is None:
            return {**batch, TEXTS_A_ROW: self.texts_a_row}
        return {**batch, "labels": torch.from_numpy(self.labels[rows])}


def as_collated(batch: Any) -> Any:
    """The collator for `Rows`, whose batches come whole."""
    return batch


def texts_a_row(dataset: Any) -> int:
    if isinstance(dataset, Rows):
        return dataset.texts_a_row
    first = next(iter(dataset))
    return 1 + sum(f"{role}_input_ids" in first for role in EXTRA_TEXTS)


def holds_pairs(dataset: Any, tokenizer: Any) -> bool:
    """Whether the first row has a separator in it, besides the one that ends it."""
    first: Any = {} if dataset is None or isinstance(dataset, Rows) else next(iter(dataset), {})
    ids = np.asarray(first.get("input_ids", []) if hasattr(first, "get") else [])
    return int(np.count_nonzero(ids == getattr(tokenizer, "sep_token_id", None))) > 1


def labels_of(dataset: Any) -> np.ndarray | None:
    """Class numbers or multi-hot rows, if they can be had before training."""
    if isinstance(dataset, Rows):
        return dataset.labels
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
        return None
    first = dataset[0]
    column = next((name for name in ("labels", "label") if hasattr(first, "keys") and name in first), None)
    if column is None:
        return None
    if isinstance(dataset, Dataset) and dataset.format["type"] != "custom":
        # Dataset's own indexing follows a shuffle or a split row by row, thirty times slower.
        cells = dataset.data.table.select([column])
        cells = cells if dataset._indices is None else cells.take(dataset._indices.column(0))
        labels = Dataset(cells).with_format("numpy")[:][column]
    else:
        labels = np.array([np.asarray(dataset[row][column]) for row in range(len(dataset))])
    if labels.dtype.kind not in "biuf":
        return None
    return labels if labels.ndim > 1 and labels.shape[1] > 1 else labels.reshape(-1).astype(np.int64)
