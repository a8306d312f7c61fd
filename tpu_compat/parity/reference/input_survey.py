"""Reads an input far past the compared steps, with its shuffles on, and sums up each batch.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import typing
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tpu_compat import scopes
from tpu_compat.capture.tpu_use import on_cpu
from tpu_compat.graph.hooks import hooks_with_effects
from tpu_compat.graph.lineage import input_leaves
from tpu_compat.internals import estimator_lib
from tpu_compat.parity.draws import numbers
from tpu_compat.parity.reference import input_conditions
from tpu_compat.parity.reference.input_conditions import InputConditions
from tpu_compat.types import Estimator, Hook, InputFn, Session

if TYPE_CHECKING:
    from tpu_compat.parity.reference.messages import Arrays, Survey

# It ends at whichever comes first.
MOST_BATCHES, MOST_BYTES = 400, 256 << 20
_MOST_ROWS = 1 << 13
_REPEATED_BATCHES = 3
# The columns of a batch's summary.
SHAPE, DIGEST, NORM, PROJECTION, MEAN, SPREAD = range(6)


class Opened(NamedTuple):
    """A pipeline that is ready to be read."""

    batches: Iterator[Arrays]
    cardinality: int  # as tf.data gives it: -1 for endless, -2 for unknown
    is_plain: bool  # it has no queues and calls no Python, so it is sure to repeat itself


# Builds the pipeline under the conditions that it is given. Python 3.7 needs typing's aliases.
Opener = typing.Callable[[InputConditions], typing.ContextManager[Opened]]


def survey(open_input: Opener, batches: int, most_bytes: float = MOST_BYTES) -> Survey:
    with input_conditions.seeded_python() as reseed:
        reseed()
        found, is_plain = _read(open_input, batches, most_bytes)
        if not is_plain:
            reseed()
            again, _ = _read(open_input, min(batches, _REPEATED_BATCHES), most_bytes)
            found["repeats"] = all(
                np.array_equal(each, found["summaries"][path][: len(each)])
                for path, each in again["summaries"].items()
            )
    return found


def of_estimator(
    estimator: Estimator, input_fn: InputFn, mode: str, feeding: Sequence[Hook] = ()
) -> Opener:
    """The input as it is on one CPU, where a batch is the global batch.

    If it has placeholders, the `feeding` hooks may start it.
    """

    @contextlib.contextmanager
    def open_input(conditions: InputConditions) -> Iterator[Opened]:
        with on_cpu(estimator), scopes.building(tf.Graph()):
            tf.train.get_or_create_global_step()
            with conditions.building():
                result = estimator._call_input_fn(input_fn, mode)
            is_dataset = isinstance(result, tf2.data.Dataset)
            length = tf.data.experimental.cardinality(result) if is_dataset else tf.constant(-2)
            features, labels, hooks = estimator_lib.util.parse_input_fn_result(result)
            leaves = input_leaves(features, labels)
            is_plain = not input_conditions.is_unruly(leaves, python_is=True)
            hooks = [*hooks, *map(Starting, hooks_with_effects(feeding))]
            config = tf.ConfigProto(allow_soft_placement=True)
            with tf.train.SingularMonitoredSession(hooks, config=config) as monitored:
                session = monitored.raw_session()
                yield Opened(_pulled(session.make_callable(leaves)), session.run(length), is_plain)

    return open_input


class Starting(tf.train.SessionRunHook):
    """Lets a hook start an input that has placeholders. What else it wants may not be there."""

    def __init__(self, hook: Hook) -> None:
        self._hook = hook

    def begin(self) -> None:
        fed = (op for op in tf.get_default_graph().get_operations() if op.type == "Placeholder")
        self._is_wanted = any(op.outputs[0].consumers() for op in fed)
        if self._is_wanted:
            with contextlib.suppress(Exception):
                self._hook.begin()

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        if self._is_wanted:
            with contextlib.suppress(Exception):
                self._hook.after_create_session(session, coord)


def _pulled(pull: Callable[[], Arrays]) -> Iterator[Arrays]:
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            yield pull()


def _read(open_input: Opener, most: int, room: float) -> tuple[Survey, bool]:
    conditions = InputConditions(shuffling=True)
    summaries = collections.defaultdict(list)
    rows: dict[str, list[int]] = collections.defaultdict(list)
    count, ended = 0, False
    with open_input(conditions) as opened:
        for batch in itertools.islice(opened.batches, most):
            count += 1
            for path, value in batch.items():
                value = np.asarray(value, object if isinstance(value, bytes) else None)
                room -= _bytes_of(value)
                summaries[path].append(_summary(value))
                if value.ndim and len(rows[path]) < _MOST_ROWS:
                    rows[path] += map(_digest, value)
            if room < 0:
                break
        else:
            ended = count < most
    found: Survey = {
        "batches": count,
        "ended": ended,
        "cardinality": int(opened.cardinality),
        "repeats": True,
        "calls_python": not opened.is_plain,
        "stages": conditions.stages,
        "drawn": conditions.draws.drawn(),
        "summaries": {path: np.array(each) for path, each in summaries.items()},
        "rows": {path: np.array(each, np.int64) for path, each in rows.items()},
    }
    return found, opened.is_plain


def _bytes_of(value: np.ndarray) -> int:
    return sum(map(len, value.flat)) if value.dtype.hasobject else value.nbytes


def _digest(value: np.ndarray | bytes) -> int:
    """The same for integers of any width."""
    value = np.asarray(value, object if isinstance(value, bytes) else None)
    if value.dtype.hasobject:
        return zlib.crc32(b"\0".join(value.flat))
    return zlib.crc32(value.astype(np.int64 if value.dtype.kind in "iub" else np.float32).tobytes())


def _summary(value: np.ndarray) -> list[float]:
    """Floats may differ by round-off, so they get sums in place of a digest."""
    is_exact = value.dtype.kind in "iubO"
    numeric = [*map(len, value.flat)] if value.dtype.hasobject else np.real(value)
    flat = np.nan_to_num(np.ravel(numeric).astype(np.float64)).clip(-1e100, 1e100)
    return [
        zlib.crc32(repr([int(size) for size in value.shape]).encode()),
        _digest(value) if is_exact else 0,
        np.sqrt(flat @ flat),
        flat @ _weights(flat.size),
        *((flat.mean(), flat.std()) if flat.size else (0, 0)),
    ]


@functools.lru_cache(maxsize=16)
def _weights(count: int) -> np.ndarray:
    """A sum under these changes when elements change places."""
    return numbers.floats(numbers.UNIFORM, numbers.FIXED, [count], np.dtype(float)) - 0.5
