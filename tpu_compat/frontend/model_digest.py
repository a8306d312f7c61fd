"""A digest that is equal for two captured models only if they compute the same.

Names of ops and functions are left out: they count up from one call to the next.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.graph import random_ops, walk
from tpu_compat.graph.captured import CapturedGraph
from tpu_compat.types import Graph, NodeDef, Op

_VOCABULARY = "InitializeTableFromTextFileV2"
# These may give something else at each load. That holds in the predictions too, where Grappler
# turns the reading of a fixed file into a constant.
_UNREPEATABLE = re.compile("File|Dataset|Restore|PyFunc|Remap|Timestamp|ImmutableConst")


def digest_of(captured: CapturedGraph) -> bytes | None:
    """Of the predictions, all that initialises the model, and its vocabulary files.

    None if two equal graphs could still load different things.
    """
    graph, scaffold = captured.graph, captured.scaffold
    if scaffold.local_init_feed_dict or (scaffold.saver and not scaffold.saver.saver_def):
        return None
    keys = (tf.GraphKeys.TABLE_INITIALIZERS, "saved_model_initializers")
    start_up = [scaffold.local_init_op, *map(graph.get_collection, keys)]
    start_up += [each.initializer for each in graph.get_collection(tf.GraphKeys.LOCAL_VARIABLES)]
    initializers = walk.ancestors(walk.elements(start_up))
    files = [_file_digest(op) for op in initializers if op.type == _VOCABULARY]
    batch = [tensor.name for tensor in captured.inputs.tensors]
    ops = [*initializers, *walk.ancestors(walk.elements(captured.predictions), batch)]
    nodes = (node for op in ops if op.type != _VOCABULARY for node in walk.nodes_of(op))
    if None in files or any(_UNREPEATABLE.search(n.op) or random_ops.has_stream(n) for n in nodes):
        return None
    savers = filter(None, [scaffold.saver, *graph.get_collection(tf.GraphKeys.SAVERS)])
    restores = [graph.as_graph_element(s.saver_def.restore_op_name) for s in savers if s.saver_def]
    roots = walk.elements([captured.predictions, start_up, restores])
    order = walk.ancestors(roots, batch)
    places = {name: str(index) for index, name in enumerate([*batch, *(op.name for op in order)])}
    parts = [
        tf.nest.map_structure(lambda _: None, captured.predictions),
        [_place(root.name, places) for root in roots],
        [(tensor.dtype, tensor.shape) for tensor in captured.inputs.tensors],
        [internals.variables.stored_as(each) for each in graph.get_collection("variables")],
        files,
    ]
    digest = hashlib.sha256(repr(parts).encode())
    for part in _described(graph, (op.node_def for op in order), places):
        digest.update(hashlib.sha256(part).digest())
    return digest.digest()


def _described(graph: Graph, nodes: Iterable[NodeDef], places: dict[str, str]) -> Iterator[bytes]:
    """Each node's type, inputs and attributes, with a function's body in place of its name."""
    for node in nodes:
        library = internals.graphs.functions(graph)
        called = [name for name in (node.op, *walk.called_functions(node)) if name in library]
        yield repr(
            [node.op not in library and node.op, [_place(name, places) for name in node.input]]
        ).encode()
        for key, value in sorted(node.attr.items()):
            if key == "shared_name" and node.op != "VarHandleOp":
                yield places.setdefault(
                    f"shared {value.s or node.name!r}", str(len(places))
                ).encode()
            elif key not in ("_class", "_gradient_op_type") and not (
                value.HasField("func") or value.list.func
            ):
                yield key.encode() + value.SerializeToString(deterministic=True)
        for name in called:
            body = library[name].definition
            names = [each.name for each in (*body.signature.input_arg, *body.node_def)]
            inner = {name: str(index) for index, name in enumerate(names)}
            yield from _described(graph, body.node_def, inner)
            yield repr(
                [_place(body.ret[out.name], inner) for out in body.signature.output_arg]
            ).encode()


def _place(tensor: str, places: dict[str, str]) -> str:
    """An input's name, with its op's place in the order where the op's name was."""
    name, _, output = tensor.lstrip("^").partition(":")
    whole = places.get(f"{name}:{output or 0}")  # a tensor of the batch
    return "^" * tensor.startswith("^") + (whole or f"{places.get(name, name)}:{output or 0}")


def _file_digest(initializer: Op) -> bytes | None:
    path = tf.get_static_value(initializer.inputs[1])
    if path is None or not tf.io.gfile.exists(name := tf.compat.as_str(np.asarray(path).item())):
        return None
    with tf.io.gfile.GFile(name, "rb") as file:
        return hashlib.sha256(file.read()).digest()
