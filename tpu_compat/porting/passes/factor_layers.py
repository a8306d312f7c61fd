"""Gives many layers with one kind of initialiser a function that makes them."""

from __future__ import annotations

import collections

from tpu_compat.porting.ir import naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.classes import Factory
from tpu_compat.porting.ir.program import Program

_MANY_LAYERS = 4


def _factory_of(call: ir.Expr) -> tuple[Factory, ir.Expr] | None:
    if not isinstance(call, ir.Invoke) or not isinstance(call.callee, ir.Name):
        return None
    layer, first = call.callee.text, dict(call.keywords).get("kernel_initializer")
    if len(call.args) != (1 if layer.endswith(".Dense") else 2) or not isinstance(first, ir.Invoke):
        return None
    if first.args or len(first.keywords) != 1 or not layer.startswith("keras.layers."):
        return None
    [(argument, value)] = first.keywords
    assert isinstance(first.callee, ir.Name)
    value = ir.Lit(value.value) if isinstance(value, ir.Lit) else value
    return Factory(layer, first.callee.text, argument), value


def factor_layers(program: Program) -> None:
    """Leaves program.classes.factories."""
    definitions, names = program.classes.definitions, program.classes.factories
    found = (_factory_of(call) for each in definitions for call in each.calls())
    counts = collections.Counter(each[0] for each in found if each)
    used = [
        *program.shared.reserved,
        *(name for each in definitions for name in (each.name, *each.arguments)),
    ]
    for factory in (each for each, count in counts.items() if count >= _MANY_LAYERS):
        wish = factory.layer.rpartition(".")[2].lower()
        names[factory] = naming.fresh(wish, [*used, *names.values()])

    def shortened(call: ir.Expr) -> ir.Expr:
        if not (made := _factory_of(call)) or made[0] not in names:
            return call
        assert isinstance(call, ir.Invoke)
        rest = call.updated(kernel_initializer=None).keywords
        return ir.Invoke(ir.Name(names[made[0]]), (*call.args, made[1]), rest)

    for definition in definitions:
        definition.constructors = [ir.rewrite(each, shortened) for each in definition.constructors]
