"""Chooses how a step runs. The choice rests on its ops and shapes alone, never on a clock."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tpu_compat.graph.walk import Tensor
from tpu_compat.modern.compiling import eligibility, rebuilding
from tpu_compat.modern.compiling.regions import Step

# Compiling more small ops than this takes longer than a short run does.
_MOST_OPS_IN_A_LOOP = 200

WHOLE, PARTS, PLAIN = "whole", "parts", "plain"


class Choice:
    """A traced step, and the way in which it will run.

    Args:
      way: what may be compiled: nothing, the PARTS that gain by it, or the WHOLE of what can be.
    """

    def __init__(self, function: Callable[..., Any], specs: Sequence[Any], way: str) -> None:
        self.traced = tf.function(function, autograph=False).get_concrete_function(*specs)
        self.regions: list[rebuilding.Region] = []
        self.whole_loop: Any = None
        self.way = PLAIN
        if way == PLAIN:
            return
        self.step = Step(self.traced)
        groups = self.step.all_regions() if way == WHOLE else self.step.regions_that_gain()
        regions = (rebuilding.Region(self.step, ops) for ops in groups)
        self.regions = [region for region in regions if region.function]
        if self.regions:
            self.way = PARTS

    @functools.cached_property
    def has_fixed_shapes(self) -> bool:
        specs = tf.nest.flatten(self.traced.structured_input_signature)
        return all(spec.shape.is_fully_defined() for spec in specs)

    def consider_whole_loop(self, trace_loop: Callable[[], Any]) -> None:
        """For a small step, the calls of its ops cost more than the ops, so all of it is compiled."""
        if self.way == PLAIN and self._is_small_and_eligible():
            self.way = WHOLE
            loop = trace_loop()
            self.way, self.whole_loop = (WHOLE, loop) if rebuilding.lowers(loop) else (PLAIN, None)

    def __call__(self, *arguments: Any) -> Any:
        """Take the step, in a function that is being traced and is not itself compiled."""
        if not self.regions:
            return self.traced(*arguments)
        flat: list[Tensor] = tf.nest.flatten(arguments, expand_composites=True)
        return rebuilding.with_regions(self.step, self.regions, flat)

    def describe(self) -> str:
        if self.way == WHOLE:
            return "XLA compiles the whole loop"
        if self.way == PLAIN:
            return "no XLA"
        compiled = sum(self.step.count(region.ops) for region in self.regions)
        parts = f"{len(self.regions)} part" + "s" * (len(self.regions) > 1)
        return f"XLA compiles {compiled} of {self.step.count()} ops, in {parts}"

    def _is_small_and_eligible(self) -> bool:
        step = self.step
        return (
            len(step.eligible) == len(step.needs)
            and step.count() <= _MOST_OPS_IN_A_LOOP
            # Inside a loop, XLA runs them many times slower.
            and not any(op.type in eligibility.CONVOLUTIONS for op in step.needs)
        )


def tuned(function: Callable[..., Any], way: str) -> Any:
    """`function` as a tf.function, with a Choice for each shape of its arguments."""

    def tuned_step(*arguments: Any) -> Any:
        specs = tf.nest.map_structure(tf.type_spec_from_value, arguments)
        return Choice(function, specs, way)(*arguments)

    return tf.function(tuned_step, autograph=False)
