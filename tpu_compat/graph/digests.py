"""Describes ops and functions by what they compute. Their names, which count up, are left out."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.types import ConcreteFunction, Graph, NodeDef

# Ops that may give something else in each run, though their digests are equal. That holds in a step
# too, where Grappler turns the reading of a fixed file into a constant.
UNREPEATABLE = re.compile("File|Dataset|Restore|PyFunc|Remap|Timestamp|ImmutableConst")


def joined(parts: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part).digest())
    return digest.digest()


def described(graph: Graph, nodes: Iterable[NodeDef], places: dict[str, str]) -> Iterator[bytes]:
    """Each node's type, inputs and attributes. `places` has what stands for the name of each."""
    for node in nodes:
        inputs = [place(name, places) for name in node.input]
        yield repr(sorted(inputs, key=lambda name: name if name[0] == "^" else "")).encode()
        yield from kind_of(graph, node, places)


def kind_of(graph: Graph, node: NodeDef, places: dict[str, str]) -> Iterator[bytes]:
    """A node's type and attributes, with a function's body in place of its name."""
    library = internals.graphs.functions(graph)
    yield b"" if node.op in library else node.op.encode()
    for key, value in sorted(node.attr.items()):
        if key == "shared_name" and node.op != "VarHandleOp":
            yield places.setdefault(f"shared {value.s or node.name!r}", str(len(places))).encode()
        elif key not in ("_class", "_gradient_op_type") and not (
            value.HasField("func") or value.list.func
        ):
            yield key.encode() + value.SerializeToString(deterministic=True)
    for name in (node.op, *walk.called_functions(node)):
        if name in library:
            yield from _body(graph, library[name])


def of_function(function: ConcreteFunction) -> bytes:
    """What it captures counts as further arguments."""
    shapes = repr([(tensor.dtype, tensor.shape) for tensor in function.graph.inputs])
    return joined([shapes.encode(), *_body(function.graph, internals.eager.atomic(function))])


def place(tensor: str, places: dict[str, str]) -> str:
    """An input's name, with its op's place in the order where the op's name was."""
    name, _, output = tensor.lstrip("^").partition(":")
    whole = places.get(f"{name}:{output or 0}")  # a tensor of the batch
    return "^" * tensor.startswith("^") + (whole or f"{places.get(name, name)}:{output or 0}")


def _body(graph: Graph, function: Any) -> Iterator[bytes]:
    body = function.definition
    names = [each.name for each in (*body.signature.input_arg, *body.node_def)]
    inner = {name: str(index) for index, name in enumerate(names)}
    yield from described(graph, body.node_def, inner)
    yield repr([place(body.ret[out.name], inner) for out in body.signature.output_arg]).encode()
    yield repr(sorted(place(name, inner) for name in body.control_ret.values())).encode()
