"""Conds, loops, TensorArrays, functions and custom gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow.compat.v2 as tf

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.shared import refusal
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import Declined, OtherKind, Statement, call_rule, op_rule
from tpu_compat.porting.lifting.values import is_size, steps_into
from tpu_compat.porting.tracing.functions import CASE, COND, CUSTOM_GRADIENT, LOOP
from tpu_compat.porting.tracing.records import Body, Call
from tpu_compat.types import Nest, Op

_METHODS = ("write", "read", "stack", "unstack", "gather", "scatter", "size", "concat")


def function(
    lift: Lifter,
    body: Body,
    params: Sequence[Nest],
    results: Sequence[Nest],
    pack: Callable[[list[ir.Expr]], ir.Expr | None] = ir.one_or_tuple,
) -> ir.Func:
    """`results` are the parts of what it returned that are wanted. The rest still has its effects."""
    inner, nodes = lift.inside(body, params)
    leaves = tf.nest.flatten(body.result)
    everything = [leaf for leaf in leaves if isinstance(leaf, tf.Operation)]
    everything += [leaf.op for leaf in leaves if isinstance(leaf, tf.Variable)]  # assignments
    waited = [t.op for t in inner.tensors_in(body.result) if t.graph is body.graph]
    inner.lift([*inner.tensors_in(list(results)), *everything, *waited])
    written = [as_result(inner, each) for each in results]
    result = pack(written)
    return ir.Func(inner.finish(result or ir.tupled(()), nodes), body.name)


def as_result(lift: Lifter, value: Nest) -> ir.Expr:
    if isinstance(value, tf.Variable):
        return ir.invoke("tf.identity", lift.argument(value))
    if isinstance(value, tf.Tensor):
        return lift.natural(value) if value.shape.rank == 0 else lift.value(value)
    return lift.argument(value)


def _named(body: ir.Func, name: str) -> ir.Func:
    return ir.Func(body.block, body.name or name)


def _branches(lift: Lifter, call: Call, count: int) -> tuple[list[ir.Func], Nest]:
    """Each returns just those results that something needs."""
    bodies, outputs = [call.arguments[at] for at in range(count)], tf.nest.flatten(call.result)
    returned = [tf.nest.flatten(body.result) for body in bodies]
    kept = [
        at
        for at, output in enumerate(outputs)
        if any(map(lift.is_needed, lift.tensors_in(output)))
        and not any(isinstance(each[at], tf.Operation) for each in returned)
    ]
    written = [
        function(lift, b, (), [each[at] for at in kept]) for b, each in zip(bodies, returned)
    ]
    return written, outputs[kept[0]] if len(kept) == 1 else [outputs[at] for at in kept]


@call_rule(COND)
def _cond(lift: Lifter, call: Call) -> Statement:
    (yes, no), outputs = _branches(lift, call, 2)
    test = call.arguments["pred"]
    test = lift.value(test) if isinstance(test, tf.Tensor) else lift.argument(test)
    is_on_size = isinstance(test, ir.Ref) and any(map(is_size, ir.arguments(test.node.code)))
    chosen = ir.invoke(
        "cond_on_size" if is_on_size else "tf.cond",
        test,
        _named(yes, "if_true"),
        _named(no, "if_false"),
    )
    return Statement(chosen, outputs, hint="chosen", checks_inputs=False)


@call_rule(CASE)
def _case(lift: Lifter, call: Call) -> Statement:
    branches, outputs = _branches(lift, call, call.arguments["count"])
    named = ir.listed(_named(each, "branch") for each in branches)
    chosen = ir.invoke("tf.switch_case", lift.argument(call.arguments["index"]), named)
    return Statement(chosen, outputs, hint="chosen", checks_inputs=False)


@call_rule(LOOP)
def _loop(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    test, body = given["cond"], given["body"]
    keeps_going = function(lift, test, tf.nest.flatten(test.arguments), [test.result])
    steps = function(
        lift, body, tf.nest.flatten(body.arguments), tf.nest.flatten(body.result), ir.tupled
    )
    start = [as_result(lift, each) for each in tf.nest.flatten(given["loop_vars"])]
    options = {}
    if given.get("maximum_iterations") is not None:
        options["maximum_iterations"] = lift.argument(
            given["maximum_iterations"], "maximum_iterations"
        )
    if given.get("shape_invariants") is not None:
        options["shape_invariants"] = ir.tupled(
            map(lift.argument, tf.nest.flatten(given["shape_invariants"]))
        )
    if given.get("back_prop") is False:
        options["back_prop"] = ir.Lit(False)
    looped = ir.invoke(
        "tf.while_loop",
        _named(keeps_going, "goes_on"),
        _named(steps, "body"),
        ir.tupled(start),
        **options,
    )
    return Statement(looped, tuple(tf.nest.flatten(call.result)), hint="final", checks_inputs=False)


@call_rule("tensor_array_ops.__init__")
def _tensor_array(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    if not isinstance(given["self"], tf.TensorArray) or given["flow"] is not None:
        raise OtherKind("it makes no new TensorArray")
    names = ("size", "dynamic_size", "element_shape")
    options = {name: lift.argument(given[name], name) for name in names if given[name] is not None}
    options["infer_shape"] = ir.Lit(bool(given["infer_shape"]), default=True)
    made = ir.invoke(
        "tf.TensorArray", lift.argument(given["dtype"]), clear_after_read=ir.Lit(False), **options
    )
    return Statement(made, given["self"], hint="array")


@call_rule(*(f"tensor_array_ops.{name}" for name in _METHODS))
def _array_method(lift: Lifter, call: Call) -> Statement:
    array, *rest = (value for name, value in call.arguments.items() if name != "name")
    if not isinstance(array, tf.TensorArray):
        raise OtherKind("it is no TensorArray's")
    name, owner = call.name.partition(".")[2], lift.argument(array)
    is_array = steps_into(call.result) is not None
    return Statement(
        ir.method(owner, name, *(as_result(lift, e) for e in rest)),
        hint="array" if is_array else "",
    )


@op_rule("PartitionedCall", "StatefulPartitionedCall")
def _called(lift: Lifter, op: Op) -> Statement:
    if any(tensor.dtype == tf.resource for tensor in op.inputs):
        raise Declined("the function uses a variable or a table")
    graph = internals.graphs.graph_of_function(op.graph, walk.called_functions(op.node_def)[0])
    wanted = [at for at, output in enumerate(op.outputs) if lift.is_needed(output)]
    results = [graph.outputs[at] for at in wanted]
    body = function(
        lift,
        Body(graph, tuple(graph.inputs), results, "function"),
        graph.inputs,
        results,
        ir.tupled,
    )
    return Statement(
        ir.invoke(body, *map(lift.value, op.inputs)), tuple(op.outputs[at] for at in wanted)
    )


@call_rule(CUSTOM_GRADIENT)
def _custom_gradient(lift: Lifter, call: Call) -> Statement:
    forward, backward = call.arguments["forward"], call.arguments.get("backward")
    if backward is None or any(
        lift.variable_read(t) for op in lift.ops_of(call) for t in op.outputs
    ):
        raise refusal(call.place, "a tf.custom_gradient function reads variables of its own")
    given, results = tf.nest.flatten(forward.arguments), tf.nest.flatten(forward.result)
    outer, params = lift.inside(forward, given)
    inner, upstream = outer.inside(backward, backward.arguments)
    gradients = tf.nest.flatten(backward.result)
    # The backward function may use what the forward one computed on the side.
    kept = [t for op in lift.trace.ops[backward.first : backward.end] for t in op.inputs]
    outer.lift([*results, *kept])
    inner.lift(inner.tensors_in(gradients))
    back = inner.finish(ir.one_or_tuple([as_result(inner, each) for each in gradients]), upstream)
    defined = outer.add(ir.Func(back, "gradient"), "gradient", backward.end)
    value = ir.one_or_tuple([outer.value(each) for each in results]) or ir.tupled(())
    block = outer.finish(ir.tupled([value, ir.Ref(defined)]), params)
    wrapped = ir.Func(block, forward.name or "with_gradient", "tf.custom_gradient")
    outputs = tf.nest.flatten(call.result)
    called = ir.invoke(wrapped, *map(lift.value, given))
    return Statement(
        called, outputs[0] if len(outputs) == 1 else outputs, hint="x", checks_inputs=False
    )
