"""Estimator's stock hooks, as services that say when they are next due."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpu_compat import internals, log
from tpu_compat.modern.controller import Call, Service

tf1 = tf.compat.v1


class NanLossError(tf1.train.NanLossDuringTrainingError):  # type: ignore[name-defined]
    """Estimator's error, with the step in its message."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __str__(self) -> str:
        return f"NaN loss during training. {self._message}"


class StopAtStep(Service):
    """Stops by the value of the global step, never by a count of iterations."""

    def __init__(self, steps: int | None, max_steps: int | None) -> None:
        self._steps = steps
        self.last = max_steps

    def start(self, step: int) -> None:
        if self.last is None and self._steps is not None:
            self.last = step + self._steps

    def before(self, call: Call) -> None:
        if self.last is not None:
            call.end_at(self.last)
            if call.fixed:
                call.count = max(1, min(call.count, self.last - call.first_step))

    def after(self, call: Call) -> None:
        call.stop_requested |= self.last is not None and call.step >= self.last


class StopAfterCount(Service):
    def __init__(self, steps: int | None) -> None:
        self._left = math.inf if steps is None else steps

    def before(self, call: Call) -> None:
        call.count = int(min(call.count, self._left))

    def after(self, call: Call) -> None:
        self._left -= call.steps
        call.stop_requested |= self._left <= 0


class Watchdog(Service):
    """Ends training at a NaN loss, and warns when the global step stands still."""

    def __init__(self) -> None:
        self._idle_steps = 0

    def after(self, call: Call) -> None:
        if math.isnan(call.loss):
            raise NanLossError(
                f"It appeared on the way to step {call.step}; the last checkpoint is untouched. "
                "Lower the learning rate, or look for bad values in that batch."
            )
        if call.step != call.first_step:
            self._idle_steps = -1
        elif self._idle_steps == 0:
            self._idle_steps = call.steps
            log.logger.warning(
                "train_op did not advance the global step. If it never does, steps and max_steps "
                "cannot end the training; the result is still saved. Pass "
                "global_step=tf.train.get_global_step() to minimize or apply_gradients."
            )


class _Discard:
    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


class Events:
    """The event file of one folder, shared with any hook that writes there."""

    def __init__(self, folder: str | None) -> None:
        with internals.context.graph_mode():
            self.writer = _Discard() if folder is None else tf1.summary.FileWriterCache.get(folder)

    def scalars(self, step: int, **values: float) -> None:
        entries = [tf1.Summary.Value(tag=tag, simple_value=v) for tag, v in values.items()]
        self.writer.add_summary(tf1.Summary(value=entries), step)


class Summaries(Service):
    """Writes after the first step, then every `every` steps. The values precede that update."""

    def __init__(self, events: Events, every: int, find_op: Callable[[], Any] | None) -> None:
        self._events = events
        self._every = every
        self._find_op = find_op
        self._summary_op = None  # stays None when the loss is all there is to write
        self._due = 0

    def start(self, step: int) -> None:
        self._summary_op = self._find_op() if self._find_op else None
        self._due = step + 1
        self._events.writer.add_session_log(tf1.SessionLog(status=tf1.SessionLog.START), step + 1)

    def before(self, call: Call) -> None:
        if self._summary_op is None:
            call.end_at(self._due)
        elif call.first_step + (call.count if call.fixed else 1) >= self._due:
            call.single()
            call.fetches[self] = self._summary_op
        else:
            call.end_at(self._due - 1)

    def after(self, call: Call) -> None:
        if self in call.results:
            for summary in tf.nest.flatten(call.results[self]):
                self._events.writer.add_summary(summary, call.step)
        elif self._summary_op is None and call.step >= self._due:
            self._events.scalars(call.step, loss=call.loss)
        else:
            return
        self._due = call.step + self._every

    def close(self) -> None:
        self._events.writer.flush()


class StepRate(Service):
    """Writes global_step/sec, and examples/sec where the batch size is known."""

    def __init__(self, events: Events, every: int, batch_size: int | None) -> None:
        self._events = events
        self._every = every
        self._batch_size = batch_size
        self._mark: tuple[int, float] | None = None

    def before(self, call: Call) -> None:
        call.end_at(self._mark[0] + self._every if self._mark else call.first_step + 1)

    def after(self, call: Call) -> None:
        now = time.monotonic()
        if self._mark and call.step >= self._mark[0] + self._every:
            rates = {"global_step/sec": (call.step - self._mark[0]) / (now - self._mark[1])}
            if self._batch_size:
                rates["examples/sec"] = rates["global_step/sec"] * self._batch_size
            self._events.scalars(call.step, **rates)
        elif self._mark:
            return
        self._mark = (call.step, now)

    def close(self) -> None:
        self._events.writer.flush()
