"""The inner loop: several steps of any program in one tf.function call."""

from __future__ import annotations

import functools
import math

import tensorflow as tf

from tpu_compat import log, malloc, scopes
from tpu_compat.modern.input.feeds import Feed
from tpu_compat.modern.input.stacks import Stacks
from tpu_compat.modern.repeat import INDEX, NEVER, Outcome, StepResult, repeat
from tpu_compat.modern.stacked_calls import StackedCalls
from tpu_compat.modern.step import ReplicatedStep
from tpu_compat.modern.xla import tuning
from tpu_compat.modern.xla.compiled_step import CompiledStep, Outline, XlaMode
from tpu_compat.types import ConcreteFunction, Nest, Tensor

_ACTIVITIES = {"train": "train", "eval": "evaluate", "infer": "predict"}
# So many run before XLA compiles anything. A short run could not repay the seconds that it takes.
PLAIN_STEPS = 100


class Loop:
    """A step and its feed. `spec` is that of the batches, or None if the step takes none."""

    def __init__(self, step: ReplicatedStep, feed: Feed, spec: Nest = None) -> None:
        self.step, self.feed = step, feed
        is_tunable = spec is not None and tuning.is_tunable(step.strategy, spec)
        tuner = tuning.ShapeTuner(step.loss_of_step, spec, [INDEX])

        def calls(mode: XlaMode) -> StackedCalls | FedCalls:
            if isinstance(feed, Stacks):
                return StackedCalls(step, feed, tuner, mode)
            return FedCalls(step, feed, spec, tuner if is_tunable else None, mode)

        self._plain, mode = calls(XlaMode.PLAIN), tuning.mode_for(step.jit)
        self.calls = calls(mode) if is_tunable and mode is not XlaMode.PLAIN else self._plain
        self._prepared: list[StackedCalls | FedCalls] = []
        self._taken = 0

    def run(self, count: int, stop_at: int = NEVER) -> Outcome:
        """Take up to `count` steps. At the end of input, raises OutOfRangeError between steps."""
        with scopes.eager():
            early = Outcome(0, 0.0)
            if self._is_early():
                self._say(f"no XLA in the first {PLAIN_STEPS} steps")
                most = min(count, PLAIN_STEPS - self._taken)
                early = self._run(self._plain, most, min(stop_at, PLAIN_STEPS), 0)
                self._taken += early.steps
                is_over = self.step.program.global_step and (
                    math.isnan(early.loss) or self._global_step() >= stop_at
                )
                if early.steps == count or is_over:
                    return early
            later = self._run(self._later, count - early.steps, stop_at, early.steps)
            return Outcome(early.steps + later.steps, later.loss)

    def _is_early(self) -> bool:
        """By the global step, so that a resumed training computes what an unbroken one does."""
        if self.calls is self._plain or "_later" in vars(self):
            return False
        if max(self._taken, self._global_step()) >= PLAIN_STEPS:
            return False
        with scopes.rare_collections():
            return not (self._plain.outline and self._plain.outline.is_seeded)

    def _global_step(self) -> int:
        read = self.step.program.global_step
        return int(read()) if read else 0

    @functools.cached_property
    def _later(self) -> StackedCalls | FedCalls:
        with scopes.rare_collections():
            outline = self.calls.outline
        self._say(self.describe())
        return self.calls if outline and outline.mode is not XlaMode.PLAIN else self._plain

    def _say(self, how: str) -> None:
        log.once(f"{_ACTIVITIES[self.step.program.mode]} with jit={self.step.jit}: {how}")

    def _run(
        self, calls: StackedCalls | FedCalls, count: int, stop_at: int, first_index: int
    ) -> Outcome:
        if calls not in self._prepared:
            with scopes.rare_collections():
                calls.prepare()
            self._prepared.append(calls)
        if calls.outline and calls.outline.frees_much:
            malloc.keep_freed()
        return calls.run(count, stop_at, first_index)

    def keep_trace(self) -> None:
        """For later runs. Call it at the end, while the step's variables are still there."""
        with scopes.eager():
            for calls in (each for each in self._prepared if isinstance(each, StackedCalls)):
                calls.keep_trace()

    def xla_mode(self, batch: Nest) -> XlaMode:
        """How much of the step on `batch` jit="auto" gives to XLA."""
        return self.calls.xla_mode(batch) if self._tuned else XlaMode.PLAIN

    def compiled_types(self) -> set[str]:
        """The ops that jit="auto" gives to XLA."""
        return set(self._tuned.compiled_types) if self._tuned else set()

    @property
    def _tuned(self) -> Outline | None:
        """None, without the cost of a trace, where XLA has no say."""
        return None if self.calls is self._plain else self.calls.outline

    def describe(self) -> str:
        if self._tuned:
            return self._tuned.description
        return tuning.describe_untuned(self.step.strategy, self.step.jit)


class FedCalls:
    """Calls in which each step takes its own batch from the feed."""

    def __init__(
        self,
        step: ReplicatedStep,
        feed: Feed,
        spec: Nest,
        tuner: tuning.ShapeTuner | None,
        mode: XlaMode,
    ) -> None:
        self._step, self._feed, self._spec, self._tuner, self._mode = step, feed, spec, tuner, mode

    @functools.cached_property
    def compiled(self) -> CompiledStep | None:
        """On one CPU device, the step with the parts that gain by it compiled."""
        return self._tuner.tuned_for(self._spec, self._mode) if self._tuner else None

    @functools.cached_property
    def outline(self) -> Outline | None:
        return self.compiled.outline() if self.compiled else None

    @functools.cached_property
    def traced(self) -> ConcreteFunction:
        def one_step(index: Tensor) -> StepResult:
            take = self.compiled or self._step.loss_of_step
            return StepResult(take(self._feed.next(), index))

        def steps_in_a_loop(count: Tensor, stop_at: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
            end = repeat(
                lambda at: one_step(first + at), count, stop_at, self._step.program.global_step
            )
            return end.steps, end.loss

        return tf.function(steps_in_a_loop, autograph=False).get_concrete_function(
            INDEX, INDEX, INDEX
        )

    def prepare(self) -> None:
        _ = self.traced

    def xla_mode(self, batch: Nest) -> XlaMode:
        return self.compiled.mode if self.compiled else XlaMode.PLAIN

    def run(self, count: int, stop_at: int, first_index: int) -> Outcome:
        bounds = (tf.constant(each, tf.int64) for each in (count, stop_at, first_index))
        steps, loss = self.traced(*bounds)
        return Outcome(int(steps), float(loss))
