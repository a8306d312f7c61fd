"""A TF1 SavedModel or .meta file as a model_fn, for a model whose source is lost."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from google.protobuf.message import DecodeError

from tpu_compat import internals, log, scopes
from tpu_compat.capture import imports
from tpu_compat.errors import ConversionError, InputFileError, abbreviate, brief
from tpu_compat.graph import random_ops, walk
from tpu_compat.graph.imported import flow
from tpu_compat.graph.imported.flow_replay import FlowReplay
from tpu_compat.internals import estimator_lib
from tpu_compat.task import made_up_text
from tpu_compat.types import EstimatorSpec, Op, Tensor

_INPUTS = ("Placeholder", *walk.INPUT_OPS)
_KEPT = (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.TRAINABLE_VARIABLES, "table_initializer")


@dataclasses.dataclass
class StoredGraph:
    """Tensors go by their names in `meta`."""

    meta: tf.MetaGraphDef
    checkpoint: str | None
    inputs: dict[str, str]
    outputs: dict[str, str]
    specs: dict[str, tf.TensorSpec]
    assets: dict[str, str]  # the file that each of these tensors names
    texts: dict[str, bytes]  # a value that the model takes, for each input, should it be a string

    @classmethod
    def read(cls, path: str, outputs: Sequence[str]) -> StoredGraph:
        """`outputs` are tensor names, or keys of a SavedModel's signature."""
        meta, checkpoint, folder = _read(path)
        signatures = meta.signature_def
        default = signatures.get("serving_default") or next(iter(signatures.values()), None)
        offered = {key: each.name for key, each in default.outputs.items()} if default else {}
        keys = {each.name: key for key, each in default.inputs.items()} if default else {}
        with scopes.building(tf.Graph()), imports.fitted():
            tf.import_graph_def(meta.graph_def, name="")
            graph = tf.get_default_graph()
        try:
            chosen = {n: offered.get(n, n if ":" in n else f"{n}:0") for n in outputs or offered}
            ends = [graph.as_graph_element(name) for name in chosen.values()]
        except (KeyError, ValueError) as error:
            raise ConversionError(f"{brief(error)}. {_how_to_choose(graph, offered)}") from None
        if not ends:
            raise ConversionError(
                f"{path} does not say where its model ends. {_how_to_choose(graph, {})}"
            )
        assets = _assets(meta, folder)
        starts = {
            t.name
            for op in graph.get_operations()
            if op.type.startswith(_INPUTS)
            for t in op.outputs
        }
        starts = {
            name for name in starts if "WithDefault" not in graph.as_graph_element(name).op.type
        }
        starts = (starts | keys.keys()) - assets.keys()
        order = walk.ancestors(ends, starts)
        used = sorted({t.name for op in order for t in op.inputs if t.name in starts})
        inputs = {
            keys.get(name) or name.removesuffix(":0").replace(":", "_"): name for name in used
        }
        specs = {k: tf.TensorSpec.from_tensor(graph.as_graph_element(n)) for k, n in inputs.items()}
        if not inputs:
            raise ConversionError(
                f"{abbreviate(chosen)} of {path} depends on no placeholder or input pipeline, so the "
                "model would have no input. Choose other outputs=, or convert the script."
            )
        _refuse_training_graph(path, ends, starts, specs)
        texts = {
            key: made_up_text.text_for(graph.as_graph_element(name), assets)
            for key, name in inputs.items()
        }
        return cls(meta, checkpoint, inputs, chosen, specs, assets, texts)

    def model_fn(self, features: Mapping[str, Tensor], mode: str) -> EstimatorSpec:
        meta = tf.MetaGraphDef(graph_def=self.meta.graph_def)
        for key in self.meta.collection_def.keys() & {*_KEPT}:
            meta.collection_def[key].CopyFrom(self.meta.collection_def[key])
        # Estimator has made a global step already, which the checkpoint need not have.
        graph = tf.get_default_graph()
        graph.get_collection_ref(tf.GraphKeys.LOCAL_VARIABLES).extend(tf.global_variables())
        graph.clear_collection(tf.GraphKeys.GLOBAL_VARIABLES)
        given = {name: features[key] for key, name in self.inputs.items()}
        given.update({name: tf.constant(path) for name, path in self.assets.items()})
        internals.meta_graph.import_scoped_meta_graph(meta, clear_devices=True, input_map=given)
        ends = [graph.as_graph_element(name) for name in self.outputs.values()]
        order = walk.ancestors(ends, {tensor.name for tensor in features.values()})
        used = {walk.variable_name(op) for op in order}
        for key in _KEPT[:2]:
            listed = graph.get_collection_ref(key)
            listed[:] = [each for each in listed if each.op.name in used]
        if any(op.type == "Merge" for op in order):
            ends = _without_switches(ends, order, features)
        return estimator_lib.model_fn.EstimatorSpec(mode, dict(zip(self.outputs, ends)))


