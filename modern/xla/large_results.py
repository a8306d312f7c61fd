"""Hands a prediction's large results to the caller without copying them."""

from __future__ import annotations

from collections.abc import Callable, Collection

import tensorflow as tf

from tpu_compat.types import ConcreteFunction, Nest, Tensor

_LARGE = 1 << 18  # bytes


def is_large(result: Tensor) -> bool:
    size = result.shape.num_elements() or 0
    return result.dtype.is_numeric and size * result.dtype.size >= _LARGE


def shapes_in(function: ConcreteFunction) -> dict[int, Tensor]:
    """The shape of each large result, by its place."""
    large = {at: each for at, each in enumerate(function.outputs) if is_large(each)}
    return {at: tf.constant(each.shape.as_list(), tf.int64) for at, each in large.items()}


def handing_over(
    step: Callable[[Nest], Nest], spec: Nest, places: Collection[int]
) -> ConcreteFunction:
    """`step`, with results at `places` that the caller may write to. It takes their shapes too."""

    def predict(batch: Nest, shapes: dict[int, Tensor]) -> Nest:
        results = step(batch)
        if not shapes:
            return results
        return [_own(t, shapes[at]) if at in shapes else t for at, t in enumerate(results)]

    unknown = dict.fromkeys(places, tf.TensorSpec([None], tf.int64))
    return tf.function(predict, autograph=False).get_concrete_function(spec, unknown)


def _own(result: Tensor, shape: Tensor) -> Tensor:
    """A result with memory of its own. It is copied only if something else holds that too.

    With nothing known of `shape`, not even its length, the op can be neither folded into a constant
    nor merged with another result's.
    """
    return tf.raw_ops.Snapshot(input=tf.reshape(result, shape))
