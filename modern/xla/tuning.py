"""When a step is tuned for one CPU device, and for which of its batches' shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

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
        self, function: Callable[..., Nest], spec: Nest, more_specs: Sequence[Nest] = ()
    ) -> None:
        self._function, self._spec, self._more = function, spec, more_specs
        self._traced: dict[tuple[tf.TensorSpec, ...], CompiledStep] = {}

    @property
    def general(self) -> CompiledStep:
        return self._plain(self._spec)

    def tuned_for(self, usual: Nest, mode: XlaMode) -> CompiledStep:
        """May be `general` itself: in a second trace, a seeded kernel would start its stream again."""
        plain = self._plain(usual)
        return self.general if usual != self._spec and plain.is_seeded else plain.in_mode(mode)

    def _plain(self, spec: Nest) -> CompiledStep:
        leaves = tuple(tf.nest.flatten(spec))
        if leaves not in self._traced:
            self._traced[leaves] = CompiledStep(self._function, [spec, *self._more], XlaMode.PLAIN)
        return self._traced[leaves]
