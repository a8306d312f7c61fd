"""tf.contrib.estimator.multi_head: several heads on one model, trained on their summed loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow_estimator.python.estimator.canned.head import LossSpec

from tpu_compat.types import EstimatorSpec, Nest, Op, Tensor, Tf1Optimizer

_DEFAULT = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY


def multi_head(heads: Sequence[Any], head_weights: Sequence[float] | None = None) -> MultiHead:
    if not heads:
        raise ValueError(f"multi_head needs at least one head, got {heads!r}.")
    if head_weights and len(head_weights) != len(heads):
        raise ValueError(f"multi_head got {len(heads)} heads and {len(head_weights)} head_weights.")
    if not all(each.name for each in heads):
        raise ValueError("Each head of a multi_head needs a name, which is its key in the labels.")
    return MultiHead(heads, head_weights or ())


class MultiHead:
    """Its logits are a dict by the heads' names, or one tensor in which they lie side by side."""

    def __init__(self, heads: Sequence[Any], weights: Sequence[float]) -> None:
        self._heads = list(heads)
        self._weights = {each.name: weight for each, weight in zip(heads, weights)}
        self.name = "_".join(each.name for each in heads)
        self.logits_dimension = sum(each.logits_dimension for each in heads)

    def _logits(self, logits: Nest) -> Mapping[str, Tensor]:
        if isinstance(logits, dict):
            return logits
        whole = tf.convert_to_tensor(logits)
        if whole.shape.as_list()[-1] not in (None, self.logits_dimension):
            raise ValueError(f"The heads take {self.logits_dimension} logits, got {whole.shape}.")
        parts = tf.split(whole, [each.logits_dimension for each in self._heads], -1)
        return {each.name: part for each, part in zip(self._heads, parts)}

    def _weighted(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if not self._weights:
            return dict(values)
        return {name: tf.multiply(each, self._weights[name]) for name, each in values.items()}

    def create_loss(self, features: Nest, mode: str, logits: Nest, labels: Nest) -> LossSpec:
        own = self._logits(logits)
        specs = {
            each.name: each.create_loss(features, mode, own[each.name], labels[each.name])
            for each in self._heads
        }
        *parts, processed = ({k: spec[at] for k, spec in specs.items()} for at in range(4))
        losses, unreduced, weights = map(self._weighted, parts)
        return LossSpec(tf.add_n([*losses.values()]), unreduced, weights, processed)

    def create_estimator_spec(
        self,
        features: Nest,
        mode: str,
        logits: Nest,
        labels: Nest = None,
        optimizer: Tf1Optimizer | None = None,
        train_op_fn: Callable[[Tensor], Op] | None = None,
    ) -> EstimatorSpec:
        if labels is not None and not isinstance(labels, dict):
            raise ValueError(f"labels must be a dict by the heads' names, got {labels!r}.")
        own = self._logits(logits)
        specs = {
            each.name: each.create_estimator_spec(
                features,
                mode,
                own[each.name],
                labels[each.name] if labels else None,
                train_op_fn=lambda loss: tf.no_op(),
            )
            for each in self._heads
        }
        predictions = {(n, k): v for n, spec in specs.items() for k, v in spec.predictions.items()}
        if mode == tf.estimator.ModeKeys.PREDICT:
            return tf.estimator.EstimatorSpec(mode, predictions, export_outputs=_exports(specs))
        losses = {name: spec.loss for name, spec in specs.items()}
        loss = tf.add_n([*self._weighted(losses).values()])
        metrics = {k: v for spec in specs.values() for k, v in spec.eval_metric_ops.items()}
        if mode == tf.estimator.ModeKeys.EVAL:
            metrics |= {f"loss/{name}": tf.metrics.mean(each) for name, each in losses.items()}
            return tf.estimator.EstimatorSpec(mode, predictions, loss, eval_metric_ops=metrics)
        if optimizer is not None and train_op_fn is None:
            train_op = optimizer.minimize(loss, tf.train.get_global_step())
        elif train_op_fn is not None and optimizer is None:
            train_op = train_op_fn(loss)
        else:
            raise ValueError("To train, give one of optimizer and train_op_fn.")
        with tf.name_scope(""):
            tf.summary.scalar("loss", loss)
        return tf.estimator.EstimatorSpec(mode, predictions, loss, train_op, metrics)


def _exports(specs: Mapping[str, EstimatorSpec]) -> dict[str, Any]:
    """The first head's default is the model's, and `predict` has the outputs of all."""
    exports = {_DEFAULT: next(iter(specs.values())).export_outputs[_DEFAULT]}
    joined: dict[str, Any] = {}
    for name, spec in specs.items():
        for key, output in spec.export_outputs.items():
            exports[name if key == _DEFAULT else f"{name}/{key}"] = output
        outputs = getattr(spec.export_outputs.get("predict"), "outputs", {})
        joined |= {f"{name}/{key}": each for key, each in outputs.items()}
    return {**exports, "predict": tf.estimator.export.PredictOutput(joined)}
