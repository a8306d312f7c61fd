"""Plain functions whose results have changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpu_compat.tf1.behaviour.mending import Mend, arguments
from tpu_compat.tf1.dialect.callers import directly_from_tf1, on_behalf_of_tf1
from tpu_compat.types import Nest, Tensor

LEAST_FUSED_EPSILON = 1.001e-5


def _had_old_conds() -> bool:
    """Inside a tf.function or a Dataset's function, 1.15 already built today's kind."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return not graph.building_function and directly_from_tf1()


def _cond(cond: Callable[..., Nest], *args: Any, **kwargs: Any) -> Nest:
    """A branch's list or tuple of one stands for its element. Only the old kind of cond knows that."""
    given = arguments(cond, *args, **kwargs)
    if not given["strict"]:
        given.update({key: _unpacking(given[key]) for key in ("true_fn", "false_fn", "fn1", "fn2")})
    return cond(**{key: value for key, value in given.items() if value is not None})


def _case(case: Callable[..., Nest], *args: Any, **kwargs: Any) -> Nest:
    given = arguments(case, *args, **kwargs)
    pairs = given["pred_fn_pairs"]
    if not given["strict"]:
        given["default"] = _unpacking(given["default"])
        if isinstance(pairs, dict):
            given["pred_fn_pairs"] = type(pairs)((k, _unpacking(v)) for k, v in pairs.items())
        elif isinstance(pairs, list | tuple):
            given["pred_fn_pairs"] = [(test, _unpacking(branch)) for test, branch in pairs]
    return case(**given)


def _unpacking(branch: Callable[[], Nest] | None) -> Callable[[], Nest] | None:
    if branch is None or not callable(branch):
        return branch

    def unpacked() -> Nest:
        result = branch()
        return result[0] if isinstance(result, list | tuple) and len(result) == 1 else result

    return unpacked


def _fused_batch_norm(normalize: Callable[..., Nest], *args: Any, **kwargs: Any) -> Nest:
    given = arguments(normalize, *args, **kwargs)
    return normalize(**{**given, "epsilon": max(given["epsilon"], LEAST_FUSED_EPSILON)})


def _standardized(standardize: Callable[[Tensor], Tensor], image: Tensor) -> Tensor:
    """The result has the image's type, so an integer image loses all below its mean."""
    image = tf.convert_to_tensor(image)
    if image.dtype in (tf.float16, tf.float32):
        return tf.cast(standardize(image), image.dtype)
    result = standardize(tf.image.convert_image_dtype(image, tf.float32))
    return tf.image.convert_image_dtype(result, image.dtype, saturate=True)


def _xlogy(xlogy: Callable[..., Tensor], x: Tensor, y: Tensor, name: str | None = None) -> Tensor:
    """Where x is 0 its gradient was 0. Today it is log(y), which may be infinite."""
    y = tf.convert_to_tensor(y, dtype_hint=getattr(x, "dtype", None))
    x = tf.convert_to_tensor(x, y.dtype)
    return xlogy(x, tf.where(tf.equal(x, 0), tf.ones_like(y), y), name)


def _batch_dot(_: object, x: Tensor, y: Tensor, axes: Any = None) -> Tensor:
    """All leading axes are batch axes, as in matmul. Today only the first one is."""
    x, y = tf.convert_to_tensor(x), tf.convert_to_tensor(y)
    x_rank, y_rank = len(x.shape), len(y.shape)
    rank = max(x_rank, y_rank)
    if axes is None:
        axes = x_rank - 1, y_rank - 2
    x_axis, y_axis = (axes, axes) if isinstance(axes, int) else axes
    x, y = (each[(..., *[tf.newaxis] * (rank - len(each.shape)))] for each in (x, y))
    if rank == 2:
        product = tf.reduce_sum((x if x_axis == y_axis else tf.transpose(x)) * y, y_axis)
    else:
        product = tf.matmul(x, y, adjoint_a=x_axis != rank - 1, adjoint_b=y_axis == rank - 1)
    if added := abs(x_rank - y_rank):
        first = x_rank + y_rank - 3 if x_rank > y_rank else x_rank - 1
        product = tf.squeeze(product, list(range(first, first + added)))
    return product[:, tf.newaxis] if len(product.shape) == 1 else product


MENDS = [
    Mend("cond", _cond, _had_old_conds),
    Mend("case", _case, _had_old_conds),
    Mend("nn.fused_batch_norm", _fused_batch_norm, on_behalf_of_tf1),
    Mend("image.per_image_standardization", _standardized, on_behalf_of_tf1),
    Mend("math.xlogy", _xlogy, directly_from_tf1, public_only=True),
    Mend("keras.backend.batch_dot", _batch_dot),
]
