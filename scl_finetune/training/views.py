"""A batch of rows becomes the texts to encode, each with a label to contrast by and an id."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import SCLError
from ..model.features import TOKEN_INPUTS
from ..options import Objective

Inputs = dict[str, Tensor]

# Sentence pairs and triplets come as one batch: all anchors, then all positives, then all negatives.
TEXTS_A_ROW = "texts_a_row"
EXTRA_TEXTS = ("positive", "negative")
EXTRA_COLUMNS = [f"{role}_{name}" for role in EXTRA_TEXTS for name in TOKEN_INPUTS]


class Views(NamedTuple):
    inputs: Inputs
    labels: Tensor  # a given negative has the complement, ~label, of its anchor's
    ids: Tensor
    is_first: Tensor  # the row's own text, as against another view of it, its positive or its negative

    def rows(self, mask: Tensor) -> "Views":
        return Views({name: values[mask] for name, values in self.inputs.items()}, *(part[mask] for part in self[1:]))


@dataclass
class StackingCollator:
    """Lets the user's collator pad rows that have positive_input_ids, and perhaps negative_input_ids."""

    collate: Callable[[list[dict[str, Any]]], Any]

    def __call__(self, rows: list[dict[str, Any]]) -> Any:
        prefixes = ["", *(f"{role}_" for role in EXTRA_TEXTS if f"{role}_input_ids" in rows[0])]
        shared = [name for name in TOKEN_INPUTS if all(prefix + name in rows[0] for prefix in prefixes)]
        batch = self.collate([{name: row[prefix + name] for name in shared} for prefix in prefixes for row in rows])
        return {**batch, TEXTS_A_ROW: len(prefixes)}


def view_count(objective: Objective, texts_a_row: int) -> int:
    needs_twin = objective.mode == "simcse" and texts_a_row == 1
    if needs_twin and objective.views == 1:
        raise SCLError("An unlabelled text's only positive is its other view. Use --views 2 or more.")
    return objective.views or (2 if needs_twin or objective.augment else 1)


def differ_by_dropout(objective: Objective, texts_a_row: int = 1) -> bool:
    """Whether there are several views of a text, and nothing else tells them apart."""
    return view_count(objective, texts_a_row) > 1 and objective.augment in (None, "dropout")


def text_ids(inputs: Inputs) -> Tensor:
    """A 62-bit hash of each text's tokens, the same under any padding and on every process."""
    if "input_ids" not in inputs:
        return torch.randint(2**62, inputs["inputs_embeds"].shape[:1], device=inputs["inputs_embeds"].device)
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).long()
    mixed = inputs["input_ids"].long() + (real.cumsum(1) << 32)
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        mixed = mixed * multiplier
        mixed = mixed ^ (mixed >> 29)
    return (mixed * real).sum(1) & (2**62 - 1)


def _stack(batches: list[Inputs], pad_id: int) -> Inputs:
    if len(batches) == 1:
        return batches[0]

    def widened(name: str, values: Tensor, width: int) -> Tensor:
        return (
            pad(values, (0, width - values.shape[1]), value=pad_id * (name == "input_ids"))
            if width > values.shape[1]
            else values
        )

    names = batches[-1].keys() & batches[0].keys()
    widths = {name: max(batch[name].shape[1] for batch in batches) for name in names}
    return {name: torch.cat([widened(name, batch[name], widths[name]) for batch in batches]) for name in sorted(names)}


def make_views(
    inputs: Inputs, labels: Tensor | None, texts_a_row: int, count: int, change: Callable[[Inputs], Inputs], pad_id: int
) -> Views:
    """With no labels, a text's label is its row's id."""
    ids = text_ids(inputs)
    rows = len(ids) // texts_a_row
    if labels is None:
        labels = torch.cat([ids[:rows], ids[:rows], ~ids[:rows]][:texts_a_row])
    if count > 1 and "input_ids" in inputs and "attention_mask" not in inputs:
        inputs = inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}
    stacked = _stack([inputs, *(change(inputs) for _ in range(count - 1))], pad_id)
    is_first = torch.arange(count * len(ids), device=ids.device) < rows
    return Views(stacked, torch.cat([labels] * count), ids.repeat(count), is_first)
