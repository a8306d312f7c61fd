"""tf.contrib.estimator, which was a part of Estimator's own wheel until 2.0."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow_estimator.python.estimator.canned import head

from tpu_compat.errors import UnsupportedError
from tpu_compat.tf1.contrib.multi_head import multi_head
from tpu_compat.tf1.names import refused, table
from tpu_compat.types import Estimator, ModelFn, Nest, Op, StrPath, Tensor, Tf1Optimizer

__all__ = [
    "TowerOptimizer",
    "binary_classification_head",
    "clip_gradients_by_norm",
    "export_all_saved_models",
    "export_saved_model_for_mode",
    "forward_features",
    "logistic_regression_head",
    "multi_class_head",
    "multi_head",
    "poisson_regression_head",
    "regression_head",
    "replicate_model_fn",
]

_MEAN = tf.losses.Reduction.SUM_OVER_BATCH_SIZE
_NOT_WRITTEN = """DNNClassifierWithLayerAnnotations DNNRegressorWithLayerAnnotations RNNClassifier
    RNNEstimator boosted_trees_classifier_train_in_memory boosted_trees_regressor_train_in_memory
    multi_label_head""".split()


def __getattr__(name: str) -> refused.Refused:
    if name not in _NOT_WRITTEN:
        raise AttributeError(name)
    why = f"It has left Estimator. {table.ADVICE['tensorflow.contrib']}"
    return refused.refused(name, f"tf.contrib.estimator.{name} cannot run here. {why}")


class TowerOptimizer(tf.train.Optimizer):
    """contrib's wrapper, which with one tower passes everything on to the optimizer that it holds."""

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


def forward_features(
    estimator: Estimator,
    keys: str | Sequence[str] | None = None,
    sparse_default_values: Mapping[str, Any] | None = None,
) -> Estimator:
    """An estimator whose predictions also hold these features, or all of them."""
    keys = [keys] if isinstance(keys, str) else keys
    if keys is not None and not (
        isinstance(keys, list | tuple) and all(isinstance(key, str) for key in keys)
    ):
        raise TypeError(f"keys should be either a string or a list of strings. Given: {keys!r}")

    def model_fn(features: Nest, labels: Nest, mode: str, config: Any) -> Any:
        spec = estimator.model_fn(features, labels, mode, config)
        if spec.predictions is None:
            return spec
        if not isinstance(spec.predictions, dict):
            raise ValueError("Predictions should be a dict to be able to forward features.")
        passed = {
            key: _dense_feature(features, key, sparse_default_values or {})
            for key in (features if keys is None else keys)
        }
        if taken := sorted(passed.keys() & spec.predictions.keys()):
            raise ValueError(f"Cannot forward feature key {taken}: the predictions have that key.")
        for signature in ("predict", "serving_default"):
            output = (spec.export_outputs or {}).get(signature)
            if isinstance(output, tf.estimator.export.PredictOutput):
                output.outputs.update(passed)
        spec.predictions.update(passed)
        return spec

    return tf.estimator.Estimator(model_fn, estimator.model_dir, estimator.config)


def _dense_feature(features: Nest, key: str, defaults: Mapping[str, Any]) -> Tensor:
    if key not in features:
        raise ValueError(f'Key "{key}" is not in features, which has {sorted(features)}.')
    feature = tf.convert_to_tensor_or_sparse_tensor(features[key])
    if isinstance(feature, tf.SparseTensor) != (key in defaults):
        raise ValueError(
            f"Feature ({key}) must be in sparse_default_values if it is a SparseTensor, and not "
            "otherwise."
        )
    return tf.sparse.to_dense(feature, defaults[key]) if key in defaults else feature


def export_saved_model_for_mode(
    estimator: Estimator,
    export_dir_base: StrPath,
    input_receiver_fn: Any,
    assets_extra: Mapping[str, str] | None = None,
    as_text: bool = False,
    checkpoint_path: StrPath | None = None,
    mode: str = "infer",
) -> bytes:
    return estimator.export_saved_model(
        export_dir_base, input_receiver_fn, assets_extra, as_text, checkpoint_path, mode
    )


def export_all_saved_models(
    estimator: Estimator,
    export_dir_base: StrPath,
    input_receiver_fn_map: Mapping[str, Any],
    assets_extra: Mapping[str, str] | None = None,
    as_text: bool = False,
    checkpoint_path: StrPath | None = None,
) -> bytes:
    return estimator.experimental_export_all_saved_models(
        export_dir_base, input_receiver_fn_map, assets_extra, as_text, checkpoint_path
    )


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


def poisson_regression_head(
    weight_column: Any = None,
    label_dimension: int = 1,
    loss_reduction: str = _MEAN,
    compute_full_loss: bool = True,
    name: str | None = None,
) -> Any:
    def loss(labels: Tensor, logits: Tensor) -> Tensor:
        return tf.nn.log_poisson_loss(labels, logits, compute_full_loss)

    return regression_head(weight_column, label_dimension, loss_reduction, loss, tf.exp, name)


def logistic_regression_head(
    weight_column: Any = None, loss_reduction: str = _MEAN, name: str | None = None
) -> Any:
    def loss(labels: Tensor, logits: Tensor) -> Tensor:
        labels = head._assert_range(labels, 2, "Labels must be in range [0, 1]")
        return tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits)

    return regression_head(weight_column, 1, loss_reduction, loss, tf.sigmoid, name)
