"""Rewrites a GraphDef's reference variables as resource variables.

Every node keeps its name. A variable's own tensor becomes its handle, and all others keep their
values: a write such as `w/Assign` becomes a read that follows the new write.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.errors import UnsupportedError
from tpu_compat.types import NodeDef

_VARIABLES = ("Variable", "VariableV2")
_PASSING = ("RefSwitch", "RefEnter", "RefIdentity", "RefMerge", "RefNextIteration", "RefExit")
# Any other op on a variable has a twin whose name begins with Resource.
_TWINS = {
    "Assign": "AssignVariableOp",
    "AssignAdd": "AssignAddVariableOp",
    "AssignSub": "AssignSubVariableOp",
    "IsVariableInitialized": "VarIsInitializedOp",
}
_RESOURCE = tf.resource.as_datatype_enum


@dataclasses.dataclass
class Rewritten:
    """A GraphDef with resource variables, and what was done to it, by the names of nodes."""

    graph_def: tf.GraphDef
    reads: dict[str, str]  # for each variable, a read of it
    added: list[str]  # each has a handle as its first input


def has_references(graph_def: tf.GraphDef) -> bool:
    return any(node.op in _VARIABLES for node in graph_def.node)


def as_resources(graph_def: tf.GraphDef, replaced: Collection[str] = ()) -> Rewritten:
    """`replaced` names the nodes whose tensors the importer will swap for others."""
    return _Rewriter(graph_def, replaced).rewrite()


class _Rewriter:
    """Reads the old nodes, and writes new ones."""

    def __init__(self, graph_def: tf.GraphDef, replaced: Collection[str]) -> None:
        self._old = graph_def
        self._nodes = {node.name: node for node in graph_def.node if node.name not in replaced}
        self._names = {node.name for node in graph_def.node}
        new = tf.GraphDef(versions=graph_def.versions, library=graph_def.library)
        self._result = Rewritten(new, {}, [])

    def rewrite(self) -> Rewritten:
        for old in self._old.node:
            node = self._result.graph_def.node.add()
            node.CopyFrom(old)
            if old.name in self._nodes:
                self._rewrite(node, old)
        return self._result

    def _variable_behind(self, tensor: str) -> NodeDef | None:
        """The variable to which a tensor was a reference."""
        node = self._source(tensor)
        while node is not None and node.op not in _VARIABLES:
            if not (_passes_reference(node) or _is_write(node)):
                return None
            node = self._source(node.input[0])
        return node

    def _source(self, tensor: str) -> NodeDef | None:
        return self._nodes.get(tensor.partition(":")[0])

    def _rewrite(self, node: NodeDef, old: NodeDef) -> None:
        if node.op in _VARIABLES:
            node.op = "VarHandleOp"
            if self._old.versions.producer < 22 and not node.attr["shape"].shape.dim:
                shapes = node.attr["_output_shapes"].list.shape  # [] once also meant unknown
                node.attr["shape"].shape.CopyFrom(
                    shapes[0] if shapes else tf.TensorShape(None).as_proto()
                )
            node.attr.pop("_output_shapes", None)
            self._result.reads[node.name] = self._read(node.name, f"{node.name}/Read", [])
            return
        passes = _passes_reference(old) and self._variable_behind(old.input[0]) is not None
        references = [0] if passes else _reference_inputs(old)
        waits = [] if "Merge" in node.op else [name for name in node.input if name[0] == "^"]
        changed = False
        for index, tensor in enumerate(old.input):
            if self._variable_behind(tensor) is None:
                continue
            source = self._source(tensor)
            assert source is not None
            if index in references:
                node.input[index], changed = self._handle(tensor), True
            elif not _is_write(source):
                node.input[index] = self._read(tensor, node.name, waits)
        if node.op in _PASSING:
            node.op = node.op.removeprefix("Ref")
            if passes:
                node.attr["T"].type = _RESOURCE
                node.attr.pop("_output_shapes", None)
        elif changed:
            self._use_twin(node, old)
        elif references and (source := self._source(old.input[0])) and source.op == "RefMerge":
            raise UnsupportedError(
                f"The imported {old.name} writes to the result of a cond or a loop, which resource "
                "variables cannot do. Remove it from the graph, with extract_sub_graph."
            )

    def _use_twin(self, node: NodeDef, old: NodeDef) -> None:
        node.op = _TWINS.get(old.op, f"Resource{old.op}")
        twin = internals.op_def_registry.get(node.op)
        if twin is None:
            raise UnsupportedError(
                f"The imported {old.name} is a {old.op} op, which works on reference variables "
                "only. Remove it from the graph, with extract_sub_graph."
            )
        known = {attribute.name for attribute in twin.attr}
        if "dtype" in known and "T" in old.attr:
            node.attr["dtype"].CopyFrom(old.attr["T"])
        for key in set(node.attr) - (known - {"validate_shape"}):
            del node.attr[key]
        if _is_write(old):
            write = self._add(old.name, "Write", node)
            handle = node.input[0]
            node.CopyFrom(self._read_node(handle, old.name, old.name, [f"^{write}"]))

    def _handle(self, tensor: str) -> str:
        """For the result of a write, a handle that waits for it."""
        source = self._source(tensor)
        if source is None or not _is_write(source):
            return tensor
        inputs = [self._handle(source.input[0]), f"^{source.name}"]
        node = tf.NodeDef(op="Identity", input=inputs, attr={"T": tf.AttrValue(type=_RESOURCE)})
        return self._add(source.name, "Written", node)

    def _read(self, handle: str, user: str, waits: list[str]) -> str:
        return self._add(user, "ReadVariableOp", self._read_node(handle, handle, "", waits))

    def _read_node(self, handle: str, reference: str, name: str, waits: list[str]) -> NodeDef:
        variable = self._variable_behind(reference)
        assert variable is not None
        attributes = {"dtype": variable.attr["dtype"]}
        return tf.NodeDef(name=name, op="ReadVariableOp", input=[handle, *waits], attr=attributes)

    def _add(self, owner: str, suffix: str, node: NodeDef) -> str:
        name = f"{owner}/{suffix}"
        while name in self._names:
            name += "_"
        added = self._result.graph_def.node.add()
        added.CopyFrom(node)
        added.name = name
        self._names.add(name)
        self._result.added.append(name)
        return name


def _passes_reference(node: NodeDef) -> bool:
    """Into a branch or a loop's body. What a cond or loop gives or carries is just a value."""
    if node.op == "RefEnter":
        return "is_constant" in node.attr and node.attr["is_constant"].b
    return node.op in ("RefSwitch", "RefIdentity")


def _reference_inputs(node: NodeDef) -> list[int]:
    """The inputs that take a reference. They come before any list of inputs."""
    definition = None if node.op in _PASSING else internals.op_def_registry.get(node.op)
    return [at for at, arg in enumerate(definition.input_arg if definition else ()) if arg.is_ref]


def _is_write(node: NodeDef) -> bool:
    """Whether it changes its first input, and gives a reference to it."""
    outputs = internals.op_def_registry.get(node.op).output_arg if _reference_inputs(node) else ()
    return any(output.is_ref for output in outputs)
