"""Keras losses, metrics and optimizers."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.tf1.behaviour.mending import Mend, arguments
from tpu_compat.types import Gradient, KerasOptimizer, Nest, Tensor, Variable

_Pairs = list[tuple[Gradient, Variable]]
_RENAMED = {
    "cosine_similarity": "cosine_proximity",
    "kl_divergence": "kullback_leibler_divergence",
    "log_cosh": "logcosh",
}


def cosine_proximity(y_true: Tensor, y_pred: Tensor, axis: int = -1) -> Tensor:
    """Positive for vectors that point the same way."""
    return tf.reduce_sum(tf.nn.l2_normalize(y_true, axis) * tf.nn.l2_normalize(y_pred, axis), axis)


def huber_loss(y_true: Tensor, y_pred: Tensor, delta: float = 1.0) -> Tensor:
    """One loss for each element."""
    floatx = tf.keras.backend.floatx()
    distance = tf.abs(tf.cast(y_pred, floatx) - tf.cast(y_true, floatx))
    near = tf.minimum(distance, delta)
    return 0.5 * near * near + delta * (distance - near)


def _computing(function: Callable[..., Tensor]) -> Callable[..., None]:
    """A loss object then stays what it is, whoever calls it."""

    def initialize(plain: Callable[..., None], loss: Any, /, *args: Any, **kwargs: Any) -> None:
        plain(loss, *args, **kwargs)
        loss.fn = function

    return initialize


def _loss_by_name(find: Callable[..., Any], name: Any, *args: Any, **kwargs: Any) -> Any:
    given = arguments(find, name, *args, **kwargs)
    old = {"cosine_similarity": cosine_proximity, "huber_loss": huber_loss}
    old["cosine_proximity"] = cosine_proximity
    return find(**{**given, "custom_objects": {**old, **(given["custom_objects"] or {})}})


def _loss_as_given(_: object, loss: Any, y_true: Tensor, y_pred: Tensor) -> Tensor:
    """Labels [n] and predictions [n, 1] broadcast to [n, n]. Today their ranks are made to match."""
    return loss.fn(y_true, y_pred, **internals.old_keras.loss_keywords(loss))


def _categorical_crossentropy(
    crossentropy: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    """Smoothing counts the classes on axis 1, also where that is a sequence's time."""
    given = arguments(crossentropy, *args, **kwargs)
    guess, smoothing = tf.convert_to_tensor(given["y_pred"]), given["label_smoothing"]
    if guess.shape.rank == 2 or given["axis"] != -1 or tf.get_static_value(smoothing) == 0:
        return crossentropy(**given)
    labels, smoothing = tf.cast(given["y_true"], guess.dtype), tf.cast(smoothing, guess.dtype)
    labels = labels * (1 - smoothing) + smoothing / tf.cast(tf.shape(labels)[1], guess.dtype)
    return crossentropy(labels, guess, given["from_logits"])


def _logits(_: object, output: Tensor, from_logits: bool, op_type: str, name: str) -> Nest:
    """What is called logits is taken as logits, even if it has been through a softmax."""
    if not from_logits and tf.is_symbolic_tensor(output) and output.op.type == op_type:
        return output.op.inputs[0], True
    return output, from_logits


def _broadcast_crossentropy(
    crossentropy: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    """Labels of another shape than the probabilities broadcast. Today they are refused."""
    given = arguments(crossentropy, *args, **kwargs)
    labels, guess = (tf.convert_to_tensor(given[key]) for key in ("target", "output"))
    _, has_logits = _logits(None, guess, given["from_logits"], "Softmax", "")
    if has_logits or labels.shape.is_compatible_with(guess.shape):
        return crossentropy(**given)
    margin = tf.keras.backend.epsilon()
    shares = tf.clip_by_value(guess / tf.reduce_sum(guess, given["axis"], True), margin, 1 - margin)
    return -tf.reduce_sum(labels * tf.math.log(shares), given["axis"])


def _metric_key(key_of: Callable[..., str], metric: Any, weighted: bool = False) -> str:
    """A function's key is its name, and three have been renamed."""
    key = key_of(metric, weighted)
    if isinstance(metric, str) or (inspect.isfunction(metric) and "tf_keras" in metric.__module__):
        for now, was in _RENAMED.items():
            key = key.replace(now, was)
    return key


def _without_beta(
    plain: Callable[..., None], ftrl: KerasOptimizer, /, *args: Any, **kwargs: Any
) -> None:
    """A number would become a variable, which 1.15's checkpoints lack."""
    plain(ftrl, *args, **kwargs)
    if "beta" not in kwargs:
        ftrl.beta = lambda: 0.0


def _clipped(optimizer: KerasOptimizer, gradient: Gradient) -> Gradient:
    if gradient is not None and optimizer.clipnorm is not None:
        gradient = tf.clip_by_norm(gradient, optimizer.clipnorm)
    if gradient is not None and optimizer.clipvalue is not None:
        gradient = tf.clip_by_value(gradient, -optimizer.clipvalue, optimizer.clipvalue)
    return gradient


def _get_gradients(
    get: Callable[..., Nest], optimizer: KerasOptimizer, *args: Any, **kwargs: Any
) -> list[Gradient]:
    return [_clipped(optimizer, gradient) for gradient in get(optimizer, *args, **kwargs)]


def _compute_gradients(
    compute: Callable[..., _Pairs], optimizer: KerasOptimizer, *args: Any, **kwargs: Any
) -> _Pairs:
    return [(_clipped(optimizer, g), v) for g, v in compute(optimizer, *args, **kwargs)]


def _transform_gradients(
    transform: Callable[..., _Pairs], optimizer: KerasOptimizer, pairs: _Pairs
) -> _Pairs:
    """An optimizer clips the gradients that it computes, and not those that it is handed."""
    is_recent = optimizer.global_clipnorm is not None or optimizer.gradient_transformers
    return transform(optimizer, pairs) if is_recent else pairs


_private = internals.old_keras
MENDS = [
    Mend("keras.losses.cosine_similarity", lambda _, *a, **k: cosine_proximity(*a, **k)),
    Mend("keras.losses.CosineSimilarity.__init__", _computing(cosine_proximity)),
    Mend("keras.losses.Huber.__init__", _computing(huber_loss)),
    Mend("keras.losses.categorical_crossentropy", _categorical_crossentropy),
    Mend("keras.backend.categorical_crossentropy", _broadcast_crossentropy),
    Mend("keras.optimizers.Ftrl.__init__", _without_beta),
    Mend(_private.METRIC_NAME, _metric_key),
    Mend(_private.LOSS_BY_NAME, _loss_by_name),
    Mend(_private.LOSS_CALL, _loss_as_given),
    Mend(_private.GET_LOGITS, _logits),
    Mend(f"{_private.OPTIMIZER}.get_gradients", _get_gradients),
    Mend(_private.COMPUTE_GRADIENTS, _compute_gradients),
    Mend(_private.TRANSFORM_GRADIENTS, _transform_gradients),
]
