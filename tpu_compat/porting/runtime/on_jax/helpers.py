"""What takes the place of TensorFlow's definitions of these names, in a port's helpers.py."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from tpu_compat.porting.runtime.on_jax.gradients import IndexedSlices
from tpu_compat.types import Tensor


def densified(gradient: Any) -> Tensor:
    return ops.convert_to_tensor(gradient)


class Rows:
    """A gradient, and the part of a variable that it is for: all of it, or the rows that were used."""

    def __init__(self, gradient: Any) -> None:
        self.gradient = densified(gradient)
        self.used = gradient.used() if isinstance(gradient, IndexedSlices) else True

    def read(self, variable: keras.Variable) -> Tensor:
        return variable.value

    def like(self, value: Tensor) -> tuple[Any, Tensor]:
        """As an optimizer's assign methods take it."""
        return self.used, value


class Tf1Optimizer(keras.optimizers.Optimizer):
    """The base of those that keep a list of slots, in the order of their weights."""

    def build(self, weights: list[keras.Variable]) -> None:
        super().build(weights)
        self.places = {id(weight): at for at, weight in enumerate(weights)}

    def add_scalar(self, name: str, value: float) -> keras.Variable:
        return self.add_variable((), keras.initializers.Constant(value), name=name)

    def place_of(self, variable: keras.Variable) -> int:
        return self.places[id(variable)]

    def assign(self, variable: keras.Variable, part: tuple[Any, Tensor]) -> None:
        variable.assign(ops.where(part[0], part[1], variable.value))

    def assign_sub(self, variable: keras.Variable, part: tuple[Any, Tensor]) -> None:
        self.assign(variable, (part[0], variable - part[1]))
