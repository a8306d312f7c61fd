"""The input side of a captured graph: its feed, and which fetches use up a batch."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import tensorflow as tf

from tpu_compat import internals, scopes
from tpu_compat.graph import pipelines, walk
from tpu_compat.graph.captured import CapturedGraph
from tpu_compat.modern.input import feeds, stacks
from tpu_compat.modern.replay.runtime import GraphRuntime
from tpu_compat.types import ConcreteFunction, Dataset, Element, Nest, Tensor


class GraphInput:
    """Brings the input_fn's batches out of the graph."""

    def __init__(
        self, captured: CapturedGraph, runtime: GraphRuntime, most_steps: int | None
    ) -> None:
        self._captured, self._runtime, self._strategy = captured, runtime, runtime.strategy
        self._most_steps = most_steps
        self.spec = tuple(tf.TensorSpec(t.shape, t.dtype) for t in captured.inputs.tensors)
        self.names = {tensor.name for tensor in captured.inputs.tensors}
        self._needed: dict[tuple[tuple[str, ...], ...], bool] = {}

    @functools.cached_property
    def feed(self) -> feeds.Feed:
        inputs, strategy = self._captured.inputs, self._strategy
        if not inputs.datasets:
            return stacks.feed_for(strategy, self.spec, feeds.PulledFeed(strategy, self._pull))
        ahead = pipelines.may_read_ahead(inputs.datasets)
        if strategy.num_replicas_in_sync > 1:
            return feeds.DatasetFeed.consecutive(strategy, self.dataset, ahead)
        dataset = functools.partial(self.dataset, 0)
        single = feeds.DatasetFeed.split(strategy, dataset, ahead)
        return stacks.feed_for(
            strategy, self.spec, single, dataset if ahead else None, self._most_steps
        )

    def dataset(self, host: int) -> Dataset:
        inputs = self._captured.inputs
        with tf.init_scope(), scopes.eager(), self._runtime.bookkeeping():
            [variant] = self._runtime.run([inputs.datasets[host % len(inputs.datasets)]])
            return internals.datasets.from_variant(variant, inputs.tensors)

    def next_batch(self) -> Nest:
        with scopes.eager():
            return self._traced_next() if self.feed.traceable else self.feed.next()

    def is_needed_by(self, elements: Sequence[Element], fed: Collection[str] = ()) -> bool:
        key = (tuple(element.name for element in elements), tuple(fed))
        if key not in self._needed:
            order = walk.ancestors(elements, {*fed, *self.names})
            unfed = [t for t in self._captured.inputs.tensors if t.name not in fed]
            self._needed[key] = walk.uses(order, elements, unfed)
        return self._needed[key]

    def restart(self) -> None:
        """The next batch is the first again. Whatever was traced on the old feed is stale."""
        vars(self).pop("_traced_next", None)
        if feed := vars(self).pop("feed", None):
            feed.close()

    @functools.cached_property
    def _traced_next(self) -> ConcreteFunction:
        return tf.function(lambda: self.feed.next(), autograph=False).get_concrete_function()

    def _pull(self) -> list[tuple[Tensor, ...]]:
        pulled = self._captured.inputs.pulled
        if self._captured.for_tpu:
            replay = self._runtime.replay({})
            return [tuple(replay(tensors)) for tensors in pulled]
        local = self._strategy.extended.worker_devices
        return [tuple(self._runtime.replay({})(pulled[0])) for _ in local]
