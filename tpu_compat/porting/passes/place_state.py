"""Gives an attribute of the Trainer or the Evaluator to all state that is not the model's."""

from __future__ import annotations

import collections
import re

import tensorflow as tf

from tpu_compat.optimizers.table import TF1_AVERAGE
from tpu_compat.porting.ir import dataflow, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.program import EVALUATION, METRICS, Program
from tpu_compat.porting.ir.shared import SharedState
from tpu_compat.porting.ir.weights import Slot, Slots, State, pattern_of

_FAMILIAR = {"ExponentialMovingAverage": "average"}
_TAKEN = (
    "model",
    "train_step",
    "averaged_weights",
    "forward",
    "update",
    "results",
    *dir(tf.Module),
)
_NO_LIST = object()


def place_state(program: Program) -> None:
    """Also chooses the list of weights that the steps go over."""
    shared, order = program.shared, program.order
    nodes = [node for step in program.step_blocks for node in step.nodes]
    for call in (node.code for node in nodes):
        if ir.calls(call, ir.Primitive.APPLY):
            [optimizer] = dataflow.members([call], ir.Kind.OPTIMIZER)
            program.optimized[optimizer] = dataflow.variables(call.args[1])
    held = {name for optimizer in program.optimized for name in optimizer.weights}
    own = [name for name in program.stored if name not in order.paths and name not in held]
    owners = [found[0] for name in own if (found := pattern_of(name, order.paths))]
    touched = {name for node in nodes for name in dataflow.reads(node.code)}
    program.weights = weights = order.covering([*owners, *touched.intersection(order.trainable)])
    program.trainer = trainer = _state(own, [*program.optimized], weights.names, shared)
    for pattern, slots in trainer.lists.items():
        hint = naming.singular(trainer.attributes[pattern])
        weights.slots |= {
            s: Slot(w, ir.SlotList(pattern), hint) for w, s in slots.by_weight.items()
        }
    if EVALUATION in program.functions:
        blocks = program.functions[EVALUATION], program.functions[METRICS]
        exprs = [
            each for block in blocks for each in (*(n.code for n in block.nodes), block.result)
        ]
        names = (n for each in exprs for n in dataflow.variables(each) if n not in order.paths)
        # The results' order, in which the loss comes first.
        metrics = dataflow.members([*ir.arguments(blocks[1].result)[1:2], *exprs], ir.Kind.METRIC)
        tables = dataflow.members(exprs, ir.Kind.TABLE) if shared.for_jax else []
        program.evaluator = _state([*dict.fromkeys(names)], metrics + tables, [], shared)


def _state(
    names: list[str], members: list[ir.Member], weights: list[str], shared: SharedState
) -> State:
    """The slots of one kind that all start alike become one list."""
    state = State(members=members)
    kinds: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in names:
        if found := pattern_of(name, weights):
            kinds[found[1]][found[0]] = name
        else:
            state.singles.append(name)
    for pattern, slots in kinds.items():
        fill, *others = {_fill(slot, weight, shared) for weight, slot in slots.items()}
        fitting = (e for e in (0, -1, -2) if all(_fits(*pair, e, shared) for pair in slots.items()))
        without = next(fitting, None)
        if others or fill is _NO_LIST or without is None:
            state.singles += slots.values()
        else:
            state.lists[pattern] = Slots(slots, fill, without)
    keys: list[str | ir.Member] = [*state.singles, *state.lists, *members]
    for key in keys:
        if isinstance(key, ir.Member):
            wish = key.hint
        else:
            is_list = key in state.lists
            wish = _wish(key if is_list else shared.variables[key].telling_name, is_list)
        state.attributes[key] = naming.fresh(wish, [*_TAKEN, *state.attributes.values()])
    for facts in (shared.variables[name] for name in state.singles):
        if facts.fill is None and facts.values is None and facts.copies not in weights:
            shared.leave(facts.place, f"{facts.name} starts from the checkpoint, or else at zero")
    return state


def _fits(weight: str, slot: str, without: int, shared: SharedState) -> bool:
    """Adafactor keeps one number for each row, and one for each column."""
    own, facts = shared.variables[weight], shared.variables[slot]
    shape = [size for at, size in enumerate(own.shape, -len(own.shape)) if at != without]
    return (facts.shape, facts.dtype) == (shape, own.dtype)


def _fill(slot: str, weight: str, shared: SharedState) -> object:
    """What the slot starts at, as Slots.fill says it."""
    facts = shared.variables[slot]
    if facts.copies == weight or facts.fill is None and slot.endswith(f"/{TF1_AVERAGE}"):
        return None
    return _NO_LIST if facts.fill is None else facts.fill


def _wish(name: str, is_list: bool) -> str:
    *scopes, last = name.split("/")
    if is_list:
        return naming.plural(_FAMILIAR[last]) if last in _FAMILIAR else naming.snake(last)
    is_plain = re.fullmatch(r"total|count|biased|local_step|iter|ExponentialMovingAverage", last)
    return naming.snake("_".join([*scopes[-1:] * bool(is_plain), _FAMILIAR.get(last, last)]))
