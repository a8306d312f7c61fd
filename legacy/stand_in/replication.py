"""tpu.replicate: the computation is built once, and each replica runs its own copy of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, log
from tpu_compat.capture import model_scope
from tpu_compat.errors import DeviceError, UnsupportedError
from tpu_compat.graph import walk
from tpu_compat.graph.ordering import order_accesses
from tpu_compat.legacy.stand_in.cores import require_cores
from tpu_compat.legacy.stand_in.specializer import Specializer
from tpu_compat.types import Graph, Nest, Op, Tensor, Variable

_SUMS = ("tpu_compat", "sums over cores")  # a key that is no text is not saved


def replicate(
    computation: Callable[..., Nest],
    inputs: Nest = None,
    infeed_queue: Any = None,
    device_assignment: tf.tpu.experimental.DeviceAssignment | None = None,
    name: str | None = None,
    **compiler_options: Any,
) -> list[Nest]:
    """In place of split_compile_and_replicate. Returns a compile status and each replica's outputs."""
    inputs = [[]] if inputs is None else inputs
    replicas, cores = len(inputs), require_cores()
    if replicas > cores:
        raise DeviceError(
            f"The program runs on {replicas} cores, and there are {cores}. Use --replicas {replicas}."
        )
    if device_assignment is not None and device_assignment.num_cores_per_replica > 1:
        raise UnsupportedError(
            "The stand-in has no model parallelism: use one core for each replica."
        )
    given = [[tf.convert_to_tensor(x) for x in tf.nest.flatten(each)] for each in inputs]
    returned: dict[str, Any] = {}

    def one_replica(*flat: Any) -> list[Tensor]:
        arguments = list(tf.nest.pack_sequence_as(inputs[0], flat))
        if infeed_queue is not None:
            infeed_queue.set_number_of_shards(replicas)
            arguments += infeed_queue.generate_dequeue_op()
        returned["outputs"] = outputs = computation(*arguments)
        leaves = [leaf for leaf in tf.nest.flatten(outputs) if leaf is not None]
        ops = [leaf for leaf in leaves if isinstance(leaf, tf.Operation)]
        tensors = [
            tf.convert_to_tensor(leaf) for leaf in leaves if not isinstance(leaf, tf.Operation)
        ]
        order_accesses([*ops, *tensors])
        with tf.control_dependencies([*ops, *tensors]):
            return [tf.identity(tensor) for tensor in [*tensors, tf.constant(0)]]

    graph = tf.get_default_graph()
    body = internals.func_graph.FuncGraph(
        "replica", collections=internals.graphs.collections_of(graph)
    )
    body.is_control_flow_graph = True
    with internals.tpu_function.tpu_shard_context(replicas), device_code():
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in given[0]]
        internals.func_graph.func_graph_from_py_func(
            "replica", one_replica, specs, {}, func_graph=body, add_control_dependencies=False
        )
    if any(node.op == "CrossReplicaSum" for node in walk.all_nodes(body.get_operations())):
        graph.add_to_collection(_SUMS, True)
    results = _run_replicas(body, given, graph.unique_name(name or "cluster"))
    return [tf.constant(b""), [pack(returned["outputs"], each[:-1], each[-1]) for each in results]]


def validate_training_graph(validate: Callable[[Any], None], context: Any) -> None:
    """After disable_v2_behavior(), TPUEstimator looks for the op that the stand-in has replaced."""
    if not tf.get_collection(_SUMS):
        validate(context)


def while_loop(
    plain: Callable[..., Nest],
    condition: Callable[..., Tensor],
    body: Callable[..., Nest],
    *args: Any,
    **kwargs: Any,
) -> Nest:
    return plain(condition, loop_body(body), *args, **kwargs)


def loop_body(body: Callable[..., Nest]) -> Callable[..., Nest]:
    """`body` with its races settled, and without the loop's name in its variables' names."""

    def ordered(*arguments: Any) -> Nest:
        with tf.name_scope(None):
            outputs = body(*arguments)
        order_accesses(walk.elements(outputs))
        return outputs

    # TensorFlow counts a body's arguments.
    return internals.tf_decorator.make_decorator(body, ordered)


@contextlib.contextmanager
def device_code() -> Iterator[None]:
    """How variables and summaries behave in code that is built as a function for the device."""

    def constant_start(create: Callable[..., Variable], **kwargs: Any) -> Variable:
        start = kwargs.get("initial_value")
        if isinstance(start, tf.Tensor) and (value := tf.get_static_value(start)) is not None:
            kwargs["initial_value"] = value
        return create(**kwargs)

    graph, getter = tf.get_default_graph(), model_scope.unpartitioned()
    with model_scope.resource_variables(), tf.variable_creator_scope(constant_start), getter:
        yield
    summaries = graph.get_collection_ref(tf.GraphKeys.SUMMARIES)
    if inside := [summary for summary in summaries if summary.graph is not graph]:
        summaries[:] = [summary for summary in summaries if summary.graph is graph]
        log.logger.warning(
            f"the summary {inside[0].op.name} is in device code, and is not written. Use a host_call."
        )


def _run_replicas(
    body: Graph, given: Sequence[Sequence[Tensor]], cluster: str
) -> list[list[Tensor]]:
    """Replica 0 works on the real variables, and the others on copies made for this call."""
    specializer = Specializer(body, cluster)
    captured = [[*body.external_captures]]
    copying: list[Any] = []
    for replica in range(1, len(given)):
        captured.append(
            [
                _copy(t, f"{cluster}/{replica}/{i}", copying)
                for i, t in enumerate(body.external_captures)
            ]
        )
    calls = []
    with tf.control_dependencies(copying), tf.device(None):
        for replica, (arguments, handles) in enumerate(zip(given, captured)):
            function = tf.NameAttrList(name=specializer.for_replica(replica))
            dtypes = [tensor.dtype for tensor in body.outputs]
            calls.append(
                tf.raw_ops.StatefulPartitionedCall(
                    args=[*arguments, *handles], Tout=dtypes, f=function
                )
            )
    # Whoever fetches one replica's output sets them all going.
    with tf.control_dependencies([call[-1] for call in calls]):
        return [
            [tf.ensure_shape(t, like.shape) for t, like in zip(call, body.outputs)]
            for call in calls
        ]


def _copy(tensor: Tensor, name: str, copying: list[Op]) -> Tensor:
    variable = walk.variable_behind(tensor)
    if variable is None or not walk.variable_name(variable):
        return tensor
    [(shape, dtype)] = [
        (d.shape, d.dtype)
        for d in internals.handle_data_util.get_resource_handle_data(tensor).shape_and_type
    ]
    copy = tf.raw_ops.VarHandleOp(
        dtype=dtype, shape=tf.TensorShape(shape), shared_name=name, name="replica_copy"
    )
    value = tf.raw_ops.ReadVariableOp(resource=tensor, dtype=dtype)
    copying.append(tf.raw_ops.AssignVariableOp(resource=copy, value=value))
    return copy


def pack(outputs: Nest, tensors: list[Tensor], done: Tensor) -> Nest:
    """As on a TPU: a flat result becomes a list of its tensors, or an op if it has none."""
    if not tensors:
        return done.op
    listed = outputs if isinstance(outputs, list | tuple) else [outputs]
    if not any(map(tf.nest.is_nested, listed)):
        return tensors
    remaining = iter(tensors)
    return tf.nest.map_structure(lambda leaf: leaf if leaf is None else next(remaining), outputs)
