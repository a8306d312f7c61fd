"""Private parts of Session.run and of the stock hooks.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import internals
from tpu_compat.types import Graph, Hook, Listener, Nest, Tensor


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
