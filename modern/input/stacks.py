"""Fetches many batches at once, so that a fast step does not wait for the iterator."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tpu_compat import internals, log, scopes
from tpu_compat.modern.distribute import strategies
from tpu_compat.modern.input import feeds
from tpu_compat.types import Dataset, Nest, Strategy, Tensor

_MOST_BYTES = 4 << 20
_MOST_BATCHES = 256
# For sizes that only show at run time.
_ASSUMED_ROWS, _ASSUMED_STRING_BYTES = 512, 1024


def feed_for(
    strategy: Strategy,
    spec: Nest,
    single: feeds.Feed,
    dataset: Callable[[], Dataset] | None = None,
    most_steps: int | None = None,
) -> feeds.Feed:
    """The feed `single`, or Stacks of the same batches where those help.

    Args:
      dataset: makes the dataset behind `single`, if it has one that may be read ahead.
      most_steps: no stack is longer, so that a short run does not wait for batches it never uses.
    """
    if not (strategies.is_one_cpu(strategy) and is_regular(spec)):
        return single
    if dataset and (size := _stack_size(spec)) > 1:
        return Stacks(strategy, spec, dataset, min(size, most_steps or size))
    fixed = all(leaf.shape.is_fully_defined() for leaf in tf.nest.flatten(spec))
    return single if fixed else Stacks(strategy, spec, single)


def is_regular(spec: Nest) -> bool:
    """Whether batches are dense tensors that differ in their number of rows at most."""
    leaves = tf.nest.flatten(spec)
    return bool(leaves) and all(
        type(leaf) is tf.TensorSpec
        and leaf.dtype not in (tf.variant, tf.resource)
        and leaf.shape[1:].is_fully_defined()
        for leaf in leaves
    )


def _stack_size(spec: Nest) -> int:
    """How many batches to fetch at once."""
    size = sum(
        math.prod(_ASSUMED_ROWS if each is None else each for each in leaf.shape.as_list())
        * (_ASSUMED_STRING_BYTES if leaf.dtype == tf.string else leaf.dtype.size)
        for leaf in tf.nest.flatten(spec)
    )
    return max(1, min(_MOST_BATCHES, _MOST_BYTES // max(size, 1)))


@dataclasses.dataclass
class Stack:
    """Consecutive batches along a new first axis, padded to the same number of rows."""

    tensors: list[Tensor]
    # For each batch and each tensor whose first dimension is open: its real size.
    rows: np.ndarray
    used: int = 0


class Stacks(feeds.Feed):
    """A feed that Python reads, a stack at a time. Its batches are those of `source`, in order."""

    traceable = False

    def __init__(
        self,
        strategy: Strategy,
        spec: Nest,
        source: feeds.Feed | Callable[[], Dataset],
        size: int = 1,
    ) -> None:
        """`source` is a feed of single batches, or makes the dataset anew at each call."""
        self.spec, self.size = spec, size
        leaves = tf.nest.flatten(spec)
        self.open = [at for at, leaf in enumerate(leaves) if not leaf.shape.is_fully_defined()]
        self.first_rows: list[int] | None = None  # of the first batch, for each open tensor
        self._strategy = strategy
        self._source = source
        self._fetch: Callable[[], list[Tensor]] | None = None
        self._feed = None if callable(source) else source
        self._stack: Stack | None = None
        self._fetched = 0
        self._one_by_one = size == 1

    def current(self) -> Stack:
        """The stack with the next batch in it. Raises OutOfRangeError at the end of input."""
        if self._stack is None or self._stack.used == len(self._stack.rows):
            self._stack = None
            rows, *tensors = self._fetch_stack()
            self._stack = Stack(tensors, rows.numpy())
            if self.first_rows is None:
                self.first_rows = self._stack.rows[0].tolist()
            self._fetched += len(self._stack.rows)
        return self._stack

    def next(self) -> Nest:
        with scopes.eager():
            stack = self.current()
            rows = dict(zip(self.open, stack.rows[stack.used]))
            values = [internals.eager.numpy_view(tensor)[stack.used] for tensor in stack.tensors]
            stack.used += 1
            batch = [
                tf.constant(value[: rows[at]] if at in rows else value, tensor.dtype)
                for at, (value, tensor) in enumerate(zip(values, stack.tensors))
            ]
        return tf.nest.pack_sequence_as(self.spec, batch)

    def close(self) -> None:
        self._fetch = self._stack = None
        if self._feed:
            self._feed.close()

    def _fetch_stack(self) -> list[Tensor]:
        if self._fetch is None:
            self._fetch = self._open(self.size)
        try:
            return self._fetch()
        except tf.errors.OpError as error:
            if isinstance(error, tf.errors.OutOfRangeError) or self._one_by_one:
                raise
        # The good batches before the bad one went down with it, and training may end before it.
        log.logger.warning(
            "the input has a bad batch ahead; reading it again, one batch at a time."
        )
        self._fetch, self._one_by_one = self._open(1), True
        return self._fetch()

    def _open(self, size: int) -> Callable[[], list[Tensor]]:
        source = self._source
        if not callable(source):

            def fetch() -> list[Tensor]:
                return [tensor[tf.newaxis] for tensor in self._with_rows(source.next())]

        else:
            self.close()
            feed = feeds.DatasetFeed.split(self._strategy, lambda: self._stacked(source(), size))
            self._feed = feed

            def fetch() -> list[Tensor]:
                tensors = tf.nest.flatten(feed.next())
                return (
                    tensors
                    if self.open
                    else [tf.zeros([tf.shape(tensors[0])[0], 0], tf.int32), *tensors]
                )

        function = tf.function(fetch, autograph=False).get_concrete_function()
        return functools.partial(internals.eager.flat_caller(function), [])

    def _stacked(self, dataset: Dataset, size: int) -> Dataset:
        dataset = dataset.skip(self._fetched) if self._fetched else dataset
        if not self.open:
            return dataset.batch(size)
        return dataset.map(lambda *batch: tuple(self._with_rows(batch))).padded_batch(size)

    def _with_rows(self, batch: Nest) -> list[Tensor]:
        tensors = tf.nest.flatten(batch)
        rows = tf.convert_to_tensor([tf.shape(tensors[at])[0] for at in self.open], tf.int32)
        return [rows, *tensors]
