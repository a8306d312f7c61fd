"""Questions about a TF1 graph: what an op needs, what it feeds, which variables it touches.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.types import Element, Graph, Nest, NodeDef, Op, Tensor, Variable

VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")
# The attribute of an op that a TPU leaves to its host.
OUTSIDE_COMPILED = "_xla_outside_compilation"
INPUT_OPS = ("IteratorGetNext", "QueueDequeue", "ReaderRead")
_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd")
_NEITHER = ("Identity", "IdentityN", "VariableShape", "VarIsInitializedOp", "ZerosLike")
_INTO_TF1_FLOW = ("Switch", "Enter")
# TensorFlow lists more edges than these by their addresses, which differ from run to run.
_EDGES_IN_ORDER = 8


def op_of(element: Element) -> Op:
    return element if isinstance(element, tf.Operation) else element.op


def outermost(graph: Graph) -> Graph:
    """The TF1 graph around any number of function bodies."""
    while graph.building_function:
        graph = graph.outer_graph
    return graph


def elements(structure: Nest) -> list[Element]:
    """Flatten specs' fields into tensors and ops, as Session.run would read them."""
    flat = []
    for item in tf.nest.flatten(structure):
        element = internals.graphs.as_element(item)
        if element is not None:
            flat.append(element)
        elif item is not None:
            flat.extend(tf.nest.flatten(item, expand_composites=True))
    return [item for item in flat if isinstance(item, (tf.Tensor, tf.Operation))]


def needs(op: Op, given: Collection[str] = ()) -> list[Op]:
    """The ops that must run before `op`, when the tensors named in `given` are fed."""
    earlier = [tensor.op for tensor in op.inputs if tensor.name not in given]
    controls = op.control_inputs
    if len(earlier) + len(controls) > _EDGES_IN_ORDER:
        controls = sorted(controls, key=internals.graphs.position)
    for control in controls:
        if not control.outputs or any(out.name not in given for out in control.outputs):
            earlier.append(control)
    return earlier


def ancestors(
    roots: Iterable[Element], given: Collection[str] = (), done: Collection[Op] = ()
) -> list[Op]:
    """The ops that computing `roots` runs, each after those that it needs."""
    wanted = [op_of(root) for root in roots if root.name not in given]
    return in_order(wanted, lambda op: needs(op, given), done)


def in_order(
    roots: Iterable[Op], earlier: Callable[[Op], list[Op]], done: Collection[Op] = ()
) -> list[Op]:
    """`roots` and all that `earlier` leads to from them, each after its own earlier ones."""
    order = []
    seen = set()
    stack = [(op, False) for op in reversed(list(roots))]
    while stack:
        op, expanded = stack.pop()
        if expanded:
            order.append(op)
        elif op not in seen and op not in done:
            seen.add(op)
            stack.append((op, True))
            stack.extend((other, False) for other in reversed(earlier(op)))
    return order


def data_ancestors(roots: Iterable[Tensor], given: Collection[str] = ()) -> set[Op]:
    """The ops that the values of `roots` come from, without those that they only wait for."""

    def sources(tensors: Iterable[Tensor]) -> list[Op]:
        return [tensor.op for tensor in tensors if tensor.name not in given]

    return set(in_order(sources(roots), lambda op: sources(op.inputs)))


def reached(
    order: Iterable[Op], sources: Iterable[Tensor], barriers: Collection[str] = ()
) -> set[str]:
    """Names of the tensors in `order` whose value depends on `sources`.

    Nothing flows on from the tensors named in `barriers`.
    """
    names = {source.name for source in sources}
    order = list(order)
    has_cycles = any(op.type == "NextIteration" for op in order)
    while True:
        count = len(names)
        for op in order:
            if any(tensor.name in names for tensor in op.inputs):
                names.update(out.name for out in op.outputs if out.name not in barriers)
        if not has_cycles or len(names) == count:
            return names


