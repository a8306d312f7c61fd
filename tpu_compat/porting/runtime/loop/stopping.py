"""Timers, and the hooks that end a training."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any


class Every:
    """A timer that goes by steps or by seconds. It is due until it is first marked."""

    def __init__(self, steps: int | None = None, secs: float | None = None) -> None:
        self.steps, self.secs = steps or math.inf, math.inf if secs is None else secs
        self.step = self.time = -math.inf

    def is_due(self, step: int) -> bool:
        return step - self.step >= self.steps or time.monotonic() - self.time >= self.secs

    def mark(self, step: int) -> None:
        self.step, self.time = step, time.monotonic()


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that gets a first SIGTERM or Ctrl-C, so that there is time to save."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, usual[number])

    numbers = [signal.SIGTERM, signal.SIGINT] * (
        threading.current_thread() is threading.main_thread()
    )
    usual: dict[int, Any] = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


class StopAtStep:
    """tf.train.StopAtStepHook."""

    def __init__(self, num_steps: int | None = None, last_step: int | None = None) -> None:
        self.num_steps, self.last_step = num_steps, last_step

    def next_look(self, run: Any) -> float:
        """The global step at which to ask `should_stop`, at the latest."""
        if self.last_step is None:
            self.last_step = run.first_step() + self.num_steps
        return self.last_step

    def should_stop(self, run: Any) -> bool:
        return run.step >= self.next_look(run)


class EarlyStopping:
    """Estimator's stop_if_... hooks, for a metric past a threshold, or no better for long."""

    def __init__(
        self,
        metric: str,
        higher_is_better: bool,
        threshold: float | None = None,
        patience_steps: int | None = None,
        eval_dir: str = "eval",
        min_steps: int = 0,
        every_steps: int | None = None,
        every_secs: float | None = None,
    ) -> None:
        self.metric, self.higher_is_better = metric, higher_is_better
        self.every_steps, self.every_secs = every_steps, every_secs
        self.threshold, self.patience_steps = threshold, patience_steps
        self.eval_dir, self.min_steps = eval_dir, min_steps
        self.timer = Every(every_steps, every_secs)

    def next_look(self, run: Any) -> float:
        return run.step + 1 if self.timer.step < 0 else self.timer.step + self.timer.steps

    def should_stop(self, run: Any) -> bool:
        if not self.timer.is_due(run.step):
            return False
        self.timer.mark(run.step)
        best, best_step, sign = -math.inf, math.inf, 1 if self.higher_is_better else -1
        for scores in run.history(self.eval_dir):
            step, value = scores["global_step"], sign * scores[self.metric]
            if step < self.min_steps:
                continue
            if value > best:
                best, best_step = value, step
            if self.threshold is not None and value > sign * self.threshold:
                return True
            if self.patience_steps is not None and step - best_step >= self.patience_steps:
                return True
        return False
