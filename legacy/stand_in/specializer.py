"""Makes one replica's copy of a device function, with CPU ops in place of the TPU's."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Sequence

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.errors import UnsupportedError
from tpu_compat.graph import random_ops, walk
from tpu_compat.legacy.stand_in import queues
from tpu_compat.types import FunctionDef, Graph, NodeDef, Tensor

_REFUSED = (
    "AllToAll",
    "CollectivePermute",
    "TPUEmbedding",
    "XlaSharding",
    "XlaSpmd",
    "TPUPartitioned",
)
_HOLDERS = ("tpu_compat", "draws")  # not a string, so never exported with the graph
_STATEFUL = {
    "StatelessIf": "If",
    "StatelessWhile": "While",
    "StatelessCase": "Case",
    "PartitionedCall": "StatefulPartitionedCall",
}


class Specializer:
    """Copies a device function and all that it calls, once for each replica."""

    def __init__(self, body: Graph, cluster: str) -> None:
        self._graph = tf.get_default_graph()
        self._cluster = cluster
        self._suffix = uuid.uuid4().hex[:8]
        top = internals.atomic_function.from_func_graph(f"replica_{self._suffix}", body, {})
        self._top = top.definition.signature.name
        functions = [
            top,
            *internals.graphs.functions(body).values(),
            *internals.graphs.functions(walk.outermost(body)).values(),
        ]
        self._library = {each.definition.signature.name: each.definition for each in functions}

    def for_replica(self, replica: int) -> str:
        """Adds the replica's functions to the graph. Returns the name of the outermost one."""
        self._replica, self._made = replica, set()  # type: ignore[var-annotated]
        return self._specialize(self._top)

    def _specialize(self, name: str) -> str:
        own_name = f"{name.lstrip('_')}_{self._suffix}_{self._replica}"
        if own_name in self._made:
            return own_name
        self._made.add(own_name)
        function = type(self._library[name])()
        function.CopyFrom(self._library[name])
        function.signature.name, function.signature.is_stateful = own_name, True
        _prune(function)
        for node in list(function.node_def):
            if any(word in node.op for word in _REFUSED):
                raise UnsupportedError(f"The stand-in does not model {node.op} ({node.name}).")
            node.device = ""
            # Unlowered, a loop finishes one iteration's writes before it starts the next.
            for attribute in ("_class", "_lower_using_switch_merge"):
                node.attr.pop(attribute, None)
            if node.op.startswith("FusedBatchNorm"):
                # In such a loop, oneDNN's fusion with a ReLU fails with "Missing 0-th output".
                internals.graphs.hide_node_from_grappler(node)
            node.op = (
                self._specialize(node.op)
                if node.op in self._library
                else _STATEFUL.get(node.op, node.op)
            )
            for value in node.attr.values():
                for called in [value.func] if value.HasField("func") else value.list.func:
                    called.name = self._specialize(called.name)
            if random_ops.is_seeded(node):
                node.attr["seed"].i += self._replica << 32
                if node.op in random_ops.DRAWS:
                    self._draw_on_host(function, node)
            self._replace_tpu_op(function, node, f"{self._cluster}/{name}/{node.name}")
        self._add(function)
        return own_name

    def _draw_on_host(self, function: FunctionDef, node: NodeDef) -> None:
        """Give a seeded op one kernel for good.

        A session makes a function's kernels anew for each set of fetches, so the op would start
        its sequence again whenever a hook asks for something else.
        """
        with tf.Graph().as_default() as graph:
            types = [
                argument.type or node.attr[argument.type_attr].type
                for argument in graph.op_def_for_type(node.op).input_arg
            ]
            fed = [tf.placeholder(dtype) for dtype in types]
            [drawn] = internals.graphs.create_op(graph, node.op, fed, attrs=dict(node.attr)).outputs
        # On the caller's thread: the shared pool is full of replicas that wait for their draws.
        inline = tf.ConfigProto(inter_op_parallelism_threads=-1)
        draw = tf.Session(graph=graph, config=inline).make_callable(drawn, fed)
        # The node names the callback by a token, which is valid while `holder` lives.
        with tf.Graph().as_default() as holder:
            call = tf.py_func(draw, [tf.placeholder(dtype) for dtype in types], drawn.dtype)
        walk.outermost(self._graph).add_to_collection(_HOLDERS, holder)
        node.op = "PyFunc"
        node.attr.clear()
        for key, value in call.op.node_def.attr.items():
            node.attr[key].CopyFrom(value)

    def _replace_tpu_op(self, function: FunctionDef, node: NodeDef, place: str) -> None:
        attr, core = node.attr, self._replica
        if node.op == "CrossReplicaSum":
            _sum_through_queues(function, node, core, place)
        elif node.op == "XlaReplicaId":
            self._call(function, node, [], lambda: [tf.constant(core)], "id")
        elif node.op == "InfeedDequeue":
            dtypes, shapes = [attr["dtype"].type], [attr["shape"].shape]
            self._call(function, node, [], lambda: queues.take("infeed", core, dtypes, shapes))
        elif node.op == "InfeedDequeueTuple":
            dtypes, shapes = list(attr["dtypes"].list.type), list(attr["shapes"].list.shape)
            self._call(
                function, node, [], lambda: queues.take("infeed", core, dtypes, shapes), "outputs"
            )
        elif node.op in ("OutfeedEnqueue", "OutfeedEnqueueTuple"):
            dtypes = list(attr["dtypes"].list.type) if "dtypes" in attr else [attr["dtype"].type]
            self._call(
                function,
                node,
                dtypes,
                lambda *tensors: (queues.put("outfeed", core, tensors), [])[1],
            )

    def _call(
        self,
        function: FunctionDef,
        node: NodeDef,
        dtypes: Sequence[int],
        build: Callable[..., Sequence[Tensor]],
        output: str = "output",
    ) -> None:
        """Turn `node` into a call of `build`. `output` is what the old op called its outputs."""
        specs = [tf.TensorSpec(None, dtype) for dtype in dtypes]
        helper = tf.function(lambda *x: build(*x), autograph=False).get_concrete_function(*specs)
        helper.add_to_graph(self._graph)
        node.op = "StatefulPartitionedCall"
        node.attr.clear()
        node.attr["f"].func.name = helper.name
        node.attr["Tin"].list.type.extend(dtypes)
        node.attr["Tout"].list.type.extend(t.dtype.as_datatype_enum for t in helper.outputs)
        for key in ("Tin", "Tout"):
            node.attr[key].list.SetInParent()
        old, new = f"{node.name}:{output}:", f"{node.name}:output:"
        for other in function.node_def:
            other.input[:] = [
                new + ref[len(old) :] if ref.startswith(old) else ref for ref in other.input
            ]
        for key, ref in list(function.ret.items()):
            function.ret[key] = new + ref[len(old) :] if ref.startswith(old) else ref

    def _add(self, function: FunctionDef) -> None:
        defined = internals.eager.registered(function)
        for graph in {self._graph, walk.outermost(self._graph)}:
            internals.graphs.add_function(graph, defined)


