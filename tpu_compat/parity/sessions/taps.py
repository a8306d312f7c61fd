"""Puts a tap behind each gradient of a variable, which notes it and can give another in its place.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.graph import gradients, variable_uses, walk
from tpu_compat.parity.sessions import lines, runs
from tpu_compat.types import Gradient, Nest, Op, Variable

if TYPE_CHECKING:
    # For each variable, each time that its gradient was taken: [values] or [values, row indices].
    Taken = Mapping[str, Sequence[Sequence[np.ndarray]]]


@dataclasses.dataclass(eq=False)
class _Tap:
    """One variable's, in one call of tf.gradients."""

    variable: str
    where: str
    op: Op
    has_run: bool = False


class GradientTaps:
    """Those of one script, or of one method of a port."""

    def __init__(self) -> None:
        self._taps: list[_Tap] = []
        self._lock = threading.Lock()
        self._log: dict[_Tap, list[list[np.ndarray]]] | None = None
        self._imposed: Taken = {}
        self._scale = 1.0

    def building(
        self, name_of: Callable[[Any], str | None]
    ) -> contextlib.AbstractContextManager[None]:
        """`name_of` gives a variable's name, and None for anything else."""

        def tapped(
            differentiate: Callable[..., Any], ys: Nest, xs: Nest, *args: Any, **kw: Any
        ) -> Any:
            graph = tf.get_default_graph()
            sources, first = gradients.as_variables(tf.nest.flatten(xs), graph), graph.version
            found = []
            for source, gradient in zip(sources, differentiate(ys, xs, *args, **kw)):
                name = name_of(source)
                with tf.control_dependencies(_still_reading(source, first) if name else []):
                    found += self.behind([gradient], [name])
            return found

        return internals.graphs.intercept_gradients(tapped)

    def behind(self, found: Sequence[Gradient], names: Sequence[str | None]) -> list[Gradient]:
        line = lines.current()
        where = line.where if line else ""
        return [
            self._tapped(gradient, name, where) if name and gradient is not None else gradient
            for gradient, name in zip(found, names)
        ]

    def _tapped(self, gradient: Gradient, name: str, where: str) -> Gradient:
        parts = gradients.parts(gradient)
        # A gradient of this gradient passes through.
        with tf.get_default_graph().gradient_override_map({"PyFunc": "IdentityN"}):
            passing = functools.partial(self._pass, len(self._taps))
            given = tf.py_func(
                passing, parts[:2], [t.dtype for t in parts[:2]], name="gradient_tap"
            )
        for new, old in zip(given, parts):
            new.set_shape(old.shape)
        self._taps.append(_Tap(name, where, given[0].op))
        return tf.IndexedSlices(*given, *parts[2:]) if given[1:] else given[0]

    @contextlib.contextmanager
    def noting(self, imposed: Taken | None = None, scale: float = 1.0) -> Iterator[dict[str, Any]]:
        """Yields a dict that is then filled. What cannot be imposed is multiplied by `scale`."""
        taken: dict[str, list[list[np.ndarray]]] = {}
        log: dict[_Tap, list[list[np.ndarray]]] = {}
        self._log, self._imposed, self._scale = log, imposed or {}, scale
        try:
            yield taken
        finally:
            self._log, self._imposed, self._scale = None, {}, 1.0
        for tap in self._taps:
            if tap in log:
                taken.setdefault(tap.variable, []).extend(log[tap])

    def _pass(self, index: int, *parts: np.ndarray) -> list[np.ndarray]:
        tap = self._taps[index]
        tap.has_run = True
        if self._log is None:
            return [*parts]
        with self._lock:
            self._log.setdefault(tap, []).append([np.array(each) for each in parts])
        values, others = np.asarray(parts[0]), self._imposed.get(tap.variable, ())
        # Of several, nothing says which is which: the replicas and the branches race.
        if len(others) == 1 and sum(each.variable == tap.variable for each in [*self._log]) == 1:
            values = _as_own(others[0], parts)
        return [(values * self._scale).astype(parts[0].dtype), *parts[1:]]

    def never_applied(self) -> list[str]:
        """Where gradients are taken that some op would apply, and that have not been computed."""
        ran = {tap.where for tap in self._taps if tap.has_run}
        waiting = (tap for tap in self._taps if tap.where not in ran)
        return sorted({tap.where for tap in waiting if _reaches_a_write(tap.op)})


def _as_own(other: Sequence[np.ndarray], own: Sequence[np.ndarray]) -> np.ndarray:
    """The other side's values where they have this side's form, and otherwise this side's."""
    if len(other) > len(own):
        whole = np.zeros_like(own[0])
        np.add.at(whole, other[1], other[0])
        return whole
    is_alike = len(other) == len(own) and np.shape(other[0]) == np.shape(own[0])
    return np.asarray((other if is_alike and np.array_equal(other[1:], own[1:]) else own)[0])


def _still_reading(variable: Variable, first: int) -> list[Op]:
    """The ops of the backward pass that use a reference variable's own buffer.

    Bare tf.gradients lets the update overtake them, and TF 1.15 then differs from itself.
    """

    def users(op: Op) -> list[Op]:
        shares = op.type in ("VariableV2", *variable_uses.VIEWS)
        return op.outputs[0].consumers() if shares else []

    ops = [] if hasattr(variable, "handle") else walk.in_order([variable.op], users)
    later = (op for op in ops if internals.graphs.position(op) > first)
    return [op for op in later if not internals.graphs.in_tf1_control_flow(op)]


def _reaches_a_write(op: Op) -> bool:
    later = walk.in_order([op], lambda each: [c for t in each.outputs for c in t.consumers()])
    return bool(runs.written_by(later))
