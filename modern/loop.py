"""The inner loop: several steps of any program in one tf.function call."""

from __future__ import annotations

import functools

import tensorflow as tf

from tpu_compat import log, scopes
from tpu_compat.modern.input.feeds import Feed
from tpu_compat.modern.input.stacks import Stacks
from tpu_compat.modern.repeat import INDEX, NEVER, Outcome, StepResult, repeat
from tpu_compat.modern.stacked_calls import StackedCalls
from tpu_compat.modern.step import ReplicatedStep
from tpu_compat.modern.xla import malloc, tuning
from tpu_compat.modern.xla.compiled_step import CompiledStep, Outline, XlaMode
from tpu_compat.types import ConcreteFunction, Nest, Tensor

_ACTIVITIES = {"train": "train", "eval": "evaluate", "infer": "predict"}


class Loop:
    """A step and its feed. `spec` is that of the batches, or None if the step takes none."""

    def __init__(self, step: ReplicatedStep, feed: Feed, spec: Nest = None) -> None:
        self.step = step
        self.feed = feed
        self.calls = (
            StackedCalls(step, feed) if isinstance(feed, Stacks) else FedCalls(step, feed, spec)
        )
        self._announced = False

    def run(self, count: int, stop_at: int = NEVER) -> Outcome:
        """Take up to `count` steps. At the end of input, raises OutOfRangeError between steps."""
        with scopes.eager():
            if not self._announced:
                with scopes.rare_collections():
                    self.calls.prepare()
                self._announced = True
                activity = _ACTIVITIES[self.step.program.mode]
                log.once(f"{activity} with jit={self.step.jit}: {self.describe()}")
            if self.calls.outline and self.calls.outline.frees_much:
                malloc.keep_freed()
            return self.calls.run(count, stop_at)

    def keep_trace(self) -> None:
        """For later runs. Call it at the end, while the step's variables are still there."""
        if self._announced and isinstance(self.calls, StackedCalls):
            with scopes.eager():
                self.calls.keep_trace()

    def xla_mode(self, batch: Nest) -> XlaMode:
        """How much of the step on `batch` jit="auto" gives to XLA."""
        return self.calls.xla_mode(batch)

    def compiled_types(self) -> set[str]:
        """The ops that jit="auto" gives to XLA."""
        return set(self.calls.outline.compiled_types) if self.calls.outline else set()

    def describe(self) -> str:
        if self.calls.outline and self.step.jit == "auto":
            return self.calls.outline.description
        return tuning.describe_untuned(self.step.strategy, self.step.jit)


class FedCalls:
    """Calls in which each step takes its own batch from the feed."""

    def __init__(self, step: ReplicatedStep, feed: Feed, spec: Nest) -> None:
        self._step, self._feed, self._spec = step, feed, spec

    @functools.cached_property
    def compiled(self) -> CompiledStep | None:
        """On one CPU device, the step with the parts that gain by it compiled."""
        if self._spec is None or not tuning.is_tunable(self._step.strategy, self._spec):
            return None
        return CompiledStep(
            self._step.loss_of_step, [self._spec, INDEX], tuning.mode_for(self._step.jit)
        )

    @functools.cached_property
    def outline(self) -> Outline | None:
        return self.compiled.outline() if self.compiled else None

    @functools.cached_property
    def traced(self) -> ConcreteFunction:
        def one_step(index: Tensor) -> StepResult:
            take = self.compiled or self._step.loss_of_step
            return StepResult(take(self._feed.next(), index))

        def steps_in_a_loop(count: Tensor, stop_at: Tensor) -> tuple[Tensor, Tensor]:
            end = repeat(one_step, count, stop_at, self._step.program.global_step)
            return end.steps, end.loss

        return tf.function(steps_in_a_loop, autograph=False).get_concrete_function(INDEX, INDEX)

    def prepare(self) -> None:
        _ = self.traced

    def xla_mode(self, batch: Nest) -> XlaMode:
        return self.compiled.mode if self.compiled else XlaMode.PLAIN

    def run(self, count: int, stop_at: int) -> Outcome:
        steps, loss = self.traced(tf.constant(count, tf.int64), tf.constant(stop_at, tf.int64))
        return Outcome(int(steps), float(loss))
