"""Lifts the ops of one graph, each by the outermost call that has a rule."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence

import tensorflow.compat.v2 as tf

from tpu_compat.graph import walk
from tpu_compat.graph.variable_uses import DelayNotes
from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Place, TensorKey
from tpu_compat.porting.ir.shared import located, refusal
from tpu_compat.porting.ir.types import TensorType
from tpu_compat.porting.lifting import ordering, table, trial
from tpu_compat.porting.lifting.arguments import Arguments
from tpu_compat.porting.lifting.table import Declined, Done, OtherKind, Statement
from tpu_compat.porting.lifting.values import type_of
from tpu_compat.porting.tracing.functions import GRADIENTS
from tpu_compat.porting.tracing.records import Body, Call, key_of
from tpu_compat.types import Element, Nest, Op, Tensor

# They need no statement, so any number of statements may have them.
_FREE = ("Const", "VarHandleOp", "HashTableV2")
OVERRIDDEN = "_gradient_op_type"
_EFFECTS = re.compile(
    r"PyFunc$|^Print|LookupTable(Insert|Remove|Import)|Enqueue|^Write(?!.*Summary)"
)


class Reopen(Exception):
    """Lift again, without rules for these calls."""

    def __init__(self, calls: Collection[Call]) -> None:
        super().__init__()
        self.calls = calls


class _WouldFail(Declined):
    """The rule's expression did not stand its trial."""


