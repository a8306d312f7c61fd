"""Context managers that switch TensorFlow's global modes for a moment."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tpu_compat import internals


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute, and put the old value back afterwards."""
    old = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, old)


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """Execute eagerly, even after disable_v2_behavior() or inside a TF1 graph.

    The TF1 graph is hidden as well: a tf.function would inherit its seed, devices and collections.
    """
    if internals.context.executing_eagerly():
        yield
        return
    with replaced(internals.ops._default_graph_stack, "stack", []), internals.context.eager_mode():
        yield


@contextlib.contextmanager
def building(graph: Any) -> Iterator[None]:
    """Make `graph` the default graph, as it is while TF1 code runs under an Estimator."""
    with internals.context.graph_mode(), graph.as_default():
        yield
