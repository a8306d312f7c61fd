"""The optimizers that have a Keras class."""

from __future__ import annotations

import dataclasses
import inspect
import math
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.checkpoints.counters import is_beta_power
from tpu_compat.graph import walk
from tpu_compat.optimizers import table as optimizers
from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import (
    Declined,
    Statement,
    call_rule,
    watch,
)
from tpu_compat.porting.runtime import optimizers as runtime_optimizers
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Gradient, Op, Tf1Optimizer

_DECAYING = "DecoupledWeightDecayExtension"
_DENSE_DECAY = "weight_decay_optimizers._decay_weights_op"
_ROW_DECAY = "weight_decay_optimizers._decay_weights_sparse_op"
_WITH_ROW_DECAY = {"keras.optimizers.Adam": "AdamW", "Momentum": "MomentumW"}
watch(_DENSE_DECAY, _ROW_DECAY)


@call_rule("optimizer.apply_gradients")
def _optimizer(lift: Lifter, call: Call) -> Statement:
    old, step = call.arguments["self"], call.arguments["global_step"]
    pairs = [(g, v) for g, v in call.final["grads_and_vars"] if g is not None]
    shared, row = lift.shared, _row_of(lift, old)
    # A dense weight's decay needs no batch, so it may come before the forward pass.
    ops = [op for op in lift.ops_of(call) if not lift.trace.call_around(op, _DENSE_DECAY)]
    decays = dict.fromkeys(filter(None, (lift.trace.call_around(op, _ROW_DECAY) for op in ops)))
    decayed = [each.name for decay in decays for each in walk.written_by(lift.ops_of(decay))]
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
    powers = sorted(filter(is_beta_power, written), key=lambda name: "beta2" in name)
    options = {ours: _setting(lift, old, theirs, ours) for ours, theirs in row.arguments.items()}
    name = _WITH_ROW_DECAY.get(row.in_port) if decayed else row.in_port
    if name == "keras.optimizers.Adam" and not _counts_global_steps(lift, powers, options):
        name = "CountingAdam"
    if name is None:
        raise Declined(f"ports have no class for {row.keras_class} with a decay of rows")
    is_stock = name.startswith("keras.")
    if len(set(weights)) < len(weights) or not written >= set(weights):
        raise Declined("it updates a weight twice, or the train_op runs only a part of it")
    key = *weights, *held, name  # another run may have met this optimizer already
    holders = {shared.holders[name] for name in (*held, *powers) if name in shared.holders}
    if holders - {shared.members.get(key)} or _is_used_elsewhere(lift, {*held, *powers}, ops):
        raise Declined("its slots are also used elsewhere")
    rate = internals.optimizers.tf1_learning_rate(old)
    if callable(rate) or (tf.is_tensor(rate) and (rate.dtype, rate.shape.rank) != (tf.float32, 0)):
        raise Declined("its learning rate is no float32 scalar")
    held |= {each: "" if is_stock else f"beta{at}_power" for at, each in enumerate(powers, 1)}
    shown = options if is_stock else _with_defaults(options, name)
    member = ir.Member(ir.Kind.OPTIMIZER, name, [], {**shown}, held, "optimizer")
    member = shared.members.get(key, member)
    # Keras's own Adam treats a sparse gradient otherwise, so it is handed dense ones.
    applied = ir.invoke(
        ir.Primitive.APPLY,
        ir.listed(
            _unsummed(lift, gradient, dense=is_stock and bool(powers)) for gradient, _ in pairs
        ),
        ir.listed(map(ir.Var, weights)),
        optimizer=ir.MemberRef(member),
        is_share=ir.Const(any(_is_summed(gradient) for gradient, _ in pairs)),
        rate=lift.argument(rate, "learning_rate"),
        step=None if step is None else lift.variable(step.op.name),
        decay=_decay(lift, old) if decayed else None,
        decayed=ir.listed(map(ir.Var, decayed)) if decayed else None,
    )
    return Statement(
        applied,
        None,
        ops,
        writes=written,
        on_accept=lambda: shared.hold(key, member),
        checks_inputs=False,
    )


def _with_defaults(options: dict[str, ir.Lit], name: str) -> dict[str, ir.Lit]:
    """Those that have their class's default are not printed."""
    known = inspect.signature(getattr(runtime_optimizers, name).__init__).parameters
    return {k: dataclasses.replace(v, default=known[k].default) for k, v in options.items()}


def _decay(lift: Lifter, optimizer: Tf1Optimizer) -> ir.Expr:
    return lift.argument(
        internals.optimizers.tf1_argument(optimizer, "weight_decay"), "weight_decay"
    )


def _row_of(lift: Lifter, optimizer: Tf1Optimizer) -> optimizers.Row:
    kind = type(optimizer)
    if kind.__module__.startswith("tensorflow.") and kind.__bases__[0].__name__ == _DECAYING:
        kind = kind.__bases__[1]
    for row in (each for each in optimizers.rows_for_tf1(kind) if each.in_port):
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
    counted &= not lift.shared.runs_ops_again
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
