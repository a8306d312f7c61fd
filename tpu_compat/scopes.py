"""Context managers that switch TensorFlow's global modes for a moment.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

from tpu_compat import internals, patching
from tpu_compat.types import Graph

_RARELY = 200_000  # new objects between two collections


def eager() -> contextlib.AbstractContextManager[None]:
    """Execute eagerly, even after disable_v2_behavior() or inside a TF1 graph."""
    return contextlib.nullcontext() if internals.context.executing_eagerly() else detached()


@contextlib.contextmanager
def detached() -> Iterator[None]:
    """Execute eagerly, and apart from the caller's graph and strategy scope.

    A tf.function would otherwise inherit their seed, devices, collections and variable creators.
    """
    with internals.graphs.as_only_graph(_neutral_graph()), internals.context.eager_mode():
        yield


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _neutral_graph() -> Graph:
    return internals.ops.Graph()


@contextlib.contextmanager
def tf2_behavior() -> Iterator[None]:
    """After disable_v2_behavior(), strategies and Keras would hand out their TF1 classes."""
    was_enabled = internals.tf2.enabled()
    internals.tf2.enable()
    try:
        yield
    finally:
        if not was_enabled:
            internals.tf2.disable()


@contextlib.contextmanager
def building(graph: Graph) -> Iterator[None]:
    """Make `graph` the default graph, as it is while TF1 code runs under an Estimator."""
    with internals.context.graph_mode(), graph.as_default():
        yield


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """For building a graph: its objects all stay, and the collector would walk them again and again."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _RARELY:
        yield
        return
    gc.set_threshold(_RARELY)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextlib.contextmanager
def pushed(stack: list[Any], item: object) -> Iterator[None]:
    """For a setting whose scopes nest: meanwhile, `item` is the last of `stack`."""
    stack.append(item)
    try:
        yield
    finally:
        stack.pop()


def control_flow_v2() -> contextlib.AbstractContextManager[None]:
    """Build If and While ops, even after disable_v2_behavior()."""
    return patching.scoped(internals.control_flow_util, "ENABLE_CONTROL_FLOW_V2", True)
