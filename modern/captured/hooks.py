"""Runs a user's SessionRunHooks between the calls of the modern loop."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager

import tensorflow as tf

from tpu_compat import internals, scopes
from tpu_compat.errors import UnsupportedError
from tpu_compat.modern.captured.session import refuse_tracing
from tpu_compat.modern.captured.state import GraphState
from tpu_compat.modern.controller import Callback, LoopCall
from tpu_compat.modern.repeat import NEVER
from tpu_compat.options import whole_steps
from tpu_compat.types import Hook

train = tf.compat.v1.train
_TIMED = (train.CheckpointSaverHook, train.StepCounterHook, train.SummarySaverHook)
# They judge by the global step that they saw a step or two earlier.
_NOTICE = 2


class HookCallback(Callback):
    """A hook that looks at single steps gets them one at a time; on a TPU, one loop at a time."""

    def __init__(self, hook: Hook, state: GraphState) -> None:
        if isinstance(hook, train.ProfilerHook):
            raise UnsupportedError(
                "ProfilerHook traces a Session, and the modern backend has none. Use "
                "tf.profiler.experimental.start() and stop(), or the legacy backend."
            )
        self._hook = hook
        self._state = state
        self._context: tf.compat.v1.train.SessionRunContext = None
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
            self._hook.after_create_session(self._state.session, self._state.coordinator)

    def before(self, call: LoopCall) -> None:
        self._awake = self._watches_steps and not self._sleeps_through(call)
        if not self._awake:
            return
        call.single()
        captured = self._state.captured
        asked = captured.predictions
        if asked is None:
            asked = [*captured.step_ops, captured.loss]
        self._context = train.SessionRunContext(train.SessionRunArgs(asked), self._state.session)
        with self._in_graph():
            request = self._hook.before_run(self._context)
        if request is None:
            return
        refuse_tracing(request.options)
        if request.fetches is not None:
            call.fetches[self] = request.fetches
        feeds = self._state.session.flatten_feeds(request.feed_dict or {})
        if twice := feeds.keys() & call.feeds.keys():
            raise RuntimeError(f"Same tensor is fed by two hooks: {sorted(twice)}.")
        call.feeds.update(feeds)

    def after(self, call: LoopCall) -> None:
        if self._awake:
            options, metadata = tf.compat.v1.RunOptions(), tf.compat.v1.RunMetadata()
            with self._in_graph():
                values = train.SessionRunValues(call.results.get(self), options, metadata)
                self._hook.after_run(self._context, values)
            call.stop_requested |= self._context.stop_requested
        elif type(self._hook) is train.LoggingTensorHook:
            internals.sessions.count_runs(self._hook, call.steps)
        call.stop_requested |= self._state.coordinator.should_stop()

    def end(self, step: int) -> None:
        with self._in_graph():
            self._hook.end(self._state.session)

    def _sleeps_through(self, call: LoopCall) -> bool:
        """Whether it is a stock hook with nothing to do yet. If so, ends the call before it has."""
        hook, kind = self._hook, type(self._hook)
        if call.fixed or self._state.captured.predictions is not None:
            return False
        if kind is train.NanTensorHook:  # training stops at a NaN loss anyway
            captured = self._state.captured
            return captured.mode == "train" and internals.sessions.fails_on_nan_in(
                hook, captured.loss
            )
        if kind is train.LoggingTensorHook:  # it counts its own calls
            left = _steps_until_due(hook, internals.sessions.runs_counted(hook))
            call.count = max(1, min(call.count, left))
            return left > 0
        if kind is train.StopAtStepHook:
            due = math.ceil(min(internals.sessions.last_step(hook), NEVER))
        elif kind in _TIMED or internals.sessions.is_early_stopping(hook):
            due = call.first_step + _steps_until_due(hook, call.first_step)
        else:
            return False
        if call.first_step >= due - _NOTICE:
            return False
        call.end_at(due - _NOTICE)
        return True

    def _in_graph(self) -> AbstractContextManager[None]:
        return scopes.building(self._state.captured.graph)


def _steps_until_due(hook: Hook, now: int) -> int:
    """A timer that goes by the clock is asked again between calls, which are short."""
    steps = whole_steps(internals.sessions.steps_until_due(hook, now))
    return NEVER - now if steps is None else steps
