"""The `session` that hooks, savers and scaffolds are handed. It is not a tf.Session."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import internals, scopes
from tpu_compat.errors import UnsupportedError
from tpu_compat.types import Element, Graph, Nest, Tensor

Feeds = Mapping[Any, Any]  # as Session.run takes them
Compute = Callable[[Sequence[Element], Mapping[str, np.ndarray]], Sequence[Tensor]]


class GraphSession(internals.session.SessionInterface):  # type: ignore[name-defined]
    """Session.run's calling conventions on top of `compute`."""

    def __init__(self, graph: Graph, compute: Compute) -> None:
        self._graph = graph
        self._compute = compute

    @property
    def graph(self) -> Graph:
        return self._graph

    @property
    def graph_def(self) -> tf.compat.v1.GraphDef:
        return self._graph.as_graph_def()

    @property
    def sess_str(self) -> str:
        return ""

    def as_default(self) -> Any:
        return internals.ops.default_session(self)

    def run(
        self,
        fetches: Nest,
        feed_dict: Feeds | None = None,
        options: tf.compat.v1.RunOptions | None = None,
        run_metadata: tf.compat.v1.RunMetadata | None = None,
    ) -> Nest:
        refuse_tracing(options)
        return self.run_with(self._compute, fetches, feed_dict)

    def run_with(self, compute: Compute, fetches: Nest, feed_dict: Feeds | None = None) -> Nest:
        """Like run(), with the flattened fetches and feeds handed to another `compute`."""
        feeds = self.flatten_feeds(feed_dict or {})
        by_reference = {self._graph.get_tensor_by_name(k).ref(): v for k, v in feeds.items()}
        handler = internals.sessions.fetch_handler(self._graph, fetches, by_reference)
        values = compute([*handler.fetches(), *handler.targets()], feeds)
        arrays = [value.numpy() if tf.is_tensor(value) else value for value in values]
        with scopes.building(self._graph):  # a variable may be a key, and has a hash only there
            return handler.build_results(self, arrays)

    def prepared(
        self, fetches: Nest
    ) -> tuple[list[Tensor], Callable[[Sequence[np.ndarray]], Nest]]:
        """The tensors behind `fetches`, and what turns their values into run()'s result."""
        handler = internals.sessions.fetch_handler(self._graph, fetches, {})
        return handler.fetches(), functools.partial(handler.build_results, self)

    def make_callable(
        self, fetches: Nest, feed_list: Sequence[Tensor] = (), accept_options: bool = False
    ) -> Callable[..., Nest]:
        if not feed_list:
            return functools.partial(self.run, fetches, None)
        return lambda *values, **more: self.run(fetches, dict(zip(feed_list, values)), **more)

    def flatten_feeds(self, feed_dict: Mapping[Any, Any]) -> dict[str, np.ndarray]:
        feeds = {}
        for key, value in feed_dict.items():
            if isinstance(key, tuple):
                feeds.update(self.flatten_feeds(dict(zip(key, value))))
                continue
            for part, part_value in internals.sessions.expand_feed(key, value):
                tensor = self._graph.as_graph_element(part, allow_operation=False)
                feeds[tensor.name] = array = np.asarray(part_value, tensor.dtype.as_numpy_dtype)
                if not tensor.shape.is_compatible_with(array.shape):
                    raise ValueError(
                        f"Cannot feed value of shape {array.shape} for {tensor.name}, "
                        f"which has shape {tensor.shape}."
                    )
        return feeds


def refuse_tracing(options: tf.compat.v1.RunOptions | None) -> None:
    if options is not None and (options.trace_level or options.HasField("debug_options")):
        raise UnsupportedError(
            "A hook asks for Session tracing or debugging (RunOptions), and the modern backend has "
            "no Session. Use tf.profiler.experimental.start() and stop(), or the legacy backend."
        )
