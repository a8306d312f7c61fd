"""Keras layers: their types and initialisers, batch norm and softmax."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.tf1.behaviour.functions import LEAST_FUSED_EPSILON
from tpu_compat.tf1.behaviour.mending import Mend
from tpu_compat.tf1.dialect import callers
from tpu_compat.types import Estimator, EstimatorSpec, KerasModel, Nest, Tensor


def _keras_asks_for_tf1() -> bool:
    """An eager model may be a converted one, so it is trained and saved in today's way."""
    asker = sys._getframe(2).f_globals.get("__name__", "")
    if not asker.startswith("tf_keras.") or not callers.wants_old_keras():
        return False
    in_graph = not tf.compat.v1.executing_eagerly_outside_functions()
    return in_graph or asker in internals.old_keras.LAYER_MAKERS


def _build_batch_norm(build: Callable[..., None], layer: KerasModel, input_shape: Nest) -> None:
    """Only rank 4 was fused. The fused kernel has its own least epsilon, and an unbiased variance."""
    if tf.TensorShape(input_shape).rank != 4:
        layer.fused = False
    build(layer, input_shape)
    if layer.fused:
        layer.epsilon = max(layer.epsilon, LEAST_FUSED_EPSILON)


def _connect(connect: Callable[..., None], model: KerasModel, *args: Any, **kwargs: Any) -> None:
    """A model took any shape that its layers took, such as [28, 28] for an Input of 784 that is reshaped."""
    connect(model, *args, **kwargs)
    model.input_spec = None


def _softmax(softmax: Callable[..., Tensor], x: Tensor, axis: int = -1) -> Tensor:
    """Above rank 2 a loss could not get back to the logits, and clipped the probabilities."""
    result = softmax(x, axis)
    return tf.identity(result) if len(result.shape) > 2 else result


def _state_to_copy(state_of: Callable[..., dict[str, Any]], layer: KerasModel) -> dict[str, Any]:
    """A layer that was made eagerly and has since entered a graph holds a lock, which has no copy."""
    return {key: value for key, value in state_of(layer).items() if key != internals.old_keras.LOCK}


def _model_to_estimator(convert: Callable[..., Estimator], *args: Any, **kwargs: Any) -> Estimator:
    """Keep 1.15's layers in the new model_fn, which may make them far from the module that asked."""
    estimator = convert(*args, **kwargs)
    clone = estimator._model_fn

    def model_fn(features: Nest, labels: Nest, mode: str) -> EstimatorSpec:
        return callers.call_as_tf1(clone, features, labels, mode)

    estimator._model_fn = model_fn
    return estimator


MENDS = [
    # tf-keras has kept TF1's ways behind this switch: types that follow the input, initialisers
    # that draw anew, the classes behind names in a config, and metric keys such as `acc`.
    Mend(internals.old_keras.TF2_SWITCH, lambda _: False, _keras_asks_for_tf1, public_only=True),
    Mend("keras.layers.BatchNormalization.build", _build_batch_norm),
    Mend(internals.old_keras.LAYER_STATE, _state_to_copy, lambda: True),
    Mend(internals.old_keras.CONNECT_MODEL, _connect),
    Mend("keras.activations.softmax", _softmax),
    Mend("keras.estimator.model_to_estimator", _model_to_estimator),
]
