"""The optimizers of TF1's whose steps Keras's own do not take."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf
from keras import ops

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


def densified(gradient: Any) -> Tensor:
    return tf.convert_to_tensor(gradient)


class Tf1Optimizer(keras.optimizers.Optimizer):
    """The base of those that keep a list of slots, in the order of their weights."""

    def build(self, weights: list[keras.Variable]) -> None:
        super().build(weights)
        self.places = {id(weight.value): at for at, weight in enumerate(weights)}

    def add_scalar(self, name: str, value: float) -> keras.Variable:
        first = keras.initializers.Constant(value)
        return self.add_variable((), first, aggregation="only_first_replica", name=name)

    def place_of(self, variable: Any) -> int:
        """Under a strategy, update_step is given each replica's copy of a variable."""
        own = variable.value if isinstance(variable, keras.Variable) else variable
        return self.places[id(tf.distribute.get_strategy().extended.value_container(own))]


class WeightwiseOptimizer(Tf1Optimizer):
    """A subclass has `update(weight, gradient, learning_rate, *slots)`, and the `slots`' first values."""

    slots: Any = {}

    def __init__(self, learning_rate: Any = 0.001, **kwargs: Any) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)

    def build(self, weights: list[keras.Variable]) -> None:
        super().build(weights)
        # In a list of its own, Keras would take the weights for the optimizer's state.
        self.weight_at = list(weights).__getitem__
        self.kept = [
            [
                self.add_variable_from_reference(w, name, keras.initializers.Constant(first))
                for w in weights
            ]
            for name, first in self.slots.items()
        ]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        at, rate = self.place_of(variable), ops.copy(learning_rate)
        self.update(self.weight_at(at), gradient, rate, *(each[at] for each in self.kept))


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
        self, initial_accumulator_value: float = 0.1, learning_rate: Any = 0.01, **kwargs: Any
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
        total = part.read(accumulator) + ops.square(part.gradient)
        self.assign(accumulator, part.like(total))
        change = learning_rate * part.gradient * ops.rsqrt(total)
        self.assign(variable, part.like(part.read(variable) - change))


