"""The parts of tf.contrib.rnn that are not in tf.compat.v1.nn."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat.tf1.contrib import needs_wheel
from tpu_compat.types import Tensor

__all__ = [
    "LSTMBlockCell",
    "LSTMBlockFusedCell",
    "LayerNormBasicLSTMCell",
    "stack_bidirectional_dynamic_rnn",
]

_cells = tf.nn.rnn_cell


class LSTMBlockCell(_cells.LSTMCell):  # type: ignore[name-defined]
    """The block cell was a faster kernel for LSTMCell's arithmetic and variables."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        use_peephole: bool = False,
        dtype: tf.DType | None = None,
        reuse: bool | None = None,
        name: str = "lstm_cell",
    ) -> None:
        clip = cell_clip if cell_clip is not None and cell_clip > 0 else None
        if clip is not None or use_peephole:
            needs_wheel.refuse("LSTMBlockCell with cell_clip or use_peephole")
        super().__init__(num_units, forget_bias=forget_bias, dtype=dtype, reuse=reuse, name=name)


class LSTMBlockFusedCell:
    """An LSTM over a whole time-major sequence."""

    def __init__(
        self, num_units: int, *args: Any, name: str = "lstm_fused_cell", **kwargs: Any
    ) -> None:
        self.num_units = num_units
        self._cell = LSTMBlockCell(num_units, *args, **{**kwargs, "name": name})

    def __call__(
        self,
        inputs: Tensor,
        initial_state: Any = None,
        dtype: tf.DType | None = None,
        sequence_length: Any = None,
        scope: Any = None,
    ) -> Any:
        inputs = tf.convert_to_tensor(inputs)
        state = initial_state and _cells.LSTMStateTuple(*initial_state)
        if not self._cell.built:
            # Inside dynamic_rnn the variables would get `rnn/` in their names, and no number.
            zeros = self._cell.zero_state(tf.shape(inputs)[1], inputs.dtype)
            self._cell(inputs[0], zeros, scope=scope)
        return tf.nn.dynamic_rnn(self._cell, inputs, sequence_length, state, dtype, time_major=True)


class LayerNormBasicLSTMCell(_cells.RNNCell):  # type: ignore[name-defined]
    """An LSTM with layer normalisation of each gate, and dropout on the new content."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        input_size: Any = None,
        activation: Any = tf.tanh,
        layer_norm: bool = True,
        norm_gain: float = 1.0,
        norm_shift: float = 0.0,
        dropout_keep_prob: Any = 1.0,
        dropout_prob_seed: int | None = None,
        reuse: bool | None = None,
    ) -> None:
        super().__init__(_reuse=reuse)
        self._units, self._forget_bias, self._activation = num_units, forget_bias, activation
        self._starts = {"gamma": norm_gain, "beta": norm_shift} if layer_norm else None
        self._keep, self._seed = dropout_keep_prob, dropout_prob_seed

    @property
    def state_size(self) -> Any:
        return _cells.LSTMStateTuple(self._units, self._units)

    @property
    def output_size(self) -> int:
        return self._units

    def call(self, inputs: Tensor, state: Any) -> Any:
        memory, output = state
        joined = tf.concat([inputs, output], 1)
        gates = joined @ tf.get_variable(
            "kernel", [joined.shape[-1], 4 * self._units], joined.dtype
        )
        if self._starts is None:
            gates += tf.get_variable("bias", [4 * self._units], joined.dtype)
        scopes = ("input", "transform", "forget", "output")
        write, content, forget, read = map(self._normalize, tf.split(gates, 4, 1), scopes)
        content = self._activation(content)
        if tf.is_tensor(self._keep) or self._keep < 1:
            content = tf.nn.dropout(content, self._keep, seed=self._seed)
        kept = memory * tf.sigmoid(forget + self._forget_bias)
        memory = self._normalize(kept + tf.sigmoid(write) * content, "state")
        output = self._activation(memory) * tf.sigmoid(read)
        return output, _cells.LSTMStateTuple(memory, output)

    def _normalize(self, x: Tensor, scope: str) -> Any:
        if self._starts is None:
            return x
        with tf.variable_scope(scope):
            gamma, beta = (
                tf.get_variable(name, [self._units], x.dtype, tf.constant_initializer(start))
                for name, start in self._starts.items()
            )
        return tf.nn.batch_normalization(
            x, *tf.nn.moments(x, [1], keepdims=True), beta, gamma, 1e-12
        )


def stack_bidirectional_dynamic_rnn(
    cells_fw: Any,
    cells_bw: Any,
    inputs: Tensor,
    initial_states_fw: Any = None,
    initial_states_bw: Any = None,
    dtype: tf.DType | None = None,
    sequence_length: Any = None,
    parallel_iterations: Any = None,
    time_major: bool = False,
    scope: str | None = None,
    swap_memory: bool = False,
) -> Any:
    """Each layer reads both directions of the layer below."""
    if not cells_fw or len(cells_fw) != len(cells_bw):
        raise ValueError("cells_fw and cells_bw must hold the same number of cells, at least one.")
    starts = [states or [None] * len(cells_fw) for states in (initial_states_fw, initial_states_bw)]
    finals = []
    with tf.variable_scope(scope or "stack_bidirectional_rnn"):
        for index, (forward, backward, *states) in enumerate(zip(cells_fw, cells_bw, *starts)):
            with tf.variable_scope(f"cell_{index}"):
                both, final = tf.nn.bidirectional_dynamic_rnn(
                    forward,
                    backward,
                    inputs,
                    sequence_length,
                    *states,
                    dtype,
                    parallel_iterations,
                    swap_memory,
                    time_major,
                )
            inputs = tf.concat(both, 2)
            finals.append(final)
    return inputs, *zip(*finals)
