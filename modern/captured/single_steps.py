"""One step by itself, with feeds and further fetches: for hooks, summaries and parity."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tpu_compat import scopes
from tpu_compat.graph.blame import blaming
from tpu_compat.graph.captured import CapturedGraph
from tpu_compat.modern.captured.input import GraphInput
from tpu_compat.modern.captured.step import GraphStep
from tpu_compat.modern.distribute import strategies
from tpu_compat.modern.step import ReplicatedStep, StepOutput
from tpu_compat.types import Element, Nest, Tensor

Trace = Callable[[Callable[..., list[StepOutput]]], Callable[..., list[StepOutput]]]


class SingleSteps:
    """Keeps one trace of the step for each set of fetches and feeds."""

    def __init__(
        self,
        captured: CapturedGraph,
        step: GraphStep,
        replicated: ReplicatedStep,
        source: GraphInput,
    ) -> None:
        self._captured, self._step = captured, step
        self._replicated, self._input = replicated, source
        self._traces: dict[object, Callable[..., list[StepOutput]]] = {}

    def take(
        self,
        extras: Sequence[Element],
        feeds: Sequence[Mapping[str, np.ndarray]],
        batch: Nest = None,
        index: int = 0,
        trace: Trace | None = None,
    ) -> list[StepOutput]:
        """One step, on `batch` or else on the feed's next. Returns each local replica's output.

        Args:
          feeds: one entry for all replicas, or one for each.
          trace: makes a tf.function of the step, in place of the plain one.
        """
        fed = [self._captured.graph.get_tensor_by_name(name) for name in feeds[0]]
        if batch is None and not self._input.feed.traceable:
            batch = self._input.feed.next() if self._takes_batch(extras, fed) else ()
        with scopes.eager(), blaming(self._captured.graph):
            values = [tuple(tf.convert_to_tensor(f[t.name], t.dtype) for t in fed) for f in feeds]
            key = (tuple(extra.name for extra in extras), tuple(feeds[0]), batch is None, trace)
            if key not in self._traces:
                function = self._function(extras, fed)
                self._traces[key] = trace(function) if trace else self._plain(function, batch, fed)
            return self._traces[key](batch, values, tf.constant(index, tf.int64))

    def predict(
        self, elements: Sequence[Element], feeds: Mapping[str, np.ndarray]
    ) -> Sequence[Tensor]:
        """One PREDICT step. On a TPU, the predictions are the real rows of all replicas."""
        captured = self._captured
        if not captured.for_tpu:
            first_replica, *_ = self.take(elements, [feeds])
            return first_replica.fetched
        outputs = self.take([captured.inputs.real_rows, *elements], [feeds])
        outputs = outputs[:1] if captured.host.first_replica_only else outputs
        rows, *columns = zip(*(output.fetched for output in outputs))
        predicted = {tensor.name for tensor in captured.predictions.values()}
        with scopes.eager():
            return [
                tf.concat([part[:real] for part, real in zip(parts, rows)], 0)
                if element.name in predicted
                else parts[0]
                for element, parts in zip(elements, columns)
            ]

    def close(self) -> None:
        """The traces refer to this object, and hold the iterator."""
        self._traces.clear()

    def _takes_batch(self, extras: Sequence[Element], fed: Sequence[Tensor]) -> bool:
        roots = [*self._step.roots, *extras]
        return self._captured.for_tpu or self._input.is_needed_by(roots, [t.name for t in fed])

    def _function(
        self, extras: Sequence[Element], fed: Sequence[Tensor]
    ) -> Callable[..., list[StepOutput]]:
        takes_batch = self._takes_batch(extras, fed)

        def step(batch: Nest, values: Sequence[Tensor]) -> StepOutput:
            return self._step(batch, {t.name: value for t, value in zip(fed, values)}, extras)

        def single_step(batch: Nest, values: Sequence[Nest], index: Tensor) -> list[StepOutput]:
            if batch is None:
                batch = self._input.feed.next() if takes_batch else ()
            per_replica = strategies.per_replica(self._replicated.strategy, values)
            return self._replicated.take_step(step, batch, index, per_replica)

        return single_step

    def _plain(
        self, step: Callable[..., list[StepOutput]], batch: Nest, fed: Sequence[Tensor]
    ) -> Callable[..., list[StepOutput]]:
        if batch and self._replicated.strategy.num_replicas_in_sync == 1:
            # One trace for batches of every size: in a second, a seeded kernel would start again.
            specs = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in fed)
            function = tf.function(step, autograph=False)
            return function.get_concrete_function(
                self._input.spec, [specs], tf.TensorSpec([], tf.int64)
            )
        return tf.function(step, autograph=False, reduce_retracing=True)
