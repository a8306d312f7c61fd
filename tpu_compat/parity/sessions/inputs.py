"""Follows a Session program's iterators, queues and infeed for the recorder.

This module also runs on Python 3.7 with TF 1.15.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import patching
from tpu_compat.internals.sessions import Request
from tpu_compat.parity.sessions.runs import Run
from tpu_compat.types import Op, Tensor


class Inputs:
    """Knows which dataset each iterator is reading, and what goes into a TPU's infeed."""

    def __init__(self) -> None:
        self._current: dict[Op, tuple[Hashable, int]] = {}  # by iterator, with how often it began
        self._numbers: dict[Hashable, int] = {}
        self._infeed: dict[int, list[list[np.ndarray]]] | None = None

    def note_starts(self, run: Run, request: Request) -> None:
        for op in (each for each in run.set_up if each.type == "MakeIterator"):
            fed = [zlib.crc32(repr(np.ravel(value)[:64]).encode()) for _, value in request.feeds]
            iterator = op.inputs[1].op
            starts = self._current.get(iterator, (None, 0))[1]
            self._current[iterator] = (op, *fed), starts + 1

    def sources_of(self, run: Run, request: Request) -> list[list[int] | None]:
        """For each pull: its dataset's number and how often that has begun, if that is known."""
        found: list[list[int] | None] = []
        for iterator in (op.inputs[0].op for op in run.pulls):
            if iterator.type == "OneShotIterator" or "Queue" in iterator.type:
                self._current.setdefault(iterator, (iterator, 1))
            dataset, starts = self._current.get(iterator, (None, 0))
            number = self._numbers.setdefault(dataset, len(self._numbers)) if dataset else None
            found.append(None if number is None else [number, starts])
        return found

    def tapping_infeed(self) -> contextlib.AbstractContextManager[None]:
        queues = sys.modules.get("tpu_compat.legacy.stand_in.queues")

        def note(core: int, *values: np.ndarray) -> np.int32:
            if self._infeed is not None:
                self._infeed.setdefault(core, []).append([*map(np.array, values)])
            return np.int32(0)

        def put(plain: Callable[..., Op], direction: str, core: int, tensors: list[Tensor]) -> Op:
            is_input = direction == "infeed"
            taps = (
                [tf.py_func(functools.partial(note, core), tensors, tf.int32)] if is_input else []
            )
            with tf.control_dependencies(taps):
                return plain(direction, core, tensors)

        return patching.intercepted(queues, "put", put) if queues else contextlib.nullcontext()

    @contextlib.contextmanager
    def noting_infeed(self) -> Iterator[list[Any]]:
        """Yields a list that then has, for each turn of the device, each core's tensors."""
        turns: list[Any] = []
        by_core: dict[int, list[list[np.ndarray]]] = {}
        self._infeed = by_core
        try:
            yield turns
        finally:
            self._infeed = None
        turns += map(list, zip(*(by_core[core] for core in sorted(by_core))))
