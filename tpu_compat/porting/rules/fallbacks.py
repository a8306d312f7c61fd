"""What has no rule of its own: a public function as it was called, and at the bottom a raw op."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import tensorflow.compat.v2 as tf

from tpu_compat import internals
from tpu_compat.graph import random_ops, walk
from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.shared import refusal
from tpu_compat.porting.lifting import table
from tpu_compat.porting.lifting.calls import arguments_of
from tpu_compat.porting.lifting.lifter import OVERRIDDEN, Lifter
from tpu_compat.porting.lifting.table import Declined, OtherKind, Statement, call_rule, op_rule
from tpu_compat.porting.rules.training import DENSIFYING
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Op

# Their ops say it better, or they only order other ops.
_OPENED = {
    f"tf.{name}"
    for name in "cond case constant convert_to_tensor gradients group identity identity_n no_op "
    "switch_case tuple while_loop zeros ones cast add_n nn.embedding_lookup".split()
}
# Ops that a function of TensorFlow 2 builds just so. `a=b` gives it the op's attribute or input b.
_FUNCTIONS = {
    "Cumprod": "math.cumprod exclusive reverse",
    "Cumsum": "cumsum exclusive reverse",
    "DecodeAndCropJpeg": "io.decode_and_crop_jpeg channels ratio fancy_upscaling dct_method",
    "GatherNd": "gather_nd",
    "Multinomial": "random.categorical dtype=output_dtype",
    "PadV2": "pad constant_values=2",
    "Rank": "rank",
    "ReverseSequence": "reverse_sequence seq_axis=seq_dim batch_axis=batch_dim",
    "ReverseV2": "reverse",
    "SampleDistortedBoundingBoxV2": "image.sample_distorted_bounding_box min_object_covered=2 "
    "aspect_ratio_range area_range max_attempts use_image_if_no_bounding_boxes",
    "Size": "size out_type",
    "Slice": "slice",
    "SplitV": "split axis=2 num=num_split",
    "StringLength": "strings.length unit",
    "TopKV2": "math.top_k sorted",
    "Where": "where",
}
_FOR_THE_HOST = ("Sparse", "Where", "Unique", "Ragged", "PyFunc", "EagerPyFunc", "Dense", "If")
_NEW_AXIS = ir.Const(...), ir.Const(None)
_PLUMBING = ("Const", "Identity", "ReadVariableOp", "VarHandleOp", "NoOp", "Pack")


@call_rule(table.ANY)
def _public(lift: Lifter, call: Call) -> Statement:
    if call.public is None or call.public.name in _OPENED or call.public.name.startswith("tf.data"):
        raise OtherKind("it is no public function of TensorFlow 2 that is worth keeping")
    ops = [op for op in lift.ops_of(call) if op in lift.needed]
    work = [
        op for op in ops if op.type not in _PLUMBING and not lift.trace.call_around(op, DENSIFYING)
    ]
    overrides = any(OVERRIDDEN in op.node_def.attr for op in ops if op.type != "IdentityN")
    if overrides or walk.written_by(ops):
        raise Declined(f"{call.public.name} writes a variable, or has another gradient here")
    most = 6 if lift.portable and "norm" not in call.public.name else 2
    if len(work) <= most and all(map(lift.has_rule, work)):
        raise OtherKind("its few ops say it better")
    args, keywords = arguments_of(lift, call)
    draws = any(random_ops.holds_stream(op) for op in work)
    prints = any(op.type.startswith("Print") for op in work)
    kept = ir.invoke(call.public.name, *args, **keywords)
    if not draws and _is_better_opened_for_jax(lift, kept, work):
        raise OtherKind("JAX has no such function, and may have its ops")
    return Statement(kept, is_pinned=draws or prints, is_effect=prints)


def _is_better_opened_for_jax(lift: Lifter, call: ir.Invoke, work: list[Op]) -> bool:
    """Work on strings and on sparse tensors stays on TensorFlow, and so stays whole."""
    runs_on_jax = lift.shared.runs_on_jax
    if not runs_on_jax or runs_on_jax(call) or len(work) < 2:
        return False
    return not any(op.type.startswith(_FOR_THE_HOST) or _has_strings(op) for op in work)


def _has_strings(op: Op) -> bool:
    return op.type != "Assert" and any(
        each.dtype == tf.string for each in (*op.inputs, *op.outputs)
    )


@op_rule(*_FUNCTIONS)
def _function(lift: Lifter, op: Op) -> Statement:
    name, *attributes = _FUNCTIONS[op.type].split()
    keywords = {}
    for word, _, attribute in (each.partition("=") for each in attributes):
        if attribute.isdigit():
            keywords[word] = lift.natural(op.inputs[int(attribute)])
        else:
            keywords[word] = _attribute(lift, op.get_attr(attribute or word), word)
    count = len(op.inputs) - sum(each[-1].isdigit() for each in attributes)
    called = ir.invoke(f"tf.{name}", *map(lift.natural, op.inputs[:count]), **keywords)
    return Statement(called, is_pinned=random_ops.holds_stream(op))


@op_rule("Bucketize")
def _bucket(lift: Lifter, op: Op) -> ir.Expr:
    if op.inputs[0].dtype != tf.float32:
        raise Declined("its values are not float32")
    limits = lift.argument(
        [*map(constants.python_value, np.array(op.get_attr("boundaries"), np.float32))]
    )
    above = ir.operation(">=", ir.Index((lift.value(op.inputs[0]), *_NEW_AXIS)), limits)
    return ir.invoke("tf.math.count_nonzero", above, ir.Const(-1), dtype=ir.Name("tf.int32"))


@op_rule("CheckNumerics")
def _checked(lift: Lifter, op: Op) -> ir.Expr:
    return ir.invoke(
        "tf.debugging.check_numerics", lift.value(op.inputs[0]), ir.Lit(op.get_attr("message"))
    )


@op_rule(table.ANY)
def _raw(lift: Lifter, op: Op) -> Statement:
    if op.type == "Placeholder":
        advice = "Compute it in the graph, or from the global step."
        raise refusal(
            lift.place, f"the placeholder {op.name} is fed from outside the model_fn", advice
        )
    if OVERRIDDEN in op.node_def.attr:
        advice = "Write it with tf.custom_gradient."
        raise refusal(lift.place, f"{op.name} has its gradient from gradient_override_map", advice)
    handles = [tensor for tensor in op.inputs if tensor.dtype == tf.resource]
    is_foreign = any(lift.variable_name(each) is None for each in handles)
    function = getattr(tf.raw_ops, op.type, None)
    if not function or is_foreign or walk.called_functions(op.node_def) or _is_unwritable(op):
        raise Declined("tf.raw_ops cannot run it outside its TF1 graph")
    names = [name for name in inspect.signature(function).parameters if name != "name"]
    given: dict[str, ir.Expr] = {}
    inputs = list(op.inputs)
    for name, argument in zip(names, op.op_def.input_arg):
        count = _count(op, argument)
        taken = [lift.value(inputs.pop(0)) for _ in range(1 if count is None else count)]
        given[name] = taken[0] if count is None else ir.listed(taken)
    defaults = {
        each.name: each.default_value for each in op.op_def.attr if each.HasField("default_value")
    }
    for name in names[len(op.op_def.input_arg) :]:
        attribute = name if name in op.node_def.attr else name.rstrip("_")
        if attribute not in ("seed", "seed2") and op.node_def.attr[attribute] != defaults.get(
            attribute
        ):
            given[name] = _attribute(lift, op.get_attr(attribute), name)
    outputs, left = [], list(op.outputs)
    for argument in op.op_def.output_arg:
        count = _count(op, argument)
        outputs.append(left.pop(0) if count is None else [left.pop(0) for _ in range(count)])
    writes = list(filter(None, map(walk.variable_name, walk.written_by([op]))))
    return Statement(
        ir.invoke(f"tf.raw_ops.{op.type}", **given),
        outputs[0] if len(outputs) == 1 else outputs,
        writes=writes,
        is_pinned=internals.graphs.is_stateful(op),
        is_effect=op.type.startswith("Print"),
        on_accept=lambda: lift.explain_raw(op),
        comment=f"TensorFlow 2 has no function for this op, from {lift.place.file or 'the original'}.",
    )


def _is_unwritable(op: Op) -> bool:
    """TF1's own control flow, state other than variables, and Python that only this process has."""
    flow = op.type in ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")
    own_state = any(each.dtype == tf.resource for each in op.outputs)
    on_tpu = op.type.startswith(
        ("AllToAll", "Infeed", "Outfeed", "TPU", "CrossReplica", "Collective")
    )
    return flow or own_state or on_tpu or "PyFunc" in op.type or "Dataset" in op.type


def _count(op: Op, argument: Any) -> int | None:
    if argument.number_attr:
        return op.get_attr(argument.number_attr)
    return len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else None


def _attribute(lift: Lifter, value: Any, name: str) -> ir.Expr:
    if isinstance(value, float):  # as the author wrote it, since the op keeps a float32
        return constants.number(np.float32(value), lift.place, "axis")
    if isinstance(value, list):
        return ir.listed(_attribute(lift, each, name) for each in value)
    if type(value).__name__ == "TensorShapeProto":
        return lift.argument(tf.TensorShape(value))
    if type(value).__name__ == "TensorProto":
        raise Declined("one of its attributes is a tensor")
    return lift.argument(value, "axis")
