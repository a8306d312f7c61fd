"""Moves weights between TF1 checkpoints and Keras models."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Mapping

import numpy as np
import tensorflow as tf

from tpu_compat import internals, scopes
from tpu_compat.checkpoints import mappings, names, state
from tpu_compat.checkpoints.counters import is_counter
from tpu_compat.checkpoints.keras_weights import WeightNotes, named_weights
from tpu_compat.checkpoints.layouts import Layout, check_one_to_one
from tpu_compat.checkpoints.mappings import WeightMapping
from tpu_compat.checkpoints.pairing import forget_bias
from tpu_compat.checkpoints.pairing.keras_layers import Structure
from tpu_compat.checkpoints.pairing.matching import Pairing
from tpu_compat.checkpoints.pairing.weights import one_named, pair_up
from tpu_compat.checkpoints.views import AVERAGE, View
from tpu_compat.errors import CheckpointError, abbreviate
from tpu_compat.internals.keras import tf_variable
from tpu_compat.types import KerasModel, NameMapping, StrPath, Weight

# A native Task's checkpoints keep TF1's names and layouts, and this file says what they are.
MAPPING_FILE = "keras_mapping.json"
GET_A_MAPPING = (
    "load_tf1_weights(model, checkpoint, original=task).mapping is a mapping that running both "
    "models has confirmed."
)


@dataclasses.dataclass
class Match:
    """A model against a checkpoint."""

    prefix: str
    pairing: Pairing
    view: View

    @property
    def mapping(self) -> WeightMapping:
        return WeightMapping(self.pairing.layouts, self.view.stored)

    def read(self, wanted: Collection[str]) -> dict[str, np.ndarray]:
        """Variables and slots, by their names in the view."""
        values = state.read(self.prefix, self.view.sources(wanted))
        return {name: self.view.layout(name).apply(values.__getitem__) for name in wanted}

    def averages(self) -> dict[str, str]:
        """The moving average of each of the view's variables that has one."""
        shapes = self.view.shapes
        owners = ((names.slot_owner(n, shapes), n) for n in shapes if n.endswith("/" + AVERAGE))
        return {owner[0]: name for owner, name in owners if owner}


def match_checkpoint(
    model: KerasModel,
    prefix: str,
    mapping: NameMapping | None = None,
    allow_partial: bool = False,
    graph: tf.compat.v1.GraphDef | None = None,
) -> Match:
    """`graph` is the original's, where the .meta file may be missing."""
    stored, weights = state.shapes(prefix), named_weights(model)
    if any("/.ATTRIBUTES/" in name for name in stored):
        raise CheckpointError(
            f"{prefix} is a TF2 object-based checkpoint. Use model.load_weights or tf.train.Checkpoint."
        )
    given = mappings.read(mapping)
    if not (given.layouts or given.names):
        given = _kept_mapping(prefix, weights.keys(), stored.keys())
    named = {*weights, *given.names, *given.names.values()}
    named.update(layout.names[0] for layout in given.layouts.values())
    own = [name for name in stored if name in named or is_models(name, stored)]
    graph = graph or graph_beside(prefix)
    created = {node.name.removesuffix("/part_0"): at for at, node in enumerate(graph.node)}
    ordered = set(own) <= set(created)
    own.sort(key=created.__getitem__ if ordered else names.natural_key)
    shapes = {name: list(weight.shape) for name, weight in weights.items()}
    structure, biases = Structure.of(model, weights), forget_bias.in_graph(graph)
    pairing = pair_up(
        {name: stored[name] for name in own}, shapes, given, structure, biases, ordered
    )
    trust_converted(pairing, weights)
    for name, source in pairing.misshapen.items():
        raise CheckpointError(
            f"{source} has shape {stored[source]} in {prefix}, but the weight {name} has shape "
            f"{shapes[name]}. Build the model with the sizes that the checkpoint was trained with."
        )
    if (pairing.missing or pairing.unused) and not allow_partial:
        lstm = any(name.endswith(("_diag", "projection/kernel")) for name in pairing.unused)
        raise CheckpointError(
            f"{prefix} does not fit the model. Weights that it lacks: "
            f"{abbreviate(f'{n} {shapes[n]}' for n in pairing.missing) or 'none'}. Its variables left "
            f"over: {abbreviate(f'{n} {stored[n]}' for n in pairing.unused) or 'none'}. "
            + "Keras's LSTM has no peepholes and no projection; write such a cell yourself. "
            * lstm
            + "Check that it is the right checkpoint and that the shapes agree, pass mapping=, or "
            "allow_partial=True."
        )
    return Match(prefix, pairing, View.of(pairing.layouts, stored))


def match_for_task(model: KerasModel, prefix: str, mapping: NameMapping | None) -> Match:
    """For a native Task that goes on from a checkpoint, its own or TF1's."""
    match = match_checkpoint(model, prefix, mapping)
    if any(weight != name for weight, name in match.view.by_weight.items()):
        refuse_guesses(match.pairing, prefix, GET_A_MAPPING)
    return match


