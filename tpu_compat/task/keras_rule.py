"""A Keras optimizer's state and learning rate, in TF1's terms."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat.checkpoints.keras_weights import is_keras_3, tf_variable

# Keras class: {Keras slot: the TF1 slot that holds the same numbers}.
_TF1_SLOTS = {
    "Adam": {"m": "Adam", "momentum": "Adam", "v": "Adam_1", "velocity": "Adam_1"},
    "Adagrad": {"accumulator": "Adagrad"},
    "Adadelta": {
        "accum_grad": "Adadelta",
        "accumulated_grad": "Adadelta",
        "accum_var": "Adadelta_1",
        "accumulated_delta_var": "Adadelta_1",
    },
    "Ftrl": {"accumulator": "Ftrl", "linear": "Ftrl_1"},
    "RMSprop": {
        "rms": "RMSProp",
        "velocity": "RMSProp",
        "momentum": "RMSProp_1",
        "mg": "RMSProp_1",
        "average_gradient": "RMSProp_1",
    },
    # Keras's velocity is TF1's accumulator times minus the rate, so it keeps a name of its own.
    "SGD": {"m": "velocity", "momentum": "velocity"},
    "Tf1Momentum": {"accumulator": "Momentum"},
}
_TF1_SLOTS["AdamW"] = _TF1_SLOTS["Adam"]
VELOCITY, MOMENTUM = "velocity", "Momentum"


class KerasRule:
    """Builds `optimizer` for `weights`, which are keyed by their checkpoint names."""

    def __init__(self, optimizer: Any, weights: Mapping[str, Any]) -> None:
        self.optimizer = optimizer
        self.weights = list(weights.values())
        kind = next((c.__name__ for c in type(optimizer).__mro__ if c.__name__ in _TF1_SLOTS), "")
        self.keeps_velocity = kind == "SGD" and _has_momentum(optimizer)
        renamed = dict(_TF1_SLOTS.get(kind, {}))
        if getattr(optimizer, "centered", False):
            renamed["momentum"] = "RMSProp_2"
        names = {id(weight): name for name, weight in weights.items()}
        # Everything that a checkpoint must hold. The step and the rate come from elsewhere.
        self.state: dict[str, Any] = {}
        slots = _build(optimizer, self.weights)
        for weight, slot, variable in slots:
            if kind != "SGD" or self.keeps_velocity:
                slot = "ExponentialMovingAverage" if slot == "average" else renamed.get(slot, slot)
                self.state[f"{names[id(weight)]}/{slot}"] = tf_variable(variable)
        known = {id(optimizer.iterations), id(getattr(optimizer, "_iterations", None))}
        known |= {id(getattr(optimizer, "_learning_rate", None)), *(id(v) for *_, v in slots)}
        listed = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
        for index, variable in enumerate(v for v in listed if id(v) not in known):
            self.state[f"optimizer/variable_{index}"] = tf_variable(variable)
        self.iterations = tf_variable(getattr(optimizer, "_iterations", optimizer.iterations))

    def apply(self, gradients: Sequence[Any]) -> None:
        """On a replica, this sums the gradients over the replicas and then clips them."""
        pairs = [(g, w) for g, w in zip(gradients, self.weights) if g is not None]
        self.optimizer.apply_gradients(pairs)

    def clipped(self, gradients: Sequence[Any]) -> list[Any]:
        if hasattr(self.optimizer, "_clip_gradients"):
            return self.optimizer._clip_gradients(list(gradients))
        return [
            g for g, _ in self.optimizer._transform_gradients(list(zip(gradients, self.weights)))
        ]

    def facts(self, replicated: bool) -> dict[str, Any]:
        """What a parity run needs to know, to explain a difference."""
        options = ("clipnorm", "global_clipnorm", "clipvalue")
        clips = any(getattr(self.optimizer, name, None) for name in options)
        return {
            "clips_after_sum": clips and replicated,
            "rate_in_velocity": self.keeps_velocity,
            # Without momentum, TF1's RMSProp fills a slot that it never reads.
            "needless_slots": [
                "RMSProp_2" if getattr(self.optimizer, "centered", 0) else "RMSProp_1"
            ],
        }

    def rate(self, step: Any) -> Any:
        optimizer = self.optimizer
        hyper = getattr(optimizer, "_hyper", None)
        rate = hyper["learning_rate"] if hyper else optimizer._learning_rate
        if hasattr(rate, "get_config"):
            rate = rate(step)
        elif callable(rate):
            rate = rate()
        decay = getattr(optimizer, "_initial_decay", 0.0)
        return tf.cast(rate, tf.float32) / (1 + decay * tf.cast(step, tf.float32))

    def velocity_scale(self, step: int) -> float:
        """Keras's velocity over TF1's accumulator, after `step` updates."""
        rate = float(self.rate(tf.constant(max(step - 1, 0), tf.int64)))
        return -(rate or float(np.finfo("f").tiny))


def _has_momentum(sgd: Any) -> bool:
    return sgd._momentum if hasattr(sgd, "_hyper") else sgd.momentum != 0


def _build(optimizer: Any, weights: list[Any]) -> list[tuple[Any, str, Any]]:
    """Create the optimizer's variables. Returns (weight, slot name, variable) for each slot."""
    if hasattr(optimizer, "get_slot_names"):
        optimizer._create_all_weights(weights)
        return [
            (w, n, optimizer.get_slot(w, n)) for w in weights for n in optimizer.get_slot_names()
        ]
    if hasattr(optimizer, "_tpu_compat_slots"):
        return optimizer._tpu_compat_slots()
    if getattr(optimizer, "built", False) or getattr(optimizer, "_built", False):
        raise ValueError("optimizer() must build a fresh optimizer, and this one has been used.")
    slots = []
    create = optimizer.add_variable_from_reference
    keyword = "reference_variable" if is_keras_3(optimizer) else "model_variable"

    def create_and_note(*args: Any, **kwargs: Any) -> Any:
        variable = create(*args, **kwargs)
        name = kwargs.get("name") or kwargs.get("variable_name") or args[1]
        slots.append((args[0] if args else kwargs[keyword], name, variable))
        return variable

    vars(optimizer)["add_variable_from_reference"] = create_and_note
    with contextlib.ExitStack() as stack:
        stack.callback(vars(optimizer).pop, "add_variable_from_reference")
        optimizer.build(weights)
    vars(optimizer)["_tpu_compat_slots"] = lambda: slots
    return slots
