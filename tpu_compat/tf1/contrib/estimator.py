"""tf.contrib.estimator, which was a part of Estimator's own wheel until 2.0."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow_estimator.python.estimator.canned import head

from tpu_compat.errors import UnsupportedError
from tpu_compat.types import ModelFn, Op, Tensor, Tf1Optimizer

__all__ = [
    "TowerOptimizer",
    "binary_classification_head",
    "clip_gradients_by_norm",
    "multi_class_head",
    "regression_head",
    "replicate_model_fn",
]

_MEAN = tf.losses.Reduction.SUM_OVER_BATCH_SIZE


class TowerOptimizer(tf.train.Optimizer):
    """With one tower, it passes everything on to the optimizer that it holds."""

    def __init__(self, optimizer_or_optimizer_fn: Any) -> None:
        given = optimizer_or_optimizer_fn
        self._optimizer = given() if callable(given) else given
        super().__init__(False, self._optimizer.get_name())

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.compute_gradients(*args, **kwargs)

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: str | None = None
    ) -> Op:
        return self._optimizer.apply_gradients(grads_and_vars, global_step, name)

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> list[str]:
        return self._optimizer.get_slot_names()

    def variables(self) -> list[Any]:
        return self._optimizer.variables()


class _ClippingOptimizer(TowerOptimizer):
    """Another optimizer, with its gradients clipped by their global norm."""

    def __init__(self, optimizer: Tf1Optimizer, clip_norm: float | Tensor) -> None:
        super().__init__(optimizer)
        self._name, self._clip_norm = f"{optimizer.get_name()}ClipByNorm", clip_norm

    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: str | None = None
    ) -> Op:
        gradients, variables = zip(*grads_and_vars)
        clipped, _ = tf.clip_by_global_norm(gradients, self._clip_norm)
        return super().apply_gradients(list(zip(clipped, variables)), global_step, name)


def clip_gradients_by_norm(optimizer: Tf1Optimizer, clip_norm: float | Tensor) -> Tf1Optimizer:
    return _ClippingOptimizer(optimizer, clip_norm)


def replicate_model_fn(
    model_fn: ModelFn,
    loss_reduction: str = tf.losses.Reduction.SUM_BY_NONZERO_WEIGHTS,
    devices: Sequence[str] | None = None,
) -> ModelFn:
    """`loss_reduction` says how to join the towers' losses, and one tower's is the model_fn's own."""
    if loss_reduction == tf.losses.Reduction.NONE:
        raise ValueError("loss_reduction cannot be NONE: the towers' losses must be reduced.")
    if len(devices or tf.config.get_visible_devices("GPU")) > 1:
        raise UnsupportedError(
            "replicate_model_fn is provided for one device. For several, pass the model_fn as it "
            "is, with RunConfig(train_distribute=tf.distribute.MirroredStrategy())."
        )
    return model_fn


# The heads of the canned estimators, but with the loss averaged over the batch.


def multi_class_head(
    n_classes: int,
    weight_column: Any = None,
    label_vocabulary: Sequence[str] | None = None,
    loss_reduction: str = _MEAN,
    loss_fn: Any = None,
    name: str | None = None,
) -> Any:
    return head._multi_class_head_with_softmax_cross_entropy_loss(
        n_classes, weight_column, label_vocabulary, loss_reduction, loss_fn, name
    )


def binary_classification_head(
    weight_column: Any = None,
    thresholds: Sequence[float] | None = None,
    label_vocabulary: Sequence[str] | None = None,
    loss_reduction: str = _MEAN,
    loss_fn: Any = None,
    name: str | None = None,
) -> Any:
    return head._binary_logistic_head_with_sigmoid_cross_entropy_loss(
        weight_column, thresholds, label_vocabulary, loss_reduction, loss_fn, name
    )


def regression_head(
    weight_column: Any = None,
    label_dimension: int = 1,
    loss_reduction: str = _MEAN,
    loss_fn: Any = None,
    inverse_link_fn: Any = None,
    name: str | None = None,
) -> Any:
    return head._regression_head(
        weight_column, label_dimension, loss_reduction, loss_fn, inverse_link_fn, name
    )
