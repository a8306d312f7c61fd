"""Builds a traced step again, in the function that is being traced, with its regions compiled."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tpu_compat import internals, log
from tpu_compat.graph.replay import Replay
from tpu_compat.modern.xla import arithmetic, cpu_policy, draws, reuse
from tpu_compat.modern.xla.regions import StepAnalysis
from tpu_compat.types import ConcreteFunction, Nest, Op, Tensor


class Region:
    """Some ops of a step, as one XLA function from the tensors they take to those they give.

    `function` is None if XLA cannot take them.
    """

    def __init__(self, step: StepAnalysis, ops: list[Op]) -> None:
        self.ops = ops
        self.checked = [op for op in ops if op.type == cpu_policy.CHECKED]
        inside, results = set(ops), {tensor.name for tensor in step.function.graph.outputs}
        results.update(op.inputs[1].name for op in self.checked)
        taken = {
            tensor.name: tensor
            for op in ops
            for tensor in op.inputs
            if tensor.op not in inside and tensor.op not in step.constants
        }
        self.inputs = sorted(taken.values(), key=lambda tensor: tensor.dtype == tf.resource)
        self.outputs = [
            tensor
            for op in ops
            for tensor in op.outputs
            if tensor.name in results
            or any(user in step.needs and user not in inside for user in tensor.consumers())
        ]

        self.function: ConcreteFunction | None = None
        # Lists, and handles that have passed through a loop, cannot enter or leave XLA.
        crossing = [t for t in (*taken.values(), *self.outputs) if t.op.type != "Placeholder"]
        if any(tensor.dtype in (tf.variant, tf.resource) for tensor in crossing):
            return
        digest = step.signatures.of_region(ops, self.inputs, self.outputs)
        handles = [step.captured[t.name] for t in self.inputs if t.dtype == tf.resource]
        self.function = reuse.function_for(digest, handles, lambda: self._trace(step, handles))

    def _trace(self, step: StepAnalysis, handles: Sequence[Tensor]) -> ConcreteFunction | None:
        """Variables are arguments too, so that it serves for any like them."""

        def region(*values: Tensor) -> list[Tensor]:
            for source, value in zip(self.inputs, values):
                if source.dtype == tf.resource:
                    internals.handle_data_util.copy_handle_data(source, value)
            built = copy_for_xla(step, self.ops, dict(zip((t.name for t in self.inputs), values)))
            return [built[tensor.name] for tensor in self.outputs]

        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in self.inputs]
        compiled = tf.function(region, jit_compile=True, autograph=False)
        function = compiled.get_concrete_function(*specs)
        is_taken = all(map(_is_surely_taken, self.ops)) or lowers(function, handles)
        return function if is_taken else None


def _is_surely_taken(op: Op) -> bool:
    """XLA refuses only loops and their lists, and shapes that it cannot work out."""
    tensors = (each for each in (*op.inputs, *op.outputs) if each.dtype != tf.resource)
    return op.type in cpu_policy.OPS and all(
        each.dtype != tf.variant and cpu_policy.has_shape(each) for each in tensors
    )


def lowers(function: ConcreteFunction, handles: Sequence[Tensor] = ()) -> bool:
    """Whether XLA accepts a concrete function. It is asked before any step depends on it.

    `handles` are the variables for its last arguments. TensorFlow would crash on a spec of one.
    """
    specs = tf.nest.flatten(function.structured_input_signature)
    specs = specs[: len(specs) - len(handles)]
    if not all(spec.shape.is_fully_defined() for spec in specs):
        return False
    try:
        with tf.init_scope():
            internals.context.context().get_compiler_ir(
                device_name="/job:localhost/replica:0/task:0/device:CPU:0",
                platform_name=None,
                function_name=function.name,
                flat_args=specs,
                captured_inputs=[*handles, *function.captured_inputs],
                stage="hlo_serialized",
            )
    except (ValueError, tf.errors.OpError) as error:
        log.logger.debug(f"XLA refuses a part of the step: {error}")
        return False
    return True


def with_regions(
    step: StepAnalysis, regions: Sequence[Region], arguments: Sequence[Tensor]
) -> Nest:
    """What the step returns for its flattened `arguments`."""
    function, graph = step.function, step.function.graph
    given = dict(zip((t.name for t in graph.inputs), [*arguments, *function.captured_inputs]))
    for name, value in given.items():
        given[name] = tf.compat.v1.get_default_graph().capture(value)
    for op in step.constants:
        if op.type in cpu_policy.SHAPES:
            given.update(zip((tensor.name for tensor in op.outputs), _known_shapes(op)))
    replay = Replay(given, draws.faster)
    for region in regions:
        inside = set(region.ops)
        before = {other: None for op in region.ops for other in step.needs[op] - inside}
        with tf.control_dependencies(replay.ops(sorted(before, key=internals.graphs.position))):
            assert region.function is not None
            values = region.function(*replay(region.inputs))
            call = _last_call()
        if any(map(replay.has_built, region.ops)):
            raise RuntimeError("A compiled part of the step needs its own result. Use jit=False.")
        replay.stand_in(region.ops, call, dict(zip((t.name for t in region.outputs), values)))
        for op in region.checked:
            bad, label = bad_label(op, *replay([op.inputs[1]]))
            tf.raw_ops.Assert(condition=~bad, data=[label_error(op), label], name=op.name)
    with tf.control_dependencies(replay.ops(graph.control_outputs)):
        return structured(function, [tf.identity(value) for value in replay(graph.outputs)])


def whole(step: StepAnalysis, arguments: Sequence[Tensor]) -> tuple[Nest, dict[str, Tensor]]:
    """Inside an XLA function: what the step returns, and all of its tensors by name."""
    graph = step.function.graph
    built = copy_for_xla(
        step, list(step.needs), dict(zip((t.name for t in graph.inputs), arguments))
    )
    return structured(step.function, [built[tensor.name] for tensor in graph.outputs]), built


def bad_label(op: Op, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Whether a label is out of range, and which. TensorFlow's kernel raises for it; XLA's does not."""
    low, high = (tf.cast(end(labels), tf.int64) for end in (tf.reduce_min, tf.reduce_max))
    return (low < 0) | (high >= op.inputs[0].shape.as_list()[-1]), tf.where(low < 0, low, high)


