"""A learning rate cut out of a TF1 graph."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tpu_compat.adapter import serialization
from tpu_compat.errors import InputFileError
from tpu_compat.graph.replay import Replay
from tpu_compat.types import Tensor

FORMAT_VERSION = 1


class PackedRate:
    """Mixed into each Keras's LearningRateSchedule. `reads` are the tensors that hold the step."""

    def __init__(
        self, graph: str, rate: str, reads: list[str], format_version: int = FORMAT_VERSION
    ) -> None:
        if format_version != FORMAT_VERSION:
            raise InputFileError(
                f"The schedule has format version {format_version}. Upgrade tpu_compat."
            )
        with serialization.reading("schedule"):
            self._config = dict(
                graph=graph, rate=rate, reads=list(reads), format_version=format_version
            )
            output = serialization.unpack_graph(graph).get_tensor_by_name(rate)

        def learning_rate(step: Tensor) -> Tensor:
            return Replay(dict.fromkeys(reads, step))([output])[0]

        self._rate = tf.function(learning_rate, autograph=False)

    def __call__(self, step: Tensor) -> Tensor:
        return self._rate(tf.cast(tf.convert_to_tensor(step), tf.int64))

    def get_config(self) -> dict[str, Any]:
        return dict(self._config)