def _without_switches(
    ends: Sequence[Tensor], order: Sequence[Op], features: Mapping[str, Tensor]
) -> list[Tensor]:
    """A Keras model can hold tf.cond and tf.while_loop, and not TF1's ops for them."""
    shared = [op for op in order if "shared_name" in op.node_def.attr and not op.inputs]
    given = {t.name: t for t in [*features.values(), *(op.outputs[0] for op in shared)]}
    with scopes.control_flow_v2():
        return FlowReplay(flow.Flow(), given, lambda op, inputs: None)(ends)


def _read(path: str) -> tuple[tf.MetaGraphDef, str | None, str]:
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    try:
        if path.endswith(".meta"):
            return (
                internals.meta_graph.read_meta_graph_file(path),
                path.removesuffix(".meta"),
                folder,
            )
        graphs = internals.saved_model_loader.parse_saved_model(folder).meta_graphs
    except (OSError, UnicodeError, DecodeError, tf.errors.OpError) as error:
        raise InputFileError(
            f"Cannot read {path} ({brief(error)}). Name a script, a .meta file, or the folder that "
            "holds saved_model.pb."
        ) from None
    serving = [each for each in graphs if list(each.meta_info_def.tags) == ["serve"]] or graphs
    if not serving or serving[0].HasField("object_graph_def"):
        raise InputFileError(
            f"{path} is no TF1 SavedModel. Keras 3 opens a TF2 one with keras.layers.TFSMLayer."
        )
    prefix = os.path.join(folder, "variables", "variables")
    return serving[0], prefix if tf.io.gfile.exists(prefix + ".index") else None, folder


def _assets(meta: Any, folder: str) -> dict[str, str]:
    return internals.saved_model_loader.get_asset_tensors(os.path.abspath(folder), meta)


def _how_to_choose(graph: tf.Graph, offered: Mapping[str, str]) -> str:
    last = [
        op.name
        for op in reversed(graph.get_operations())
        if op.type in ("BiasAdd", "Softmax", "Sigmoid") and "gradients" not in op.name
    ]
    return f"Choose with outputs=, from such as {abbreviate([*offered, *last], 8)}."


def _refuse_training_graph(
    path: str, ends: Sequence[Tensor], starts: Collection[str], specs: Mapping[str, tf.TensorSpec]
) -> None:
    """Dropout and batch statistics are in order only where a cond or a scalar can turn them off.

    A SavedModel's answers are what its clients got, so there they are kept, and named.
    """

    def always_needed(op: Op) -> list[Op]:
        is_cond = op.type == "Merge" and all(t.op.type != "NextIteration" for t in op.inputs)
        return [] if is_cond else [t.op for t in op.inputs if t.name not in starts]

    order = walk.in_order([tensor.op for tensor in ends], always_needed)
    has_scalar = any(not spec.shape.rank for spec in specs.values())
    has_scalar |= any(op.type == "PlaceholderWithDefault" for op in order)
    for op in order:
        by_batch = "is_training" in op.node_def.attr and op.get_attr("is_training")
        drops = "dropout" in op.name.lower() and random_ops.has_stream(op.node_def)
        if by_batch or (drops and not has_scalar):
            if not path.endswith(".meta"):
                return log.logger.warning(
                    f"{path} serves with {op.name} always on, as in training. So does its conversion."
                )
            raise ConversionError(
                f"{path} is a training graph: {op.name} is always on, so its outputs are not "
                "the model's predictions. Convert an export of the model, or the script."
            )
