"""Runs a user's SessionRunHooks between the calls of the modern loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tpu_compat import scopes
from tpu_compat.errors import UnsupportedError
from tpu_compat.modern.controller import Call, Service
from tpu_compat.modern.graph_run import GraphRun
from tpu_compat.modern.session import refuse_tracing

train = tf.compat.v1.train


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
        if not self._watches_steps:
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
        if self._watches_steps:
            options, metadata = tf.compat.v1.RunOptions(), tf.compat.v1.RunMetadata()
            with self._in_graph():
                values = train.SessionRunValues(call.results.get(self), options, metadata)
                self._hook.after_run(self._context, values)
            call.stop_requested |= self._context.stop_requested
        call.stop_requested |= self._run.coordinator.should_stop()

    def end(self, step: int) -> None:
        with self._in_graph():
            self._hook.end(self._run.session)

    def _in_graph(self) -> Any:
        return scopes.building(self._run.captured.graph)


def wrap(hooks: Sequence[Any], run: GraphRun) -> list[Service]:
    return [Hook(hook, run) for hook in hooks]
