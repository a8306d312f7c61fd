"""A Keras model's weights, by name."""

from __future__ import annotations

import dataclasses

import tensorflow as tf
from numpy.typing import ArrayLike

from tpu_compat import internals, scopes
from tpu_compat.checkpoints.mappings import WeightMapping
from tpu_compat.errors import CheckpointError, abbreviate
from tpu_compat.notes import Notes
from tpu_compat.types import KerasModel, Tensor, Variable, Weight


@dataclasses.dataclass(frozen=True)
class WeightNotes(Notes):
    """Kept with each weight of a converted model."""

    tf1_name: str | None = None


@dataclasses.dataclass(frozen=True)
class LoadReport:
    """What load_tf1_weights did with each weight and each variable of the checkpoint."""

    loaded: dict[str, str]  # weight name: the checkpoint's name for it
    skipped: list[str]  # in the checkpoint, and not used: optimizer state, for the most part
    missing: list[str]  # weights that keep their values
    mapping: WeightMapping = dataclasses.field(default_factory=WeightMapping)
    evidence: dict[str, str] = dataclasses.field(default_factory=dict)  # by weight
    ambiguous: list[str] = dataclasses.field(default_factory=list)  # paired by order, unconfirmed
    averaged: list[str] = dataclasses.field(default_factory=list)  # got their moving average

    def __str__(self) -> str:
        lines = [f"loaded {len(self.loaded)} weights"]
        lines += [f"{len(self.averaged)} are moving averages"] if self.averaged else []
        lines += [f"{len(self.ambiguous)} are ambiguous"] if self.ambiguous else []
        lines += [f"skipped {abbreviate(self.skipped, 4)}"] if self.skipped else []
        lines += [f"missing {abbreviate(self.missing)}"] if self.missing else []
        return "; ".join(lines)

    def table(self) -> str:
        """Each weight, what it was made from, and on what evidence."""
        rows = [(n, str(each), self.evidence[n]) for n, each in self.mapping.layouts.items()]
        first, second = (max((len(row[at]) for row in rows), default=0) for at in (0, 1))
        return "\n".join(f"{a:{first}}  {b:{second}}  {c}" for a, b, c in rows)


def named_weights(model: KerasModel) -> dict[str, Weight]:
    """A built model's weights, by names that a checkpoint can hold, layer after layer."""
    weights = internals.keras.all_weights(model)
    if not weights and not getattr(model, "built", True):
        raise CheckpointError("The model has no weights yet. Call it on a batch first.")
    by_name: dict[str, Weight] = {}
    for weight in weights:
        base = WeightNotes.of(weight).tf1_name or getattr(weight, "path", None)
        name = base = base or weight.name.rpartition(":")[0] or weight.name
        count = 0
        while name in by_name:
            count += 1
            name = f"{base}_{count}"
        by_name[name] = weight
    return by_name


def assign(variable: Variable, value: ArrayLike | Tensor) -> None:
    """Give every copy of a variable `value`. In a TF1 graph, make it the initial value."""
    if internals.variables.is_in_tf1_graph(variable):
        with tf.init_scope():
            internals.variables.set_initializer(variable, variable.assign(value, read_value=False))
        return
    with scopes.eager():
        distributed = isinstance(variable, tf.distribute.DistributedValues)
        for each in variable.values if distributed else [variable]:
            each.assign(tf.cast(value, each.dtype))
