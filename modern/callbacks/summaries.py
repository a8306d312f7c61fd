"""Event files for TensorBoard, on the cadence of Estimator's stock hooks."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat.modern.callbacks import event_file
from tpu_compat.modern.controller import Callback, LoopCall
from tpu_compat.types import Nest, Tensor

tf1 = tf.compat.v1
# In seconds. A write takes as long as dozens of small steps.
_FREQUENT, _SECONDS_BETWEEN_WRITES = 0.1, 1.0


class _Discard:
    """An event writer that drops everything, for a task that writes nothing."""

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


class Events:
    """The event file of one folder, shared with any hook that writes there."""

    def __init__(self, folder: str | None) -> None:
        self.writer = _Discard() if folder is None else event_file.writer_for(folder)
        self._last: dict[tuple[str, ...], float] = {}

    def scalars(self, step: int, **values: float) -> None:
        """Write scalars, in batches if they come many times a second. Flush the writer in the end."""
        entries = [tf1.Summary.Value(tag=tag, simple_value=v) for tag, v in values.items()]
        now, file = time.time(), self.writer.event_writer
        event = tf1.Event(wall_time=now, step=step, summary=tf1.Summary(value=entries))
        is_frequent = now - self._last.get(tuple(values), 0) < _FREQUENT
        self._last[tuple(values)] = now
        if is_frequent and isinstance(file, event_file.EventFile):
            file.add_event(event, _SECONDS_BETWEEN_WRITES)
        else:
            self.writer.add_event(event)


class Summaries(Callback):
    """Writes after the first step, then every `every` steps. The values precede that update."""

    def __init__(self, events: Events, every: int, find_op: Callable[[], Tensor | None]) -> None:
        self._events = events
        self._every = every
        self._find_op = find_op
        self._summary_op: Tensor | None = None  # stays None when the loss is all there is to write
        self._due = 0

    def start(self, step: int) -> None:
        self._summary_op = self._find_op()
        self._due = step + 1
        self._events.writer.add_session_log(tf1.SessionLog(status=tf1.SessionLog.START), step + 1)

    def before(self, call: LoopCall) -> None:
        if self._summary_op is None:
            call.end_at(self._due)
        elif call.first_step + (call.count if call.fixed else 1) >= self._due:
            call.single()
            call.fetches[self] = self._summary_op
        else:
            call.end_at(self._due - 1)

    def after(self, call: LoopCall) -> None:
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


class StepRate(Callback):
    """Writes global_step/sec, and examples/sec where the batch size is known."""

    def __init__(self, events: Events, every: int, batch_size: int | None) -> None:
        self._events = events
        self._every = every
        self._batch_size = batch_size
        self._mark: tuple[int, float] | None = None

    def before(self, call: LoopCall) -> None:
        call.end_at(self._mark[0] + self._every if self._mark else call.first_step + 1)

    def after(self, call: LoopCall) -> None:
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


def write_metrics(folder: str, metrics: Mapping[str, Nest]) -> None:
    """An evaluation's scalars, at its global step."""
    scalars = {name: float(value) for name, value in metrics.items() if np.ndim(value) == 0}
    events = Events(folder)
    events.scalars(
        int(metrics["global_step"]), **{k: v for k, v in scalars.items() if k != "global_step"}
    )
    events.writer.flush()
