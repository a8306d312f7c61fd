"""Gradients, sums over replicas, schedules and the optimizers that have a Keras class."""

from __future__ import annotations

import math
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.checkpoints.counters import is_beta_power
from tpu_compat.graph import gradients, walk
from tpu_compat.optimizers import table as optimizers
from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.types import PER_WEIGHT
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import (
    Declined,
    Done,
    OtherKind,
    Statement,
    call_rule,
    op_rule,
    watch,
)
from tpu_compat.porting.tracing.functions import COND, GRADIENTS
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Gradient, Op, Tf1Optimizer

_SHARDED, _SHARDED_APPLY = "tpu_optimizer.compute_gradients", "tpu_optimizer.apply_gradients"
DENSIFYING = "indexed_slices._indexed_slices_to_tensor"
watch(_SHARDED, _SHARDED_APPLY)


@call_rule(GRADIENTS)
def _gradients(lift: Lifter, call: Call) -> Done:
    objectives = [lift.value(each) for each in call.arguments["objectives"]]
    variables = [each.op.name for each in call.arguments["variables"]]
    pairs = [(name, g) for name, g in zip(variables, call.result) if g is not None]
    used = {name: g for name, g in pairs if any(map(lift.is_needed, gradients.parts(g)))}
    sharded = next((each for each in call.chain() if each.name == _SHARDED), None)
    reduction = sharded and internals.optimizers.tf1_argument(
        sharded.arguments["self"], "reduction"
    )
    objective = objectives[0] if len(objectives) == 1 else ir.listed(objectives)
    of_share = ir.Const(True) if reduction == tf.losses.Reduction.MEAN else None
    taken = ir.invoke(
        ir.Primitive.GRADIENT, objective, ir.listed(map(ir.Var, used)), of_share=of_share
    )
    node = lift.add(taken, "gradients", call.first)
    node.type, node.is_pinned = PER_WEIGHT, True
    for name, gradient in used.items():
        ref = ir.Ref(node, (ir.WeightIndex(name),))
        if isinstance(gradient, tf.IndexedSlices) and (sparse := _rows_of(lift, name)):
            ref = ir.Ref(lift.add(ir.invoke(sparse, ref), "gradient", call.end))
        lift.bind(gradient, ref)
    lift.stand_for(node, call)
    return Done()


def _rows_of(lift: Lifter, name: str) -> ir.Primitive | None:
    """Which rows a sparse gradient lists decides which an optimizer moves, and TF2 lists others."""
    for op in sorted(lift.needed, key=lift.time_of):
        if not any(lift.variable_name(tensor) == name for tensor in op.inputs):
            continue
        if op.type.endswith("While"):
            what = f"a loop gathers from {name}, and a row whose gradient is exactly 0 counts as unused"
            lift.shared.leave(lift.trace.place_of(op), what)
            return ir.Primitive.USED_ROWS
        call = lift.trace.call_around(op, COND)
        branches = [call.arguments[at].graph.get_operations() for at in (0, 1)] if call else [[]]
        if all(
            any(o.type == "ResourceGather" and lift.variable_name(o.inputs[0]) == name for o in ops)
            for ops in branches
        ):
            return ir.Primitive.ALL_ROWS
    return None


@call_rule(DENSIFYING)
def _densified(lift: Lifter, call: Call) -> Statement:
    dense = ir.invoke(ir.Primitive.DENSIFY, lift.argument(call.arguments["value"]))
    return Statement(dense, hint="gradient")


@op_rule("CrossReplicaSum")
def _summed(lift: Lifter, op: Op) -> Statement:
    groups = lift.static(op.inputs[1])
    if groups is None or len(groups) != 1:
        raise Declined("it sums over groups of replicas")
    kind = ir.Primitive.REPLICA_SUM if lift.is_backward(op) else ir.Primitive.ALL_REDUCE
    return Statement(ir.invoke(kind, lift.value(op.inputs[0])), hint="total")


