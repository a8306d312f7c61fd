"""Chooses how a step runs. The choice rests on its ops and shapes alone, never on a clock."""

from __future__ import annotations

import copy
import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.graph import digests, random_ops
from tpu_compat.modern.xla import cpu_policy, rebuild, reuse
from tpu_compat.modern.xla.regions import SHORT_STEP, StepAnalysis, has_large_tensors
from tpu_compat.types import ConcreteFunction, Nest, Op, Tensor


class XlaMode(enum.Enum):
    """How much of a step is XLA's."""

    WHOLE = "all that it can take"
    PARTS = "the parts that gain by it"
    PLAIN = "nothing"


class Outline(NamedTuple):
    """What a running loop has to know of its step, without the step's graph."""

    mode: XlaMode
    description: str
    compiled_types: frozenset[str]
    has_fixed_shapes: bool
    frees_much: bool  # whether it frees large buffers, which the next step takes again
    is_seeded: bool  # whether it has a seeded kernel, whose stream another copy would start again
    label_errors: Sequence[str]  # in a whole loop, for each op that checks its labels


class WholeLoop(NamedTuple):
    """An XLA function that other runs may share, and this run's variables, to follow its arguments."""

    function: ConcreteFunction
    captured: list[Tensor]


class CompiledStep:
    """A traced step, with its regions compiled as `mode` says, or else its whole loop."""

    def __init__(self, function: Callable[..., Nest], specs: Sequence[Nest], mode: XlaMode) -> None:
        with internals.graphs.compilable_loops():
            self.traced = tf.function(function, autograph=False).get_concrete_function(*specs)
        self.compile(mode)

    def in_mode(self, mode: XlaMode) -> CompiledStep:
        """Another, of the same trace."""
        other = copy.copy(self)
        other.compile(mode)
        return other

    def compile(self, mode: XlaMode) -> None:
        self.regions: list[rebuild.Region] = []
        self.whole_loop: WholeLoop | None = None
        self._asked = mode
        if mode is XlaMode.PLAIN:
            return
        # Where XLA refuses a recurrence, it may still take the ops around it.
        for with_loops in (True, False):
            self.step = StepAnalysis(self.traced, with_loops)
            groups = (
                self.step.all_regions() if mode is XlaMode.WHOLE else self.step.regions_that_gain()
            )
            regions = [rebuild.Region(self.step, ops) for ops in groups]
            self.regions = [region for region in regions if region.function]
            if len(self.regions) == len(regions) or not self.step.has_loops:
                break

    @property
    def mode(self) -> XlaMode:
        """What came of it."""
        return (
            XlaMode.WHOLE if self.whole_loop else XlaMode.PARTS if self.regions else XlaMode.PLAIN
        )

    @property
    def compiled_types(self) -> set[str]:
        groups = [self.step.needs] if self.whole_loop else [each.ops for each in self.regions]
        return {op.type for ops in groups for op in ops} - cpu_policy.PLUMBING

    @property
    def checked(self) -> list[Op]:
        """The ops whose check of their labels a whole loop has to make itself."""
        return [op for op in self.step.needs if op.type == cpu_policy.CHECKED]

    def outline(self) -> Outline:
        checked = self.checked if self.whole_loop else []
        return Outline(
            self.mode,
            self.describe(),
            frozenset(self.compiled_types),
            self.has_fixed_shapes,
            not self.whole_loop and (bool(self.regions) or has_large_tensors(self.traced)),
            self.is_seeded,
            [f"{{{{node {op.name}}}}} {rebuild.label_error(op)}" for op in checked],
        )

    @functools.cached_property
    def has_fixed_shapes(self) -> bool:
        specs = tf.nest.flatten(self.traced.structured_input_signature)
        return all(spec.shape.is_fully_defined() for spec in specs)

    @functools.cached_property
    def is_seeded(self) -> bool:
        return any(map(random_ops.holds_seeded_stream, self.traced.graph.get_operations()))

    def consider_whole_loop(self, trace_loop: Callable[[], ConcreteFunction]) -> None:
        """For a small step, the calls of its ops cost more than the ops, so all of it is compiled."""
        if self.is_small():
            loop = trace_loop()
            digest = digests.of_function(loop)
            shared = reuse.function_for(
                digest, loop.captured_inputs, lambda: loop if rebuild.lowers(loop) else None
            )
            if shared:
                self.whole_loop = WholeLoop(shared, internals.eager.take_captures(loop))

    def __call__(self, *arguments: Nest) -> Nest:
        """Take the step, in a function that is being traced and is not itself compiled."""
        if not self.regions:
            return self.traced(*arguments)
        flat: list[Tensor] = tf.nest.flatten(arguments, expand_composites=True)
        return rebuild.with_regions(self.step, self.regions, flat)

    def describe(self) -> str:
        if self.mode is XlaMode.WHOLE:
            return "XLA compiles the whole loop"
        if self.mode is XlaMode.PLAIN:
            return "no XLA"
        compiled = sum(self.step.count(region.ops) for region in self.regions)
        parts = f"{len(self.regions)} part" + "s" * (len(self.regions) > 1)
        return f"XLA compiles {compiled} of {self.step.count()} ops, in {parts}"

    def is_small(self) -> bool:
        """Whether the step is a few plain ops, none of which is worth a region."""
        if self._asked is XlaMode.PLAIN:
            return False
        step = self.step
        return (
            not self.regions
            and len(step.eligible) == len(step.needs)
            and not step.has_loops
            and step.count() <= SHORT_STEP
        )