def uses(order: Iterable[Op], roots: Iterable[Element], tensors: Iterable[Tensor]) -> bool:
    """Whether any of `tensors` is one of `roots` or an input of an op in `order`."""
    names = {tensor.name for tensor in tensors}
    return any(root.name in names for root in roots) or any(
        tensor.name in names for op in order for tensor in op.inputs
    )


def variable_behind(tensor: Tensor) -> Op | None:
    """The op that creates the variable for which `tensor` is a handle."""
    while tensor.dtype == tf.resource:
        op = tensor.op
        if op.type == "VarHandleOp" or op.type == "Placeholder":
            return op
        if op.type not in ("Identity", "IdentityN", "While", *_INTO_TF1_FLOW):
            return None
        tensor = op.inputs[0 if op.type in _INTO_TF1_FLOW else tensor.value_index]
    return None


def variable_name(op: Op) -> str | None:
    """The name of the variable that `op` creates, or that it brings into a function's graph."""
    if op.type in VARIABLE_OPS:
        return op.name
    if op.type == "Placeholder" and op.outputs[0].dtype == tf.resource:
        for outer, inner in getattr(op.graph, "captures", ()):
            if inner is op.outputs[0]:
                source = variable_behind(outer)
                return source and variable_name(source)
    return None


def accesses(op: Op) -> Iterator[tuple[Op, bool]]:
    """Yield (variable's op, whether it is written) for each variable that `op` touches."""
    if op.type in _NEITHER or op.type in _INTO_TF1_FLOW:
        return
    for index, tensor in enumerate(op.inputs):
        variable = variable_behind(tensor)
        if variable is not None:
            yield variable, op.type not in _READS and index not in _read_only_inputs(op)


def _read_only_inputs(op: Op) -> Collection[int]:
    try:
        return op.get_attr("_read_only_resource_inputs")
    except ValueError:
        return ()


def handle_of(variable: Variable) -> Tensor:
    """The tensor that stands for a variable in its graph, resource or ref."""
    return variable.handle if hasattr(variable, "handle") else variable.op.outputs[0]


def called_functions(node: NodeDef) -> list[str]:
    """Names of the library functions in a NodeDef's attributes."""
    names = []
    for _, value in sorted(node.attr.items()):
        kind = value.WhichOneof("value")
        if kind == "func":
            names.append(value.func.name)
        elif kind == "list":
            names.extend(function.name for function in value.list.func)
    return names


def functions_below(graph: Graph, node: NodeDef) -> dict[str, Any]:
    """Every library function that a NodeDef calls, directly or not, by name."""
    by_name: dict[str, Any] = {}
    todo = [node.op, *called_functions(node)]
    while todo:
        name = todo.pop()
        if name not in by_name and name in internals.graphs.functions(graph):
            by_name[name] = internals.graphs.functions(graph)[name]
            for inner in by_name[name].definition.node_def:
                todo += [inner.op, *called_functions(inner)]
    return by_name


def inner_nodes(op: Op) -> Iterator[NodeDef]:
    """The NodeDefs inside the branches, loop bodies and functions that `op` calls."""
    if op.type in internals.graphs.functions(op.graph) or op.type.endswith(
        ("If", "While", "Case", "Call")
    ):
        for function in functions_below(op.graph, op.node_def).values():
            yield from function.definition.node_def


def nodes_of(op: Op) -> list[NodeDef]:
    """The op's own NodeDef, and those inside it."""
    return [op.node_def, *inner_nodes(op)]


def all_nodes(ops: Iterable[Op]) -> Iterator[NodeDef]:
    """The NodeDefs of `ops` and of every function that they name, a dataset's too."""
    for op in ops:
        if op.type != "Const":  # which may hold the whole training set
            yield op.node_def
            for function in functions_below(op.graph, op.node_def).values():
                yield from function.definition.node_def


def written_by(ops: Iterable[Op]) -> list[Op]:
    """The ops that create the variables which `ops` change."""
    variables = (variable for op in ops for variable, writes in accesses(op) if writes)
    return list(dict.fromkeys(variables))
