"""Replays a graph that has TF1's control flow, with tf.cond and tf.while_loop in its place."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import tensorflow as tf

from tpu_compat.errors import UnsupportedError
from tpu_compat.graph import walk
from tpu_compat.graph.imported import flow
from tpu_compat.graph.imported.flow import Condition, Flow, Guard
from tpu_compat.graph.replay import Replay
from tpu_compat.types import Element, Op, Tensor

if TYPE_CHECKING:
    from tpu_compat.graph.replay import Rewrite


class FlowReplay(Replay):
    """Ops with the same guard go into one tf.cond, and a dead tensor holds a meaningless value.

    A branch may thus be built in pieces, such as its forward pass and, much later, its gradient.
    A loop is built once and whole. Seen from outside, its LoopCond op stands for it.
    """

    def __init__(self, structure: Flow, given: Mapping[str, Tensor], rewrite: Rewrite) -> None:
        super().__init__(given, rewrite)
        self._flow = structure
        self._depth = 0  # how many loops lie around what is being built
        self._wanted: dict[flow.Frame, dict[Op, None]] = {}
        self._truths: dict[str, Tensor | bool] = {}  # by the name in a Condition

    def expect(self, elements: Iterable[Element]) -> None:
        ops = walk.ancestors(elements, self.values, self._done)
        self._flow.add(ops)
        for op in ops:
            self._wanted.setdefault(self._flow.frames[op], {})[op] = None

    def __call__(self, elements: Iterable[Element]) -> list[Tensor]:
        elements = list(elements)
        fetched = [each for each in elements if not isinstance(each, tf.Operation)]
        self.expect(elements)
        self._build_all(elements)
        return [self._alive(tensor) for tensor in fetched]

    def fork(self) -> FlowReplay:
        other = copy.copy(self)
        other.values, other._done = dict(self.values), dict(self._done)
        other._truths = dict(self._truths)
        return other

    def _alive(self, tensor: Tensor) -> Tensor:
        if tensor.op not in self._done or not (guard := self._flow.guard_of(tensor)):
            return self.values[tensor.name]
        problem = f"{tensor.name} is fetched, but has no value: its branch of a cond is not taken."
        if (holds := self._holds(guard)) is False:
            raise tf.errors.InvalidArgumentError(None, None, problem)
        with tf.control_dependencies([tf.debugging.Assert(holds, [problem])]):
            return tf.identity(self.values[tensor.name])

    def _build_all(self, elements: Sequence[Element]) -> None:
        """Guarded ops wait in groups, until something outside their group needs one of them."""
        groups: dict[Guard, list[Op]] = {}
        waiting: dict[Op, Guard] = {}

        def flush(guard: Guard) -> None:
            self._build_guarded(groups[guard], guard, {each.name for each in elements})
            for op in groups.pop(guard):
                del waiting[op]

        roots = [walk.op_of(each) for each in elements if each.name not in self.values]
        for op in walk.in_order(roots, self._needs, self._done):
            if op in self._done:
                continue  # an Exit, which came with its loop
            guard = None if op.type in ("Switch", "Merge") else self._guard(op)
            for earlier in self._needs(op):
                if waiting.get(earlier, guard) != guard:
                    flush(waiting[earlier])
            if guard:
                groups.setdefault(guard, []).append(op)
                waiting[op] = guard
            else:
                self._rebuild(op)
        for guard in list(groups):
            flush(guard)

    def _needs(self, op: Op) -> list[Op]:
        if len(self._flow.frames[op]) == self._depth:
            return walk.needs(op, self.values)
        if op.type == "LoopCond":
            return [e for enter in self._parts(op, "Enter") for e in walk.needs(enter, self.values)]
        if op.type != "Exit":
            raise UnsupportedError(f"{op.name} lies inside a loop, and cannot be fetched.")
        return self._parts(op, "LoopCond")

    def _parts(self, op: Op, kind: str) -> list[Op]:
        """The wanted ops of one kind in the loop that `op` belongs to."""
        return [each for each in self._wanted[self._flow.frames[op]] if each.type == kind]

    def _is_loop(self, op: Op) -> bool:
        return op.type == "LoopCond" and len(self._flow.frames[op]) > self._depth

    def _guard(self, op: Op) -> Guard:
        if len(self._flow.frames[op]) == self._depth:
            return self._flow.guards[op]
        return flow.ALWAYS.union(*(self._flow.guards[e] for e in self._parts(op, "Enter")))

    def _holds(self, guard: Guard) -> Tensor | bool:
        """A plain bool if that is known already, as when a frozen graph's phase is a constant."""
        if any(self._truths.get(name) is (not value) for name, value in guard):
            return False
        truths = [(self._truths[name], value) for name, value in sorted(guard)]
        tests = [t if value else tf.logical_not(t) for t, value in truths if tf.is_tensor(t)]
        return functools.reduce(tf.logical_and, tests) if tests else True

    def _after(self, sources: Iterable[Op]) -> AbstractContextManager[None]:
        graph = tf.compat.v1.get_default_graph()
        built = (op for source in sources for op in self._done.get(source, ()))
        return graph.control_dependencies([op for op in built if op.graph is graph])

    def _rebuild(self, op: Op) -> None:
        if self._is_loop(op):
            self._build_loop(op)
        elif op.type == "Exit":
            assert op in self._done, f"{op.name} was not expected when its loop was built"
        elif op.type in ("Switch", "Merge"):
            self._done[op] = []
            with self._after(op.control_inputs):
                (self._build_switch if op.type == "Switch" else self._build_merge)(op)
        else:
            super()._rebuild(op)

    def _build(self, op: Op, inputs: list[Tensor]) -> tuple[Sequence[Tensor], list[Op]]:
        if op.type == "ControlTrigger":
            return [], [tf.no_op()]
        if op.type in ("LoopCond", "NextIteration"):
            value = tf.identity(inputs[0])
            return [value], [value.op]
        return super()._build(op, inputs)

    def _build_switch(self, op: Op) -> None:
        data, test = op.inputs
        if data.name not in self.values:
            return  # it is dead
        if not flow.is_loop_switch(op):
            if test.name not in self.values:
                return
            name = flow.source_of(test).name
            truth = self.values.get(name, self.values[test.name])
            known = tf.get_static_value(truth)
            self._truths.setdefault(name, truth if known is None else bool(known))
        value = self.values[data.name]
        # A handle stays the very same tensor, by which a tf.function orders the variable's uses.
        if op.control_inputs or data.dtype != tf.resource:
            value = tf.identity(value)
            self._done[op] = [value.op]
        self.values.update((output.name, value) for output in op.outputs)

    def _build_merge(self, op: Op) -> None:
        offers = [
            (holds, [self.values[tensor.name], tf.constant(index)])
            for index, tensor in enumerate(op.inputs)
            if (holds := self._holds(self._flow.guard_of(tensor))) is not False
        ]
        if Condition(op.name, True) in self._flow.guards[op]:
            tests = [holds for holds, _ in offers]
            self._truths[op.name] = bool(tests) and functools.reduce(tf.logical_or, tests)
        if not offers:
            return
        chosen = offers.pop()[1]
        for holds, offer in reversed(offers):
            chosen = tf.cond(tf.convert_to_tensor(holds), offer.copy, chosen.copy)
        values = [_like(source, value) for source, value in zip(op.outputs, chosen)]
        self.stand_in([op], values[0].op, {t.name: value for t, value in zip(op.outputs, values)})

    def _build_guarded(self, ops: Sequence[Op], guard: Guard, fetched: set[str]) -> None:
        holds = self._holds(guard)
        if holds is True:
            for op in ops:
                self._rebuild(op)
            return
        loops = list(filter(self._is_loop, ops))
        members = dict.fromkeys([*ops, *(e for loop in loops for e in self._parts(loop, "Exit"))])
        if holds is False:
            self._done.update((op, []) for op in members)
            return
        kept = [
            tensor
            for op in members
            for tensor in (() if op in loops else op.outputs)
            if tensor.dtype == tf.bool  # it may be a condition
            or tensor.name in fetched
            or any(user not in members for user in tensor.consumers())
        ]

        def taken() -> list[Tensor]:
            branch = self.fork()
            for op in ops:
                branch._rebuild(op)
            values = [_like(tensor, branch.values[tensor.name]) for tensor in kept]
            with branch._after(members):
                return [*values, tf.identity(True)]

        entries = (enter for loop in loops for enter in self._parts(loop, "Enter"))
        with self._after(control for op in (*ops, *entries) for control in op.control_inputs):
            *values, done = tf.cond(holds, taken, lambda: [*map(_dead, kept), tf.constant(False)])
        self.stand_in(members, done.op, {t.name: value for t, value in zip(kept, values)})

    def _build_loop(self, loop: Op) -> None:
        enters, exits = self._parts(loop, "Enter"), self._parts(loop, "Exit")
        merges = list(filter(flow.is_loop_merge, self._parts(loop, "Merge")))
        ends = [sorted(m.inputs, key=lambda t: t.op.type == "NextIteration") for m in merges]
        entered = {e.outputs[0].name: self.values[e.inputs[0].name] for e in enters}

        def compute(state: Sequence[Tensor], wanted: list[Tensor], tested: bool) -> list[Tensor]:
            turn = self.fork()
            turn._depth += 1
            turn.values.update(entered)
            turn.values.update((m.outputs[0].name, value) for m, value in zip(merges, state))
            turn._done.update((op, []) for op in (*enters, *merges, *([loop] if tested else [])))
            turn._build_all(wanted)
            return [_like(tensor, turn.values[tensor.name]) for tensor in wanted]

        def body(*state: Tensor) -> list[Tensor]:
            values = compute(state, [following for _, following in ends], True)
            return [_like(merge.outputs[0], value) for merge, value in zip(merges, values)]

        with self._after(control for enter in enters for control in enter.control_inputs):
            last = tf.while_loop(
                lambda *state: compute(state, [loop.outputs[0]], False)[0],
                body,
                [_like(m.outputs[0], entered[first.name]) for m, (first, _) in zip(merges, ends)],
                shape_invariants=[merge.outputs[0].shape for merge in merges],
                parallel_iterations=1,
            )
        self._done[loop] = []
        for op, value in zip(exits, compute(last, [each.inputs[0] for each in exits], True)):
            self.stand_in([op], value.op, {op.outputs[0].name: value})


def _like(source: Tensor, value: Tensor) -> Tensor:
    """`value`, with what the source graph knows of its shape."""
    value = tf.identity(value)
    if value.shape.is_compatible_with(source.shape):
        value.set_shape(source.shape)
    return value


def _dead(source: Tensor) -> Tensor:
    if source.dtype == tf.bool and not source.shape.rank:
        return tf.constant(False)
    return tf.raw_ops.FakeParam(dtype=source.dtype, shape=source.shape)
