"""tf.train.ExponentialMovingAverage, as part of a Keras 3 optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tpu_compat.checkpoints.keras_weights import assign
from tpu_compat.internals.keras import tf_variable
from tpu_compat.optimizers import table
from tpu_compat.types import Gradient, KerasOptimizer, Weight


class Averaging:
    """Keras's use_ema starts otherwise, has no num_updates, and overwrites the weights after fit.

    Args:
      average_decay: as TF1's `decay`.
      average_count: with TF1's `num_updates`, what it was less the number of finished steps: 0 if
        the global step was read after the update, -1 if before.
    """

    def __init__(
        self, *args: Any, average_decay: float, average_count: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.average_decay, self.average_count = average_decay, average_count
        self._chosen: Any = None

    def choose_averaged(self, weights: Sequence[Weight]) -> None:
        """Before it is built. By default, the weights that it trains."""
        self._chosen = lambda: weights  # in a list, Keras would take them for the optimizer's own

    def build(self: Any, weights: Sequence[Weight]) -> None:
        if self.built:
            return
        super().build(weights)  # type: ignore[misc]
        chosen = list(self._chosen() if self._chosen else weights)
        self.choose_averaged(chosen)
        self._averages = [self.add_variable_from_reference(w, table.KERAS_AVERAGE) for w in chosen]
        self.start_averages()

    def start_averages(self: Any) -> None:
        """Set each average to its weight, as TF1 does at the start."""
        with tf.init_scope():
            for weight, average in zip(self._chosen(), self._averages):
                assign(tf_variable(average), tf_variable(weight))

    def apply(self: Any, gradients: Sequence[Gradient], weights: Any = None) -> None:
        super().apply(gradients, weights)  # type: ignore[misc]
        decay = tf.constant(self.average_decay)
        if self.average_count is not None:
            count = tf.cast(self.iterations + self.average_count, tf.float32)
            decay = tf.minimum(decay, (1 + count) / (10 + count))
        for weight, average in zip(self._chosen(), self._averages):
            gap = tf_variable(average) - tf_variable(weight)
            average.assign_sub(tf.cast(1 - decay, gap.dtype) * gap)

    @contextlib.contextmanager
    def averaged_weights(self: Any) -> Iterator[None]:
        """Inside, the model has the averages for weights: evaluate, predict and export there."""
        variables = [tf_variable(weight) for weight in self._chosen()]
        raw = [variable.numpy() for variable in variables]
        try:
            for variable, average in zip(variables, self._averages):
                assign(variable, average.numpy())
            yield
        finally:
            for variable, value in zip(variables, raw):
                assign(variable, value)

    def get_config(self: Any) -> dict[str, Any]:
        own = dict(average_decay=self.average_decay, average_count=self.average_count)
        return {**super().get_config(), **own}  # type: ignore[misc]


def keeps_averages(optimizer: KerasOptimizer) -> bool:
    return isinstance(optimizer, Averaging) or bool(getattr(optimizer, "use_ema", False))