def trust_converted(pairing: Pairing, weights: Mapping[str, Weight]) -> None:
    """A converted model's weight has its variable's very name, however automatic that is."""
    for name in list(pairing.ambiguous):
        if WeightNotes.of(weights[name]).tf1_name == str(pairing.layouts[name]):
            del pairing.ambiguous[name]
            pairing.how[name] = "name"


def refuse_guesses(pairing: Pairing, source: str, advice: str) -> None:
    """Raise for a match that rests on order alone, or on a default forget_bias."""
    if pairing.ambiguous:
        pairs = [f"{name} = {pairing.layouts[name]}" for name in pairing.ambiguous]
        raise CheckpointError(
            f"The match with {source} is ambiguous: only their order pairs {abbreviate(pairs, 3)}. "
            f"Name the layers as TF1 did, or pass mapping=. {advice}"
        )
    if pairing.assumed:
        raise CheckpointError(
            f"No graph says whether {pairing.assumed[0]}. Put the .meta file beside {source}. {advice}"
        )


def keep_mapping(match: Match, folder: str) -> None:
    """Later checkpoints have no .meta file, from which the order and forget_bias came."""
    if any(weight != name for weight, name in match.view.by_weight.items()):
        match.mapping.save(os.path.join(folder, MAPPING_FILE))


def save_tf1_weights(
    model: KerasModel, prefix: StrPath, mapping: NameMapping | None = None, *, global_step: int = 0
) -> str:
    """Write a model's weights as a checkpoint that TF 1.15 reads. Returns the prefix.

    `mapping` is as for load_tf1_weights, and the `mapping` of that function's report is one.
    Weights that it does not name keep their Keras names.
    """
    weights, given = named_weights(model), mappings.read(mapping)
    shapes = {name: list(weight.shape) for name, weight in weights.items()}
    layouts = {name: Layout(name) for name in weights}
    layouts.update({one_named(n, shapes, "weight"): each for n, each in given.layouts.items()})
    for left, right in given.names.items():
        hits = [
            (name, other)
            for meant, other in ((right, left), (left, right))
            for name in names.meant_by(meant, weights)
        ]
        hits = [hit for hit in hits if hit[0] in (left, right)][:1] or hits
        if len(hits) != 1:
            raise CheckpointError(
                f"The mapping entry {left!r}: {right!r} does not name exactly one weight. "
                f"The model has {abbreviate(weights)}."
            )
        layouts[hits[0][0]] = Layout(hits[0][1])
    stored = {**given.shapes, **{e.names[0]: shapes[n] for n, e in layouts.items() if e.is_plain}}
    for name, layout in layouts.items():
        if lacking := [each for each in layout.names if each not in stored]:
            raise CheckpointError(
                f'To save {lacking[0]}, give its shape in the mapping\'s "shapes".'
            )
        if layout.shape(stored) != shapes[name]:
            raise CheckpointError(f"The mapping's {layout} has another shape than {name}. Mend it.")
    if len({*map(str, layouts.values())}) < len(layouts):
        raise CheckpointError("The mapping gives two weights the same name. Give each its own.")
    check_one_to_one(layouts.values(), stored)
    prefix = os.fsdecode(prefix)
    if prefix.endswith("/") or tf.io.gfile.isdir(prefix):
        prefix = os.path.join(prefix, f"model.ckpt-{global_step}")
    folder = os.path.dirname(prefix) or "."
    tf.io.gfile.makedirs(folder)
    view = View.of(layouts, stored)
    with scopes.eager():
        values = view.as_stored({view.by_weight[n]: tf_variable(w) for n, w in weights.items()})
    state.write(prefix, {"global_step": np.int64(global_step), **values})
    listed = state.read_state(folder)
    own = os.path.join(folder, os.path.basename(prefix))
    earlier = [each for each in listed.all_model_checkpoint_paths if each != own] if listed else []
    state.write_state(folder, [*earlier, own])
    return prefix


def _kept_mapping(prefix: str, weights: Collection[str], stored: Collection[str]) -> WeightMapping:
    path = os.path.join(os.path.dirname(prefix), MAPPING_FILE)
    kept = mappings.read(path if tf.io.gfile.exists(path) else None)
    used = {name for layout in kept.layouts.values() for name in layout.names}
    return (
        kept
        if {*kept.layouts, *kept.names} == {*weights} and used <= {*stored}
        else WeightMapping()
    )


def is_models(name: str, stored: Mapping[str, list[int]]) -> bool:
    is_slot = names.slot_owner(name, stored)
    return not (is_counter(name) or name.startswith("_CHECKPOINTABLE") or is_slot)


def graph_beside(prefix: str) -> tf.compat.v1.GraphDef:
    """The .meta file's graph, which has the order of creation. A checkpoint is sorted by name."""
    try:
        return internals.meta_graph.read_meta_graph_file(prefix + ".meta").graph_def
    except (OSError, UnicodeError, tf.errors.OpError):
        return tf.compat.v1.GraphDef()
