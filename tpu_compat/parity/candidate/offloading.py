"""Takes a candidate's large variables out of memory while the other sides take their steps."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tpu_compat import scopes
from tpu_compat.parity import arrays
from tpu_compat.parity.candidate.protocol import Candidate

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

    def read(self, name: str) -> np.ndarray:
        return self._offloaded[name] if name in self._offloaded else self._candidate.read(name)

    def offload(self) -> None:
        if not self._offloaded:
            self._offloaded = arrays.stored(arrays.Computed(self._names, self._candidate.read))
            for name in self._offloaded:
                self._assign(name, None)

    def reload(self) -> None:
        offloaded, self._offloaded = self._offloaded, {}
        for name, value in offloaded.items():
            self._assign(name, value)

    def _assign(self, name: str, value: np.ndarray | None) -> None:
        """The bare op, unlike Variable.assign, may change the shape."""
        with scopes.eager():
            for copy in self._candidate.copies(name):
                tensor = tf.zeros([0], copy.dtype) if value is None else tf.constant(value)
                tf.raw_ops.AssignVariableOp(resource=copy.handle, value=tensor)
