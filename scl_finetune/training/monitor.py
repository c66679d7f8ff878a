"""Averages the loss's parts for the log, and watches for a run that has gone wrong."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from ..errors import SCLError, log

MOST_BAD_STEPS = 5
COLLAPSED = 1e-3


def diverged(step: int) -> SCLError:
    return SCLError(
        f"The loss or the weights are not finite from step {step} on, so nothing of them is saved or pushed. "
        "Lower --learning-rate, raise --temperature, or use --precision fp32."
    )


class Monitor:
    def __init__(self) -> None:
        self.values: dict[str, list[Tensor]] = defaultdict(list)
        self.bad_since: int | None = None
        self.warned = False

    def record(self, loss: Tensor, parts: dict[str, Tensor], step: int) -> None:
        for name, value in parts.items():
            self.values[name].append(value)
        if loss.isfinite():
            self.bad_since = None
            return
        self.bad_since = self.bad_since or step
        if step - self.bad_since + 1 >= MOST_BAD_STEPS:
            raise diverged(self.bad_since)

    def means(self) -> dict[str, float]:
        """Since the last call. Every process has the same values, as each computes the joined batch's loss."""
        means = {name: torch.stack(values).nanmean().item() for name, values in self.values.items()}
        self.values.clear()
        return {name: value for name, value in means.items() if not math.isnan(value)}

    def check_separation(self, means: dict[str, float], step: int) -> None:
        """By separation and not by the loss, which in a healthy two-class run also stays near ln(N−1)."""
        if abs(means.get("separation", 1)) < COLLAPSED and not self.warned:
            self.warned = True
            log.warning(
                f"At step {step}, texts of one class lie no closer than others: the embedding may have collapsed. "
                "Try a lower learning rate or λ."
            )
