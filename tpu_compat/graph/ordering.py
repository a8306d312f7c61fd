"""Settles the races in a TF1 training step, so that it gives the same numbers every time.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.internals.graphs import position
from tpu_compat.types import Element, Op, Tensor


def order_accesses(roots: Iterable[Element]) -> None:
    """Add control edges among the ops that computing `roots` runs.

    A write waits for the reads and writes of its variable that were built before it. A read built
    later, with no dependency on the write, also goes first: that is what a Session did in practice,
    since such a read waits for nothing. A write waits for the batch too, so that the end of input
    never leaves half a step behind. Edges only ever point at writes, so fetching a read by itself
    still changes nothing.
    """
    order = walk.ancestors(roots)
    reads: dict[Op, list[Op]] = collections.defaultdict(list)
    writes: dict[Op, list[Op]] = collections.defaultdict(list)
    for op in sorted(filter(_is_top_level, order), key=position):
        for variable, written in walk.accesses(op):
            (writes if written else reads)[variable].append(op)
    pulls = [op for op in order if op.type.startswith(walk.INPUT_OPS) and _is_top_level(op)]
    edges = _Edges(order, [op for ops in writes.values() for op in ops])
    late = []
    for variable, variable_writes in writes.items():
        variable_reads = reads[variable] + _loose_reads(variable, reads[variable])
        for index, write in enumerate(variable_writes):
            for earlier in pulls + variable_writes[index - 1 : index]:
                edges.add(earlier, write)
            for read in variable_reads:
                if position(read) < position(write):
                    edges.add(read, write)
                else:
                    late.append((read, write))
    for read, write in late:
        edges.add(read, write)


def without_waiting(tensor: Tensor) -> Tensor:
    """A tensor of the same value that can be fetched without running what `tensor` waits for.

    A learning rate that is built under control_dependencies(UPDATE_OPS) would use up a batch.
    """
    effects = (
        op.type.startswith(walk.INPUT_OPS) or walk.written_by([op])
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

    def add(self, first: Op, write: Op) -> None:
        above, bit = self._masks.get(first, 0), self._bits[write]
        if above & bit:
            return
        internals.graphs.add_control_input(write, first)
        if above & ~self._masks[write]:
            for op, mask in self._masks.items():
                if mask & bit:
                    self._masks[op] = mask | above
