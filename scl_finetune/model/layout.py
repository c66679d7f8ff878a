"""Where each text's tokens lie in one flat matrix with almost no padding.

Everything but attention works on that matrix. Attention views it as blocks of rows × width: either texts of one
length, a row each, or mixed texts packed into rows under a block-diagonal mask.
"""

import heapq
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

# On a CPU, texts of one length repay an attention call of their own from this many tokens. A GPU wants one call.
OWN_BLOCK_TOKENS = 128
# Attention over a row this wide costs about as much as the rest of the layer.
COSTLY_WIDTH = 600
# On a CPU a block holds about this many scores a head, so that they stay in the cache.
CPU_BLOCK_SCORES = 2**16
# A GPU's attention works in tiles of about this many tokens, so a narrower row saves nothing.
NARROWEST_ROUND_ROW = 64


class Block(NamedTuple):
    rows: int
    width: int
    mixed: bool


class Layout(NamedTuple):
    blocks: list[Block]
    starts: Tensor  # each text's first slot
    lengths: Tensor
    owners: Tensor  # each slot's text; the number of texts marks an unused slot
    columns: Tensor  # each slot's place in its text

    def spread(self, padded: Tensor) -> Tensor:
        """Values of … × texts × columns become … × slots, with 0 in unused slots."""
        return pad(padded, (0, 0, 0, 1))[..., self.owners, self.columns]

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


def _round_up(number: int, digits: int) -> int:
    """To this many leading binary digits."""
    step = 1 << max(0, number.bit_length() - digits)
    return -(-number // step) * step


def _pack_round(lengths: list[int]) -> tuple[Block, list[tuple[int, int]]]:
    width = _round_up(max(lengths[0], NARROWEST_ROUND_ROW), 1)
    rows = _round_up(-(-sum(lengths) // width), 3)
    while (trial := _deal(lengths, rows))[0].width > width:
        rows = _round_up(rows + 1, 3)
    return Block(rows, width, mixed=True), trial[1]


def plan(lengths: list[int], device: torch.device, few_shapes: bool = False) -> Layout:
    """With `few_shapes` there is one block of a round size, which many batches share."""
    by_length = defaultdict(list)
    for text, length in enumerate(lengths):
        by_length[length].append(text)
    blocks, starts, rest, used = [], [0] * len(lengths), [], 0
    for length, texts in sorted(by_length.items(), reverse=True):
        apart = len(by_length) == 1 or (device.type == "cpu" and length * len(texts) >= OWN_BLOCK_TOKENS)
        if apart and not few_shapes:
            most = max(1, CPU_BLOCK_SCORES // length**2) if device.type == "cpu" else len(texts)
            blocks += [Block(min(most, len(texts) - at), length, mixed=False) for at in range(0, len(texts), most)]
            for text in texts:
                starts[text], used = used, used + length
        else:
            rest += texts
    if rest:
        block, places = (_pack_round if few_shapes else _pack)([lengths[text] for text in rest])
        blocks.append(block)
        for text, (row, column) in zip(rest, places, strict=True):
            starts[text] = used + row * block.width + column
    counts, first = np.array(lengths), np.array(starts)
    texts_of_tokens = np.arange(len(lengths)).repeat(counts)
    columns = np.arange(len(texts_of_tokens)) - (counts.cumsum() - counts)[texts_of_tokens]
    places_of_slots = np.zeros((2, sum(sizes(blocks))), dtype=np.int64)
    places_of_slots[0] = len(lengths)
    places_of_slots[:, first[texts_of_tokens] + columns] = texts_of_tokens, columns
    joined = torch.from_numpy(np.concatenate([first, counts, *places_of_slots])).to(device)  # one transfer
    return Layout(blocks, *joined.split([len(lengths)] * 2 + [sum(sizes(blocks))] * 2))
