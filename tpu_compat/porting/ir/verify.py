"""Checks that a program is well formed, so that a pass's mistake is found at that pass."""

from __future__ import annotations

from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.modes import MODES
from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.ir.shared import located
from tpu_compat.porting.ir.types import TensorType

_WRITES = tuple(each for each in ir.Primitive if each.name.startswith(("ASSIGN", "SCATTER")))


class InvalidIR(Exception):
    """A bug in the compiler."""


def verify(program: Program, after: str) -> None:
    for name, block in program.blocks():
        _Verifier(program, f"after {after}, in {name}").block(block, frozenset())


class _Verifier:
    """Goes through one function."""

    def __init__(self, program: Program, where: str) -> None:
        self._variables, self._where = program.shared.variables, where
        self._generated = [ir.Name(each.name) for each in program.classes.definitions]
        self._defined: set[ir.Node] = set()
        self._visible: set[ir.Node] = set()
        self._node: ir.Node | None = None

    def _require(self, condition: object, otherwise: str) -> None:
        if not condition:
            node = self._node
            what = f"the statement of {located(node.place) or 'no line'}" if node else "the result"
            raise InvalidIR(f"{self._where}, {what} {otherwise}")

    def block(self, block: ir.Block, cases: ir.Cases) -> None:
        outer, own = self._node, [*block.params, *block.nodes]
        for at, node in enumerate(own):
            self._node = node
            self._require(node not in self._defined, "is defined twice")
            self._require(node.is_parameter == (at < len(block.params)), "is a misplaced parameter")
            self._require(node.writes <= self._variables.keys(), "writes an unknown variable")
            if not node.is_parameter:
                self._expression(node.code, node.cases or cases)
            self._defined.add(node)
            self._visible.add(node)
        self._node = outer
        if block.result:
            self._expression(block.result, frozenset())  # a result is None where it is not computed
        self._visible.difference_update(own)

    def _expression(self, expr: ir.Expr, cases: ir.Cases) -> None:
        """`cases` are those in which it needs all that it refers to."""
        if isinstance(expr, ir.Ref):
            self._reference(expr, cases)
        elif isinstance(expr, ir.Var):
            self._require(expr.name in self._variables, "uses an unknown variable")
        elif isinstance(expr, ir.Choice):
            listed = [case for some, _ in expr.options for case in some]
            self._require(len(listed) == len({*listed}), "has two values for one case")
            for some, value in expr.options:
                self._expression(value, _narrowed(cases, some))
            return
        elif isinstance(expr, ir.Invoke):
            self._call(expr)
            if (
                ir.member_called(expr, ir.Kind.CLASS, ir.Kind.FUNCTION)
                or expr.callee in self._generated
            ):
                cases = frozenset()  # it may be handed None
        for child in ir.children(expr):
            self._expression(child, frozenset() if isinstance(expr, ir.ForLoop) else cases)
        if isinstance(expr, ir.ForLoop):
            count = len(expr.lists) + len(expr.carried)
            self._require(len(expr.block.params) == count, "has a loop with too few or many lists")
        if isinstance(expr, ir.Func | ir.ForLoop):
            self.block(expr.block, cases if isinstance(expr, ir.Func) else frozenset())

    def _reference(self, ref: ir.Ref, cases: ir.Cases) -> None:
        self._require(ref.node in self._visible, "uses a value that is not defined before it")
        made_in = ref.node.cases
        if made_in and (made_in <= MODES) == (cases <= MODES):
            lacking = ", ".join(sorted(cases - made_in))
            self._require(not lacking, f"uses a value that is not computed for {lacking}")
        try:
            _ = ref.type
        except LookupError:
            self._require(False, f"takes the part {ref.path} of a {ref.node.type}")

    def _call(self, call: ir.Invoke) -> None:
        if call.callee in _WRITES and isinstance(target := call.args[0], ir.Var):
            is_declared = self._node and target.name in self._node.writes
            self._require(is_declared, f"writes {target.name} and does not say so")
        if call.callee is ir.Primitive.GRADIENT:
            kinds = [ref.type for ref in dataflow.refs(call.args[0])]
            is_whole = any(isinstance(k, TensorType) and "int" in k.dtype for k in kinds)
            self._require(not is_whole, "takes the gradient of an integer")
            self._require(self._node and self._node.is_pinned, "takes gradients, and is not pinned")


def _narrowed(cases: ir.Cases, some: ir.Cases) -> ir.Cases:
    """A choice among modes says nothing of a loop's weights, nor the other way round."""
    return cases & some if (cases <= MODES) == (some <= MODES) else frozenset()
