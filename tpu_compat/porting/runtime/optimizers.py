"""The optimizers of TF1's whose steps Keras's own do not take."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tpu_compat.types import Tensor


class Rows:
    """The part of a variable that a gradient is for: all of it, or the rows that were used."""

    def __init__(self, gradient: Any) -> None:
        self.gradient, self.rows = gradient, None
        if isinstance(gradient, tf.IndexedSlices):
            self.rows, places = tf.unique(gradient.indices)
            self.gradient = tf.math.unsorted_segment_sum(
                gradient.values, places, tf.size(self.rows)
            )

    def read(self, variable: Any) -> Tensor:
        variable = variable.value if isinstance(variable, keras.Variable) else variable
        return tf.identity(variable) if self.rows is None else tf.gather(variable, self.rows)

    def like(self, value: Any) -> Any:
        """As an optimizer's assign methods take it."""
        return value if self.rows is None else tf.IndexedSlices(value, self.rows)


class Tf1Optimizer(keras.optimizers.Optimizer):
    """The base of those that keep a list of slots, in the order of their weights."""

    def build(self, weights: list[keras.Variable]) -> None:
        super().build(weights)
        self.places = {id(weight.value): at for at, weight in enumerate(weights)}

    def place_of(self, variable: Any) -> int:
        """Under a strategy, update_step is given each replica's copy of a variable."""
        return self.places[id(tf.distribute.get_strategy().extended.value_container(variable))]


class Momentum(Tf1Optimizer):
    """tf.train.MomentumOptimizer. Keras's SGD keeps old rates in its velocity, and moves all rows."""

    def __init__(
        self, momentum: float, nesterov: bool = False, learning_rate: Any = 0.01, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.momentum = momentum
        self.nesterov = nesterov

    def build(self, weights: list[keras.Variable]) -> None:
        super().build(weights)
        self.accumulators = [self.add_variable_from_reference(w, "accumulator") for w in weights]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        accumulator = self.accumulators[self.place_of(variable)]
        part = Rows(gradient)
        total = self.momentum * part.read(accumulator) + part.gradient
        change = part.gradient + self.momentum * total if self.nesterov else total
        self.assign(accumulator, part.like(total))
        self.assign_sub(variable, part.like(learning_rate * change))


class Adagrad(Tf1Optimizer):
    """tf.train.AdagradOptimizer. Keras's has an epsilon, and squares each use of a row apart."""

    def __init__(
        self, initial_accumulator_value: float, learning_rate: Any = 0.01, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.initial_accumulator_value = initial_accumulator_value

    def build(self, weights: list[keras.Variable]) -> None:
        super().build(weights)
        first = keras.initializers.Constant(self.initial_accumulator_value)
        self.accumulators = [
            self.add_variable_from_reference(w, "accumulator", first) for w in weights
        ]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        accumulator = self.accumulators[self.place_of(variable)]
        part = Rows(gradient)
        total = part.read(accumulator) + tf.square(part.gradient)
        self.assign(accumulator, part.like(total))
        change = learning_rate * part.gradient * tf.math.rsqrt(total)
        self.assign(variable, part.like(part.read(variable) - change))


class RMSProp(Tf1Optimizer):
    """tf.train.RMSPropOptimizer. Keras's starts its mean square at 0, and moves all rows."""

    def __init__(
        self,
        rho: float,
        momentum: float,
        epsilon: float,
        centered: bool = False,
        learning_rate: Any = 0.01,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.rho = rho
        self.momentum = momentum
        self.epsilon = epsilon
        self.centered = centered

    def build(self, weights: list[keras.Variable]) -> None:
        super().build(weights)
        slot = self.add_variable_from_reference
        self.mean_squares = [slot(w, "velocity", "ones") for w in weights]
        self.last_changes = [slot(w, "momentum") for w in weights]
        self.mean_gradients = [slot(w, "average_gradient") for w in weights if self.centered]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        at, part = self.place_of(variable), Rows(gradient)

        def average(slot: Any, value: Any) -> Tensor:
            mean = part.read(slot) + (value - part.read(slot)) * (1 - tf.constant(self.rho))
            self.assign(slot, part.like(mean))
            return mean

        spread = average(self.mean_squares[at], tf.square(part.gradient))
        if self.centered:
            spread -= tf.square(average(self.mean_gradients[at], part.gradient))
        change = learning_rate * part.gradient / tf.sqrt(spread + self.epsilon)
        change += self.momentum * part.read(self.last_changes[at])
        self.assign(self.last_changes[at], part.like(change))
        self.assign_sub(variable, part.like(change))
