"""Takes a candidate's large variables out of memory while the other sides take their steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping

import numpy as np
import tensorflow as tf

from tpu_compat import scopes
from tpu_compat.parity import arrays
from tpu_compat.parity.candidate.protocol import Candidate
from tpu_compat.types import Tensor, Variable

# Batch statistics, of which each replica has its own, are smaller than this, and so stay.
_FEWEST_ELEMENTS = 1 << 16


class Offloader:
    """Moves a candidate's large variables to disk and back. For a small model it does nothing."""

    def __init__(self, candidate: Candidate) -> None:
        self._candidate = candidate
        shapes = {each["name"]: each["shape"] for each in candidate.facts["variables"]}
        sizes = {name: math.prod(size or 0 for size in shape) for name, shape in shapes.items()}
        large = [name for name, size in sizes.items() if size >= _FEWEST_ELEMENTS]
        self._names = large if 4 * sum(sizes.values()) > arrays.ROOM else []
        self._offloaded: Mapping[str, np.ndarray] = {}
        self._is_out = False

    def read(self, name: str) -> np.ndarray:
        return self._offloaded[name] if name in self._offloaded else self._candidate.read(name)

    def offload(self, unneeded: Collection[str] = ()) -> None:
        """The `unneeded` lose their values, and must be loaded before the next step."""
        if self._is_out:
            return
        self._is_out = True
        kept = [name for name in self._names if name not in unneeded]
        self._offloaded = arrays.stored(arrays.Computed(kept, self._candidate.read))
        self._assign(lambda name, copy: tf.zeros([0], copy.dtype))

    def reload(self) -> None:
        def value(name: str, copy: Variable) -> Tensor:
            if name in self._offloaded:
                return tf.constant(self._offloaded[name])
            return tf.raw_ops.Empty(shape=copy.shape, dtype=copy.dtype)

        if self._is_out:
            self._assign(value)
        self._offloaded, self._is_out = {}, False

    def close(self) -> None:
        """Free them now, since the garbage collector may take long to."""
        self._is_out = False
        self.offload(self._names)

    def _assign(self, value: Callable[[str, Variable], Tensor]) -> None:
        """The bare op, unlike Variable.assign, may change the shape."""
        with scopes.eager():
            for name in self._names:
                for copy in self._candidate.copies(name):
                    tf.raw_ops.AssignVariableOp(resource=copy.handle, value=value(name, copy))
