"""Settles the races in a TF1 training step, so that it gives the same numbers every time.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import collections
import contextlib
import logging
from collections.abc import Collection, Iterable, Iterator

import tensorflow.compat.v1 as tf

from tpu_compat import internals, log, scopes
from tpu_compat.graph import variable_uses, walk
from tpu_compat.graph.blame import origin
from tpu_compat.graph.variable_uses import Use
from tpu_compat.internals.graphs import position
from tpu_compat.types import Element, Op, Tensor


def order_accesses(roots: Iterable[Element], batch: Iterable[Tensor] = ()) -> None:
    """Order the reads and writes among the ops that computing `roots` runs, as a Session would.

    A Session starts an op as soon as it can, so what does not need the `batch` is over before the
    rest begins. Within each of these two phases, reads go first and writes follow in the order in
    which they were built, each with its own read if it is a read-modify-write. A write also waits
    for the batch, so that the end of input never leaves half a step behind.
    """
    roots, batch, races = list(roots), list(batch), _Races()
    step = _Step(roots, batch)
    # Every variable is visited, so no generator expression.
    if any([_keep_updates_whole(step, variable, races) for variable in step.writes]):
        step = _Step(roots, batch)
    if _follow_finished_writes(step, races):
        step = _Step(roots, batch)
    pulls = [op for op in step.order if op.type.startswith(walk.INPUT_OPS) and _is_top_level(op)]
    # These edges come first, or a read that follows a late write could hold back an early one.
    for writes in step.writes.values():
        for index, write in enumerate(writes):
            for earlier in pulls + writes[index - 1 : index]:
                step.edges.add(earlier, write)
    later_reads = []
    for variable, writes in step.writes.items():
        reads = step.reads[variable] + _loose_reads(variable, step.reads[variable])
        for write in writes:
            for read in reads:
                if position(read) < position(write):
                    step.edges.add(read, write)
                else:
                    later_reads.append((read, write))
    for read, write in later_reads:
        step.edges.add(read, write)


@contextlib.contextmanager
def for_one_run(roots: Iterable[Element]) -> Iterator[None]:
    """The same for a while, in a graph whose other runs must not get this one's edges."""
    roots = list(roots)
    edges = [(op, [*op.inputs], op.control_inputs) for op in walk.ancestors(roots)]
    with contextlib.ExitStack() as stack:
        for graph in {each.graph for each in roots}:
            stack.enter_context(internals.graphs.unfinalized(graph))
            stack.enter_context(scopes.building(graph))
        order_accesses(roots)
        try:
            yield
        finally:
            for op, inputs, controls in edges:
                for index, (old, new) in enumerate(zip(inputs, [*op.inputs])):
                    if old is not new:
                        internals.graphs.replace_input(op, index, old)
                if len(op.control_inputs) != len(controls):
                    internals.graphs.set_control_inputs(op, controls)


class _Step:
    """The ops of a step as they stand, with each variable's reads and its writes in our order."""

    def __init__(self, roots: list[Element], batch: Iterable[Tensor]) -> None:
        self.order = walk.ancestors(roots)
        self.ops = set(self.order)
        self.after_batch = {tensor.op for tensor in batch}
        for op in self.order if self.after_batch else ():
            if not self.after_batch.isdisjoint(walk.needs(op)):
                self.after_batch.add(op)
        self.reads: dict[Op, list[Op]] = collections.defaultdict(list)
        self.writes: dict[Op, list[Op]] = collections.defaultdict(list)
        for op in sorted(filter(_is_top_level, self.order), key=self._turn):
            for variable, written in walk.accesses(op):
                (self.writes if written else self.reads)[variable].append(op)
        self.edges = _Edges(self.order, [op for ops in self.writes.values() for op in ops])

    def uses(self, variable: Op) -> list[Use]:
        return list(variable_uses.uses_of(variable, self.reads[variable], self.ops))

    def is_earlier_phase(self, op: Op, other: Op) -> bool:
        return op not in self.after_batch and other in self.after_batch

    def _turn(self, op: Op) -> tuple[bool, int]:
        return op in self.after_batch, position(op)


def _follow_finished_writes(step: _Step, races: _Races) -> bool:
    """Let each use see the writes that are over by its moment. Returns whether the graph changed."""
    changed = False
    for variable, writes in step.writes.items():
        at_once = [write for write in writes if step.after_batch and write not in step.after_batch]
        before = {write: set(walk.ancestors([write])) for write in at_once}
        uses = step.uses(variable)
        for use in uses:
            unseen = []
            for write in writes:
                if write is use.user or step.edges.waits_for(use.read, write):
                    continue
                if step.edges.waits_for(use.moment, write):
                    unseen.append(write)
                elif write in before and use.moment not in before[write]:
                    if step.is_earlier_phase(write, use.moment):
                        unseen.append(write)
                        races.note(variable, write, use.user, "the write", "the read")
                    elif not any(
                        other.user in before[write]
                        and variable_uses.is_duplicate(use.user, other.user)
                        for other in uses
                    ):
                        races.note(variable, use.user, write, "the read", "the write")
            if unseen:
                use.delay(unseen)
                changed = True
    return changed