class Lifter(Arguments):
    """Lifts one graph. Rules are handed it, and get their expressions from its bases' methods."""

    def lift(self, results: Iterable[Element]) -> None:
        """Make statements of all that `results` need, or wait for."""
        self.roots = [each for each in results if self.is_own(each)]
        self.live = [op for op in walk.ancestors(self.roots, self._given()) if self.is_own(op)]
        self._turns = {op: at for at, op in enumerate(self.live)}
        effects = [op for op in self.live if self._has_effect(op)]
        self._effects = dict.fromkeys(effects)
        tensors = [each for each in self.roots if isinstance(each, tf.Tensor)]
        self._wanted = {key_of(each) for each in tensors}
        self.needed = set(self._needed([t.op for t in tensors if self._is_computed(t)], effects))
        self._owners: dict[Op, ir.Node] = {}
        self._seen: set[Op | Call] = set()
        self._made_by: dict[ir.Node, Call] = {}
        self._accepted: set[Call] = set()
        self._reasons: dict[Op | Call, list[str]] = collections.defaultdict(list)
        for op in sorted(self.needed, key=self.time_of):
            if op in self._effects or not self.trace.call_around(op, *table.DEFERRED):
                self._lift_op(op)

    def finish(self, result: ir.Expr | None, params: Sequence[ir.Node] = ()) -> ir.Block:
        try:
            nodes = ordering.in_order(
                self.nodes, self.live, self._owners, self._writes_after_reads()
            )
        except dataflow.Cycle as cycle:
            calls = [self._made_by[node] for node in cycle.nodes if node in self._made_by]
            if calls := [call for call in calls if call.name != GRADIENTS]:
                raise Reopen(calls) from None
            raise refusal(
                cycle.nodes[0].place, "a variable is written amid a layer's work"
            ) from None
        for key, value in self.known.items():
            if isinstance(value, ir.Ref) and value.node in self.made:
                is_part = key in self.trace.keys and [*map(type, value.path)] == [int]
                names = self.trace.names.get(key) or ([self.trace.keys[key]] if is_part else [])
                value.node.names += [(value.path, *each) for each in names]
        block = ir.Block(nodes, result, list(params))
        ordering.read_in_place(block)
        dataflow.prune(block)
        return block

    def inside(self, body: Body, params: Nest = ()) -> tuple[Lifter, list[ir.Node]]:
        """A Lifter for a nested function, and a node for each of its parameters."""
        inner = Lifter(self.trace, self.shared, self.mode, body.graph, self.opened, self.portable)
        inner.outer = self
        inner.span = range(body.first, body.end) if body.graph is self.graph else None
        place = self.trace.place_of(self.trace.ops[max(body.end, 1) - 1])
        return inner, [inner.parameter(each, _kind_of(each), place) for each in params]

    def users(self, tensor: Tensor) -> list[Op]:
        """In any mode, so that all modes find the same layers. The backward pass does not count."""
        return [op for op in tensor.consumers() if not self.trace.call_around(op, GRADIENTS)]

    @property
    def losses(self) -> list[Element]:
        """A model_fn's is the first of its results."""
        return self.roots[:1]

    def switch(self, value: object) -> tuple[ir.Expr, bool] | None:
        """For a tensor that is a Python bool in the port: that, and what it is in this run."""
        return None

    def is_needed(self, tensor: Tensor) -> bool:
        return key_of(tensor) in self._wanted or any(op in self.needed for op in tensor.consumers())

    def is_result(self, tensor: Tensor) -> bool:
        return key_of(tensor) in self._wanted

    def is_backward(self, op: Op) -> bool:
        """Whether it was built after the first gradients, and so belongs to the update."""
        return (
            self.trace.first_gradient is not None and self.time_of(op) >= self.trace.first_gradient
        )

    def has_rule(self, op: Op) -> bool:
        return op.type in table.FOR_OPS

    def runs(self, op: Op) -> bool:
        """In this function, or in one around it."""
        return op in self.needed or (isinstance(self.outer, Lifter) and self.outer.runs(op))

    def ops_of(self, call: Call) -> list[Op]:
        """Those that this mode runs."""
        return [op for op in self.trace.ops[call.first : call.end] if op in self._turns]

    def stand_for(self, node: ir.Node, call: Call) -> None:
        """For a rule that makes and binds its statement by itself, and returns Done."""
        forward = set(walk.ancestors(call.arguments["objectives"]))
        ops = [op for op in self.ops_of(call) if op not in forward]
        self._seen.update(ops)
        self._owners.update(dict.fromkeys(ops, node))

    def produce(self, op: Op) -> None:
        self._lift_op(op)

    def _given(self) -> set[str]:
        return {op.outputs[index].name for op, index in self.known}

    def _is_computed(self, tensor: Tensor) -> bool:
        is_new = self.is_own(tensor) and key_of(tensor) not in self.known
        return is_new and self.captured(tensor) is None and self.static(tensor) is None

    def _has_effect(self, op: Op) -> bool:
        if self.trace.call_around(op, GRADIENTS):
            return False
        inner = any(_EFFECTS.search(node.op) for node in walk.inner_nodes(op))
        is_dataset = "Dataset" in op.type or "Iterator" in op.type
        return not is_dataset and bool(inner or _EFFECTS.search(op.type) or self._writes(op))

    def _writes(self, op: Op) -> list[str]:
        """A cond counts as reading what its branches only read."""
        handles = [handle for handle, writes in walk.accesses(op) if writes]
        return [name for each in handles if (name := self.variable_name(each.outputs[0]))]

    def _needed(self, *starts: list[Op]) -> list[Op]:
        def inputs(op: Op) -> list[Op]:
            taped = self.trace.call_around(op, GRADIENTS)
            ends = taped and [taped.arguments["objectives"], taped.arguments["sources"]]
            tensors = [*self.tensors_in(ends)] if taped else op.inputs
            self._wanted.update(map(key_of, tensors) if taped else ())
            # Differentiating a loop gives it further inputs.
            own = (t for t in tensors if not self._is_for_gradient(t.op, op))
            return [tensor.op for tensor in own if self._is_computed(tensor)]

        return walk.in_order([op for ops in starts for op in ops], inputs)

    def _is_for_gradient(self, op: Op, user: Op) -> bool:
        return self.time_of(op) > self.time_of(user) and bool(self.trace.call_around(op, GRADIENTS))

    def _lift_op(self, op: Op) -> None:
        if op in self._seen or op.type in _FREE:
            return
        for call in self.trace.calls_around(op):
            if call in self._accepted:
                break  # its statement left this op out
            is_inside = call.graph is self.graph and (self.span is None or call.first in self.span)
            is_around = self.span is not None and call.end > self.span.stop
            if is_inside and not is_around and call not in self._seen and call not in self.opened:
                self._seen.add(call)
                if not self._try(table.FOR_CALLS, call.name, call) and table.FOR_CALLS.get(
                    call.name
                ):
                    self._explain(call.place, f"{call.name} is opened", self._reasons[call])
                if op in self._seen:
                    return
        self._seen.add(op)
        if not self._try(table.FOR_OPS, op.type, op):
            raise refusal(self.trace.place_of(op), f"{op.name} is a {op.type} op")

    def explain_raw(self, op: Op) -> None:
        """Note why an op is written as it is."""
        around = [
            why for call in self.trace.calls_around(op) for why in self._reasons.get(call, ())
        ]
        own = self._reasons.get(op) or ["there is no rule for it"]
        self._explain(self.trace.place_of(op), f"{op.type} is a raw op", [*around, *own])

    def _explain(self, place: Place, what: str, reasons: list[str]) -> None:
        if reasons:
            where = f"{located(place)}: " * bool(place.file)
            self.shared.declined.setdefault(f"{where}{what}: {'; '.join(dict.fromkeys(reasons))}")

    def _try(self, rules: dict[str, list[table.Rule]], key: str, subject: Op | Call) -> bool:
        for rule in (*rules.get(key, ()), *rules.get(table.ANY, ())):
            if self._apply(rule, subject):
                return True
        return False

    def _apply(self, rule: table.Rule, subject: Op | Call) -> bool:
        """Where its keras.ops would fail, the rule may still have a form in `tf`."""
        for portable in dict.fromkeys([self.portable, False]):
            outer = self.touched, self.place, self.delayed, self.portable
            self.touched, self.portable = set(), portable
            self.delayed = self._delayed_in(subject) if isinstance(subject, Call) else {}
            self.place = (
                subject.place if isinstance(subject, Call) else self.trace.place_of(subject)
            )
            try:
                made = rule(self, subject)
                if not isinstance(made, Done):
                    self._accept(made if isinstance(made, Statement) else Statement(made), subject)
                return True
            except Declined as declined:
                if not isinstance(declined, OtherKind):
                    self._reasons[subject].append(declined.reason)
                if not isinstance(declined, _WouldFail):
                    break
            finally:
                self.touched, self.place, self.delayed, self.portable = outer
        return False

    def _delayed_in(self, call: Call) -> dict[TensorKey, Tensor]:
        inputs = (tensor for op in self.ops_of(call) for tensor in op.inputs)
        pairs = ((DelayNotes.of(tensor.op).instead_of, tensor) for tensor in inputs)
        return {key_of(old): new for old, new in pairs if old is not None}

    def _accept(self, made: Statement, subject: Op | Call) -> None:
        if isinstance(subject, Call):
            covers = self.ops_of(subject) if made.covers is None else made.covers
            outputs = subject.result if made.outputs is ... else made.outputs
            hint = re.sub(r"^parse_(single_)?(?=.*example)", "", subject.name.rpartition(".")[2])
        else:
            covers = [subject] if made.covers is None else made.covers
            whole = subject.outputs[0] if len(subject.outputs) == 1 else list(subject.outputs)
            outputs, hint = whole if made.outputs is ... else made.outputs, subject.type
        covered = {op for op in covers if op.type not in _FREE}
        if any(map(has_overridden_gradient, covered)):
            made = self._straight_through(made, covered, subject)
        reads = [op for op in covered if op is not subject and self._is_shared_read(op, covered)]
        covered -= walk.data_ancestors(op.outputs[0] for op in reads)
        if not made.checks_inputs:
            covered -= self._seen - {subject}
        self._check(made, covered, {key_of(t) for t in self.tensors_in(outputs)}, subject)
        if isinstance(wanted := type_of(outputs), TensorType):
            if why := trial.fault(made.code, wanted, self.shared):
                raise _WouldFail(why)
        if made.on_accept:
            made.on_accept()
        self._seen.update(covered)
        is_alias = isinstance(made.code, ir.Ref | ir.Lit | ir.Var) or made.is_alias
        if is_alias and isinstance(outputs, tf.Tensor):
            self.known[key_of(outputs)] = made.code
            return self._keep_shapes(outputs, subject)
        counted = [op for op in covered & self.needed if op.type != "ReadVariableOp"] or [*covered]
        node = self.add(made.code, made.hint or hint, max(map(self.time_of, counted), default=0))
        node.writes, node.is_pinned = frozenset(made.writes), made.is_pinned
        node.is_effect, node.comment, node.reads = (
            made.is_effect,
            made.comment,
            frozenset(made.reads),
        )
        last = max(counted, key=self.time_of, default=None)
        if last is not None:
            node.origin = re.sub(r"_\d+", "", last.name.rpartition("/")[0]), self.is_backward(last)
        self.bind(outputs, ir.Ref(node), covered)
        self._owners.update(dict.fromkeys(covered, node))
        if isinstance(subject, Call):
            self._made_by[node] = subject
            self._accepted.update([subject] * (made.covers is None))
        self._keep_shapes(outputs, subject)
        return None

    def _straight_through(self, made: Statement, covered: set[Op], subject: Op | Call) -> Statement:
        """Of all gradients that gradient_override_map can name, only Identity's is known here."""
        if isinstance(subject, Call) or covered != {subject}:
            raise Declined("gradient_override_map changes the gradient of a part of it")
        is_unary = len(subject.inputs) == len(subject.outputs) == 1
        if subject.get_attr(OVERRIDDEN) != b"Identity" or not is_unary:
            raise Declined("gradient_override_map gives it another gradient than Identity's")
        whole = ir.invoke("straight_through", self.value(subject.inputs[0]), made.code)
        return dataclasses.replace(made, code=whole, is_alias=False)

    def _is_shared_read(self, op: Op, covered: set[Op]) -> bool:
        """A variable may keep one read, made as it was, for all its later uses."""
        if op.type not in ("ReadVariableOp", "Identity") or not self.variable_read(op.outputs[0]):
            return False
        return any(
            user in self.needed and user not in covered for user in op.outputs[0].consumers()
        )

    def _keep_shapes(self, outputs: Nest, subject: Op | Call) -> None:
        """set_shape builds no op, and yet a later layer may depend on it."""
        for tensor in self.tensors_in(outputs):
            key, told = key_of(tensor), self.trace.shaped.get(key_of(tensor))
            if not told or tensor.shape.rank is None or not isinstance(self.known.get(key), ir.Ref):
                continue
            if subject in told.chain() or getattr(subject, "type", "") == "LookupTableFindV2":
                continue
            sizes = ir.Const(
                [None, *tensor.shape.as_list()[1:]]
                if self.portable and tensor.shape.rank
                else tensor.shape.as_list()
            )
            shaped = self.add(
                ir.invoke("tf.ensure_shape", self.known[key], sizes),
                "shaped",
                self.time_of(tensor.op) + 0.5,
            )
            shaped.type, self.known[key] = type_of(tensor), ir.Ref(shaped)

    def _check(
        self, made: Statement, covered: set[Op], outputs: set[TensorKey], subject: Op | Call
    ) -> None:
        """The covered ops must be one unit, which takes and gives just what the statement does."""
        taken = (op for op in covered if op in self._seen and op is not subject)
        if made.checks_inputs and any(
            op.type not in ("ReadVariableOp", "Identity") for op in taken
        ):
            raise Declined("a part of it has been written already")
        counted = covered & self.needed
        for op in counted:
            for tensor in op.outputs:
                outside = any(c in self.needed and c not in covered for c in tensor.consumers())
                escapes = outside or key_of(tensor) in self._wanted
                if escapes and key_of(tensor) not in outputs:
                    if self.static(tensor) is None and covered != {subject}:
                        raise Declined(f"its inner value {tensor.op.name} is used outside it")
        if not (made.checks_inputs and covered != {subject}):
            return
        mentioned = dataflow.reads(made.code) | set(made.writes)
        for op in counted:
            if not set(self._writes(op)) <= set(made.writes):
                raise Declined(f"it also writes {self._writes(op)[0]}")
            for tensor in op.inputs:
                if tensor.op in covered or self._is_for_gradient(tensor.op, op):
                    continue
                name = self.variable_name(tensor) or self.variable_read(self.outside(tensor))
                is_known = key_of(tensor) in self.touched or self.static(tensor) is not None
                is_table = tensor.dtype == tf.resource and not self.variable_name(tensor)
                if not (is_known or is_table or name in mentioned):
                    raise Declined(f"it also depends on {tensor.op.name}")

    def _writes_after_reads(self) -> dict[ir.Node, set[ir.Node]]:
        """For each write: the statements that name its variable, in place of an earlier read."""
        before: dict[ir.Node, set[ir.Node]] = collections.defaultdict(set)
        writes = collections.defaultdict(list)
        for op in filter(self._owners.get, self._effects):
            for name in self._writes(op):
                writes[name].append(op)
        for user, node in self._owners.items():
            for read in user.inputs if user in self.needed else ():
                name = self.variable_read(read) or ""
                if name in writes and read.op in self._turns and name in dataflow.reads(node.code):
                    for write in writes[name]:
                        if self._turns[write] > self._turns[read.op]:
                            before[self._owners[write]] |= {node} - {self._owners[write]}
        return before


def has_overridden_gradient(op: Op) -> bool:
    """tf.custom_gradient works the same way, on an IdentityN, and has a rule."""
    return op.type != "IdentityN" and OVERRIDDEN in op.node_def.attr and _takes_floats(op)


def _takes_floats(op: Op) -> bool:
    return any(each.dtype.is_floating for each in op.inputs)


def _kind_of(value: Nest) -> str:
    """A name for a parameter that the author did not name."""
    if isinstance(value, tf.Tensor) and value.shape.rank == 0 and value.dtype == tf.int32:
        return "i"
    return "array" if isinstance(value, tf.TensorArray) else "x"
