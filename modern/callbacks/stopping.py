"""The callbacks that end a run: at a step, after a count, or at a NaN."""

from __future__ import annotations

import math

import tensorflow as tf

from tpu_compat import log
from tpu_compat.modern.controller import Callback, LoopCall

tf1 = tf.compat.v1
# Steps that may pass before the global step first moves, as under gradient accumulation.
_PATIENCE = 20


class NanLossError(tf1.train.NanLossDuringTrainingError):  # type: ignore[name-defined]
    """Estimator's error, with the step in its message."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __str__(self) -> str:
        return f"NaN loss during training. {self._message}"


class StopAtStep(Callback):
    """Stops by the value of the global step, never by a count of iterations."""

    def __init__(self, steps: int | None, max_steps: int | None) -> None:
        self._steps = steps
        self.last = max_steps

    def start(self, step: int) -> None:
        if self.last is None and self._steps is not None:
            self.last = step + self._steps

    def before(self, call: LoopCall) -> None:
        if self.last is not None:
            call.end_at(self.last)
            if call.fixed:
                call.count = max(1, min(call.count, self.last - call.first_step))

    def after(self, call: LoopCall) -> None:
        call.stop_requested |= self.last is not None and call.step >= self.last


class StopAfterCount(Callback):
    """Ends an evaluation after so many batches."""

    def __init__(self, steps: int | None) -> None:
        self._steps = self._left = math.inf if steps is None else steps

    def start(self, step: int) -> None:
        self._left = self._steps

    def before(self, call: LoopCall) -> None:
        call.count = int(min(call.count, self._left))

    def after(self, call: LoopCall) -> None:
        self._left -= call.steps
        call.stop_requested |= self._left <= 0


class Watchdog(Callback):
    """Ends training at a NaN loss, and warns when the global step stands still."""

    def __init__(self) -> None:
        self._idle_steps = 0

    def after(self, call: LoopCall) -> None:
        if math.isnan(call.loss):
            raise NanLossError(
                f"It appeared on the way to step {call.step}; the last checkpoint is untouched. "
                "Lower the learning rate, or look for bad values in that batch."
            )
        if call.step != call.first_step:
            self._idle_steps = -1
        elif self._idle_steps >= 0:
            self._idle_steps += call.steps
        if self._idle_steps >= _PATIENCE:
            self.end(call.step)

    def end(self, step: int) -> None:
        if self._idle_steps > 0:
            log.logger.warning(
                "train_op did not advance the global step. If it never does, steps and max_steps "
                "cannot end the training; the result is still saved. Pass "
                "global_step=tf.train.get_global_step() to minimize or apply_gradients."
            )
        self._idle_steps = -1
