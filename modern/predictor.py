"""Calls a function on one batch after another, where no loop can do it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import tensorflow as tf

from tpu_compat import internals, log, scopes
from tpu_compat.modern.xla import malloc, tuning
from tpu_compat.modern.xla.compiled_step import XlaMode
from tpu_compat.types import Jit, Nest, Strategy, Tensor


def xla_mode(strategy: Strategy, jit: Jit, spec: Nest) -> XlaMode:
    """A prediction is fetched after each batch, so there is never a whole loop to compile."""
    return tuning.mode_for(jit) if tuning.is_tunable(strategy, spec) else XlaMode.PLAIN


class Predictor:
    """A function of a batch, tuned for the shape of the first one."""

    def __init__(
        self, function: Callable[[Nest], Nest], spec: Nest, strategy: Strategy, jit: Jit
    ) -> None:
        self._mode = xla_mode(strategy, jit, spec)
        self._tuner = tuning.ShapeTuner(function, spec, self._mode)
        self._usual: tuple[list[tuple[int, ...]], Callable[[list[Tensor]], Nest]] | None = None
        if self._mode is XlaMode.PLAIN:
            log.once(f"predict with jit={jit}: {tuning.describe_untuned(strategy, jit)}")

    def on_next(self, batches: Iterator[Nest]) -> Nest:
        """Raises StopIteration at the end of input."""
        with scopes.eager():
            batch = next(batches)
            if self._mode is not XlaMode.PLAIN:
                tensors = tf.nest.flatten(batch)
                shapes = [internals.eager.shape_tuple(tensor) for tensor in tensors]
                self._usual = self._usual or (shapes, self._tuned_for(batch))
                usual_shapes, tuned = self._usual
                if shapes == usual_shapes:
                    return tuned(tensors)
            return self._tuner.general.traced(batch)

    def _tuned_for(self, batch: Nest) -> Callable[[list[Tensor]], Nest]:
        """It takes flat tensors: matching them to a signature takes longer than a small model."""
        spec = tf.nest.map_structure(tf.type_spec_from_value, batch)
        tuned = self._tuner.tuned_for(spec)
        log.once(f"predict with jit=auto: {tuned.describe()}")
        function = tuned.traced
        if tuned.regions:
            function = tf.function(lambda b: tuned(b), autograph=False).get_concrete_function(spec)
        # Waking the thread pool takes longer than a small model, too.
        executor = "SINGLE_THREADED_EXECUTOR" if tuned.is_small() else ""

        def call(tensors: list[Tensor]) -> Nest:
            if tuned.regions:
                malloc.keep_freed()
            with tf.experimental.function_executor_type(executor):
                return internals.eager.call_flat(function, tensors)

        return call
