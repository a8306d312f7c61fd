"""The layers of TF1's that Keras has not, or computes otherwise."""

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


class BasicRNNCell(keras.layers.Layer):
    """TF1's cell. Keras's SimpleRNNCell has two kernels, which clipping would treat apart."""

    def __init__(
        self,
        units: int,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        name: str = "cell",
    ) -> None:
        super().__init__(name=name)
        self.state_size = self.output_size = units
        self.kernel_initializer = kernel_initializer
        self.bias_initializer = bias_initializer

    def build(self, shape: tuple[int, ...]) -> None:
        units = self.output_size
        self.kernel = self.add_weight(
            (shape[-1] + units, units), self.kernel_initializer, name="kernel"
        )
        self.bias = self.add_weight((units,), self.bias_initializer, name="bias")

    def call(self, inputs: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        joined = ops.concatenate([inputs, states[0]], axis=1)
        output = ops.tanh(ops.matmul(joined, self.kernel) + self.bias)
        return output, [output]


class LSTMCell(keras.layers.Layer):
    """TF1's cell. Keras's has two kernels, and trains `forget_bias` as part of its bias."""

    def __init__(
        self,
        units: int,
        forget_bias: float = 1.0,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        name: str = "cell",
    ) -> None:
        super().__init__(name=name)
        self.state_size = [units, units]
        self.output_size = units
        self.forget_bias = forget_bias
        self.kernel_initializer = kernel_initializer
        self.bias_initializer = bias_initializer

    def build(self, shape: tuple[int, ...]) -> None:
        units = self.output_size
        self.kernel = self.add_weight(
            (shape[-1] + units, 4 * units), self.kernel_initializer, name="kernel"
        )
        self.bias = self.add_weight((4 * units,), self.bias_initializer, name="bias")

    def call(self, inputs: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        memory, output = states
        gates = ops.matmul(ops.concatenate([inputs, output], axis=1), self.kernel) + self.bias
        write, candidate, forget, read = ops.split(gates, 4, axis=1)
        memory = ops.sigmoid(forget + self.forget_bias) * memory
        memory = memory + ops.sigmoid(write) * ops.tanh(candidate)
        output = ops.sigmoid(read) * ops.tanh(memory)
        return output, [memory, output]


class GRUCell(keras.layers.Layer):
    """TF1's cell. Keras's cuts its kernels another way, which clipping would treat apart."""

    def __init__(
        self,
        units: int,
        gate_kernel_initializer: Any = "glorot_uniform",
        gate_bias_initializer: Any = "ones",
        candidate_kernel_initializer: Any = "glorot_uniform",
        candidate_bias_initializer: Any = "zeros",
        name: str = "cell",
    ) -> None:
        super().__init__(name=name)
        self.state_size = self.output_size = units
        self.initializers = (
            gate_kernel_initializer,
            gate_bias_initializer,
            candidate_kernel_initializer,
            candidate_bias_initializer,
        )

    def build(self, shape: tuple[int, ...]) -> None:
        units, first = self.output_size, self.initializers
        rows = shape[-1] + units
        self.gate_kernel = self.add_weight((rows, 2 * units), first[0], name="gate_kernel")
        self.gate_bias = self.add_weight((2 * units,), first[1], name="gate_bias")
        self.candidate_kernel = self.add_weight((rows, units), first[2], name="candidate_kernel")
        self.candidate_bias = self.add_weight((units,), first[3], name="candidate_bias")

    def call(self, inputs: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        joined = ops.concatenate([inputs, states[0]], axis=1)
        gates = ops.sigmoid(ops.matmul(joined, self.gate_kernel) + self.gate_bias)
        reset, keep = ops.split(gates, 2, axis=1)
        joined = ops.concatenate([inputs, reset * states[0]], axis=1)
        candidate = ops.tanh(ops.matmul(joined, self.candidate_kernel) + self.candidate_bias)
        output = keep * states[0] + (1 - keep) * candidate
        return output, [output]


class DynamicRNN(keras.layers.Layer):
    """tf.nn.dynamic_rnn: past its length, a sequence gives zeros and keeps its state."""

    def __init__(
        self, cells: list[keras.layers.Layer], time_major: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.time_major = time_major
        self.stack = [
            keras.layers.RNN(
                cell,
                return_sequences=True,
                return_state=True,
                zero_output_for_mask=True,
                name=f"stack_{i}",
            )
            for i, cell in enumerate(cells)
        ]
        for layer in self.stack:
            layer.supports_masking = True

    def build(self) -> None:
        pass

    def call(
        self, inputs: Tensor, lengths: Tensor | None = None, state: list[Tensor] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        outputs = ops.swapaxes(inputs, 0, 1) if self.time_major else inputs
        mask = None
        if lengths is not None:
            mask = ops.arange(ops.shape(outputs)[1]) < ops.cast(lengths, "int32")[:, None]
        final: list[Tensor] = []
        for layer in self.stack:
            start = state and state[len(final) : len(final) + len(layer.state_size)]
            outputs, *last = layer(outputs, initial_state=start, mask=mask)
            final += last
        # A new tensor, so that Keras does not hand the mask on to later layers.
        return ops.swapaxes(outputs, 0, 1) if self.time_major else ops.copy(outputs), final
