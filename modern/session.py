"""The `session` that hooks, savers and scaffolds are handed. It is not a tf.Session."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import internals
from tpu_compat.errors import UnsupportedError
from tpu_compat.graph.walk import Tensor

Compute = Callable[[Sequence[Any], Mapping[str, Any]], Sequence[Tensor]]


class GraphSession(internals.session.SessionInterface):  # type: ignore[name-defined]
    """Session.run's calling conventions on top of `compute`."""

    def __init__(self, graph: Any, compute: Compute) -> None:
        self._graph = graph
        self._compute = compute

    @property
    def graph(self) -> Any:
        return self._graph

    @property
    def graph_def(self) -> Any:
        return self._graph.as_graph_def()

    @property
    def sess_str(self) -> str:
        return ""

    def as_default(self) -> Any:
        return internals.ops.default_session(self)

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        refuse_tracing(options)
        return self.run_with(self._compute, fetches, feed_dict)

    def run_with(self, compute: Compute, fetches: Any, feed_dict: Any = None) -> Any:
        """Like run(), with the flattened fetches and feeds handed to another `compute`."""
        feeds = self.flatten_feeds(feed_dict or {})
        by_reference = {self._graph.get_tensor_by_name(k).ref(): v for k, v in feeds.items()}
        handler = internals.session._FetchHandler(self._graph, fetches, by_reference)
        values = compute([*handler.fetches(), *handler.targets()], feeds)
        return handler.build_results(self, [_to_numpy(value) for value in values])

    def prepared(self, fetches: Any) -> tuple[list[Tensor], Callable[[Sequence[Any]], Any]]:
        """The tensors behind `fetches`, and what turns their values into run()'s result."""
        handler = internals.session._FetchHandler(self._graph, fetches, {})
        return handler.fetches(), functools.partial(handler.build_results, self)

    def make_callable(self, fetches: Any, feed_list: Any = (), accept_options: bool = False) -> Any:
        if not feed_list:
            return functools.partial(self.run, fetches, None)
        return lambda *values, **more: self.run(fetches, dict(zip(feed_list, values)), **more)

    def flatten_feeds(self, feed_dict: Mapping[Any, Any]) -> dict[str, np.ndarray]:
        feeds = {}
        for key, value in feed_dict.items():
            if isinstance(key, tuple):
                feeds.update(self.flatten_feeds(dict(zip(key, value))))
                continue
            expansions = internals.session._REGISTERED_EXPANSIONS
            expand = next(entry[2] for entry in expansions if isinstance(key, entry[0]))
            for part, part_value in expand(key, value):
                tensor = self._graph.as_graph_element(part, allow_operation=False)
                feeds[tensor.name] = array = np.asarray(part_value, tensor.dtype.as_numpy_dtype)
                if not tensor.shape.is_compatible_with(array.shape):
                    raise ValueError(
                        f"Cannot feed a value of shape {array.shape} for {tensor.name}, "
                        f"which has shape {tensor.shape}."
                    )
        return feeds


def refuse_tracing(options: Any) -> None:
    if options is not None and (options.trace_level or options.HasField("debug_options")):
        raise UnsupportedError(
            "A hook asks for Session tracing or debugging (RunOptions), and the modern backend has "
            "no Session. Use tf.profiler.experimental.start() and stop(), or the legacy backend."
        )


def _to_numpy(value: Tensor) -> Any:
    return value.numpy() if tf.is_tensor(value) else value
