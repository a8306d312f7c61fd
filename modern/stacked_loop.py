"""The inner loop over stacked batches, which XLA may compile whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import scopes
from tpu_compat.graph.walk import Tensor
from tpu_compat.modern import randomness, stacking, strategies
from tpu_compat.modern.compiling import eligibility, rebuilding
from tpu_compat.modern.compiling.choice import PARTS, PLAIN, Choice
from tpu_compat.modern.feeding import Feed
from tpu_compat.modern.loop import NEVER, Loop, Outcome, Program, repeat
from tpu_compat.modern.tuned_loop import INDEX, TunedLoop


class StackedLoop(TunedLoop):
    """Batches shaped like the first go to a step that is tuned for that shape, others to a plain one."""

    feed: stacking.Stacks

    def __init__(
        self, strategy: Any, program: Program, feed: stacking.Stacks, jit: bool | str
    ) -> None:
        super().__init__(strategy, program, feed, jit, feed.spec)
        self._usual_rows: list[int] | None = None

    @functools.cached_property
    def choice(self) -> Choice:
        leaves = tf.nest.flatten(self.feed.spec)
        for at, rows in zip(self.feed.open, self._usual_rows or ()):
            leaves[at] = tf.TensorSpec([rows, *leaves[at].shape[1:]], leaves[at].dtype)
        specs = [tf.nest.pack_sequence_as(self.feed.spec, leaves), INDEX]
        choice = Choice(self._step, specs, PARTS if self.jit == "auto" else PLAIN)
        # A seeded kernel would start its stream again in the second trace, for other shapes.
        if self.feed.open and randomness.has_seeded_kernel(choice.traced.graph):
            return self._general
        if self.jit == "auto":
            choice.consider_whole_loop(lambda: self._loop_for(choice, whole=True))
        return choice

    def way(self, batch: Any) -> str:
        leaves = tf.nest.flatten(batch)
        rows = [leaves[at].shape[0] for at in self.feed.open]
        return self.choice.way if self._is_usual(np.array([rows]))[0] else PLAIN

    def run(self, count: int, stop_at: int = NEVER) -> Outcome:
        taken, loss, more = 0, 0.0, True
        with scopes.eager():
            while more and taken < count:
                stack = self.feed.current()
                usual = self._is_usual(stack.rows[stack.used : stack.used + count - taken])
                alike = int(np.argmax(usual != usual[0])) or len(usual)
                bounds = tf.constant([stack.used, alike, taken, stop_at], tf.int64)
                self.prepare()
                if usual[0]:
                    found = self._usual_loop(bounds, *self._in_usual_shape(stack))
                else:
                    found = self._general_loop(bounds, tf.constant(stack.rows), *stack.tensors)
                steps, loss, more, *fault = found.numpy().tolist()
                self._raise_for(*map(int, fault))
                stack.used += int(steps)
                taken += int(steps)
        return Outcome(taken, loss)

    def _is_usual(self, rows: np.ndarray) -> np.ndarray:
        if self._usual_rows is None:
            self._usual_rows = rows[0].tolist()
        return (rows == np.array(self._usual_rows, int)).all(axis=1) & self.choice.has_fixed_shapes

    def _in_usual_shape(self, stack: stacking.Stack) -> Sequence[Tensor]:
        """The last stack is short, and one with a large batch in it is padded too far."""
        fitted = []
        for tensor, spec in zip(stack.tensors, self._usual_loop.structured_input_signature[0][1:]):
            if tensor.shape != spec.shape:
                tensor = tensor[:, : spec.shape[1]] if spec.shape.rank > 1 else tensor
                tensor = tf.gather(tensor, np.minimum(np.arange(spec.shape[0]), len(tensor) - 1))
            fitted.append(tensor)
        return fitted

    @functools.cached_property
    def _general(self) -> Choice:
        return Choice(self._step, [self.feed.spec, INDEX], PLAIN)

    @functools.cached_property
    def _usual_loop(self) -> Any:
        return self.choice.whole_loop or self._loop_for(self.choice, whole=False)

    def _loop_for(self, choice: Choice, whole: bool) -> Any:
        def stacked_steps(bounds: Tensor, *stacked: Tensor) -> Tensor:
            def step(at: Tensor, index: Tensor) -> tuple[Tensor, Tensor | None]:
                batch = [_batch_at(tensor, at) for tensor in stacked]
                if not whole:
                    return choice(tf.nest.pack_sequence_as(self.feed.spec, batch), index), None
                loss, tensors = rebuilding.whole(choice.step, [*batch, index])
                return loss, _first_bad_label(self._checked(choice), tensors)

            return self._steps(step, bounds)

        leaves = tf.nest.flatten(choice.traced.structured_input_signature[0][0])
        specs = [tf.TensorSpec([self.feed.size, *leaf.shape], leaf.dtype) for leaf in leaves]
        function = tf.function(stacked_steps, autograph=False, jit_compile=whole)
        return function.get_concrete_function(tf.TensorSpec([4], tf.int64), *specs)

    @functools.cached_property
    def _general_loop(self) -> Any:
        general = self._general

        def ragged_steps(bounds: Tensor, rows: Tensor, *stacked: Tensor) -> Tensor:
            def step(at: Tensor, index: Tensor) -> tuple[Tensor, None]:
                batch = [_batch_at(tensor, at) for tensor in stacked]
                for column, leaf in enumerate(self.feed.open):
                    batch[leaf] = batch[leaf][: rows[at, column]]
                return general(tf.nest.pack_sequence_as(self.feed.spec, batch), index), None

            return self._steps(step, bounds)

        leaves = tf.nest.flatten(self.feed.spec)
        return tf.function(ragged_steps, autograph=False).get_concrete_function(
            tf.TensorSpec([4], tf.int64),
            tf.TensorSpec([None, None], tf.int32),
            *(tf.TensorSpec([None, *leaf.shape], leaf.dtype) for leaf in leaves),
        )

    def _steps(self, step: Callable[[Tensor, Tensor], Any], bounds: Tensor) -> Tensor:
        """The results of repeat() as one vector: each tensor that Python fetches costs as much as a small step."""
        start, count, taken, stop_at = tf.unstack(bounds)
        found = repeat(
            lambda index: step(start + index, taken + index),
            count,
            stop_at,
            self.program.global_step,
        )
        return tf.concat([tf.cast(tf.reshape(each, [-1]), tf.float64) for each in found], 0)

    @staticmethod
    def _checked(choice: Choice) -> list[Any]:
        return [op for op in choice.step.needs if op.type == eligibility.CHECKED]

    def _raise_for(self, number: int, label: int) -> None:
        if number:
            op = self._checked(self.choice)[number - 1]
            message = f"{{{{node {op.name}}}}} {rebuilding.label_error(op)} {label}"
            raise tf.errors.InvalidArgumentError(None, None, message)


def _batch_at(stacked: Tensor, at: Tensor) -> Tensor:
    return tf.squeeze(stacked, 0) if stacked.shape[0] == 1 else tf.gather(stacked, at)


def _first_bad_label(checked: Sequence[Any], tensors: dict[str, Tensor]) -> Tensor | None:
    """Two integers: which of the ops has one, counted from 1, and the label."""
    fault = tf.zeros([2], tf.int64)
    for number, op in reversed(list(enumerate(checked, 1))):
        bad, label = rebuilding.bad_label(op, tensors[op.inputs[1].name])
        fault = tf.where(bad, tf.stack([number, label]), fault)
    return fault if checked else None


def make_loop(strategy: Any, program: Program, feed: Feed, jit: bool | str, spec: Any) -> Loop:
    if isinstance(feed, stacking.Stacks):
        return StackedLoop(strategy, program, feed, jit)
    if strategies.is_one_cpu(strategy) and stacking.is_regular(spec):
        return TunedLoop(strategy, program, feed, jit, spec)
    return Loop(strategy, program, feed, jit)
