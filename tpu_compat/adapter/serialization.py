"""Pieces of a TF1 graph as JSON-friendly text, and back. No pickle, and no Python code."""

from __future__ import annotations

import base64
import re
import uuid
import zlib
from collections.abc import Iterable

import tensorflow.compat.v1 as tf

from tpu_compat import internals, scopes
from tpu_compat.errors import InputFileError
from tpu_compat.graph import walk
from tpu_compat.types import Element, Graph

_MAX_BYTES = 2 << 30
# A model computes. One that reads or writes files, or calls Python, did not come from to_keras.
_FORBIDDEN = re.compile(
    r"PyFunc|File|^(Save|Restore|Merge)(V\d|Slices?|V2Checkpoints)?$|Dataset|Summary"
)


def pack_graph(graph: Graph, roots: Iterable[Element]) -> str:
    """The ops that `roots` need, and the functions that those call."""
    packed = tf.GraphDef(versions=graph.graph_def_versions)
    functions = {}
    for op in walk.ancestors(roots):
        node = packed.node.add()
        node.CopyFrom(op.node_def)
        node.device = ""
        for name in ("_class", "_gradient_op_type"):
            node.attr.pop(name, None)
        node.attr["_output_shapes"].list.Clear()
        node.attr["_output_shapes"].list.shape.extend(t.shape.as_proto() for t in op.outputs)
        functions.update(walk.functions_below(graph, node))
    packed.library.function.extend(function.definition for function in functions.values())
    return pack_bytes(packed.SerializeToString())


def unpack_graph(text: str, trusted: bool = False) -> Graph:
    packed = tf.GraphDef.FromString(unpack_bytes(text))
    nodes = [*packed.node, *(node for f in packed.library.function for node in f.node_def)]
    # Function names are global to a process, and another model may use the same ones.
    suffix = uuid.uuid4().hex[:12]
    renamed = {f.signature.name: f"{f.signature.name}_{suffix}" for f in packed.library.function}
    for node in nodes:
        if not trusted and node.op not in renamed and _FORBIDDEN.search(node.op):
            raise InputFileError(
                f"The model holds a {node.op} op, which a converted model may not."
            )
        node.op = renamed.get(node.op, node.op)
        for value in node.attr.values():
            for function in [value.func] if value.HasField("func") else value.list.func:
                function.name = renamed.get(function.name, function.name)
    for function in packed.library.function:
        function.signature.name = renamed[function.signature.name]
    graph = tf.Graph()
    with scopes.building(graph):
        tf.import_graph_def(packed, name="")
    return graph


def unportable_op(graph: Graph) -> str | None:
    """The type of an op that keeps `graph` from being saved, if it has one."""
    nodes = (node for op in graph.get_operations() for node in walk.nodes_of(op))
    return next(
        (
            n.op
            for n in nodes
            if n.op not in internals.graphs.functions(graph) and _FORBIDDEN.search(n.op)
        ),
        None,
    )


def pack_bytes(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode("ascii")


def unpack_bytes(text: str) -> bytes:
    return zlib.decompressobj().decompress(base64.b64decode(text), _MAX_BYTES)