def label_error(op: Op) -> str:
    return f"Received a label value outside the valid range of [0, {op.inputs[0].shape[-1]}):"


def copy_for_xla(
    step: StepAnalysis, ops: Sequence[Op], given: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Copy `ops` with the constants that they use. A tf.function keeps their writes in order."""
    function = step.function

    class Built(dict[str, Tensor]):
        """Builds a constant when it is first asked for."""

        def __missing__(self, name: str) -> Tensor:
            tensor = function.graph.get_tensor_by_name(name)
            if name in step.captured:
                self[name] = tf.compat.v1.get_default_graph().capture(step.captured[name])
            else:
                for op in cpu_policy.after_its_constants(tensor.op, step.constants, done):
                    build(op)
            return self[name]

    def build(op: Op) -> None:
        if op.type in cpu_policy.SHAPES:
            outputs = _known_shapes(op)
        else:
            outputs = arithmetic.copy(op, [built[t.name] for t in op.inputs], step.constants)
        built.update(zip((tensor.name for tensor in op.outputs), outputs))
        done.add(op)

    built = Built(given)
    done: set[Op] = set()
    for op in ops:
        build(op)
    return built


def _known_shapes(op: Op) -> Sequence[Tensor]:
    read = {"Size": tf.TensorShape.num_elements, "Rank": len}.get(op.type, tf.TensorShape.as_list)
    return [tf.constant(read(t.shape), out.dtype) for t, out in zip(op.inputs, op.outputs)]


def _last_call() -> Op:
    """A function that only writes returns no tensor to wait for."""
    ops = tf.compat.v1.get_default_graph().get_operations()
    return next(op for op in reversed(ops) if op.type.endswith("PartitionedCall"))


def structured(function: ConcreteFunction, values: Sequence[Tensor]) -> Nest:
    """The function's flat results, in the form that it returns them."""
    form, given = function.graph.structured_outputs, iter(values)
    if type(form) is list and len(form) == len(values) and all(map(tf.is_symbolic_tensor, form)):
        return list(values)
    leaves = tf.nest.flatten(form, expand_composites=True)
    filled = [None if leaf is None else next(given) for leaf in leaves]
    return tf.nest.pack_sequence_as(form, filled, expand_composites=True)
