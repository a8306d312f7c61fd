"""Chooses how a step runs. The choice rests on its ops and shapes alone, never on a clock."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tpu_compat.graph import gradients
from tpu_compat.graph.walk import Tensor
from tpu_compat.modern.compiling import eligibility, rebuilding
from tpu_compat.modern.compiling.regions import Step

# Compiling more small ops than this takes longer than a short run does.
_MOST_OPS_IN_A_LOOP = 200

# How much of a step is XLA's: all that it can take, the parts that gain by it, or nothing.
WHOLE, PARTS, PLAIN = "whole", "parts", "plain"


class Choice:
    """A traced step, with its regions compiled as `way` says, or else its whole loop."""

    def __init__(self, function: Callable[..., Any], specs: Sequence[Any], way: str) -> None:
        with gradients.compilable_loops():
            self.traced = tf.function(function, autograph=False).get_concrete_function(*specs)
        self.regions: list[rebuilding.Region] = []
        self.whole_loop: Any = None
        if way == PLAIN:
            return
        # Where XLA refuses a recurrence, it may still take the ops around it.
        for with_loops in (True, False):
            self.step = Step(self.traced, with_loops)
            groups = self.step.all_regions() if way == WHOLE else self.step.regions_that_gain()
            regions = [rebuilding.Region(self.step, ops) for ops in groups]
            self.regions = [region for region in regions if region.function]
            if len(self.regions) == len(regions) or not self.step.has_loops:
                break

    @property
    def way(self) -> str:
        """What came of it."""
        return WHOLE if self.whole_loop else PARTS if self.regions else PLAIN

    @property
    def compiled_types(self) -> set[str]:
        groups = [self.step.needs] if self.whole_loop else [each.ops for each in self.regions]
        return {op.type for ops in groups for op in ops} - eligibility.PLUMBING

    @functools.cached_property
    def has_fixed_shapes(self) -> bool:
        specs = tf.nest.flatten(self.traced.structured_input_signature)
        return all(spec.shape.is_fully_defined() for spec in specs)

    def consider_whole_loop(self, trace_loop: Callable[[], Any]) -> None:
        """For a small step, the calls of its ops cost more than the ops, so all of it is compiled."""
        if self.is_small():
            loop = trace_loop()
            self.whole_loop = loop if rebuilding.lowers(loop) else None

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

    def is_small(self) -> bool:
        """Whether the step is a few plain ops, none of which is worth a region."""
        step = self.step
        return (
            not self.regions
            and len(step.eligible) == len(step.needs)
            and not step.has_loops
            and step.count() <= _MOST_OPS_IN_A_LOOP
            # Inside a loop, XLA runs them many times slower.
            and not any(op.type in eligibility.CONVOLUTIONS for op in step.needs)
        )
