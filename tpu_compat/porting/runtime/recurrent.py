"""TF1's RNN cells, their wrappers, and the loops over them. A cell's state is a flat list."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from tpu_compat.types import Tensor


class Cell(keras.layers.Layer):
    """The base of TF1's cells. An argument `NAME_initializer` is for the weight NAME."""

    def __init__(
        self, units: int, activation: str = "tanh", name: str = "cell", **initializers: Any
    ) -> None:
        super().__init__(name=name)
        self.units = self.output_size = units
        self.state_size = [units]
        self.activation = keras.activations.get(activation)
        self.initializers = initializers

    def new_weight(self, name: str, shape: tuple[int, ...], usual: str = "glorot_uniform") -> Any:
        return self.add_weight(
            shape, self.initializers.get(f"{name}_initializer", usual), name=name
        )


class BasicRNNCell(Cell):
    """Keras's SimpleRNNCell has two kernels, which clipping would treat apart."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.kernel = self.new_weight("kernel", (shape[-1] + self.units, self.units))
        self.bias = self.new_weight("bias", (self.units,), "zeros")

    def call(self, inputs: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        joined = ops.concatenate([inputs, states[0]], axis=1)
        output = self.activation(ops.matmul(joined, self.kernel) + self.bias)
        return output, [output]


class LSTMCell(Cell):
    """Keras's has two kernels, and trains `forget_bias` as part of its bias."""

    def __init__(
        self,
        units: int,
        forget_bias: float = 1.0,
        use_peepholes: bool = False,
        cell_clip: float | None = None,
        num_proj: int | None = None,
        proj_clip: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, **kwargs)
        self.output_size = num_proj or units
        self.state_size = [units, self.output_size]
        self.forget_bias, self.use_peepholes, self.num_proj = forget_bias, use_peepholes, num_proj
        self.cell_clip, self.proj_clip = cell_clip, proj_clip

    def build(self, shape: tuple[int, ...]) -> None:
        self.kernel = self.new_weight("kernel", (shape[-1] + self.output_size, 4 * self.units))
        self.bias = self.new_weight("bias", (4 * self.units,), "zeros")
        if self.use_peepholes:
            self.w_f_diag = self.new_weight("w_f_diag", (self.units,))
            self.w_i_diag = self.new_weight("w_i_diag", (self.units,))
            self.w_o_diag = self.new_weight("w_o_diag", (self.units,))
        if self.num_proj:
            self.projection = self.new_weight("projection", (self.units, self.num_proj))

    def call(self, inputs: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        memory, output = states
        gates = ops.matmul(ops.concatenate([inputs, output], axis=1), self.kernel) + self.bias
        write, candidate, forget, read = ops.split(gates, 4, axis=1)
        forget = forget + self.forget_bias
        if self.use_peepholes:
            forget, write = forget + self.w_f_diag * memory, write + self.w_i_diag * memory
        memory = ops.sigmoid(forget) * memory + ops.sigmoid(write) * self.activation(candidate)
        if self.cell_clip is not None:
            memory = ops.clip(memory, -self.cell_clip, self.cell_clip)
        if self.use_peepholes:
            read = read + self.w_o_diag * memory
        output = ops.sigmoid(read) * self.activation(memory)
        if self.num_proj:
            output = ops.matmul(output, self.projection)
            if self.proj_clip is not None:
                output = ops.clip(output, -self.proj_clip, self.proj_clip)
        return output, [memory, output]


class GRUCell(Cell):
    """Keras's cuts its kernels another way, which clipping would treat apart."""

    def build(self, shape: tuple[int, ...]) -> None:
        rows, units = shape[-1] + self.units, self.units
        self.gate_kernel = self.new_weight("gate_kernel", (rows, 2 * units))
        self.gate_bias = self.new_weight("gate_bias", (2 * units,), "ones")
        self.candidate_kernel = self.new_weight("candidate_kernel", (rows, units))
        self.candidate_bias = self.new_weight("candidate_bias", (units,), "zeros")

    def call(self, inputs: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        joined = ops.concatenate([inputs, states[0]], axis=1)
        gates = ops.sigmoid(ops.matmul(joined, self.gate_kernel) + self.gate_bias)
        reset, keep = ops.split(gates, 2, axis=1)
        joined = ops.concatenate([inputs, reset * states[0]], axis=1)
        candidate = self.activation(ops.matmul(joined, self.candidate_kernel) + self.candidate_bias)
        output = keep * states[0] + (1 - keep) * candidate
        return output, [output]


class CellWrapper(keras.layers.Layer):
    """The base of those that change what goes into a cell, or what comes out."""

    def __init__(self, cell: Any, name: str = "cell") -> None:
        super().__init__(name=name)
        self.cell, self.state_size, self.output_size = cell, cell.state_size, cell.output_size

    def build(self, shape: tuple[int, ...]) -> None:
        self.cell.build(shape)


class DropoutWrapper(CellWrapper):
    """Unlike the `dropout` of Keras's cells, it drops other units at each time step."""

    def __init__(
        self,
        cell: Any,
        input_keep_prob: float = 1.0,
        output_keep_prob: float = 1.0,
        name: str = "cell",
    ) -> None:
        super().__init__(cell, name)
        self.on_input = keras.layers.Dropout(1 - input_keep_prob, name="on_input")
        self.on_output = keras.layers.Dropout(1 - output_keep_prob, name="on_output")

    def call(
        self, inputs: Tensor, states: list[Tensor], training: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        output, states = self.cell(self.on_input(inputs, training=training), states)
        return self.on_output(output, training=training), states


class ResidualWrapper(CellWrapper):
    """Adds the cell's input to its output."""

    def call(self, inputs: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        output, states = self.cell(inputs, states)
        return inputs + output, states


class MultiRNNCell(keras.layers.Layer):
    """Each cell takes the output of the one before."""

    def __init__(self, cells: list[Any], name: str = "cell") -> None:
        super().__init__(name=name)
        self.cells, self.output_size = cells, cells[-1].output_size
        self.state_size = [size for cell in cells for size in cell.state_size]

    def build(self, shape: tuple[int, ...]) -> None:
        for cell in self.cells:
            cell.build(shape)
            shape = (shape[0], cell.output_size)

    def call(self, inputs: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        new: list[Tensor] = []
        for cell in self.cells:
            inputs, own = cell(inputs, states[len(new) : len(new) + len(cell.state_size)])
            new += own
        return inputs, new


class DynamicRNN(keras.layers.Layer):
    """tf.nn.dynamic_rnn: past its length, a sequence gives zeros and keeps its state.

    With `backward`, it reads each sequence from its end, and gives the outputs in the input's order.
    """

    def __init__(
        self, cell: Any, time_major: bool = False, backward: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.time_major, self.backward = time_major, backward
        self.loop = keras.layers.RNN(
            cell,
            return_sequences=True,
            return_state=True,
            go_backwards=backward,
            zero_output_for_mask=True,
            name="loop",
        )
        self.loop.supports_masking = (
            True  # it does, and some versions of Keras warn that it does not
        )

    def build(self) -> None:
        pass

    def call(
        self,
        inputs: Tensor,
        lengths: Tensor | None = None,
        state: list[Tensor] | None = None,
        training: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        inputs = ops.swapaxes(inputs, 0, 1) if self.time_major else inputs
        mask = None
        if lengths is not None:
            mask = ops.arange(ops.shape(inputs)[1]) < ops.cast(lengths, "int32")[:, None]
        outputs, *state = self.loop(inputs, initial_state=state, mask=mask, training=training)
        # Always a new tensor, so that Keras does not hand the mask on to later layers.
        outputs = ops.flip(outputs, 1) if self.backward else ops.copy(outputs)
        return ops.swapaxes(outputs, 0, 1) if self.time_major else outputs, state


class BidirectionalRNN(keras.layers.Layer):
    """tf.nn.bidirectional_dynamic_rnn. It gives both outputs, and then both states."""

    def __init__(self, cell_fw: Any, cell_bw: Any, time_major: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fw = DynamicRNN(cell_fw, time_major, name="fw")
        self.bw = DynamicRNN(cell_bw, time_major, backward=True, name="bw")

    def build(self) -> None:
        pass

    def call(
        self,
        inputs: Tensor,
        lengths: Tensor | None = None,
        state_fw: list[Tensor] | None = None,
        state_bw: list[Tensor] | None = None,
        training: bool = False,
    ) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
        output_fw, state_fw = self.fw(inputs, lengths=lengths, state=state_fw, training=training)
        output_bw, state_bw = self.bw(inputs, lengths=lengths, state=state_bw, training=training)
        return output_fw, output_bw, state_fw, state_bw
