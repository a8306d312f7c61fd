"""Private parts of Session.run and of the stock hooks.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import internals, patching
from tpu_compat.types import Element, Graph, Hook, Listener, Nest, Session, Tensor

# The methods of a Session that run a graph without `run`.
HIDDEN_RUNS = {
    "partial_run_setup": "the graph is run in parts, by partial_run",
    "_make_callable_from_options": "Keras's own fit, predict or K.function runs the graph",
}
_do_run = tf.compat.v1.Session._do_run


@dataclasses.dataclass
class Request:
    """One call of Session.run, after TensorFlow has flattened and checked its arguments."""

    session: Session
    structure: Nest  # the fetches as the script wrote them, without those of a session's hooks
    feed_dict: Mapping[Any, Any]
    fetches: list[Tensor]
    targets: list[Element]
    feeds: list[tuple[Tensor, np.ndarray]]
    options: tuple[Any, Any]

    @property
    def graph(self) -> Graph:
        return self.session.graph

    @property
    def own_fetches(self) -> list[Element]:
        return [*self._mapper().unique_fetches()]

    def like_fetches(self, values: Sequence[Any]) -> Nest:
        """A value for each of `own_fetches`, in the structure that the script gets."""
        return self._mapper().build_results(values)

    def _mapper(self) -> Any:
        with self.graph.as_default():
            return internals.session._FetchMapper.for_fetch(self.structure)

    def execute(self) -> list[Any]:
        return _executed(self.session, self.targets, self.fetches, self.feeds, self.options)


def execute(
    session: Session, elements: Sequence[Element], feeds: Sequence[tuple[Tensor, Any]] = ()
) -> list[Any]:
    """A value for each element, which is None for an op. Any tensor can be fed."""
    fed = {tensor.name: np.asarray(v, tensor.dtype.as_numpy_dtype) for tensor, v in feeds}
    targets = [each for each in elements if isinstance(each, tf.Operation)]
    tensors = {e.name: e for e in elements if not isinstance(e, tf.Operation) and e.name not in fed}
    pairs = [(tensor, fed[tensor.name]) for tensor, _ in feeds]
    if targets or tensors:
        values = _executed(session, targets, [*tensors.values()], pairs, (None, None))
        fed.update(zip(tensors, values))
    return [fed.get(each.name) for each in elements]


def _executed(session: Session, targets: Any, fetches: Any, feeds: Any, options: Any) -> list[Any]:
    pairs = [(t.ref() if hasattr(t, "ref") else t, value) for t, value in feeds]
    keyed = types.SimpleNamespace(items=lambda: pairs)
    return _do_run(session, None, targets, fetches, keyed, *options)


@contextlib.contextmanager
def intercept_runs(handler: Callable[[Request], list[Any]]) -> Iterator[None]:
    """On all threads, `handler` gives the values of each request's `fetches`."""
    base, latest = internals.session.BaseSession, threading.local()
    flatten = base._run

    def note(session: Session, handle: Any, fetches: Nest, feed_dict: Any, *more: Any) -> Any:
        is_monitored = isinstance(fetches, dict) and "caller" in fetches
        latest.given = fetches["caller"] if is_monitored else fetches, feed_dict or {}
        return flatten(session, handle, fetches, feed_dict, *more)

    def hand_over(
        session: Session, handle: Any, targets: Any, fetches: Any, feeds: Any, *options: Any
    ) -> list[Any]:
        if handle is not None:
            return _do_run(session, handle, targets, fetches, feeds, *options)
        pairs = [(t.deref() if hasattr(t, "deref") else t, value) for t, value in feeds.items()]
        structure, feed_dict = latest.given
        return handler(
            Request(session, structure, feed_dict, [*fetches], [*targets], pairs, options)
        )

    def make_callable(session: Session, fetches: Nest, feed_list: Any = None, *_: Any) -> Any:
        return lambda *values, **kw: session.run(fetches, dict(zip(feed_list or (), values)), **kw)

    with patching.scoped(base, "_run", note), patching.scoped(base, "_do_run", hand_over):
        with patching.scoped(base, "make_callable", make_callable):
            yield


def fetch_handler(graph: Graph, fetches: Nest, feeds: Mapping[Any, np.ndarray]) -> Any:
    """Session.run's own helper, with fetches(), targets() and build_results(session, values)."""
    return internals.session._FetchHandler(graph, fetches, feeds)


def expand_feed(key: object, value: object) -> Iterable[tuple[Tensor | str, Any]]:
    """A feed of a sparse tensor or the like, as feeds of plain tensors."""
    expansions = internals.session._REGISTERED_EXPANSIONS
    return next(entry[2] for entry in expansions if isinstance(key, entry[0]))(key, value)


def steps_until_due(hook: Hook, now: int) -> int | None:
    """For a stock hook with a timer. None if it goes by the clock, and is not due yet."""
    timer = hook._timer
    if timer.should_trigger_for_step(now):
        return 0
    every = getattr(timer, "_every_steps", None)
    return timer.last_triggered_step() + every - now if every else None


def is_early_stopping(hook: Hook) -> bool:
    return type(hook).__qualname__ == "_StopOnPredicateHook"


def stopping_test(hook: Hook) -> Callable[[], bool]:
    """Of a hook that is_early_stopping."""
    return hook._should_stop_fn


def without_saving(hook: Hook) -> Hook:
    """For a CheckpointSaverHook, a copy that runs but writes no checkpoint."""
    if hasattr(hook, "_save_path") and "_save" not in vars(hook):
        hook = copy.copy(hook)
        hook._save = lambda session, step: False
    return hook


def last_step(hook: tf.compat.v1.train.StopAtStepHook) -> int:
    return hook._last_step


def stops_at(hook: tf.compat.v1.train.StopAtStepHook) -> tuple[int | None, int | None]:
    """Its num_steps and last_step."""
    return hook._num_steps, hook._last_step


def cadence_of(hook: Hook) -> tuple[int | None, float | None]:
    """The steps and the seconds of a stock hook's timer."""
    return getattr(hook._timer, "_every_steps", None), getattr(hook._timer, "_every_secs", None)


def logged_by(hook: tf.compat.v1.train.LoggingTensorHook) -> Mapping[Any, Tensor | str]:
    return hook._tensors


def fails_on_nan_in(hook: tf.compat.v1.train.NanTensorHook, loss: Tensor) -> bool:
    return hook._loss_tensor is loss and hook._fail_on_nan_loss


def runs_counted(hook: tf.compat.v1.train.LoggingTensorHook) -> int:
    return hook._iter_count


def count_runs(hook: tf.compat.v1.train.LoggingTensorHook, runs: int) -> None:
    hook._iter_count += runs


def listeners_of(hook: tf.compat.v1.train.CheckpointSaverHook) -> list[Listener]:
    return hook._listeners


def limits_of(saver: tf.compat.v1.train.Saver) -> tuple[int | None, float]:
    """max_to_keep and keep_checkpoint_every_n_hours, also of a Saver that is not built yet."""
    built = saver.saver_def
    if built:
        return built.max_to_keep, built.keep_checkpoint_every_n_hours
    return saver._max_to_keep, saver._keep_checkpoint_every_n_hours


def monitors_of(hook: Hook) -> list[Any]:
    """Those of tf.contrib.learn that the hook runs, if it is their adapter."""
    return [*getattr(hook, "_monitors", ())]
