"""Recognises BERT's AdamWeightDecay by what it computes, since each project has a copy of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import scopes
from tpu_compat.capture.model_fn import ModelFnCall
from tpu_compat.checkpoints.names import slot_owner
from tpu_compat.graph import gradients, walk
from tpu_compat.graph.replay import Replay
from tpu_compat.optimizers.tf1_optimizers import Application
from tpu_compat.types import Gradient, Op, Tensor

_RATE = 2.0**20  # so large that a change is not lost in the weight's last bits
# The gradient, the weight and its two slots. Each of the first four columns isolates one setting.
_TRIALS = np.array(
    [
        [0, 0, 0, 0, 0.3, -2e-4, 7.0],
        [0, 0, 1, 0, -0.8, 0.05, 2.0],
        [1, 0, 0, 1e-3, 0.02, 3e-5, -4.0],
        [0, 1, 1, 0, 0.01, 1e-9, 30.0],
    ]
)


class Recognised(NamedTuple):
    """AdamWeightDecay's arguments, and how the checkpoint names its two slots."""

    arguments: dict[str, float]
    excluded: list[str]  # the variables that it does not decay
    slots: dict[str, str]  # by our name for each


def adam_weight_decay(
    built: ModelFnCall, application: Application, rate: Tensor
) -> Recognised | None:
    step = walk.ancestors(walk.elements(built.spec.train_op))
    assigned = {
        walk.variable_behind(op.inputs[0]).name: op.inputs[1]  # type: ignore[union-attr]
        for op in step
        if op.type == "AssignVariableOp"
    }
    weights = {variable.op.name: gradient for gradient, variable in application.pairs}
    slots: dict[str, list[str]] = {name: [] for name in weights}
    for name in built.variables:
        if name in assigned and name not in weights and (owner := slot_owner(name, weights)):
            slots[owner[0]].append(name)
    if any(name not in assigned or len(own) != 2 for name, own in slots.items()):
        return None
    results = {}
    for name, gradient in weights.items():
        if (found := _tried(gradient, [name, *slots[name]], assigned, rate)) is None:
            return None
        results[name] = found
    first = results[next(iter(weights))]
    beta_1, beta_2 = _rounded(first[1, 0]), _rounded(first[2, 1])
    if not first[0, 3]:
        return None
    epsilon = _rounded(-_RATE * first[1, 3] / first[0, 3])
    decays = {name: _rounded((1 - found[0, 2]) / _RATE) for name, found in results.items()}
    decay = max(decays.values())
    g, w, m, v = _TRIALS
    m, v = beta_1 * m + (1 - beta_1) * g, beta_2 * v + (1 - beta_2) * g * g
    for name, found in results.items():
        change = m / (np.sqrt(v) + epsilon) + (decay * w if decays[name] else 0)
        if not np.allclose(found, [w - _RATE * change, m, v], rtol=2e-5, atol=0):
            return None
    arguments = dict(beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, weight_decay_rate=decay)
    kinds = [name.rpartition("/")[2] for name in next(iter(slots.values()))]
    excluded = [name for name in weights if decay and not decays[name]]
    return Recognised(arguments, excluded, dict(zip(("adam_m", "adam_v"), kinds)))


def _tried(
    gradient: Gradient, variables: Sequence[str], assigned: Mapping[str, Tensor], rate: Tensor
) -> np.ndarray | None:
    """The new weight and slots, for the trials. None unless they come from those and the rate alone."""
    ends, start = [assigned[name] for name in variables], gradients.parts(gradient)[0]
    rows: dict[str, int] = {}  # of the trials, for each tensor that is fed
    computed: set[Op] = set()
    todo = list(ends)
    while todo:
        tensor = todo.pop()
        op = tensor.op
        read = op.type == "ReadVariableOp" and walk.variable_behind(op.inputs[0])
        if tensor is start or (op.type == "UnsortedSegmentSum" and op.inputs[0] is start):
            rows[tensor.name] = 0
        elif read and read.name in variables:
            rows[tensor.name] = 1 + variables.index(read.name)
        elif op.type in ("Placeholder", *walk.VARIABLE_OPS):
            return None
        elif tensor is not rate and op not in computed:
            computed.add(op)
            todo += op.inputs
    waited_for = {control for op in computed for control in op.control_inputs} - computed
    with scopes.building(tf.Graph()), tf.Session() as session:
        fed = {name: tf.constant(_TRIALS[row], start.dtype) for name, row in rows.items()}
        fed[rate.name] = tf.constant(_RATE, rate.dtype)
        try:
            return np.array(session.run(Replay(fed, skipped=waited_for)(ends)), np.float64)
        except (ValueError, tf.errors.InvalidArgumentError):  # it does not go element by element
            return None


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")
