"""Runs a user's SessionRunHooks between the calls of the modern loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tpu_compat import scopes
from tpu_compat.errors import UnsupportedError
from tpu_compat.modern.controller import Call, Service
from tpu_compat.modern.graph_run import GraphRun
from tpu_compat.modern.loop import NEVER
from tpu_compat.modern.session import refuse_tracing

train = tf.compat.v1.train
_TIMED = (train.CheckpointSaverHook, train.StepCounterHook, train.SummarySaverHook)
# They judge by the global step that they saw a step or two earlier.
_NOTICE = 2


class Hook(Service):
    """A hook that looks at single steps gets them one at a time; on a TPU, one loop at a time."""

    def __init__(self, hook: Any, run: GraphRun) -> None:
        if isinstance(hook, train.ProfilerHook):
            raise UnsupportedError(
                "ProfilerHook traces a Session, and the modern backend has none. Use "
                "tf.profiler.experimental.start() and stop(), or the legacy backend."
            )
        self._hook = hook
        self._run = run
        self._context: Any = None
        self._awake = False
        self._watches_steps = any(
            getattr(getattr(hook, name), "__func__", None)
            is not getattr(train.SessionRunHook, name)
            for name in ("before_run", "after_run")
        )

    def begin(self) -> None:
        with self._in_graph():
            self._hook.begin()

    def start(self, step: int) -> None:
        with self._in_graph():
            self._hook.after_create_session(self._run.session, self._run.coordinator)

    def before(self, call: Call) -> None:
        self._awake = self._watches_steps and not self._sleeps_through(call)
        if not self._awake:
            return
        call.single()
        captured = self._run.captured
        asked = captured.predictions
        if asked is None:
            asked = [*captured.step_ops, captured.loss]
        self._context = train.SessionRunContext(train.SessionRunArgs(asked), self._run.session)
        with self._in_graph():
            request = self._hook.before_run(self._context)
        if request is None:
            return
        refuse_tracing(request.options)
        if request.fetches is not None:
            call.fetches[self] = request.fetches
        feeds = self._run.session.flatten_feeds(request.feed_dict or {})
        if twice := feeds.keys() & call.feeds.keys():
            raise RuntimeError(f"Two hooks feed the same tensor: {sorted(twice)}.")
        call.feeds.update(feeds)

    def after(self, call: Call) -> None:
        if self._awake:
            options, metadata = tf.compat.v1.RunOptions(), tf.compat.v1.RunMetadata()
            with self._in_graph():
                values = train.SessionRunValues(call.results.get(self), options, metadata)
                self._hook.after_run(self._context, values)
            call.stop_requested |= self._context.stop_requested
        elif type(self._hook) is train.LoggingTensorHook:
            self._hook._iter_count += call.steps
        call.stop_requested |= self._run.coordinator.should_stop()

    def end(self, step: int) -> None:
        with self._in_graph():
            self._hook.end(self._run.session)

    def _sleeps_through(self, call: Call) -> bool:
        """Whether it is a stock hook with nothing to do yet. If so, ends the call before it has."""
        hook, kind = self._hook, type(self._hook)
        if call.fixed or self._run.captured.predictions is not None:
            return False
        if kind is train.NanTensorHook:  # training stops at a NaN loss anyway
            ours = hook._loss_tensor is self._run.captured.loss and hook._fail_on_nan_loss
            return ours and self._run.training
        if kind is train.LoggingTensorHook:  # it counts its own calls
            left = _next_due(hook._timer, hook._iter_count) - hook._iter_count
            call.count = max(1, min(call.count, left))
            return left > 0
        if kind is train.StopAtStepHook:
            due = hook._last_step
        elif kind in _TIMED or kind.__qualname__ == "_StopOnPredicateHook":
            due = _next_due(hook._timer, call.first_step)
        else:
            return False
        if call.first_step >= due - _NOTICE:
            return False
        call.end_at(due - _NOTICE)
        return True

    def _in_graph(self) -> Any:
        return scopes.building(self._run.captured.graph)


def _next_due(timer: Any, now: int) -> int:
    """A timer that goes by the clock is asked again between calls, which are short."""
    if timer.should_trigger_for_step(now):
        return now
    every = getattr(timer, "_every_steps", None)
    return timer.last_triggered_step() + every if every else NEVER


def wrap(hooks: Sequence[Any], run: GraphRun) -> list[Service]:
    return [Hook(hook, run) for hook in hooks]
