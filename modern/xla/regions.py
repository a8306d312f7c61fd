"""Groups the eligible ops of a traced step into regions, each of which is one XLA program."""

from __future__ import annotations

import collections
from collections.abc import Iterable

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.modern.xla import cpu_policy, repeats, while_loops
from tpu_compat.modern.xla.reuse import Signatures
from tpu_compat.types import ConcreteFunction, Op

# In elements. An op on less costs microseconds to run and tens of milliseconds to compile.
_LARGE = 1 << 15
# What a region's large element-wise ops must add up to, for fusing them to pay for one more call.
_WORTH_A_CALL = 1 << 19
# As many elements as take the time that calling an op does.
_ONE_OP = 1 << 9
# Compiling more small ops than this takes longer than a short run does.
SHORT_STEP = 200


class StepAnalysis:
    """A traced step, sorted into constants, ops that XLA may take, and the rest."""

    def __init__(self, function: ConcreteFunction, with_loops: bool = False) -> None:
        self.function = function
        graph = function.graph
        self.captured = {
            inner.name: outer
            for inner, outer in zip(graph.internal_captures, function.captured_inputs)
        }
        self.constants: set[Op] = set()
        self.signatures = Signatures(self.constants)
        self.eligible: set[Op] = set()
        # For each op but constants and arguments, in order: those of them that it waits for.
        self.needs: dict[Op, set[Op]] = {}
        self._sizes: dict[Op, int] = {}
        behind_constant: dict[Op, set[Op]] = {}
        for op in walk.ancestors([*graph.outputs, *graph.control_outputs]):
            if op.type == "Placeholder":
                continue
            constant = cpu_policy.is_constant(op, self.constants)
            known_shape = constant and op.type in cpu_policy.SHAPES
            before: set[Op] = set()
            for other in op.control_inputs if known_shape else walk.needs(op):
                before |= {other} if other in self.needs else behind_constant.get(other, set())
            if constant:
                self.constants.add(op)
                behind_constant[op] = before
                continue
            self.needs[op] = before
            if cpu_policy.is_eligible(op, self.constants, self.eligible):
                self.eligible.add(op)
            tensors = (t for t in (*op.inputs, *op.outputs) if t.dtype != tf.resource)
            self._sizes[op] = max((t.shape.num_elements() or 0 for t in tensors), default=0)
            if with_loops and while_loops.is_eligible(op, self.constants):
                self.eligible.add(op)
                calls = while_loops.op_count(op) if op.type in while_loops.LOOPS else 0
                self._sizes[op] = max(_LARGE, calls * _ONE_OP)

        self._leave_images_together()

    def _leave_images_together(self) -> None:
        """oneDNN fuses a convolution with what follows it, and taking turns with XLA undoes that."""
        convolutions = [op for op in self.needs if cpu_policy.is_convolution(op)]
        if any(self._sizes[op] >= _LARGE for op in convolutions):
            images = {self._sizes[op] for op in convolutions}
            images |= {t.shape.num_elements() or 0 for op in convolutions for t in op.outputs}
            self.eligible -= {op for op in self.eligible if self._sizes[op] in images}

    @property
    def has_loops(self) -> bool:
        return any(map(_is_recurrent, self.eligible))

    def count(self, ops: Iterable[Op] | None = None) -> int:
        """How many of `ops`, or of all, compute something."""
        return sum(
            op.type not in cpu_policy.PLUMBING for op in (self.needs if ops is None else ops)
        )

    def all_regions(self) -> list[list[Op]]:
        """Every eligible op, in as few regions as the other ops allow."""
        # Odd stages are XLA's and even ones TensorFlow's. No edge points to an earlier stage.
        stages: dict[Op, int] = {}
        from_variables: set[Op] = set()
        for op, before in self.needs.items():
            stage = max((stages[other] for other in before), default=0)
            stages[op] = stage + (stage % 2 != (op in self.eligible))
            values = (tensor.op for tensor in op.inputs if tensor.dtype != tf.resource)
            if op in self.eligible and all(
                v in from_variables or v in self.constants for v in values
            ):
                from_variables.add(op)
        # Such as `beta * moment`. Computed early, it would be stored until the gradient arrives.
        latest: dict[Op, int] = {}
        for op in reversed(self.needs):
            if op in from_variables and op in latest:
                stages[op] = latest[op] - (latest[op] % 2 == 0)
            for other in self.needs[op]:
                latest[other] = min(stages[op], latest.get(other, stages[op]))
        regions = collections.defaultdict(list)
        for op in self.needs:
            if op in self.eligible:
                regions[stages[op]].append(op)
        return [regions[stage] for stage in sorted(regions)]

    def regions_that_gain(self) -> list[list[Op]]:
        """In a short step, the small ops around a region join it: they compile in little time."""
        stages = [each for each in self.all_regions() if self._gains(self._trimmed(each, _LARGE))]
        if self.count() <= SHORT_STEP:
            return [self._trimmed(stage, 0) for stage in stages]
        return [block for stage in stages for block in self._blocks(stage)]

    def _blocks(self, stage: list[Op]) -> list[list[Op]]:
        """Cut where it repeats. A repeated block is compiled once, so its small ops may stay in."""
        if any(map(_is_recurrent, stage)):  # a list cannot pass from one region to the next
            return [self._trimmed(stage, _LARGE)]
        ops = self._as_written(stage)
        work = [self._sizes[op] * (op.type not in cpu_policy.PLUMBING) for op in ops]
        spans = repeats.spans([self.signatures.of_op(op) for op in ops], work, _WORTH_A_CALL)
        blocks = [
            self._trimmed(ops[s.start : s.stop], 0 if s.is_repeated else _LARGE) for s in spans
        ]
        return [block for block in blocks if self._gains(block)]

    def _as_written(self, stage: list[Op]) -> list[Op]:
        """In the order of the user's graph, where a layer's ops lie together, as far as they can."""
        turns: dict[Op, tuple[int, int]] = {}
        for op in stage:
            # An op may wait for one that was made after it. The sort is stable, so it then follows.
            own = internals.graphs.original_position(op) or 0, internals.graphs.position(op)
            known = [own, *(turns[other] for other in self.needs[op] if other in turns)]
            turns[op] = max(turn for turn, _ in known), max(position for _, position in known)
        return sorted(stage, key=turns.__getitem__)

    def _trimmed(self, stage: list[Op], large: int) -> list[Op]:
        """The large ops and what lies between them. Schedules and small updates stay outside."""
        members = set(stage)
        after_large: set[Op] = set()
        for op in stage:
            shared = op.type == "ReadVariableOp" and not members.issuperset(
                user for user in op.outputs[0].consumers() if user in self.needs
            )
            # XLA would hand out a copy of the variable, where TensorFlow's read makes none.
            if (self._sizes[op] >= large and not shared) or self.needs[op] & after_large:
                after_large.add(op)
        before_large: set[Op] = set()
        for op in reversed(stage):
            if op in before_large or self._sizes[op] >= large:
                before_large |= {op, *self.needs[op]}
        return [op for op in stage if op in after_large and op in before_large]

    def _gains(self, region: list[Op]) -> bool:
        fused = [
            self._sizes[op]
            for op in region
            if op.type not in cpu_policy.PLUMBING
            and op.type not in cpu_policy.PRODUCTS
            and not while_loops.is_on_lists(op)
            and not cpu_policy.is_fused_anyway(op)
        ]
        return len(fused) > 1 and sum(fused) >= _WORTH_A_CALL


def has_large_tensors(function: ConcreteFunction) -> bool:
    tensors = (each for op in function.graph.get_operations() for each in op.outputs)
    return any((each.shape.num_elements() or 0) >= _LARGE for each in tensors)


def _is_recurrent(op: Op) -> bool:
    return op.type in while_loops.LOOPS or while_loops.is_on_lists(op)
