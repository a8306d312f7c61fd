"""Has a ReLU or a maximum whose input is round-off from its switch fall as the reference's did.

Among a million activations some lie there, and each moves a gradient by far more than round-off
does. Only the backward pass is touched. This module also runs on Python 3.7 with TF 1.15.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.parity.reference.near_switches import NEAR_A_SWITCH
from tpu_compat.types import Nest, Op, Tensor

# Where each op's gradient function finds the value that chooses its side.
_CHOOSING = {"Relu": "outputs", "Relu6": "outputs", "LeakyRelu": "inputs", "Maximum": "inputs"}
_SAMPLES = 256  # elements, which tell one activation from the others of its size
_ALIKE = 1e-4


class SwitchTaps:
    """Those of one script, or of one method of a port."""

    def __init__(self) -> None:
        self._noted: list[list[np.ndarray]] | None = None
        self._of_reference: Sequence[Sequence[np.ndarray]] = ()
        self.has_flipped = False

    def building(self) -> contextlib.AbstractContextManager[None]:
        def tapped(function: Callable[..., Nest], kind: str) -> Callable[..., Nest]:
            def gradient(op: Op, *given: Tensor) -> Nest:
                return function(self._stand_in(op, kind), *given)

            return gradient if kind in _CHOOSING else function

        return internals.graphs.wrap_gradient_functions(tapped)

    @contextlib.contextmanager
    def noting(self) -> Iterator[list[list[np.ndarray]]]:
        """Yields a list, which gets the size, samples, near places and their sides of each."""
        self._noted = []
        try:
            yield self._noted
        finally:
            self._noted = None

    @contextlib.contextmanager
    def following(self, of_reference: Sequence[Sequence[np.ndarray]]) -> Iterator[None]:
        self._of_reference, self.has_flipped = of_reference, False
        try:
            yield
        finally:
            self._of_reference = ()

    def _stand_in(self, op: Op, kind: str) -> Any:
        value, *others = getattr(op, _CHOOSING[kind])
        if value.dtype.base_dtype != tf.float32:
            return op
        given = [value, *others[:1]]
        chosen = tf.py_func(self._pass, given, tf.float32, name="switch_tap")
        chosen.set_shape(value.shape)
        return _With(op, _CHOOSING[kind], [chosen, *others])

    def _pass(self, value: np.ndarray, bound: Any = 0.0) -> np.ndarray:
        if self._noted is None and not self._of_reference:
            return value
        margins = np.ravel(value - bound)
        if margins.size != np.size(value) or not margins.size or not np.isfinite(margins).all():
            return value
        distances, sides = np.abs(margins), margins > 0
        reach = NEAR_A_SWITCH * distances.max()
        spread = np.linspace(0, sides.size - 1, _SAMPLES).astype(int)
        samples = np.maximum(margins[spread], 0) / (max(margins.max(), 0) or 1)
        # An exact tie is no round-off: there, ReLU and maximum do differ.
        near = np.flatnonzero((distances > 0) & (distances <= reach))
        if self._noted is not None:
            self._noted.append([np.array(sides.size), samples, near, sides[near]])
            return value
        for size, others, places, is_above in self._of_reference:
            if size != sides.size or np.abs(others - samples).max() > _ALIKE:
                continue
            if (distances[places] > 2 * reach).any():
                continue
            # What the reference has not listed lies at 0 there, as a ReLU's output does.
            wanted = dict.fromkeys(near[distances[near] <= reach / 2], False)
            wanted.update(zip(places, is_above))
            flips = [place for place, side in wanted.items() if sides[place] != side]
            self.has_flipped |= bool(flips)
            return _moved(value, bound, flips, [reach if wanted[at] else -reach for at in flips])
        return value


def _moved(value: np.ndarray, bound: Any, places: list[int], margins: list[float]) -> np.ndarray:
    moved = np.array(value)
    moved.flat[places] = np.broadcast_to(bound, moved.shape).flat[places] + np.array(margins)
    return moved


class _With:
    """An op with other inputs or outputs."""

    def __init__(self, op: Op, name: str, tensors: list[Tensor]) -> None:
        self._op = op
        setattr(self, name, tensors)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)
