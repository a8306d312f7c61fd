"""Gradients, sums over replicas, schedules and the optimizers that have a Keras class."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.checkpoints.counters import is_beta_power
from tpu_compat.graph import gradients, walk
from tpu_compat.porting.code.expressions import (
    Expr,
    Lit,
    Member,
    Of,
    Part,
    Ref,
    Var,
    code,
    invoke,
    listed,
)
from tpu_compat.porting.lifting import constants
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import Declined, Statement, call_rule, op_rule, watch
from tpu_compat.porting.tracing.functions import COND, GRADIENTS
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Gradient, Op

# Tags of statements.
TAPE, TAPE_OF_SHARE, APPLY, DENSE, SUMMED = "tape", "tape of a share", "apply", "dense", "summed"
_SHARDED, _SHARDED_APPLY = "tpu_optimizer.compute_gradients", "tpu_optimizer.apply_gradients"
DENSIFYING = "indexed_slices._indexed_slices_to_tensor"
watch(_SHARDED, _SHARDED_APPLY)


class _Optimizer(NamedTuple):
    """How one of TF1's is written. A name without a dot is a class among the helpers."""

    callee: str
    arguments: dict[str, str]  # ours: TF1's
    slots: dict[str, str]  # TF1's: ours
    # Keras's own class treats a sparse gradient otherwise, so it is handed dense ones.
    is_dense: bool = False


_OPTIMIZERS = {
    tf.train.GradientDescentOptimizer: _Optimizer("keras.optimizers.SGD", {}, {}),
    tf.train.MomentumOptimizer: _Optimizer(
        "Momentum",
        {"momentum": "momentum", "nesterov": "use_nesterov"},
        {"momentum": "accumulator"},
    ),
    tf.train.AdamOptimizer: _Optimizer(
        "keras.optimizers.Adam",
        {"beta_1": "beta1", "beta_2": "beta2", "epsilon": "epsilon"},
        {"m": "momentum", "v": "velocity"},
        is_dense=True,
    ),
    tf.train.AdagradOptimizer: _Optimizer(
        "Adagrad",
        {"initial_accumulator_value": "initial_accumulator_value"},
        {"accumulator": "accumulator"},
    ),
    tf.train.RMSPropOptimizer: _Optimizer(
        "RMSProp",
        {name: name for name in ("decay", "momentum", "epsilon", "centered")},
        {"rms": "mean_square", "mg": "mean_gradient", "momentum": "last_change"},
    ),
}


@call_rule(GRADIENTS)
def _tape(lift: Lifter, call: Call) -> Statement:
    objectives = [lift.value(each) for each in call.arguments["objectives"]]
    variables = [each.op.name for each in call.arguments["variables"]]
    pairs = [(name, g) for name, g in zip(variables, call.result) if g is not None]
    used = {name: g for name, g in pairs if any(map(lift.is_needed, gradients.parts(g)))}
    sharded = next((each for each in call.chain() if each.name == _SHARDED), None)
    reduction = sharded and internals.optimizers.tf1_argument(
        sharded.arguments["self"], "reduction"
    )
    objective = objectives[0] if len(objectives) == 1 else listed(objectives)
    node = lift.add(
        invoke("tape.gradient", objective, listed(map(Var, used))), "gradients", call.first
    )
    node.tag, node.is_pinned = (
        TAPE_OF_SHARE if reduction == tf.losses.Reduction.MEAN else TAPE,
        True,
    )
    for name, gradient in used.items():
        ref = Ref(node, (Of(name),))
        if isinstance(gradient, tf.IndexedSlices) and (helper := _rows_of(lift, name)):
            ref = Ref(lift.add(invoke(helper, ref), "gradient", call.end))
        lift.bind(gradient, ref)
    lift.stand_for(node, call)
    return Statement(Ref(node), None, (), tag="done")


def _rows_of(lift: Lifter, name: str) -> str | None:
    """Which rows a sparse gradient lists decides which an optimizer moves, and TF2 lists others."""
    for op in sorted(lift.needed, key=lift.time_of):
        if not any(lift.variable_name(tensor) == name for tensor in op.inputs):
            continue
        if op.type.endswith("While"):
            what = f"a loop gathers from {name}, and a row whose gradient is exactly 0 counts as unused"
            lift.holdings.leave(lift.trace.place_of(op), what)
            return "rows_of_loop"
        call = lift.trace.call_around(op, COND)
        branches = [call.arguments[at].graph.get_operations() for at in (0, 1)] if call else [[]]
        if all(
            any(o.type == "ResourceGather" and lift.variable_name(o.inputs[0]) == name for o in ops)
            for ops in branches
        ):
            return "all_rows"
    return None


@call_rule(DENSIFYING)
def _densified(lift: Lifter, call: Call) -> Statement:
    dense = invoke("tf.convert_to_tensor", lift.argument(call.arguments["value"]))
    return Statement(dense, hint="gradient", tag=DENSE)


@op_rule("CrossReplicaSum")
def _summed(lift: Lifter, op: Op) -> Statement | None:
    groups = lift.static(op.inputs[1])
    if groups is None or len(groups) != 1:
        return None
    value = lift.value(op.inputs[0])
    if lift.is_backward(op):
        return Statement(invoke("sum_over_replicas", value), hint="total", tag=SUMMED)
    # Only this one can be differentiated.
    summed = code("tf.distribute.get_replica_context().all_reduce('SUM', {})", value)
    return Statement(summed, hint="total", tag=SUMMED)


