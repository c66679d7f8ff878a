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
# So does a single text of this length: a row holds too few of them to be filled well.
OWN_BLOCK_LENGTH = 48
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


# A block, and each text's (row, column) in it.
Packing = tuple[Block, list[tuple[int, int]]]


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


def _deal(lengths: list[int], rows: int) -> Packing:
    """Put each text, longest first, into the emptiest row."""
    loads = [(0, row) for row in range(rows)]
    places = []
    for length in lengths:
        load, row = loads[0]
        places.append((row, load))
        heapq.heapreplace(loads, (load + length, row))
    return Block(rows, max(loads)[0], mixed=True), places


def _fill(lengths: list[int], width: int) -> Packing:
    """Give each row the longest text left, and those that fill it best. Tighter than dealing, but quadratic."""
    left, places, rows = list(range(len(lengths))), {}, 0
    while left:
        totals = [1]  # bit t of the k-th is set if some of the last k texts have t tokens in all
        fitting = (2 << (width - lengths[left[0]])) - 1
        for text in left[:0:-1]:
            totals.append((totals[-1] | totals[-1] << lengths[text]) & fitting)
        room = lengths[left[0]] + totals[-1].bit_length() - 1
        for text, reachable in zip(left, reversed(totals), strict=True):
            if (reachable << lengths[text] >> room) & 1:
                room -= lengths[text]
                places[text] = rows, room
        left, rows = [text for text in left if text not in places], rows + 1
    return Block(rows, width, mixed=True), [places[text] for text in range(len(lengths))]


def _pack(lengths: list[int], on_cpu: bool) -> Packing:
    """Only a CPU takes long enough over an unused slot to repay filling, and it has few texts left to pack."""
    full_rows = sum(lengths) // lengths[0]
    near = {full_rows + 1, full_rows, full_rows - 1, full_rows * 3 // 4, full_rows // 2, len(lengths)}
    counts = [rows for rows in sorted(near) if 0 < rows <= len(lengths)]
    trials = [_deal(lengths, rows) for rows in counts]
    if on_cpu:
        trials += [_fill(lengths, max(lengths[0], sum(lengths) // rows + 1)) for rows in counts[:-1]]
    return min(trials, key=lambda trial: trial[0].rows * trial[0].width * (COSTLY_WIDTH + trial[0].width))


def _round_up(number: int, digits: int) -> int:
    """To this many leading binary digits."""
    step = 1 << max(0, number.bit_length() - digits)
    return -(-number // step) * step


def _pack_round(lengths: list[int]) -> Packing:
    width = _round_up(max(lengths[0], NARROWEST_ROUND_ROW), 1)
    rows = _round_up(-(-sum(lengths) // width), 3)
    while (trial := _deal(lengths, rows))[0].width > width:
        rows = _round_up(rows + 1, 3)
    return Block(rows, width, mixed=True), trial[1]


def plan(lengths: list[int], device: torch.device, few_shapes: bool = False) -> Layout:
    """With `few_shapes` there is one block of a round size, which many batches share."""
    by_length, on_cpu = defaultdict(list), device.type == "cpu"
    for text, length in enumerate(lengths):
        by_length[length].append(text)
    blocks, starts, rest, used = [], [0] * len(lengths), [], 0
    for length, texts in sorted(by_length.items(), reverse=True):
        repays = length >= OWN_BLOCK_LENGTH or length * len(texts) >= OWN_BLOCK_TOKENS
        if (len(by_length) == 1 or (on_cpu and repays)) and not few_shapes:
            most = max(1, CPU_BLOCK_SCORES // length**2) if on_cpu else len(texts)
            blocks += [Block(min(most, len(texts) - at), length, mixed=False) for at in range(0, len(texts), most)]
            for text in texts:
                starts[text], used = used, used + length
        else:
            rest += texts
    if rest:
        mixed = [lengths[text] for text in rest]
        block, places = _pack_round(mixed) if few_shapes else _pack(mixed, on_cpu)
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
