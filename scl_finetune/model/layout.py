"""Where each text's tokens lie in one flat matrix with almost no padding.

Everything but attention works on that matrix. Attention views it as blocks of rows × width: either texts of one
length, a row each, or mixed texts packed into rows under a block-diagonal mask.
"""

import heapq
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

# On a CPU, texts of one length repay an attention call of their own from this many tokens. A GPU wants one call.
OWN_BLOCK_TOKENS = 128
# Attention over a row this wide costs about as much as the rest of the layer.
COSTLY_WIDTH = 600
# On a CPU a block holds about this many scores a head, so that they stay in the cache.
CPU_BLOCK_SCORES = 2**16


class Block(NamedTuple):
    rows: int
    width: int
    mixed: bool


class Layout(NamedTuple):
    blocks: list[Block]
    starts: Tensor  # each text's first slot
    slots: Tensor  # each real token's slot, in the batch's order
    owners: Tensor  # each slot's text; the number of texts marks an unused slot

    def spread(self, values: Tensor, unused: int = 0) -> Tensor:
        """One value for each real token becomes one for each slot."""
        return values.new_full(self.owners.shape, unused).index_copy_(0, self.slots, values)

    def masks(self, dtype: torch.dtype) -> list[Tensor | None]:
        """For each block, an additive mask that keeps its texts apart. Unused slots attend to each other."""
        masks: list[Tensor | None] = []
        for block, owners in zip(self.blocks, self.owners.split(sizes(self.blocks)), strict=True):
            owners = owners.view(block.rows, 1, block.width, 1)
            masks.append(additive(owners == owners.mT, dtype) if block.mixed else None)
        return masks


def sizes(blocks: list[Block]) -> list[int]:
    return [block.rows * block.width for block in blocks]


def additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)


def _deal(lengths: list[int], rows: int) -> tuple[Block, list[tuple[int, int]]]:
    """Put each text, longest first, into the emptiest row. Gives the block and each text's (row, column)."""
    loads = [(0, row) for row in range(rows)]
    places = []
    for length in lengths:
        load, row = loads[0]
        places.append((row, load))
        heapq.heapreplace(loads, (load + length, row))
    return Block(rows, max(loads)[0], mixed=True), places


def _pack(lengths: list[int]) -> tuple[Block, list[tuple[int, int]]]:
    full_rows = sum(lengths) // lengths[0]
    counts = {full_rows + 1, full_rows, full_rows - 1, full_rows * 3 // 4, full_rows // 2, len(lengths)}
    trials = (_deal(lengths, rows) for rows in sorted(counts) if 0 < rows <= len(lengths))
    return min(trials, key=lambda trial: trial[0].rows * trial[0].width * (COSTLY_WIDTH + trial[0].width))


def plan(lengths: list[int], device: torch.device) -> Layout:
    by_length = defaultdict(list)
    for text, length in enumerate(lengths):
        by_length[length].append(text)
    blocks, starts, rest, used = [], [0] * len(lengths), [], 0
    for length, texts in sorted(by_length.items(), reverse=True):
        if len(by_length) == 1 or (device.type == "cpu" and length * len(texts) >= OWN_BLOCK_TOKENS):
            most = max(1, CPU_BLOCK_SCORES // length**2) if device.type == "cpu" else len(texts)
            blocks += [Block(min(most, len(texts) - at), length, mixed=False) for at in range(0, len(texts), most)]
            for text in texts:
                starts[text], used = used, used + length
        else:
            rest += texts
    if rest:
        block, places = _pack([lengths[text] for text in rest])
        blocks.append(block)
        for text, (row, column) in zip(rest, places, strict=True):
            starts[text] = used + row * block.width + column
    counts, first = torch.tensor(lengths), torch.tensor(starts)
    texts_of_tokens = torch.repeat_interleave(counts)
    slots = torch.arange(len(texts_of_tokens)) + (first - counts.cumsum(0) + counts)[texts_of_tokens]
    owners = torch.full((sum(sizes(blocks)),), len(lengths)).index_copy_(0, slots, texts_of_tokens)
    return Layout(blocks, first.to(device), slots.to(device), owners.to(device))
