"""Calls a function on one batch after another, where no loop can do it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tpu_compat import log, scopes
from tpu_compat.graph.walk import Tensor
from tpu_compat.modern import memory, randomness, stacking, strategies
from tpu_compat.modern.compiling.choice import PARTS, PLAIN, Choice
from tpu_compat.modern.loop import describe_untuned


def way_for(strategy: Any, jit: bool | str, spec: Any) -> str:
    """A prediction is fetched after each batch, so there is never a whole loop to compile."""
    tunable = jit == "auto" and strategies.is_one_cpu(strategy) and stacking.is_regular(spec)
    return PARTS if tunable else PLAIN


class Predictor:
    """Tuned for the shape of its first batch. Other shapes share one plain trace."""

    def __init__(
        self, function: Callable[[Any], Any], spec: Any, strategy: Any, jit: bool | str
    ) -> None:
        self._function, self._spec = function, spec
        self._way = way_for(strategy, jit, spec)
        self._usual_shapes: list[Any] | None = None
        self._usual: Any = None
        if self._way == PLAIN:
            log.once(f"predict with jit={jit}: {describe_untuned(strategy, jit)}")

    def over(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Each batch is read only when its result is asked for."""
        try:
            while True:
                with scopes.eager():
                    if (batch := next(batches, None)) is None:
                        return
                    found = self._call(batch)
                yield found
        finally:
            memory.release()

    def _call(self, batch: Any) -> Any:
        if self._way == PLAIN:
            return self._general(batch)
        tensors = tf.nest.flatten(batch)
        shapes = [tensor._shape_tuple() for tensor in tensors]
        if self._usual_shapes is None:
            self._usual_shapes, self._usual = shapes, self._tuned_for(batch)
        if shapes != self._usual_shapes:
            return self._general(batch)
        return self._usual(tensors)

    @functools.cached_property
    def _general(self) -> Any:
        return tf.function(self._function, autograph=False).get_concrete_function(self._spec)

    def _tuned_for(self, batch: Any) -> Callable[[list[Tensor]], Any]:
        """It takes flat tensors: matching them to a signature takes longer than a small model."""
        spec = tf.nest.map_structure(tf.type_spec_from_value, batch)
        choice = Choice(self._function, [spec], PARTS)
        # A seeded kernel would start its stream again in the trace for other shapes.
        if randomness.has_seeded_kernel(choice.traced.graph) and spec != self._spec:
            return lambda tensors: self._general._call_flat(tensors, self._general.captured_inputs)
        log.once(f"predict with jit=auto: {choice.describe()}")
        function, compiled = choice.traced, bool(choice.regions)
        if compiled:
            function = tf.function(lambda b: choice(b), autograph=False).get_concrete_function(spec)
        # Waking the thread pool takes longer than a small model, too.
        executor = "SINGLE_THREADED_EXECUTOR" if choice.is_small() else ""

        def call(tensors: list[Tensor]) -> Any:
            if compiled:
                memory.keep_freed()
            with tf.experimental.function_executor_type(executor):
                return function._call_flat(tensors, function.captured_inputs)

        return call
