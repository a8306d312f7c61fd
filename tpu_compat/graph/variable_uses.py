"""Where a step uses a variable's value, and how to make it use a later one.

A reference variable, TF 1.15's usual kind, hands out its own buffer. An op therefore sees the value
of the moment at which that op runs. A resource variable hands out the value at the read.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.graph.replay import copy_op
from tpu_compat.notes import Notes
from tpu_compat.types import Op, Tensor

# They pass on the buffer of their first input.
VIEWS = ("Identity", "StopGradient", "Reshape", "ExpandDims", "Squeeze")
_SHAPE_ONLY = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
# They set a variable to something, so any path from its old value makes a read-modify-write.
_OVERWRITES = ("AssignVariableOp", "ResourceScatterUpdate", "ResourceScatterNdUpdate")
# Other writes add to it. Only a formula such as a moving average's counts there, not a gradient.
_FORMULA = (*VIEWS, "Add", "AddV2", "Sub", "Mul", "RealDiv", "Neg", "Cast")


@dataclasses.dataclass(frozen=True)
class VariableNotes(Notes):
    """Kept with a variable's op."""

    stands_for_reference: bool = False


@dataclasses.dataclass(frozen=True)
class DelayNotes(Notes):
    """Kept with the op that gives a delayed use its later value."""

    instead_of: Tensor | None = None  # the tensor that the author's code has


@dataclasses.dataclass(frozen=True)
class Use:
    """One op's use of a variable's value."""

    # The read, and the views of it that lead to the user. Empty if the user reads for itself.
    path: tuple[Op, ...]
    user: Op
    by_reference: bool

    @property
    def read(self) -> Op:
        return self.path[0] if self.path else self.user

    @property
    def moment(self) -> Op:
        """The op whose start decided, in TF 1.15, which value was used."""
        return self.user if self.by_reference else self.read

    def delay(self, writes: Sequence[Op]) -> None:
        """Have the user see the value that `writes` leave. None of them may depend on it."""
        if not self.path:
            for write in writes:
                internals.graphs.add_control_input(self.user, end_of(write))
            return
        old = self.path[-1].outputs[0]
        with self.user.graph.as_default(), tf.control_dependencies(None), tf.name_scope(None):
            # The old path may itself wait for things that have to happen.
            with tf.control_dependencies([*map(end_of, writes), old.op]):
                new = copy_op(self.read, list(self.read.inputs)).outputs[0]
            for view in self.path[1:]:
                new = copy_op(view, [new, *list(view.inputs)[1:]]).outputs[0]
        first = DelayNotes.of(old.op).instead_of
        DelayNotes.update(new.op, instead_of=old if first is None else first)
        for index, tensor in enumerate(list(self.user.inputs)):
            if tensor is old:
                internals.graphs.replace_input(self.user, index, new)


def end_of(op: Op) -> Op:
    """What to wait for. Once a cond or loop is inlined, only its outputs wait for its inside."""
    outputs = [tensor for tensor in op.outputs if tensor.dtype not in (tf.resource, tf.variant)]
    if not (outputs and op.type.endswith(("If", "While", "Case", "Call"))):
        return op
    with op.graph.as_default(), tf.control_dependencies(None), tf.name_scope(None):
        return tf.identity_n(outputs, name=f"{op.name}/end")[0].op


def uses_of(variable: Op, reads: Iterable[Op], step: Collection[Op]) -> Iterator[Use]:
    """The uses that `reads` of the variable have among the ops of `step`."""
    by_reference = VariableNotes.of(variable).stands_for_reference
    paths: list[tuple[Op, ...]] = []
    for read in reads:
        if read.type == "ReadVariableOp":
            paths.append((read,))
        else:
            yield Use((), read, by_reference)
    for path in paths:
        for user in sorted(set(path[-1].outputs[0].consumers()), key=internals.graphs.position):
            if user not in step or user.type in _SHAPE_ONLY:
                continue
            if _is_view(user) and user.inputs[0].op is path[-1]:
                paths.append((*path, user))
            else:
                yield Use(path, user, by_reference)


def modified_by(write: Op, uses: Sequence[Use]) -> list[Use]:
    """Of a read-modify-write, the uses of its read. That is the nearest one among its sources."""
    level, seen = [write], {write}
    while level:
        nearest = {use.read for use in uses if use.user in level}
        if nearest:
            return [use for use in uses if use.read in nearest]
        sources = {tensor.op for op in level for tensor in op.inputs} - seen
        level = [op for op in sources if write.type in _OVERWRITES or op.type in _FORMULA]
        seen.update(level)
    return []


def only_adds(write: Op, variable: Op) -> bool:
    """Whether a write adds something to the variable, so that two of them commute."""
    adding = ("AssignAdd", "AssignSub", "ScatterAdd", "ScatterSub", "ScatterNdAdd", "ScatterNdSub")
    is_step = "Apply" in write.type and not any(x in write.type for x in ("Ftrl", "Proximal", "DA"))
    return (is_step or any(kind in write.type for kind in adding)) and (
        walk.variable_behind(write.inputs[0]) is variable
    )


def is_duplicate(first: Op, second: Op) -> bool:
    """Whether two ops compute the same from the same. A Session merged them into one."""
    todo, seen = [(first, second)], set()
    while todo:
        pair = one, other = todo.pop()
        if one is other or pair in seen:
            continue
        seen.add(pair)
        is_access = one.type == "ReadVariableOp" or one is first
        if (
            one.type != other.type
            or one.type.startswith("Placeholder")
            or (internals.graphs.is_stateful(one) and not is_access)
            or one.node_def.attr != other.node_def.attr
            or [t.value_index for t in one.inputs] != [t.value_index for t in other.inputs]
        ):
            return False
        todo += [(a.op, b.op) for a, b in zip(one.inputs, other.inputs)]
    return True


def _is_view(op: Op) -> bool:
    same_type = op.type == "Cast" and op.inputs[0].dtype == op.outputs[0].dtype
    return (op.type in VIEWS or same_type) and not internals.graphs.in_tf1_control_flow(op)
