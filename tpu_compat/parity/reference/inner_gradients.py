"""Shows the gradients that no Session can fetch: those in a cond or loop, or from a tape.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tpu_compat import internals, patching
from tpu_compat.graph import gradients
from tpu_compat.types import Gradient, Nest, Variable

if TYPE_CHECKING:
    from tpu_compat.parity.reference.messages import ReplicaStep

# What a MirroredStrategy adds to the names of a variable's further copies.
_COPY = re.compile(r"/replica_\d+$")


def name_of(variable: Variable) -> str:
    return _COPY.sub("", variable.op.name)


class InnerGradients:
    """Adds up each variable's, over all calls, a loop's turns and the replicas."""

    def __init__(self) -> None:
        self.variables: list[str] = []
        self._lock = threading.Lock()
        self._totals: dict[str, np.ndarray] = {}

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        graph = tf.get_default_graph()

        def differentiate(
            call: Callable[..., Nest],
            ys: Nest,
            xs: Nest,
            grad_ys: Nest = None,
            *more: Any,
            **kw: Any,
        ) -> Nest:
            result = call(ys, xs, grad_ys, *more, **kw)
            if gradients.is_noted(graph, ys, xs, grad_ys):
                return result
            return self._tapped(gradients.as_variables(tf.nest.flatten(xs), graph), result)

        def from_tape(
            call: Callable[..., Nest], tape: Any, target: Nest, sources: Nest, *more: Any, **kw: Any
        ) -> Nest:
            result = call(tape, target, sources, *more, **kw)
            if tf.executing_eagerly():
                return result
            tapped = self._tapped(tf.nest.flatten(sources), tf.nest.flatten(result))
            return tf.nest.pack_sequence_as(result, tapped)

        with internals.graphs.intercept_gradients(differentiate):
            with patching.intercepted(tf2.GradientTape, "gradient", from_tape):
                yield

    def clear(self) -> None:
        self._totals = {}

    def add_to(self, replica: ReplicaStep) -> None:
        """All that were taken since `clear`, as further gradients of the first replica."""
        for name, total in self._totals.items():
            found = dict(replica["gradients"])
            replica["gradients"] = {**found, gradients.nth_name(name, found): [total]}

    def _tapped(self, sources: Sequence[Any], found: Sequence[Gradient]) -> list[Gradient]:
        return [
            self._tap(source, each)
            if isinstance(source, tf2.Variable) and each is not None
            else each
            for source, each in zip(sources, found)
        ]

    def _tap(self, variable: Variable, gradient: Gradient) -> Gradient:
        """Watch a gradient. The tap adds a zero, so that it runs just when the gradient is used."""
        self.variables.append(name_of(variable))
        values, *others = gradients.parts(gradient)
        note = functools.partial(self._note, name_of(variable), variable.shape.as_list())
        with tf.name_scope("parity"):
            zero = tf.py_func(note, [values, *others[:1]], values.dtype, stateful=False)
            return gradients.from_parts([values + tf.reshape(tf.stop_gradient(zero), []), *others])

    def _note(self, name: str, shape: list[int], values: Any, rows: Any = Ellipsis) -> np.ndarray:
        dtype = np.asarray(values).dtype
        with self._lock:
            total = self._totals.setdefault(name, np.zeros(shape, dtype))
            if rows is Ellipsis:
                total += values
            else:
                np.add.at(total, rows, values)
        return np.zeros([], dtype)
