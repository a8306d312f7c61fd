"""A Keras optimizer's state and learning rate, in TF1's terms."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import patching
from tpu_compat.checkpoints import counters, keras_weights
from tpu_compat.internals import optimizers as private
from tpu_compat.internals.keras import is_keras_3, tf_variable
from tpu_compat.notes import Notes
from tpu_compat.optimizers import exact, table
from tpu_compat.optimizers.update import Update, UpdateFacts
from tpu_compat.types import Gradient, KerasOptimizer, Tensor, Variable, Weight


@dataclasses.dataclass(frozen=True)
class _BuiltSlot:
    """A slot variable, with the weight and the name that Keras made it for."""

    weight: Weight
    name: str
    variable: Weight


@dataclasses.dataclass(frozen=True)
class _OptimizerNotes(Notes):
    """Keras does not remember which variable is which slot, so we do for those that we build."""

    slots: Sequence[_BuiltSlot] | None = None


class KerasUpdate(Update):
    """Builds `optimizer` for `weights`, which are keyed by their checkpoint names.

    `others` are the weights that it does not train, of which it may still keep averages.
    """

    def __init__(
        self,
        optimizer: KerasOptimizer,
        weights: Mapping[str, Weight],
        others: Mapping[str, Weight] | None = None,
    ) -> None:
        self.optimizer = optimizer
        self.weights = list(weights.values())
        self._slots = table.slots_for_keras(optimizer)
        stored_as = {name: slot.stored_as for slot in self._slots for name in slot.keras}
        is_sgd = table.VELOCITY in stored_as.values()
        stored_as[table.KERAS_AVERAGE] = table.TF1_AVERAGE
        self.keeps_velocity = is_sgd and private.has_momentum(optimizer)
        names = {id(weight): name for name, weight in {**(others or {}), **weights}.items()}
        built = _build(optimizer, self.weights)
        # Everything that a checkpoint must hold. The step and the rate come from elsewhere.
        self.state: dict[str, Variable] = {
            f"{names[id(slot.weight)]}/{stored_as.get(slot.name, slot.name)}": tf_variable(
                slot.variable
            )
            for slot in built
            if self.keeps_velocity or not is_sgd or slot.name == table.KERAS_AVERAGE
        }
        iterations = private.iterations(optimizer)
        known = {
            id(iterations),
            id(private.learning_rate(optimizer)),
            *(id(slot.variable) for slot in built),
        }
        listed = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
        for index, variable in enumerate(v for v in listed if id(v) not in known):
            self.state[f"{counters.KERAS_PREFIX}variable_{index}"] = tf_variable(variable)
        self.iterations = tf_variable(iterations)

    def apply(self, gradients: Sequence[Gradient | None]) -> None:
        """On a replica, this sums the gradients over the replicas and then clips them."""
        pairs = [(g, w) for g, w in zip(gradients, self.weights) if g is not None]
        replica = tf.distribute.get_replica_context()
        if self._clips and is_keras_3(self.optimizer) and replica.num_replicas_in_sync > 1:
            # Keras 3 clips and then sums. So replica 0 hands it the whole sum, and the others zeros.
            sums = replica.all_reduce("SUM", [gradient for gradient, _ in pairs])
            first = tf.equal(replica.replica_id_in_sync_group, 0)
            pairs = [(_if(first, total), weight) for total, (_, weight) in zip(sums, pairs)]
        self.optimizer.apply_gradients(pairs)

    @property
    def _clips(self) -> bool:
        options = ("clipnorm", "global_clipnorm", "clipvalue")
        return any(getattr(self.optimizer, name, None) for name in options)

    def clipped(self, gradients: Sequence[Gradient]) -> list[Gradient]:
        return private.clipped(self.optimizer, gradients, self.weights)

    def facts(self, replicated: bool) -> UpdateFacts:
        kinds = {slot.stored_as for slot in self._slots}
        rule: UpdateFacts = {}
        if hasattr(self.optimizer, "nesterov"):
            rule["nesterov"] = bool(self.optimizer.nesterov)
        if kinds & {"Adam", "AdamW", "adam_m"}:
            rule["corrects_bias"] = "adam_m" not in kinds
        return {
            **rule,
            "clips": self._clips,
            "squares_uses": is_keras_3(self.optimizer)
            and bool(kinds - {table.VELOCITY})
            and not isinstance(self.optimizer, exact.Rule | exact.SummingRows),
            "clips_after_sum": self._clips and replicated,
            "rate_in_velocity": self.keeps_velocity,
            "needless_slots": [slot.stored_as for slot in self._slots if slot.optional],
        }

    def rate(self, step: Tensor) -> Tensor:
        rate = private.learning_rate(self.optimizer)
        if hasattr(rate, "get_config"):
            rate = rate(step)
        elif callable(rate):
            rate = rate()
        decay = private.inverse_time_decay(self.optimizer)
        return tf.cast(rate, tf.float32) / (1 + decay * tf.cast(step, tf.float32))

    def set_step(self, step: int) -> None:
        keras_weights.assign(self.iterations, step)

    def start_as_tf1_does(self) -> None:
        starts = {slot.stored_as: slot.start for slot in self._slots if slot.start is not None}
        for name, variable in self.state.items():
            if (start := starts.get(name.rpartition("/")[2])) is not None:
                keras_weights.assign(variable, np.full(variable.shape, start))


def _if(wanted: Tensor, gradient: Gradient) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        values = _if(wanted, gradient.values)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return tf.where(wanted, gradient, tf.zeros_like(gradient))


def _build(optimizer: KerasOptimizer, weights: list[Weight]) -> Sequence[_BuiltSlot]:
    """Create the optimizer's variables."""
    if hasattr(optimizer, "get_slot_names"):
        private.build_legacy(optimizer, weights)
        names = optimizer.get_slot_names()
        return [_BuiltSlot(w, name, optimizer.get_slot(w, name)) for w in weights for name in names]
    if (known := _OptimizerNotes.of(optimizer).slots) is not None:
        return known
    if private.is_built(optimizer):
        raise ValueError("optimizer() must build a fresh optimizer, and this one has been used.")
    slots = []
    keyword = "reference_variable" if is_keras_3(optimizer) else "model_variable"

    def create_and_note(
        create: Callable[..., Weight], owner: KerasOptimizer, *args: Any, **kwargs: Any
    ) -> Weight:
        variable = create(owner, *args, **kwargs)
        if owner is optimizer:
            name = kwargs.get("name") or kwargs.get("variable_name") or args[1]
            slots.append(_BuiltSlot(args[0] if args else kwargs[keyword], name, variable))
        return variable

    with patching.intercepted(type(optimizer), "add_variable_from_reference", create_and_note):
        optimizer.build(weights)
    _OptimizerNotes.update(optimizer, slots=slots)
    return slots
