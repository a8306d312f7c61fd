"""Records the calls that are handed Python functions: conds, loops and gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tpu_compat import internals, patching
from tpu_compat.graph import gradients
from tpu_compat.porting.tracing.records import Body
from tpu_compat.porting.tracing.tracer import Tracer, name_of
from tpu_compat.types import Nest, Tensor

COND, CASE, LOOP, GRADIENTS, CUSTOM_GRADIENT = "cond", "case", "loop", "gradients", "custom"


@contextlib.contextmanager
def recording(tracer: Tracer) -> Iterator[None]:
    """Enter it inside the capture's own interceptions, so that it sees what the project sees."""
    handlers = _Handlers(tracer)
    with (
        patching.intercepted(internals.cond_v2, "cond_v2", handlers.cond),
        patching.intercepted(internals.cond_v2, "indexed_case", handlers.case),
        patching.intercepted(internals.while_v2, "while_loop", handlers.loop),
        internals.graphs.intercept_gradients(handlers.gradients),
        internals.graphs.intercept_custom_gradients(handlers.custom_gradient),
        internals.datasets.without_legacy_functions(),
        tracer.watching(),
    ):
        yield


class _Handlers:
    """Each takes TensorFlow's function, and then its arguments under their own names."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._in_backward = False

    def _noting(self, function: Callable[..., Nest], into: dict[Any, Any], key: object) -> Any:
        def noted(*arguments: Nest) -> Nest:
            first, given = len(self._tracer.trace.ops), _copy(arguments)
            result = function(*arguments)
            name, end = name_of(function), len(self._tracer.trace.ops)
            into[key] = Body(tf.get_default_graph(), given, _copy(result), name, first, end)
            return result

        return noted

    def cond(
        self, build: Callable[..., Nest], pred: Tensor, true_fn: Any, false_fn: Any, *more: Any
    ) -> Nest:
        with self._tracer.call(COND, {"pred": pred}) as call:
            yes, no = (
                self._noting(f, call.arguments, at) for at, f in enumerate([true_fn, false_fn])
            )
            call.result = build(pred, yes, no, *more)
        return _copy(call.result)

    def case(
        self, build: Callable[..., Nest], index: Tensor, branches: Sequence[Any], **more: Any
    ) -> Nest:
        with self._tracer.call(CASE, {"index": index, "count": len(branches)}) as call:
            noted = [self._noting(each, call.arguments, at) for at, each in enumerate(branches)]
            call.result = build(index, noted, **more)
        return _copy(call.result)

    def loop(
        self, build: Callable[..., Nest], cond: Any, body: Any, loop_vars: Nest, **more: Any
    ) -> Nest:
        with self._tracer.call(LOOP, {"loop_vars": _copy(loop_vars), **more}) as call:
            test = self._noting(cond, call.arguments, "cond")
            call.result = build(test, self._noting(body, call.arguments, "body"), loop_vars, **more)
        return _copy(call.result)

    def gradients(
        self,
        differentiate: Callable[..., Nest],
        ys: Nest,
        xs: Nest,
        grad_ys: Nest = None,
        *args: Any,
        **kwargs: Any,
    ) -> Nest:
        """One with `stop_gradients`, or in a cond or a loop, stays the ops that TF1 built."""
        objectives, sources = tf.nest.flatten(ys), tf.nest.flatten(xs)
        stops = kwargs.get("stop_gradients") or args[4:5] and args[4]
        are_weights = all(isinstance(each, tf2.Variable) for each in sources)
        seeds = [] if grad_ys is None else tf.nest.flatten(grad_ys)
        is_plain = not seeds or are_weights and all(isinstance(each, tf.Tensor) for each in seeds)
        if stops or tf.get_default_graph().building_function or not is_plain:
            return differentiate(ys, xs, grad_ys, *args, **kwargs)
        if seeds:  # an objective whose gradient is the same
            pairs = zip(objectives, seeds, strict=True)
            objectives = [tf.reduce_sum(y * tf.stop_gradient(seed)) for y, seed in pairs]
            ys, grad_ys = objectives, None
        given = {"objectives": objectives, "sources": sources, "are_weights": are_weights}
        with self._tracer.call(GRADIENTS, given, opaque=True) as call:
            if are_weights and self._tracer.trace.first_gradient is None:
                self._tracer.trace.first_gradient = call.first
            # Each through an op of its own, so that what is needed of the call touches no other.
            found = differentiate(ys, xs, grad_ys, *args, **kwargs)
            call.result = [None if each is None else gradients.separate(each) for each in found]
        return list(call.result)

    def custom_gradient(
        self, build: Callable[..., Nest], function: Any, args: Nest, kwargs: Nest
    ) -> Nest:
        if self._in_backward:
            return build(function, args, kwargs)
        if getattr(function, "__module__", "").startswith("tensorflow.python.distribute"):
            return function(*args)[0]  # a sum over the one replica that there is

        def with_backward(*arguments: Nest) -> Nest:
            result, backward = self._noting(function, call.arguments, "forward")(*arguments)
            forward = call.arguments["forward"]
            forward.result = forward.result[0]
            upstream = [
                tf.placeholder(t.dtype, t.shape, "custom_gradient.upstream")
                for t in tf.nest.flatten(result)
            ]
            self._in_backward = True
            try:
                with contextlib.suppress(TypeError):  # it wants `variables`, which the rule refuses
                    self._noting(backward, call.arguments, "backward")(*upstream)
            finally:
                self._in_backward = False
            return result, backward

        with self._tracer.call(CUSTOM_GRADIENT, {}) as call:
            call.result = build(with_backward, args, kwargs)
        return _copy(call.result)


def _copy(structure: Nest) -> Nest:
    return tf.nest.map_structure(lambda leaf: leaf, structure)
