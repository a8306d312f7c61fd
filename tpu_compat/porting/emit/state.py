"""The lines that make a Trainer's or an Evaluator's state."""

from __future__ import annotations

from collections.abc import Callable

from tpu_compat.porting.emit.printing import Printer
from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.ir.weights import Slots, State, Weights, case_of


def attribute(state: State, expr: ir.Expr, weights: Weights) -> str | None:
    """The attribute for a variable, a member or a list of slots, if the state has it."""
    key = getattr(expr, "member", None) or getattr(expr, "pattern", None)
    key = expr.name if isinstance(expr, ir.Var) else key
    if key in state.attributes:
        return f"self.{state.attributes[key]}"
    if isinstance(key, str) and (slot := weights.slots.get(key)):
        listed = attribute(state, slot.listed, weights)
        return listed and f"{listed}[{weights.names.index(slot.weight)}]"
    return None


def constructor_lines(
    state: State, program: Program, printer: Printer, lowered: Callable[[ir.Expr], ir.Expr]
) -> list[str]:
    """`lowered` turns TensorFlow's calls into the target's."""
    names, weights = state.attributes, program.weights
    lines = [
        f"self.{names[name]} = {printer.expression(lowered(_variable(name, program)))}"
        for name in state.singles
    ]
    for pattern, slots in state.lists.items():
        slot = ir.invoke("tf.Variable", _like_weight(slots), trainable=ir.Lit(False))
        made = printer.expression(lowered(slot))
        if (cases := frozenset(map(case_of, slots.by_weight))) != weights.cases:
            made += f" if {printer.context.condition(cases, weights.cases)} else None"
        lines.append(
            f"self.{names[pattern]} = [{made} for weight in {printer.expression(weights.code)}]"
        )
    for member in state.members:
        made = printer.expression(ir.invoke(member.callee, *member.args, **member.options))
        lines.append(f"self.{names[member]} = {made}")
    return lines


def _like_weight(slots: Slots) -> ir.Expr:
    fill, weight = slots.fill, ir.Name("weight")
    if fill is None:
        return ir.invoke("tf.identity", weight)
    like = ir.invoke("tf.reduce_sum", weight, ir.Const(slots.without)) if slots.without else weight
    filled = ir.invoke("tf.zeros_like" if fill == 0 else "tf.ones_like", like)
    return filled if fill in (0, 1) else ir.operation("*", ir.Lit(fill), filled)


def _variable(name: str, program: Program) -> ir.Expr:
    facts = program.shared.variables[name]
    dtype = constants.tf_dtype(facts.dtype)
    first: ir.Expr
    if facts.copies in program.weights.names:
        first = ir.invoke("tf.identity", ir.Var(facts.copies))
    elif facts.values is not None:  # if they need a file, they are in it already
        first = constants.as_tensor(facts.values, facts.place, name, program.shared, False)
    elif facts.shape:
        first = ir.invoke("tf.constant", ir.Lit(facts.fill or 0), dtype, ir.Lit(tuple(facts.shape)))
    else:
        first = ir.Lit(0 if facts.fill is None else facts.fill)
    typed = dtype if isinstance(first, ir.Lit) else None
    return ir.invoke("tf.Variable", first, dtype=typed, trainable=ir.Lit(False))