def _prune(function: FunctionDef) -> None:
    """Keep what the results need. A function would otherwise run forgotten update ops too."""
    nodes = {node.name: node for node in function.node_def}

    def sources(refs: Iterable[str]) -> list[str]:
        names = (ref.lstrip("^").partition(":")[0] for ref in refs)
        return [name for name in names if name in nodes]

    results = sources([*function.ret.values(), *function.control_ret.values()])
    needed = set(walk.in_order(results, lambda name: sources(nodes[name].input)))
    for index in reversed(range(len(function.node_def))):
        if function.node_def[index].name not in needed:
            del function.node_def[index]


def _sum_through_queues(function: FunctionDef, node: NodeDef, replica: int, place: str) -> None:
    """The first replica of each group collects the values, adds them, and hands the sum back.

    A queue op waits without holding a thread, so any number of replicas fit on a small machine.
    """
    dtype, value, controls = node.attr["T"].type, node.input[0], node.input[2:]
    leader, *others = next(group for group in _groups(function, node) if replica in group)

    def add(op: str, inputs: Sequence[str], types: str) -> NodeDef:
        added = function.node_def.add(
            name=f"{node.name}/sum_{len(function.node_def)}", op=op, input=inputs
        )
        added.attr[types].list.type.append(dtype)
        return added

    def queue(direction: str, member: int) -> str:
        made = add("FIFOQueueV2", [], "component_types")
        made.attr["shared_name"].s = f"{place}/{direction}/{member}".encode()
        return f"{made.name}:handle:0"

    def send(direction: str, member: int, tensor: str) -> str:
        return (
            "^"
            + add(
                "QueueEnqueueV2", [queue(direction, member), tensor, *controls], "Tcomponents"
            ).name
        )

    def receive(direction: str, member: int) -> str:
        return (
            add("QueueDequeueV2", [queue(direction, member)], "component_types").name
            + ":components:0"
        )

    if replica == leader:
        total = function.node_def.add(name=f"{node.name}/total", op="AddN")
        total.input.extend([value, *(receive("up", member) for member in others), *controls])
        total.attr["T"].type, total.attr["N"].i = dtype, len(others) + 1
        result = f"{total.name}:sum:0"
        inputs = [result, *(send("down", member, result) for member in others)]
    else:
        inputs = [receive("down", replica), send("up", replica, value)]
    node.op, node.input[:] = "Identity", inputs


def _groups(function: FunctionDef, node: NodeDef) -> list[list[int]]:
    source = next((n for n in function.node_def if n.name == node.input[1].partition(":")[0]), None)
    if source is None or source.op != "Const":
        raise UnsupportedError(f"The group_assignment of {node.name} must be a constant.")
    return tf.make_ndarray(source.attr["value"].tensor).tolist()
