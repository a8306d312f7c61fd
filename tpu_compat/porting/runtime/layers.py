"""The layers of TF1's that Keras computes otherwise."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf
from keras import ops

from tpu_compat.types import Tensor


class FusedBatchNormalization(keras.layers.BatchNormalization):
    """Like TF1's fused kernel and unlike Keras, it keeps an average of the unbiased variance."""

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not (training and self.trainable):
            return super().call(inputs, training=False)
        inputs = ops.moveaxis(inputs, self.axis, -1)
        rows = ops.reshape(inputs, [-1, inputs.shape[-1]])
        count = ops.cast(ops.shape(rows)[0], rows.dtype)

        @ops.custom_gradient  # which takes fewer passes over the rows than autodiff's
        def normalized(rows: Tensor, gamma: Tensor, beta: Tensor) -> Any:
            mean = ops.sum(rows, 0) / count
            centered = rows - mean
            variance = ops.sum(ops.square(centered), 0) / count
            factor = ops.rsqrt(variance + self.epsilon)

            def gradient(*given: Any, upstream: Any = None) -> Any:
                upstream = keras.tree.flatten(given if upstream is None else upstream)[0]
                of_gamma, of_beta = ops.sum(upstream * centered, 0) * factor, ops.sum(upstream, 0)
                of_rows = upstream - of_beta / count - centered * (of_gamma * factor / count)
                return of_rows * (gamma * factor), of_gamma, of_beta

            return (centered * (gamma * factor) + beta, mean, variance), gradient

        gamma = ops.copy(self.gamma) if self.scale else ops.ones(rows.shape[1:])
        beta = ops.copy(self.beta) if self.center else ops.zeros(rows.shape[1:])
        rows, mean, variance = normalized(rows, gamma, beta)
        unbiased = variance * count / ops.maximum(count - 1, 1)
        self.moving_mean.assign_sub((self.moving_mean - mean) * (1 - self.momentum))
        self.moving_variance.assign_sub((self.moving_variance - unbiased) * (1 - self.momentum))
        return ops.moveaxis(ops.reshape(rows, ops.shape(inputs)), -1, self.axis)


class SparseEmbedding(keras.layers.Embedding):
    """Where an optimizer writes single rows, Keras's layer would copy the whole table each step."""

    def call(self, inputs: Tensor) -> Tensor:
        if keras.backend.backend() != "tensorflow":
            return super().call(inputs)
        return tf.gather(self.embeddings.value, inputs)
