"""A Task that brings its own training step, with its variables under their TF1 names."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import ArrayLike

from tpu_compat.checkpoints import keras_weights, mappings
from tpu_compat.checkpoints.mappings import WeightMapping
from tpu_compat.internals.keras import is_keras_3, tf_variable
from tpu_compat.task import keras_parts
from tpu_compat.task.definition import Task
from tpu_compat.types import KerasModel, NameMapping, Variable, Weight

STEP = "global_step"


@dataclasses.dataclass
class Built:
    """The model and its trainer."""

    model: KerasModel
    trainer: Any
    weights: dict[str, Weight]
    variables: dict[str, Variable]  # the weights too

    def add_trainer(
        self, make: Callable[[KerasModel], Any], state: Callable[[Any], Mapping[str, Any]]
    ) -> None:
        self.trainer = make(self.model)
        owners = {id(weight): name for name, weight in self.weights.items()}
        for pattern, kept in state(self.trainer).items():
            if "{}" not in pattern:
                self.variables[pattern] = tf_variable(kept)
                continue
            for weight, slot in kept:
                if slot is not None:
                    self.variables[pattern.replace("{}", owners[id(weight)])] = tf_variable(slot)

    def load(self, values: Mapping[str, ArrayLike]) -> None:
        for name, value in values.items():
            keras_weights.assign(self.variables[name], value)
        # A Keras optimizer counts its own steps, and Adam's bias correction follows that count.
        for part in vars(self.trainer).values() if self.trainer and STEP in values else ():
            if is_keras_3(part) and hasattr(part, "iterations"):
                keras_weights.assign(tf_variable(part.iterations), values[STEP])


def _tf1_names(mapping: WeightMapping) -> dict[str, str]:
    """For each weight that is a TF1 variable as it stands, or one part of a partitioned one."""
    names = {
        **mapping.names,
        **{w: each.names[0] for w, each in mapping.layouts.items() if each.is_plain},
    }
    parts = {
        w: each
        for w, each in mapping.layouts.items()
        if each == dataclasses.replace(type(each)(each.source), slice=each.slice) and each.slice
    }
    for weight, layout in parts.items():
        starts = sorted(other.slice for other in parts.values() if other.source == layout.source)  # type: ignore[type-var]
        names[weight] = f"{layout.source}/part_{starts.index(layout.slice)}"
    return names


def unnamed(task: Task) -> WeightMapping:
    """The entries of its mapping that renaming a weight cannot do."""
    mapping = mappings.read(task.mapping)
    named = _tf1_names(mapping)
    return WeightMapping(
        {w: each for w, each in mapping.layouts.items() if w not in named}, mapping.shapes
    )


def stored_start(task: Task) -> str | None:
    """The checkpoint that a written port begins at. It lies beside the port's mapping."""
    if task.loop is None or not isinstance(task.mapping, str | os.PathLike):
        return None
    prefix = os.path.join(os.path.dirname(task.mapping), "checkpoint", "training")
    return prefix if os.path.exists(f"{prefix}.index") else None


def build(task: Task, seed: int | None, training: bool = True) -> Built:
    assert task.loop is not None
    built = of_model(keras_parts.fresh_model(task.model, seed), task.mapping)
    if training:
        built.add_trainer(task.loop.trainer, task.loop.state)
    if training and STEP not in built.variables:
        raise ValueError(
            f"A CustomLoop's state must have the {STEP!r}, got {sorted(built.variables)}."
        )
    return built


def of_model(model: KerasModel, mapping: NameMapping | None) -> Built:
    names, weights = _tf1_names(mappings.read(mapping)), keras_weights.named_weights(model)
    named = {names.get(path, path): each for path, each in weights.items()}
    return Built(model, None, named, {name: tf_variable(each) for name, each in named.items()})
