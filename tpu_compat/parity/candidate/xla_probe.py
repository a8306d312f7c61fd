"""Compiles parity's step, which has more outputs than training's, by the rules of training."""

from __future__ import annotations

import functools
from collections.abc import Callable

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.modern import CompiledStep, GraphRun, TaskRun, XlaMode
from tpu_compat.types import Nest

Step = Callable[..., Nest]
Trace = Callable[[Step], Step]  # makes a step callable on eager tensors


class XlaProbe:
    """Remembers which ops it gave to XLA, to tell them from those that only training would."""

    def __init__(self, run: GraphRun | TaskRun) -> None:
        self._run = run
        self._compiled_types: set[str] = set()
        self.mode = XlaMode.PLAIN  # for the latest batch
        # What makes a tf.function of a step, for each mode but the plain one.
        self.tracers = {
            mode: functools.partial(self._trace, mode) for mode in (XlaMode.PARTS, XlaMode.WHOLE)
        }

    def follow(self, batch: Nest) -> None:
        self.mode = self._run.xla_mode(batch)

    def describe_training(self) -> str:
        return self._run.loop.describe()

    def missed_types(self) -> set[str]:
        """The ops that XLA compiles in training, and has in none of parity's steps."""
        return self._run.loop.compiled_types() - self._compiled_types

    def _trace(self, mode: XlaMode, step: Step) -> Step:
        def probed_step(*arguments: Nest) -> Nest:
            compiled = CompiledStep(
                step, tf.nest.map_structure(tf.type_spec_from_value, arguments), mode
            )
            self._compiled_types |= compiled.compiled_types
            return compiled(*arguments)

        return internals.eager.retracing_function(probed_step)
