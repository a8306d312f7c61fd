"""TF1's update rules that Keras lacks. Each is mixed into either Keras's Optimizer."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tpu_compat.internals import optimizers as private
from tpu_compat.internals.keras import is_keras_3, tf_variable
from tpu_compat.types import Gradient, Tensor, Variable, Weight

Rate = float | Callable[[Tensor], Tensor]


class Rule:
    """Keeps the slots and the settings, and hands `step` one weight at a time.

    A weight is `excluded` from the decay if its name has one of those patterns in it, or if it is at
    one of the places `excluded_at` among the weights that the optimizer is built for.
    """

    SLOTS: tuple[str, ...] = ()
    iterations: Variable
    learning_rate: Tensor

    def __init__(self, learning_rate: Rate, settings: dict[str, Any], **kwargs: Any) -> None:
        base: Any = super()
        kwargs.setdefault("name", type(self).__name__)
        if is_keras_3(self):
            base.__init__(learning_rate=learning_rate, **kwargs)
        else:
            base.__init__(**{"jit_compile": False, **kwargs})
            private.give_first_rate(self, learning_rate)
        self._setting_names = tuple(settings)
        for name, value in settings.items():
            setattr(self, name, tuple(value) if isinstance(value, list) else value)

    def build(self: Any, weights: Sequence[Weight]) -> None:
        if private.is_built(self):
            return
        super().build(weights)  # type: ignore[misc]
        self._built = True
        self._slots = [self.add_variable_from_reference(w, s) for w in weights for s in self.SLOTS]
        patterns, places = getattr(self, "excluded", ()), getattr(self, "excluded_at", ())
        self._decays = tuple(
            at not in places and not any(re.search(p, getattr(w, "path", w.name)) for p in patterns)
            for at, w in enumerate(weights)
        )

    def update_step(self: Any, gradient: Gradient, variable: Variable, rate: Any = None) -> None:
        at, count = private.place_of(self, variable), len(self.SLOTS)
        slots = [tf_variable(slot) for slot in self._slots[at * count : (at + 1) * count]]
        rate = tf.cast(self.learning_rate if rate is None else rate, variable.dtype)
        self.step(
            _each_row_once(gradient, variable),
            tf_variable(variable),
            rate,
            self._decays[at],
            *slots,
        )

    def get_config(self: Any) -> dict[str, Any]:
        config = super().get_config()  # type: ignore[misc]
        if "learning_rate" not in config:
            config["learning_rate"] = self._serialize_hyperparameter(self._learning_rate)
        for name in self._setting_names:
            value = getattr(self, name)
            config[name] = list(value) if isinstance(value, tuple) else value
        return config


class SummingRows:
    """Sums a sparse gradient's rows first. Keras 3's optimizers square each use of a row alone."""

    def update_step(self, gradient: Gradient, variable: Variable, rate: Tensor) -> None:
        super().update_step(_each_row_once(gradient, variable), variable, rate)  # type: ignore[misc]


class Momentum(Rule):
    """tf.train.MomentumOptimizer. Unlike Keras's SGD, it applies a new rate to old momentum, and
    on a sparse gradient it moves only the rows that were used."""

    SLOTS = ("accumulator",)
    momentum: float
    nesterov: bool

    def __init__(
        self, learning_rate: Rate, momentum: float, nesterov: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, dict(momentum=momentum, nesterov=nesterov), **kwargs)

    def step(self, gradient: Gradient, w: Variable, rate: Tensor, _: bool, total: Variable) -> None:
        rows = _Rows(gradient)
        new = self.momentum * rows.of(total) + rows.gradient
        rows.assign(total, new)
        rows.subtract(w, rate * (rows.gradient + self.momentum * new if self.nesterov else new))


class Lars(Rule):
    """tf.contrib.opt.LARSOptimizer. Its `skip_list` is `excluded`, its `weight_decay` `decay_rate`."""

    SLOTS = ("accumulator",)
    momentum: float
    decay_rate: float
    eeta: float
    epsilon: float
    nesterov: bool

    def __init__(
        self,
        learning_rate: Rate,
        momentum: float = 0.9,
        decay_rate: float = 1e-4,
        eeta: float = 1e-3,
        epsilon: float = 0.0,
        nesterov: bool = False,
        excluded: Sequence[str] = (),
        excluded_at: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        settings = dict(momentum=momentum, decay_rate=decay_rate, eeta=eeta, epsilon=epsilon)
        more = dict(nesterov=nesterov, excluded=excluded, excluded_at=excluded_at)
        super().__init__(learning_rate, {**settings, **more}, **kwargs)

    def step(
        self, gradient: Gradient, w: Variable, rate: Tensor, adapts: bool, total: Variable
    ) -> None:
        if isinstance(gradient, tf.IndexedSlices):  # contrib's is plain momentum there
            return Momentum.step(self, gradient, w, rate, False, total)  # type: ignore[arg-type]
        if adapts:
            size, push = tf.norm(w), tf.norm(gradient)
            trust = self.eeta * size / (push + self.decay_rate * size + self.epsilon)
            rate = rate * tf.where((size > 0) & (push > 0), trust, tf.ones_like(trust))
            gradient += self.decay_rate * w
        Momentum.step(self, rate * gradient, w, tf.ones_like(rate), False, total)  # type: ignore[arg-type]


class _Moments(Rule):
    """Adam's two slots."""

    SLOTS = ("m", "v")
    beta_1: float
    beta_2: float
    epsilon: float

    def _direction(self, rows: _Rows, m: Variable, v: Variable) -> Tensor:
        mean = self.beta_1 * rows.of(m) + self._rest(self.beta_1, m) * rows.gradient
        square = self.beta_2 * rows.of(v) + self._rest(self.beta_2, v) * tf.square(rows.gradient)
        rows.assign(m, mean)
        rows.assign(v, square)
        return mean / (tf.sqrt(square) + self.epsilon)

    def _rest(self, beta: float, like: Variable) -> Tensor:
        """TF1's kernel subtracts in the weight's own precision."""
        return 1 - tf.cast(beta, like.dtype)

    def _corrected(self, rate: Tensor) -> Tensor:
        count = tf.cast(self.iterations + 1, rate.dtype)
        first, second = (tf.cast(beta, rate.dtype) ** count for beta in (self.beta_1, self.beta_2))
        return rate * tf.sqrt(1 - second) / (1 - first)


