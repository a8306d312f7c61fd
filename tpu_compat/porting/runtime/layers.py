"""The layers of TF1's that Keras computes otherwise."""

from __future__ import annotations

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
        gamma = ops.copy(self.gamma) if self.scale else ops.ones(inputs.shape[-1:])
        beta = ops.copy(self.beta) if self.center else ops.zeros(inputs.shape[-1:])
        outputs, mean, unbiased = self.normalized(inputs, gamma, beta)
        self.moving_mean.assign_sub((self.moving_mean - mean) * (1 - self.momentum))
        self.moving_variance.assign_sub((self.moving_variance - unbiased) * (1 - self.momentum))
        return ops.moveaxis(outputs, -1, self.axis)

    def normalized(self, x: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if keras.backend.backend() == "tensorflow" and len(x.shape) == 4:
            import tensorflow  # for its kernel, which takes fewer passes over the images

            return tensorflow.raw_ops.FusedBatchNormV3(
                x=x, scale=gamma, offset=beta, mean=[], variance=[], epsilon=self.epsilon
            )[:3]
        rows = ops.reshape(x, [-1, x.shape[-1]])
        count = ops.cast(ops.shape(rows)[0], rows.dtype)
        mean = ops.sum(rows, 0) / count
        variance = ops.sum(ops.square(rows - mean), 0) / count
        outputs = (x - mean) * (gamma * ops.rsqrt(variance + self.epsilon)) + beta
        return outputs, mean, variance * count / ops.maximum(count - 1, 1)


class SparseEmbedding(keras.layers.Embedding):
    """Where an optimizer writes single rows, Keras's layer would copy the whole table each step."""

    def call(self, inputs: Tensor) -> Tensor:
        if keras.backend.backend() != "tensorflow":
            return super().call(inputs)
        return tf.gather(self.embeddings.value, inputs)
