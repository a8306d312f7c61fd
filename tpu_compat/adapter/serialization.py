"""Pieces of a TF1 graph as JSON-friendly text, and back. No pickle, and no Python code."""

from __future__ import annotations

import base64
import contextlib
import logging
import uuid
import zlib
from collections.abc import Collection, Iterable, Iterator

import tensorflow.compat.v1 as tf

from tpu_compat import internals, log, scopes
from tpu_compat.adapter import purity
from tpu_compat.errors import InputFileError, TpuCompatError, brief
from tpu_compat.graph import walk
from tpu_compat.types import Element, Graph, NodeDef, Tensor

_MAX_BYTES = 2 << 30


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
    """`trusted`: it was packed in this process, and may hold any op."""
    packed = tf.GraphDef.FromString(unpack_bytes(text))
    nodes = [*packed.node, *(node for f in packed.library.function for node in f.node_def)]
    # Function names are global to a process, and another model may use the same ones.
    suffix = uuid.uuid4().hex[:12]
    renamed = {f.signature.name: f"{f.signature.name}_{suffix}" for f in packed.library.function}
    for node in nodes:
        if not trusted:
            _make_pure(node, renamed)
        node.op = renamed.get(node.op, node.op)
        for function in purity.calls_of(node.attr):
            function.name = renamed.get(function.name, function.name)
    for function in packed.library.function:
        function.signature.name = renamed[function.signature.name]
    if not trusted:  # pack_graph writes none, and they too would name functions
        packed.library.ClearField("gradient")
        packed.library.ClearField("registered_gradients")
    graph = tf.Graph()
    with scopes.building(graph):
        tf.import_graph_def(packed, name="")
    return graph


def _make_pure(node: NodeDef, functions: Collection[str]) -> None:
    if _prints_to_a_file(node):
        log.once("a stored graph's tf.print goes to stderr, and not to its file.", logging.WARNING)
        node.attr["output_stream"].s = b"stderr"
    if what := purity.objection(node, functions):
        raise InputFileError(
            f"The model holds {what}, which a converted model may not: it can only compute. Move "
            "that work into the input_fn, and convert again."
        )
    node.device = ""
    for name in ("config", "config_proto", "executor_type"):  # how a call is run, and not what
        if name in node.attr:
            node.attr[name].s = b""


def _prints_to_a_file(node: NodeDef) -> bool:
    return node.op == "PrintV2" and purity.names_a_file(node)


def objection(graph: Graph) -> str | None:
    """What keeps `graph` from being saved, if anything."""
    functions = internals.graphs.functions(graph)
    nodes = (node for op in graph.get_operations() for node in walk.nodes_of(op))
    found = (purity.objection(node, functions) for node in nodes if not _prints_to_a_file(node))
    return next(filter(None, found), None)


def unpack_tensor(text: str) -> Tensor:
    """A short TensorProto can stand for any number of elements, so each must be spelt out."""
    proto = tf.make_tensor_proto(0).FromString(unpack_bytes(text))
    if tf.TensorShape(proto.tensor_shape).num_elements() > max(1, proto.ByteSize()):
        raise ValueError("a table is larger than its data")
    return tf.constant(tf.make_ndarray(proto), proto.dtype)


def pack_bytes(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode("ascii")


def unpack_bytes(text: str) -> bytes:
    stream = zlib.decompressobj()
    data = stream.decompress(base64.b64decode(text), _MAX_BYTES)
    if not stream.eof:
        raise ValueError(f"a part of it ends early, or exceeds {_MAX_BYTES >> 30} GiB")
    return data


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Whatever goes wrong with stored data means that it is damaged."""
    try:
        yield
    except TpuCompatError:
        raise
    except Exception as error:
        raise InputFileError(
            f"The {what} is damaged ({brief(error)}). Copy or convert it again."
        ) from error