@call_rule("clip_ops.clip_by_global_norm")
def _clipped(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    items = ir.listed(lift.argument(each) for each in call.final["t_list"])
    norm = None if given["use_norm"] is None else lift.argument(given["use_norm"])
    clipped = ir.invoke(
        ir.Name("tf.clip_by_global_norm", ir.ListUse.PARALLEL),
        items,
        lift.argument(given["clip_norm"], "clip_norm"),
        use_norm=norm,
    )
    return Statement(clipped, hint="gradients")


@call_rule("clip_ops.global_norm")
def _norm(lift: Lifter, call: Call) -> Statement:
    items = ir.listed(lift.argument(each) for each in call.final["t_list"] if each is not None)
    return Statement(
        ir.invoke(ir.Name("tf.linalg.global_norm", ir.ListUse.UNORDERED), items), hint="norm"
    )


@call_rule("learning_rate_schedule.__call__")
def _piecewise(lift: Lifter, call: Call) -> Statement:
    schedule = call.arguments["self"]
    if type(schedule).__name__ != "PiecewiseConstantDecay" or call.result.dtype != tf.float32:
        raise OtherKind("it is no PiecewiseConstantDecay in float32")
    given = [
        ir.listed(
            lift.plain(e, "rate") if tf.is_tensor(e) else lift.argument(e, "rate") for e in each
        )
        for each in (schedule.boundaries, schedule.values)
    ]
    step = lift.argument(call.arguments["step"])
    return Statement(ir.invoke("piecewise_constant", step, *given), hint="rate")


@call_rule("optimizer.apply_gradients")
def _optimizer(lift: Lifter, call: Call) -> Statement:
    old, step = call.arguments["self"], call.arguments["global_step"]
    pairs = [(g, v) for g, v in call.final["grads_and_vars"] if g is not None]
    ops, shared, row = lift.ops_of(call), lift.shared, _row_of(lift, old)
    if not lift.portable or lift.outer:
        raise Declined("it runs in a cond or a loop, or this is the plain version")
    if any(v.constraint or v.dtype != tf.float32 or not v.trainable for _, v in pairs):
        raise Declined("one of its weights has a constraint, or is no trainable float32")
    held = {}
    for _, variable in pairs:
        slots = [old.get_slot(variable, name) for name in old.get_slot_names()]
        made = sorted((each.op for each in slots if each is not None), key=lift.time_of)
        held.update({op.name: slot.keras[-1] for op, slot in zip(made, row.slots)})
    weights = [variable.op.name for _, variable in pairs]
    written = {name for op in ops for each in walk.written_by([op]) if (name := each.name)}
    powers = sorted(filter(is_beta_power, written))
    options = {ours: _setting(lift, old, theirs, ours) for ours, theirs in row.arguments.items()}
    if len(set(weights)) < len(weights) or not written >= set(weights):
        raise Declined("it updates a weight twice, or the train_op runs only a part of it")
    if powers and not _counts_global_steps(lift, powers, options):
        raise Declined("Adam's own count of steps is not the global step")
    if shared.holders.keys() & held or _is_used_elsewhere(lift, {*held, *powers}, ops):
        raise Declined("its slots are also used elsewhere")
    rate = internals.optimizers.tf1_learning_rate(old)
    if callable(rate) or (tf.is_tensor(rate) and (rate.dtype, rate.shape.rank) != (tf.float32, 0)):
        raise Declined("its learning rate is no float32 scalar")
    held |= dict.fromkeys(powers, "")
    member = ir.Member(ir.Kind.OPTIMIZER, row.in_port, [], {**options}, held, "optimizer")
    # Keras's own Adam treats a sparse gradient otherwise, so it is handed dense ones.
    applied = ir.invoke(
        ir.Primitive.APPLY,
        ir.listed(_unsummed(lift, gradient, dense=bool(powers)) for gradient, _ in pairs),
        ir.listed(map(ir.Var, weights)),
        optimizer=ir.MemberRef(member),
        is_share=ir.Const(any(_is_summed(gradient) for gradient, _ in pairs)),
        rate=lift.argument(rate, "learning_rate"),
        step=None if step is None else lift.variable(step.op.name),
    )
    return Statement(
        applied,
        None,
        writes=written,
        on_accept=lambda: shared.hold(tuple(weights), member),
        checks_inputs=False,
    )


def _row_of(lift: Lifter, optimizer: Tf1Optimizer) -> optimizers.Row:
    for row in (each for each in optimizers.rows_for_tf1(optimizer) if each.in_port):
        if all(_setting(lift, optimizer, name, name).value == v for name, v in row.when.items()):
            return row
    raise Declined(f"ports have no Keras class for {type(optimizer).__name__}")


def _setting(lift: Lifter, optimizer: object, theirs: str, ours: str) -> ir.Lit:
    value = internals.optimizers.tf1_argument(optimizer, theirs)
    fixed = lift.static(value) if tf.is_tensor(value) else value
    if fixed is None or callable(fixed):
        raise Declined(f"its {theirs} is computed")
    return (
        ir.Lit(fixed, default=False)
        if type(fixed) is bool
        else constants.number(fixed, lift.place, ours)
    )


def _counts_global_steps(lift: Lifter, powers: list[str], options: dict[str, ir.Lit]) -> bool:
    """Keras's Adam has a count where TF1's has powers, and the port keeps it at the global step."""
    stored = lift.shared.counters
    counted = any(each.name == "global_step" for each in walk.written_by(lift.needed))
    betas: list[Any] = [options[name].value for name in ("beta_1", "beta_2")]
    expected = [beta ** (stored.get("global_step", 0) + 1) for beta in betas]
    return counted and all(
        math.isclose(stored.get(name, beta), value, rel_tol=0.01, abs_tol=1e-6)
        for name, beta, value in zip(powers, betas, expected)
    )


def _is_used_elsewhere(lift: Lifter, names: set[str], own: list[Op]) -> bool:
    others = lift.needed - set(own)
    return any(lift.variable_name(tensor) in names for op in others for tensor in op.inputs)


def _is_summed(gradient: Gradient) -> bool:
    return isinstance(gradient, tf.Tensor) and gradient.op.type == "CrossReplicaSum"


def _unsummed(lift: Lifter, gradient: Gradient, dense: bool) -> ir.Expr:
    """A Keras optimizer sums over the replicas by itself."""
    given = lift.argument(gradient.op.inputs[0] if _is_summed(gradient) else gradient)
    if not (dense and isinstance(gradient, tf.IndexedSlices)):
        return given
    node = lift.add(
        ir.invoke(ir.Primitive.DENSIFY, given), "gradient", lift.time_of(gradient.op) + 0.5
    )
    return ir.Ref(node)