class RMSProp(Tf1Optimizer):
    """tf.train.RMSPropOptimizer. Keras's starts its mean square at 0, and moves all rows."""

    def __init__(
        self,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-10,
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
            mean = part.read(slot) + (value - part.read(slot)) * (1 - ops.array(self.rho))
            self.assign(slot, part.like(mean))
            return mean

        spread = average(self.mean_squares[at], ops.square(part.gradient))
        if self.centered:
            spread -= ops.square(average(self.mean_gradients[at], part.gradient))
        change = learning_rate * part.gradient / ops.sqrt(spread + self.epsilon)
        change += self.momentum * part.read(self.last_changes[at])
        self.assign(self.last_changes[at], part.like(change))
        self.assign_sub(variable, part.like(change))


class Adadelta(Tf1Optimizer):
    """tf.train.AdadeltaOptimizer. Keras's moves all rows."""

    def __init__(
        self, rho: float = 0.95, epsilon: float = 1e-8, learning_rate: Any = 0.001, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.rho = rho
        self.epsilon = epsilon

    def build(self, weights: list[keras.Variable]) -> None:
        super().build(weights)
        slot = self.add_variable_from_reference
        self.of_gradients = [slot(w, "accumulated_grad") for w in weights]
        self.of_changes = [slot(w, "accumulated_delta_var") for w in weights]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        at, part = self.place_of(variable), Rows(gradient)

        def mean_square(slot: Any, value: Tensor) -> Tensor:
            mean = self.rho * part.read(slot) + (1 - ops.array(self.rho)) * ops.square(value)
            self.assign(slot, part.like(mean))
            return mean

        spread = mean_square(self.of_gradients[at], part.gradient) + self.epsilon
        change = ops.sqrt(part.read(self.of_changes[at]) + self.epsilon) * ops.rsqrt(spread)
        change *= part.gradient
        mean_square(self.of_changes[at], change)
        self.assign_sub(variable, part.like(learning_rate * change))


class Ftrl(Tf1Optimizer):
    """tf.train.FtrlOptimizer. Keras's computes every row anew, and so sets the unused ones to 0."""

    def __init__(
        self,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        learning_rate: Any = 0.001,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.power, self.first = -learning_rate_power, initial_accumulator_value
        self.l1, self.l2 = l1_regularization_strength, l2_regularization_strength
        self.shrinkage, self.beta = l2_shrinkage_regularization_strength, beta

    def build(self, weights: list[keras.Variable]) -> None:
        super().build(weights)
        slot, first = self.add_variable_from_reference, keras.initializers.Constant(self.first)
        self.accumulators = [slot(w, "accumulator", first) for w in weights]
        self.linears = [slot(w, "linear") for w in weights]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        at, part = self.place_of(variable), Rows(gradient)
        weight, before = part.read(variable), part.read(self.accumulators[at])
        total = before + ops.square(part.gradient)
        old, new = (ops.sqrt(x) if self.power == 0.5 else x**self.power for x in (before, total))
        linear = part.read(self.linears[at])
        linear += part.gradient + 2 * self.shrinkage * weight - (new - old) / learning_rate * weight
        quadratic = (new + self.beta) / learning_rate + 2 * self.l2
        pull = ops.clip(linear, -self.l1, self.l1) - linear
        self.assign(self.accumulators[at], part.like(total))
        self.assign(self.linears[at], part.like(linear))
        self.assign(variable, part.like(ops.divide_no_nan(pull, quadratic)))


class LazyAdam(Tf1Optimizer):
    """tf.contrib.opt.LazyAdamOptimizer: Adam, but only for the rows that a step has used."""

    def __init__(
        self,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        learning_rate: Any = 0.001,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon

    def build(self, weights: list[keras.Variable]) -> None:
        super().build(weights)
        self.means = [self.add_variable_from_reference(w, "momentum") for w in weights]
        self.mean_squares = [self.add_variable_from_reference(w, "velocity") for w in weights]
        self.beta1_power = self.add_scalar("beta1_power", self.beta_1)
        self.beta2_power = self.add_scalar("beta2_power", self.beta_2)

    def apply(self, gradients: Any, weights: Any = None) -> None:
        super().apply(gradients, weights)
        self.beta1_power.assign(self.beta1_power * self.beta_1)
        self.beta2_power.assign(self.beta2_power * self.beta_2)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        at, part = self.place_of(variable), Rows(gradient)
        beta_1, beta_2 = ops.array(self.beta_1), ops.array(self.beta_2)
        mean = beta_1 * part.read(self.means[at]) + (1 - beta_1) * part.gradient
        square = beta_2 * part.read(self.mean_squares[at]) + (1 - beta_2) * ops.square(
            part.gradient
        )
        rate = learning_rate * ops.sqrt(1 - self.beta2_power) / (1 - self.beta1_power)
        self.assign(self.means[at], part.like(mean))
        self.assign(self.mean_squares[at], part.like(square))
        self.assign_sub(variable, part.like(rate * mean / (ops.sqrt(square) + self.epsilon)))


class CountingAdam(LazyAdam):
    """tf.train.AdamOptimizer, for a training in which its steps are not the global step's."""

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        super().update_step(densified(gradient), variable, learning_rate)


class RowDecay(Tf1Optimizer):
    """The weight decay of tf.contrib.opt for embeddings: it reaches only the rows that a step has used.

    TF1 took the decay off other weights before it had a batch, so the step itself does that.
    """

    def build(self, weights: list[keras.Variable]) -> None:
        super().build(weights)
        self.share = self.add_scalar("decay", 0.0)

    def set_decay(self, share: Any, weights: list[keras.Variable]) -> None:
        """The next step first takes this share off the used rows of these weights."""
        self.share.assign(share)
        self.decayed = frozenset(self.place_of(weight) for weight in weights)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if self.place_of(variable) in self.decayed:
            part = Rows(gradient)
            self.assign_sub(variable, part.like(self.share * part.read(variable)))
        super().update_step(gradient, variable, learning_rate)


class AdamW(RowDecay, CountingAdam):
    """tf.contrib.opt.AdamWOptimizer. Keras's multiplies its decay by the rate, and decays all rows."""


class MomentumW(RowDecay, Momentum):
    """tf.contrib.opt.MomentumWOptimizer."""
