"""The command's progress line, and its checkpoints on a timer and on a signal."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import TrainerCallback

from ..errors import Interrupted, log

SAVE_EVERY_SECONDS, LONG_RUN_SECONDS = 300, 120
SHOWN = ("ce_loss", "scl_loss", "eval_accuracy", "eval_spearman")


class Progress(TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.shown: dict[str, str] = {}
        hidden = not state.is_world_process_zero or not log.isEnabledFor(logging.INFO)
        self.bar = tqdm(
            desc="Training",
            total=state.max_steps,
            initial=state.global_step,
            unit="step",
            disable=hidden,
            mininterval=0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 15,
            maxinterval=60,
            smoothing=0.05,
        )

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.bar.update()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        self.shown |= {name: f"{logs[name]:.3f}" for name in SHOWN if name in logs}
        self.bar.set_postfix(self.shown, refresh=False)

    def close(self) -> None:
        if hasattr(self, "bar"):
            self.bar.close()


@contextmanager
def on_signals(react: Callable[[int], None]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _frame: react(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def stop_at_once(number: int) -> None:
    raise Interrupted("Stopped.", number)


class Saver(TrainerCallback):
    """Saves every `steps` or every few minutes. After Ctrl-C or SIGTERM it finishes the step, saves and stops."""

    def __init__(self, steps: int | None) -> None:
        self.steps = steps
        self.start = self.last_save = time.monotonic()
        self.received = self.stopping = 0

    def note(self, number: int) -> None:
        if self.received and number == signal.SIGINT and not torch.distributed.is_initialized():
            stop_at_once(number)
        self.received = number

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        overdue = time.monotonic() - self.last_save > SAVE_EVERY_SECONDS
        due = state.global_step % self.steps == 0 if self.steps else overdue
        # Scoring and saving come next, and a long run should not be lost in them.
        due |= state.global_step == state.max_steps and time.monotonic() - self.start > LONG_RUN_SECONDS
        wishes = [self.received, int(due)]
        if args.world_size > 1:  # clocks and signals differ between processes, and saving needs them all
            agreed = torch.tensor(wishes, device=args.device)
            torch.distributed.all_reduce(agreed, torch.distributed.ReduceOp.MAX)
            wishes = agreed.tolist()
        self.stopping = wishes[0]
        control.should_save |= any(wishes)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.last_save = time.monotonic()
        if self.stopping:
            raise Interrupted(f"Stopped at step {state.global_step} of {state.max_steps}, and saved.", self.stopping)
