"""An order of rows in which each batch holds positives."""

from collections.abc import Iterator

import numpy as np
from torch.utils.data import Sampler


def chance_of_positive(labels: np.ndarray, batch_size: int) -> float:
    """The share of anchors with a positive in a random batch."""
    sizes = np.unique(labels, return_counts=True)[1]
    same = (sizes - 1) / max(len(labels) - 1, 1)
    return float((sizes / len(labels) * (1 - (1 - same) ** (batch_size - 1))).sum())


class ClassAwareSampler(Sampler[int]):
    """Each row once an epoch, in twos of one class, with each class's twos spread evenly over the epoch.

    It knows nothing of ranks: every process draws the same order, and accelerate deals out the batches.
    """

    def __init__(self, labels: np.ndarray, batch_size: int, seed: int) -> None:
        self.labels = np.unique(labels, return_inverse=True)[1]
        self.batch_size, self.seed, self.epoch = batch_size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.labels)

    def _groups(self, random: np.random.Generator) -> list[list[int]]:
        """Rows in twos. An odd row joins its class's last two, or stands alone if batches are tiny."""
        rows = random.permutation(len(self))
        rows = rows[np.argsort(self.labels[rows], kind="stable")]
        groups, places = [], []
        for members in np.split(rows, np.cumsum(np.bincount(self.labels))[:-1]):
            count = max(len(members) // 2, 1)
            own = members[: 2 * count].reshape(count, -1).tolist()
            own[random.integers(count)] += members[2 * count :].tolist()
            groups += own
            places.append((np.arange(count) + random.random(count)) / count)
        return [groups[at] for at in np.argsort(np.concatenate(places))]

    def __iter__(self) -> Iterator[int]:
        waiting = self._groups(np.random.default_rng([self.seed, self.epoch]))[::-1]
        room, classes = self.batch_size, set[int]()
        while waiting:
            group = waiting.pop(self._next(waiting, room, classes))
            yield from group
            classes.add(self.labels[group[0]])
            if len(group) >= room:
                classes = {self.labels[group[0]]} if len(group) > room else set()
            room = (room - len(group) - 1) % self.batch_size + 1

    def _next(self, waiting: list[list[int]], room: int, classes: set[int]) -> int:
        """The next group in line. Near a batch's end, the nearest one that fits whole and keeps the batch mixed."""
        if room > 4:
            return -1

        def flaws(at: int) -> tuple[bool, bool]:
            left = room - len(waiting[at])
            return left < 2 and classes <= {self.labels[waiting[at][0]]}, left < 0 or left == 1

        return min(range(-1, -1 - min(len(waiting), 16), -1), key=flaws)