def _keep_updates_whole(step: _Step, variable: Op, races: _Races) -> bool:
    """Let no write fall between the read and the write of the next. Returns as above."""
    writes, changed = step.writes[variable], False
    for earlier, write in zip(writes, writes[1:]):
        if step.edges.waits_for(write, earlier):
            continue
        if write.type == "AssignVariableOp" and variable_uses.is_duplicate(earlier, write):
            continue  # as when spectral normalisation is called twice: one update, made twice
        stale = [
            use
            for use in variable_uses.modified_by(write, step.uses(variable))
            if not step.edges.waits_for(use.read, earlier)
            and not step.is_earlier_phase(use.moment, earlier)
        ]
        if stale:
            needed = set(walk.ancestors([earlier]))
            stale = [use for use in stale if use.user not in needed]
        for use in stale:
            use.delay([earlier])
            changed = True
        if stale or not all(variable_uses.only_adds(op, variable) for op in (earlier, write)):
            races.note(variable, earlier, write, "the write", "the write")
    return changed


class _Races:
    """Warns of each pair of source lines once, however many variables they reach."""

    def __init__(self) -> None:
        self._variables: set[Op] = set()
        self._lines: set[frozenset[str | None]] = set()

    def note(self, variable: Op, first: Op, then: Op, first_is: str, then_is: str) -> None:
        if variable in self._variables:
            return
        self._variables.add(variable)
        places = origin(first), origin(then)
        if frozenset(places) not in self._lines:
            self._lines.add(frozenset(places))
            log.once(
                f"a step races on {variable.name}: nothing orders {first_is} at "
                f"{places[0] or first.name} and {then_is} at {places[1] or then.name}. They run in "
                "that order here, while TF 1.15 could vary. To choose, build one of them under "
                "tf.control_dependencies of the other.",
                logging.WARNING,
            )


def without_waiting(tensor: Tensor, inputs: Collection[str] = ()) -> Tensor:
    """A tensor of the same value that can be fetched without running what `tensor` waits for.

    A learning rate that is built under control_dependencies(UPDATE_OPS) would use up a batch.
    `inputs` name the ops that stand for a batch, in a graph without an iterator.
    """
    effects = (
        op.type.startswith(walk.INPUT_OPS) or op.name in inputs or walk.written_by([op])
        for op in walk.ancestors([tensor])
    )
    if tensor.graph.building_function or not any(effects):
        return tensor
    copied, variables = tf.GraphDef(), {}
    todo, seen = [tensor.op], set()
    while todo:
        op = todo.pop()
        if op in seen:
            continue
        seen.add(op)
        node = copied.node.add()
        node.CopyFrom(op.node_def)
        node.attr.pop("_class", None)
        if op.type in walk.VARIABLE_OPS:
            variables[op.outputs[0].name] = op.outputs[0]
        # The branch of a TF1 cond hangs on a control edge from its Switch.
        pivots = [c for c in op.control_inputs if any(t.op.type == "Switch" for t in c.inputs)]
        node.input[:] = [t.name for t in op.inputs] + ["^" + pivot.name for pivot in pivots]
        todo += [t.op for t in op.inputs] + pivots
    return tf.import_graph_def(copied, variables, [tensor.name], name="at_once")[0]


def _is_top_level(op: Op) -> bool:
    """An edge may not cross into a TF1 cond or while loop."""
    return not internals.graphs.in_tf1_control_flow(op)


def _loose_reads(variable: Op, known: list[Op]) -> list[Op]:
    """Reads of a scalar, such as the global step, that only summaries and hooks fetch."""
    if variable.type != "VarHandleOp" or variable.get_attr("shape").dim:
        return []
    return [
        op
        for op in variable.outputs[0].consumers()
        if op.type == "ReadVariableOp"
        and op not in known
        and not op.control_inputs
        and _is_top_level(op)
    ]


class _Edges:
    """Adds an edge unless it would close a cycle. Each op's mask has a bit for each write above."""

    def __init__(self, order: list[Op], writes: list[Op]) -> None:
        self._bits = {op: 1 << index for index, op in enumerate(writes)}
        self._masks: dict[Op, int] = {}
        for op in order:
            mask = self._bits.get(op, 0)
            for other in walk.needs(op):
                mask |= self._masks.get(other, 0)
            if mask:
                self._masks[op] = mask

    def waits_for(self, op: Op, write: Op) -> bool:
        return bool(self._masks.get(op, 0) & self._bits[write])

    def add(self, first: Op, write: Op) -> None:
        above, bit = self._masks.get(first, 0), self._bits[write]
        if above & bit:
            return
        internals.graphs.add_control_input(write, variable_uses.end_of(first))
        if above & ~self._masks[write]:
            for op, mask in self._masks.items():
                if mask & bit:
                    self._masks[op] = mask | above
