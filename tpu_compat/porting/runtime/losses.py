"""The reductions of tf.losses."""

from __future__ import annotations

from keras import ops

from tpu_compat.types import Tensor


def mean_loss(losses: Tensor) -> Tensor:
    """Their mean, or 0 if there are none."""
    return ops.divide_no_nan(ops.sum(losses), ops.cast(ops.size(losses), losses.dtype))


def weighted_loss(losses: Tensor, weights: Tensor, over: str = "nonzero") -> Tensor:
    """The weighted sum, over the number of "nonzero" weights, their "sum", or the losses' "size"."""
    weights = ops.broadcast_to(ops.cast(weights, losses.dtype), ops.shape(losses))
    counted = {"nonzero": ops.not_equal(weights, 0), "sum": weights, "size": ops.ones_like(weights)}
    count = ops.sum(ops.cast(counted[over], losses.dtype))
    return ops.divide_no_nan(ops.sum(losses * weights), count)
