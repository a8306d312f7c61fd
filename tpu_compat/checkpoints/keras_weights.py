"""Moves weights between TF1 checkpoints and Keras models."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tpu_compat import files, internals, log, scopes
from tpu_compat.checkpoints import state
from tpu_compat.checkpoints.counters import is_counter
from tpu_compat.checkpoints.matching import (
    Pairing,
    matching_names,
    natural_key,
    pair_up,
    slot_owner,
)
from tpu_compat.errors import CheckpointError, abbreviate
from tpu_compat.internals.keras import tf_variable
from tpu_compat.notes import Notes
from tpu_compat.types import KerasModel, NameMapping, StrPath, Tensor, Variable, Weight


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

    def __str__(self) -> str:
        lines = [f"loaded {len(self.loaded)} weights"]
        lines += [f"skipped {abbreviate(self.skipped, 4)}"] if self.skipped else []
        lines += [f"missing {abbreviate(self.missing)}"] if self.missing else []
        return "; ".join(lines)


def load_tf1_weights(
    model: KerasModel,
    checkpoint: StrPath,
    mapping: NameMapping | None = None,
    *,
    allow_partial: bool = False,
    allow_ambiguous: bool = False,
) -> LoadReport:
    """Load a name-based checkpoint into a built Keras model, or change nothing and raise.

    Weights are matched by `mapping`, then by name, then by creation order and shape.

    Args:
      checkpoint: a folder, a prefix, or one of a checkpoint's files.
      mapping: {checkpoint name: weight name}, or the path of a JSON file that holds one.
      allow_partial: accept weights that the checkpoint lacks, and model variables left over in it.
      allow_ambiguous: accept a match in name order among variables of one shape.
    """
    prefix, weights = state.locate(checkpoint), named_weights(model)
    pairing = match_checkpoint(weights, prefix, mapping, allow_partial, allow_ambiguous)
    stored = state.shapes(prefix)
    values = state.read(prefix, pairing.pairs.values())
    for name, source in pairing.pairs.items():
        assign(tf_variable(weights[name]), values[source])
    report = LoadReport(pairing.pairs, sorted(stored.keys() - values.keys()), pairing.missing)
    log.logger.info(f"{prefix}: {report}")
    return report


def save_tf1_weights(
    model: KerasModel, prefix: StrPath, mapping: NameMapping | None = None, *, global_step: int = 0
) -> str:
    """Write a model's weights as a checkpoint that TF 1.15 reads. Returns the prefix.

    `mapping` is as for load_tf1_weights, and that function's `loaded` is one. Weights that it does
    not name keep their Keras names.
    """
    weights = named_weights(model)
    stored = dict(zip(weights, weights))
    for left, right in files.read_mapping(mapping).items():
        hits = [
            (name, other)
            for given, other in ((right, left), (left, right))
            for name in matching_names(given, weights)
        ]
        hits = [hit for hit in hits if hit[0] in (left, right)][:1] or hits
        if len(hits) != 1:
            raise CheckpointError(
                f"The mapping entry {left!r}: {right!r} does not name exactly one weight. "
                f"The model has {abbreviate(weights)}."
            )
        stored.update(hits)
    if len(set(stored.values())) < len(stored):
        raise CheckpointError("The mapping gives two weights the same name. Give each its own.")
    prefix = os.fsdecode(prefix)
    if prefix.endswith("/") or tf.io.gfile.isdir(prefix):
        prefix = os.path.join(prefix, f"model.ckpt-{global_step}")
    folder = os.path.dirname(prefix) or "."
    tf.io.gfile.makedirs(folder)
    values = {stored[name]: tf_variable(weight) for name, weight in weights.items()}
    state.write(prefix, {"global_step": np.int64(global_step), **values})
    listed = state.read_state(folder)
    own = os.path.join(folder, os.path.basename(prefix))
    earlier = [each for each in listed.all_model_checkpoint_paths if each != own] if listed else []
    state.write_state(folder, [*earlier, own])
    return prefix


def stored_names(
    model: KerasModel, checkpoint: str | None, mapping: NameMapping | None
) -> dict[str, Weight]:
    """A model's weights under the names that its model_dir uses, or is going to use."""
    weights = named_weights(model)
    if checkpoint is None:
        return weights
    pairs = match_checkpoint(weights, checkpoint, mapping).pairs
    return {pairs[name]: weight for name, weight in weights.items()}


def match_checkpoint(
    weights: Mapping[str, Weight],
    prefix: str,
    mapping: NameMapping | None = None,
    allow_partial: bool = False,
    allow_ambiguous: bool = False,
) -> Pairing:
    stored = state.shapes(prefix)
    if any("/.ATTRIBUTES/" in name for name in stored):
        raise CheckpointError(
            f"{prefix} is a TF2 object-based checkpoint. Use model.load_weights or tf.train.Checkpoint."
        )
    mapping = files.read_mapping(mapping)
    named = {*weights, *mapping, *mapping.values()}
    own = [name for name in stored if name in named or _is_models(name, stored)]
    created = _creation_order(prefix)
    ordered = set(own) <= set(created)
    own.sort(key=created.__getitem__ if ordered else natural_key)
    shapes = {name: list(weight.shape) for name, weight in weights.items()}
    pairing = pair_up({name: stored[name] for name in own}, shapes, mapping, ordered)
    for name, source in pairing.misshapen.items():
        raise CheckpointError(
            f"{source} has shape {stored[source]} in {prefix}, but the weight {name} has shape "
            f"{shapes[name]}. Build the model with the sizes that the checkpoint was trained with."
        )
    if (pairing.missing or pairing.unused) and not allow_partial:
        raise CheckpointError(
            f"{prefix} does not fit the model. Weights that it lacks: "
            f"{abbreviate(f'{n} {shapes[n]}' for n in pairing.missing) or 'none'}. Its variables left "
            f"over: {abbreviate(f'{n} {stored[n]}' for n in pairing.unused) or 'none'}. Check that it is "
            "the right checkpoint and that the shapes agree, pass mapping=, or allow_partial=True."
        )
    doubtful = [name for name in pairing.ambiguous if name in pairing.pairs]
    if doubtful and not allow_ambiguous:
        raise CheckpointError(
            f"The match is ambiguous: {doubtful[0]} could be any of "
            f"{abbreviate(pairing.ambiguous[doubtful[0]])} in {prefix}. Name the layers as TF1 did, pass "
            "mapping=, or allow_ambiguous=True to take them in order."
        )
    return pairing


def named_weights(model: KerasModel) -> dict[str, Weight]:
    """A built model's weights, by names that a checkpoint can hold, layer after layer."""
    try:
        weights = list(model.weights)
    except ValueError:
        weights = []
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


def _is_models(name: str, stored: Mapping[str, list[int]]) -> bool:
    return not (is_counter(name) or name.startswith("_CHECKPOINTABLE") or slot_owner(name, stored))


def _creation_order(prefix: str) -> dict[str, int]:
    """From the .meta file, where there is one: a checkpoint itself is sorted by name."""
    try:
        graph = internals.meta_graph.read_meta_graph_file(prefix + ".meta").graph_def
    except (OSError, UnicodeError, tf.errors.OpError):
        return {}
    return {node.name: index for index, node in enumerate(graph.node)}
