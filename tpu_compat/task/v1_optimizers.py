"""What we need to know about a tf.compat.v1.train optimizer."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import scopes


def unwrapped(optimizer: Any) -> Any:
    """Without its CrossShardOptimizer: a Task takes the mean over the replicas by itself."""
    if not isinstance(optimizer, tf.tpu.CrossShardOptimizer):
        return optimizer
    if optimizer._reduction != tf.losses.Reduction.MEAN or optimizer._group_assignment:
        raise ValueError(
            "A Task averages gradients over all replicas, so CrossShardOptimizer's `reduction` and "
            "`group_assignment` cannot apply. Pass the inner optimizer, and scale the loss."
        )
    return optimizer._opt


def summing_gradients() -> Any:
    """Under a strategy, a TF1 optimizer sums its gradients over the replicas by itself."""
    apply = tf.train.Optimizer.apply_gradients

    def apply_sums(optimizer: Any, pairs: Any, *args: Any, **kwargs: Any) -> Any:
        summed = [
            (g if g is None or _is_sum(g) else tf.tpu.cross_replica_sum(g), v) for g, v in pairs
        ]
        return apply(optimizer, summed, *args, **kwargs)

    return scopes.replaced(tf.train.Optimizer, "apply_gradients", apply_sums)


def _is_sum(gradient: Any) -> bool:
    return isinstance(gradient, tf.Tensor) and gradient.op.type == "CrossReplicaSum"


def rate_of(optimizer: Any) -> Any:
    """The learning rate as a tensor of the current graph, or None if it is kept elsewhere."""
    for name in ("_lr", "_learning_rate", "learning_rate"):
        if (rate := getattr(optimizer, name, None)) is not None:
            return tf.convert_to_tensor(rate() if callable(rate) else rate)
    return None
