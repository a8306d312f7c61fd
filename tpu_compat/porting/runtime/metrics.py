"""The metrics of tf.metrics that Keras counts otherwise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tpu_compat.types import Tensor


def weight_of_each(values: Tensor, weights: Any) -> Tensor:
    """One for each of the values, in a row. As in tf.metrics, a last axis of 1 may come or go."""
    weights = ops.cast(weights, "float32")
    rank = ops.ndim(weights)
    if rank and rank == ops.ndim(values) + 1:
        weights = ops.squeeze(weights, -1)
    elif rank and rank == ops.ndim(values) - 1:
        weights = weights[..., None]
    return ops.reshape(weights * ops.ones_like(values), [-1])


class ElementMean(keras.metrics.Mean):
    """tf.metrics.mean. Keras's takes each example's mean first, and a single weight only once."""

    def update_state(self, values: Tensor, weights: Any = 1.0) -> None:
        values = ops.cast(values, "float32")
        super().update_state(ops.reshape(values, [-1]), weight_of_each(values, weights))


class ConfusionCounts(keras.metrics.Metric):
    """At each threshold: the weight of the true and false positives and negatives."""

    def __init__(self, thresholds: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.thresholds = thresholds
        self.tp, self.fp, self.tn, self.fn = (
            self.add_variable((len(thresholds),), "zeros", name=name)
            for name in ("tp", "fp", "tn", "fn")
        )

    def update_state(self, labels: Tensor, predictions: Tensor, weights: Any = 1.0) -> None:
        predictions = ops.cast(predictions, "float32")
        weights = weight_of_each(predictions, weights)
        is_true = ops.reshape(ops.cast(labels, "bool"), [-1])
        is_above = (
            ops.reshape(predictions, [1, -1]) > ops.array(self.thresholds, "float32")[:, None]
        )
        for count, chosen in (
            (self.tp, is_true & is_above),
            (self.fp, ~is_true & is_above),
            (self.tn, ~is_true & ~is_above),
            (self.fn, is_true & ~is_above),
        ):
            count.assign_add(ops.sum(ops.cast(chosen, "float32") * weights, 1))


class Precision(ConfusionCounts):
    """tf.metrics.precision, for which any prediction but 0 is a positive."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__([0.5], **kwargs)

    def update_state(self, labels: Tensor, predictions: Tensor, weights: Any = 1.0) -> None:
        super().update_state(labels, ops.cast(predictions, "bool"), weights)

    def result(self) -> Tensor:
        return ops.divide_no_nan(self.tp[0], self.tp[0] + self.fp[0])


class Recall(Precision):
    """tf.metrics.recall."""

    def result(self) -> Tensor:
        return ops.divide_no_nan(self.tp[0], self.tp[0] + self.fn[0])


class AUC(ConfusionCounts):
    """tf.metrics.auc, by trapezoids. Keras's interpolates a PR curve, and adds no 1e-6 to its counts."""

    def __init__(self, num_thresholds: int = 200, curve: str = "ROC", **kwargs: Any) -> None:
        inner = [at / (num_thresholds - 1) for at in range(1, num_thresholds - 1)]
        super().__init__([-1e-7, *inner, 1 + 1e-7], **kwargs)
        self.curve = curve

    def result(self) -> Tensor:
        recall = (self.tp + 1e-6) / (self.tp + self.fn + 1e-6)
        if self.curve == "ROC":
            x, y = self.fp / (self.fp + self.tn + 1e-6), recall
        else:
            x, y = recall, (self.tp + 1e-6) / (self.tp + self.fp + 1e-6)
        return ops.sum((x[:-1] - x[1:]) * (y[:-1] + y[1:]) / 2)
