"""Where each op lies in TF1's control flow: in which loops, and in which branches.

TF1 has no op for a cond or a loop. A Switch sends a value one way and leaves the other way dead, an
op with a dead input is dead, and a Merge passes on the input that is alive. A loop is a cycle from
Merge to NextIteration, which values reach by Enter and leave by Exit.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tpu_compat.graph import walk
from tpu_compat.types import Graph, Op, Tensor


class Condition(NamedTuple):
    """A condition: a boolean tensor has this value, or a Merge of this name has a live input."""

    name: str
    value: bool


Guard = frozenset[Condition]  # what must all hold in one turn of the innermost loop
Frame = tuple[bytes, ...]  # the names of nested loops, outermost first
ALWAYS: Guard = frozenset()


def is_in(graph: Graph) -> bool:
    return any(op.type in ("Switch", "Merge") for op in graph.get_operations())


def is_loop_merge(op: Op) -> bool:
    return op.type == "Merge" and any(t.op.type == "NextIteration" for t in op.inputs)


def is_loop_switch(op: Op) -> bool:
    return op.type == "Switch" and op.inputs[1].op.type == "LoopCond"


def source_of(tensor: Tensor) -> Tensor:
    """The first tensor that is known to have the same value."""
    while tensor.op.type in ("Identity", "Switch"):
        tensor = tensor.op.inputs[0]
    return tensor


class Flow:
    """Knows the ops that were added to it, and all that they need."""

    def __init__(self) -> None:
        # An Enter and an Exit count as inside their loop, but their guards are those outside it.
        self.frames: dict[Op, Frame] = {}
        self.guards: dict[Op, Guard] = {}
        self._loop_guards: dict[Frame, Guard] = {}

    def add(self, ops: Iterable[Op]) -> None:
        for op in walk.in_order(ops, _needs_in_one_turn, self.frames):
            earlier = _needs_in_one_turn(op)
            frame = max(map(self._frame_after, earlier), key=len, default=())
            if op.type == "Enter":
                frame = (*frame, op.get_attr("frame_name"))
            self.frames[op], self.guards[op] = frame, self._guard(op, frame)
            if op.type == "Enter" and not op.get_attr("is_constant"):
                self._loop_guards.setdefault(frame, self.guards[op])

    def guard_of(self, tensor: Tensor) -> Guard:
        op = tensor.op
        if op.type != "Switch" or is_loop_switch(op):
            return self._guard_after(op)
        return self.guards[op] | self._branch(source_of(op.inputs[1]), bool(tensor.value_index))

    def is_enclosed(self, op: Op) -> bool:
        return bool(self._frame_after(op) or self.guards[op]) or op.type == "Switch"

    def _frame_after(self, op: Op) -> Frame:
        return self.frames[op][:-1] if op.type == "Exit" else self.frames[op]

    def _guard_after(self, op: Op) -> Guard:
        return ALWAYS if op.type == "Enter" else self.guards[op]

    def _guard(self, op: Op, frame: Frame) -> Guard:
        if op.type == "Exit":
            return self._loop_guards[frame]
        if op.type in ("ControlTrigger", "NextIteration") or is_loop_merge(op):
            return ALWAYS
        guards = [self.guard_of(tensor) for tensor in op.inputs]
        if op.type == "Merge":
            return _either(op, guards)
        return ALWAYS.union(*guards, *map(self._guard_after, op.control_inputs))

    def _branch(self, test: Tensor, value: bool) -> Guard:
        """The gradient of a bare Merge asks which input it took, and so repeats that one's guard."""
        if value and test.op.type == "Equal":
            taken, index = test.op.inputs
            if taken.op.type == "Merge" and taken.value_index == 1 and index.op.type == "Const":
                if not is_loop_merge(taken.op):
                    return self.guard_of(taken.op.inputs[int(tf.get_static_value(index))])
        return frozenset([Condition(test.name, value)])


def _either(merge: Op, guards: Sequence[Guard]) -> Guard:
    shared = frozenset.intersection(*guards)
    rests = {guard - shared for guard in guards}
    single = {condition for rest in rests if len(rest) == 1 for condition in rest}
    if ALWAYS in rests or any(Condition(name, not value) in single for name, value in single):
        return shared
    return shared | {Condition(merge.name, True)}


def _needs_in_one_turn(op: Op) -> list[Op]:
    earlier = walk.needs(op)
    return [e for e in earlier if e.type != "NextIteration"] if op.type == "Merge" else earlier
