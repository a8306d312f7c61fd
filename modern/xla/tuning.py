"""When a step is tuned for one CPU device, and for which of its batches' shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tpu_compat.graph import random_ops
from tpu_compat.modern.distribute import strategies
from tpu_compat.modern.input import stacks
from tpu_compat.modern.xla.compiled_step import CompiledStep, XlaMode
from tpu_compat.types import Jit, Nest, Strategy


def is_tunable(strategy: Strategy, spec: Nest) -> bool:
    return strategies.is_one_cpu(strategy) and stacks.is_regular(spec)


def mode_for(jit: Jit) -> XlaMode:
    return XlaMode.PARTS if jit == "auto" else XlaMode.PLAIN


def describe_untuned(strategy: Strategy, jit: Jit) -> str:
    return "XLA compiles the whole step" if jit is True or strategies.is_tpu(strategy) else "no XLA"


class ShapeTuner:
    """A function of a batch, tuned for the usual shape. All other shapes share one plain trace."""

    def __init__(
        self,
        function: Callable[..., Nest],
        spec: Nest,
        mode: XlaMode,
        more_specs: Sequence[Nest] = (),
    ) -> None:
        self._function, self._spec, self._mode, self._more = function, spec, mode, more_specs

    @functools.cached_property
    def general(self) -> CompiledStep:
        return CompiledStep(self._function, [self._spec, *self._more], XlaMode.PLAIN)

    def tuned_for(self, usual: Nest) -> CompiledStep:
        """May be `general` itself: in a second trace, a seeded kernel would start its stream again."""
        tuned = CompiledStep(self._function, [usual, *self._more], self._mode)
        ops = tuned.traced.graph.get_operations()
        if usual != self._spec and any(map(random_ops.holds_seeded_stream, ops)):
            return self.general
        return tuned