@call_rule("clip_ops.clip_by_global_norm")
def _clipped(lift: Lifter, call: Call) -> Statement | None:
    given = call.arguments
    items = listed(lift.argument(each) for each in call.final["t_list"])
    norm = None if given["use_norm"] is None else lift.argument(given["use_norm"])
    clipped = invoke(
        "tf.clip_by_global_norm",
        items,
        lift.argument(given["clip_norm"], "clip_norm"),
        use_norm=norm,
    )
    return Statement(clipped, hint="gradients", tag="parallel")


@call_rule("clip_ops.global_norm")
def _norm(lift: Lifter, call: Call) -> Statement:
    items = listed(lift.argument(each) for each in call.final["t_list"] if each is not None)
    return Statement(invoke("tf.linalg.global_norm", items), hint="norm", tag="unordered")


@call_rule("learning_rate_schedule.__call__")
def _piecewise(lift: Lifter, call: Call) -> Statement | None:
    schedule = call.arguments["self"]
    if type(schedule).__name__ != "PiecewiseConstantDecay" or call.result.dtype != tf.float32:
        return None
    given = [
        listed(lift.plain(e, "rate") if tf.is_tensor(e) else lift.argument(e, "rate") for e in each)
        for each in (schedule.boundaries, schedule.values)
    ]
    step = lift.argument(call.arguments["step"])
    return Statement(invoke("piecewise_constant", step, *given), hint="rate")


@call_rule("optimizer.apply_gradients")
def _optimizer(lift: Lifter, call: Call) -> Statement | None:
    old, step = call.arguments["self"], call.arguments["global_step"]
    rule = _OPTIMIZERS.get(type(old))
    pairs = [(g, v) for g, v in call.final["grads_and_vars"] if g is not None]
    ops, holdings = lift.ops_of(call), lift.holdings
    if not rule or not lift.portable or lift.outer or any(v.constraint for _, v in pairs):
        return None
    if any(v.dtype != tf.float32 or not v.trainable for _, v in pairs):
        return None
    held = {
        slot.op.name: rule.slots[name]
        for _, variable in pairs
        for name in old.get_slot_names()
        if (slot := old.get_slot(variable, name)) is not None
    }
    weights = [variable.op.name for _, variable in pairs]
    written = {name for op in ops for each in walk.written_by([op]) if (name := each.name)}
    powers = sorted(filter(is_beta_power, written))
    options = {ours: _setting(lift, old, theirs, ours) for ours, theirs in rule.arguments.items()}
    if (
        len(set(weights)) < len(weights)
        or not written >= set(weights)
        or holdings.holders.keys() & held
    ):
        return None
    if powers and not _counts_global_steps(lift, powers, options):
        return None
    if _is_used_elsewhere(lift, {*held, *powers}, ops):
        return None
    rate = internals.optimizers.tf1_learning_rate(old)
    if callable(rate) or (
        tf.is_tensor(rate) and (rate.dtype != tf.float32 or rate.shape.rank != 0)
    ):
        return None
    member = Member(
        "optimizer", rule.callee, [], {**options}, held | dict.fromkeys(powers, ""), "optimizer"
    )
    given = listed(_unsummed(lift, gradient, rule.is_dense) for gradient, _ in pairs)
    applied = invoke(
        code("{}.apply", Part(member)),
        given,
        listed(map(Var, weights)),
        rate=lift.argument(rate, "learning_rate"),
        step=None if step is None else lift.variable(step.op.name),
    )
    is_sharded = any(_is_summed(gradient) for gradient, _ in pairs)
    return Statement(
        applied,
        None,
        writes=written,
        tag=APPLY,
        hint=SUMMED * is_sharded,
        on_accept=lambda: holdings.hold(tuple(weights), member),
        checks_inputs=False,
    )


def _setting(lift: Lifter, optimizer: object, theirs: str, ours: str) -> Lit:
    value = internals.optimizers.tf1_argument(optimizer, theirs)
    fixed = lift.static(value) if tf.is_tensor(value) else value
    if fixed is None or callable(fixed):
        raise Declined
    return (
        Lit(fixed, default=False)
        if type(fixed) is bool
        else constants.number(fixed, lift.place, ours)
    )


def _counts_global_steps(lift: Lifter, powers: list[str], options: dict[str, Lit]) -> bool:
    """Keras's Adam has a count where TF1's has powers, and the port keeps it at the global step."""
    stored = lift.holdings.counters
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


def _unsummed(lift: Lifter, gradient: Gradient, dense: bool) -> Expr:
    """A Keras optimizer sums over the replicas by itself."""
    given = lift.argument(gradient.op.inputs[0] if _is_summed(gradient) else gradient)
    if not (dense and isinstance(gradient, tf.IndexedSlices)):
        return given
    node = lift.add(
        invoke("tf.convert_to_tensor", given), "gradient", lift.time_of(gradient.op) + 0.5
    )
    node.tag = DENSE
    return Ref(node)
