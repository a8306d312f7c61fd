"""The inner loop over stacked batches, which XLA may compile whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from tpu_compat import internals
from tpu_compat.modern import kept_loops
from tpu_compat.modern.input import stacks
from tpu_compat.modern.repeat import Outcome, StepResult, repeat
from tpu_compat.modern.step import ReplicatedStep
from tpu_compat.modern.xla import rebuild, tuning
from tpu_compat.modern.xla.compiled_step import CompiledStep, Outline, XlaMode
from tpu_compat.types import ConcreteFunction, Nest, Op, Tensor


class StackedCalls:
    """Batches shaped like the first go to a step that is tuned for that shape, others to a plain one."""

    def __init__(
        self, step: ReplicatedStep, feed: stacks.Stacks, tuner: tuning.ShapeTuner, mode: XlaMode
    ) -> None:
        self._step, self.feed, self._tuner, self._mode = step, feed, tuner, mode

    @functools.cached_property
    def outline(self) -> Outline:
        return self._kept.outline if self._kept else self._compiled.outline()

    def keep_trace(self) -> None:
        if "_usual_loop" in vars(self) and not self._kept:
            kept_loops.keep(self._form, self._step.program.identify(), self._usual_loop)

    @functools.cached_property
    def _kept(self) -> kept_loops.TracedLoop | None:
        return kept_loops.find(self._form, self._step.program.identify)

    @property
    def _form(self) -> Hashable:
        return repr((self.feed.spec, self.feed.size, self._usual_rows, self._step.jit, self._mode))

    @property
    def _usual_rows(self) -> list[int]:
        if self.feed.first_rows is None:
            self.feed.current()
        return self.feed.first_rows or []

    @functools.cached_property
    def _compiled(self) -> CompiledStep:
        leaves = tf.nest.flatten(self.feed.spec)
        for at, rows in zip(self.feed.open, self._usual_rows):
            leaves[at] = tf.TensorSpec([rows, *leaves[at].shape[1:]], leaves[at].dtype)
        tuned = self._tuner.tuned_for(tf.nest.pack_sequence_as(self.feed.spec, leaves), self._mode)
        tuned.consider_whole_loop(lambda: self._loop_for(tuned, whole=True))
        return tuned

    def prepare(self) -> None:
        stack = self.feed.current()
        if self._is_usual(stack.rows[stack.used :][:1])[0]:
            _ = self._usual_loop

    def xla_mode(self, batch: Nest) -> XlaMode:
        leaves = tf.nest.flatten(batch)
        rows = [leaves[at].shape[0] for at in self.feed.open]
        return self.outline.mode if self._is_usual(np.array([rows]))[0] else XlaMode.PLAIN

    def run(self, count: int, stop_at: int, first_index: int) -> Outcome:
        taken, loss, more = 0, 0.0, True
        while more and taken < count:
            stack = self.feed.current()
            usual = self._is_usual(stack.rows[stack.used : stack.used + count - taken])
            alike = int(np.argmax(usual != usual[0])) or len(usual)
            bounds = tf.constant([stack.used, alike, first_index + taken, stop_at], tf.int64)
            if usual[0]:
                [end] = self._call_usual_loop([bounds, *self._in_usual_shape(stack)])
            else:
                end = self._general_loop(bounds, tf.constant(stack.rows), *stack.tensors)
            steps, loss, more, *fault = end.numpy().tolist()
            self._raise_for(*map(int, fault))
            stack.used += int(steps)
            taken += int(steps)
        return Outcome(taken, loss)

    def _is_usual(self, rows: np.ndarray) -> np.ndarray:
        if not self.feed.open:
            return np.ones(len(rows), bool)
        as_usual = (rows == np.array(self._usual_rows, int)).all(axis=1)
        return as_usual & self.outline.has_fixed_shapes

    def _in_usual_shape(self, stack: stacks.Stack) -> Sequence[Tensor]:
        """The last stack is short, and one with a large batch in it is padded too far."""
        fitted = []
        for tensor, shape in zip(stack.tensors, self._usual_shapes):
            if internals.eager.shape_tuple(tensor) != shape:
                tensor = tensor[:, : shape[1]] if shape[1:] else tensor
                tensor = tf.gather(tensor, np.minimum(np.arange(shape[0]), len(tensor) - 1))
            fitted.append(tensor)
        return fitted

    @functools.cached_property
    def _usual_loop(self) -> kept_loops.TracedLoop:
        if self._kept:
            return self._kept
        if whole := self._compiled.whole_loop:
            return kept_loops.TracedLoop(*whole, self.outline)
        function = self._loop_for(self._compiled, whole=False)
        captured = internals.eager.take_captures(function)
        return kept_loops.TracedLoop(function, captured, self.outline)

    @functools.cached_property
    def _usual_shapes(self) -> list[tuple[int, ...]]:
        (_, *stacked), _ = self._usual_loop.function.structured_input_signature
        return [tuple(spec.shape) for spec in stacked]

    @functools.cached_property
    def _call_usual_loop(self) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        loop = self._usual_loop
        call = internals.eager.flat_caller(loop.function)
        return lambda tensors: call([*tensors, *loop.captured])

    def _loop_for(self, compiled: CompiledStep, whole: bool) -> ConcreteFunction:
        def stacked_steps(bounds: Tensor, *stacked: Tensor) -> Tensor:
            def step(at: Tensor, index: Tensor) -> StepResult:
                batch = [_batch_at(tensor, at) for tensor in stacked]
                if not whole:
                    return StepResult(
                        compiled(tf.nest.pack_sequence_as(self.feed.spec, batch), index)
                    )
                loss, tensors = rebuild.whole(compiled.step, [*batch, index])
                return StepResult(loss, _first_bad_label(compiled.checked, tensors))

            return self._steps(step, bounds)

        (batch_spec, _), _ = compiled.traced.structured_input_signature
        leaves = tf.nest.flatten(batch_spec)
        specs = [tf.TensorSpec([self.feed.size, *leaf.shape], leaf.dtype) for leaf in leaves]
        function = tf.function(stacked_steps, autograph=False, jit_compile=whole)
        return function.get_concrete_function(tf.TensorSpec([4], tf.int64), *specs)

    @functools.cached_property
    def _general_loop(self) -> ConcreteFunction:
        general = self._tuner.general

        def ragged_steps(bounds: Tensor, rows: Tensor, *stacked: Tensor) -> Tensor:
            def step(at: Tensor, index: Tensor) -> StepResult:
                batch = [_batch_at(tensor, at) for tensor in stacked]
                for column, leaf in enumerate(self.feed.open):
                    batch[leaf] = batch[leaf][: rows[at, column]]
                return StepResult(general(tf.nest.pack_sequence_as(self.feed.spec, batch), index))

            return self._steps(step, bounds)

        leaves = tf.nest.flatten(self.feed.spec)
        return tf.function(ragged_steps, autograph=False).get_concrete_function(
            tf.TensorSpec([4], tf.int64),
            tf.TensorSpec([None, None], tf.int32),
            *(tf.TensorSpec([None, *leaf.shape], leaf.dtype) for leaf in leaves),
        )

    def _steps(self, step: Callable[[Tensor, Tensor], StepResult], bounds: Tensor) -> Tensor:
        """The results of repeat() as one vector: each tensor that Python fetches costs as much as a small step."""
        start, count, taken, stop_at = tf.unstack(bounds)
        end = repeat(
            lambda index: step(start + index, taken + index),
            count,
            stop_at,
            self._step.program.global_step,
        )
        return tf.concat([tf.cast(tf.reshape(each, [-1]), tf.float64) for each in end], 0)

    def _raise_for(self, number: int, label: int) -> None:
        if number:
            message = f"{self.outline.label_errors[number - 1]} {label}"
            raise tf.errors.InvalidArgumentError(None, None, message)


def _batch_at(stacked: Tensor, at: Tensor) -> Tensor:
    return tf.squeeze(stacked, 0) if stacked.shape[0] == 1 else tf.gather(stacked, at)


def _first_bad_label(checked: Sequence[Op], tensors: dict[str, Tensor]) -> Tensor | None:
    """Two integers: which of the ops has one, counted from 1, and the label."""
    fault = tf.zeros([2], tf.int64)
    for number, op in reversed(list(enumerate(checked, 1))):
        bad, label = rebuild.bad_label(op, tensors[op.inputs[1].name])
        fault = tf.where(bad, tf.stack([number, label]), fault)
    return fault if checked else None
