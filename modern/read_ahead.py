"""Computes the next batches' predictions while the caller is busy with this one's."""

from __future__ import annotations

import collections
import concurrent.futures
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.types import Op

_Result = TypeVar("_Result")
# Two batches at once keep the cores busy through the ops that use only one.
_AT_ONCE = 2
# Stateful to TensorFlow, and yet the same whenever they run.
_ONLY_READING = re.compile(
    "VarHandleOp|ReadVariableOp|VariableShape|ResourceGather|HashTable|LookupTable(Find|Size)"
    "|Assert|CheckNumerics|If|While|Case|StatefulPartitionedCall"
)
# Some of these count as stateless.
_OUTSIDE = re.compile("PyFunc|File")


def is_unobservable(order: Iterable[Op]) -> bool:
    """Whether nobody could tell when, or how often, these ops ran."""
    return all(
        not _OUTSIDE.search(node.op)
        and (
            _ONLY_READING.match(node.op) or not internals.graphs.is_stateful_type(op.graph, node.op)
        )
        for op in order
        if op.type != "Const"
        for node in walk.nodes_of(op)
    )


def results_of(jobs: Iterator[Callable[[], _Result]]) -> Iterator[_Result]:
    """In order. An error, a job's or the iterator's, is raised only when its turn has come."""
    started: collections.deque[concurrent.futures.Future[_Result]] = collections.deque()
    failure = None
    pool = concurrent.futures.ThreadPoolExecutor(_AT_ONCE, "tpu_compat_predict")
    try:
        while True:
            try:
                started.append(pool.submit(next(jobs)))
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            if len(started) > _AT_ONCE:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
    if failure:
        raise failure