class AdamWeightDecay(_Moments):
    """BERT's AdamWeightDecayOptimizer: Adam with no bias correction, and a decay times the rate."""

    weight_decay_rate: float

    def __init__(
        self,
        learning_rate: Rate,
        weight_decay_rate: float = 0.0,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        excluded: Sequence[str] = (),
        excluded_at: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        settings = dict(weight_decay_rate=weight_decay_rate, beta_1=beta_1, beta_2=beta_2)
        more = dict(epsilon=epsilon, excluded=excluded, excluded_at=excluded_at)
        super().__init__(learning_rate, {**settings, **more}, **kwargs)

    def step(
        self, gradient: Gradient, w: Variable, rate: Tensor, decays: bool, m: Variable, v: Variable
    ) -> None:
        change = self._direction(_Rows(tf.convert_to_tensor(gradient)), m, v)
        w.assign_sub(rate * (change + self.weight_decay_rate * w if decays else change))

    def _rest(self, beta: float, like: Variable) -> Tensor:
        return tf.constant(1 - beta, like.dtype)


class AdamW(_Moments):
    """tf.contrib.opt.AdamWOptimizer. Unlike Keras's, its decay is not multiplied by the rate.

    `decay_rate` is its `weight_decay`: a number, or a schedule.
    """

    SAVING: Any  # the `saving` module of its Keras, which stores such a schedule
    decay_rate: Rate

    def __init__(
        self,
        learning_rate: Rate,
        decay_rate: Rate,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        excluded: Sequence[str] = (),
        excluded_at: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        settings = dict(decay_rate=decay_rate, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon)
        more = dict(excluded=excluded, excluded_at=excluded_at)
        super().__init__(learning_rate, {**settings, **more}, **kwargs)

    def step(
        self, gradient: Gradient, w: Variable, rate: Tensor, decays: bool, m: Variable, v: Variable
    ) -> None:
        if decays:
            rows, decay = _Rows(gradient), self.decay_rate
            decay = decay(self.iterations) if callable(decay) else decay
            rows.subtract(w, tf.cast(decay, w.dtype) * rows.of(w))
        direction = self._direction(_Rows(tf.convert_to_tensor(gradient)), m, v)
        w.assign_sub(self._corrected(rate) * direction)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return {**config, "decay_rate": self.SAVING.serialize_keras_object(config["decay_rate"])}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> AdamW:
        decay = cls.SAVING.deserialize_keras_object(config["decay_rate"], custom_objects)
        return super().from_config({**config, "decay_rate": decay}, custom_objects)  # type: ignore[misc]


class LazyAdam(_Moments):
    """tf.contrib.opt.LazyAdamOptimizer: on a sparse gradient, only the rows that were used."""

    def __init__(
        self,
        learning_rate: Rate,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate, dict(beta_1=beta_1, beta_2=beta_2, epsilon=epsilon), **kwargs
        )

    def step(
        self, gradient: Gradient, w: Variable, rate: Tensor, _: bool, m: Variable, v: Variable
    ) -> None:
        rows = _Rows(gradient)
        rows.subtract(w, self._corrected(rate) * self._direction(rows, m, v))


class _Rows:
    """The part of a variable that a gradient is for: all of it, or some rows."""

    def __init__(self, gradient: Gradient) -> None:
        sparse = isinstance(gradient, tf.IndexedSlices)
        self.gradient = gradient.values if sparse else gradient
        self._indices = gradient.indices if sparse else None

    def of(self, variable: Variable) -> Tensor:
        if self._indices is None:
            return tf.convert_to_tensor(variable)
        return tf.gather(variable, self._indices)

    def assign(self, variable: Variable, value: Tensor) -> None:
        if self._indices is None:
            variable.assign(value)
        else:
            variable.scatter_update(tf.IndexedSlices(value, self._indices))

    def subtract(self, variable: Variable, value: Tensor) -> None:
        if self._indices is None:
            variable.assign_sub(value)
        else:
            variable.scatter_sub(tf.IndexedSlices(value, self._indices))


def _each_row_once(gradient: Gradient, variable: Variable) -> Gradient:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, places = tf.unique(gradient.indices)
    sums = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
    return tf.IndexedSlices(sums, rows, tf.constant(variable.shape.as_list()))
