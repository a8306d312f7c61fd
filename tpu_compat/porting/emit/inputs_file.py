"""inputs.py."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tpu_compat.porting.emit import modules, primitives
from tpu_compat.porting.emit.printing import Context, Printer, condition_on, indented
from tpu_compat.porting.ir import naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.ir.shared import SharedState

SUMMARY = "The input pipelines."
_PURPOSES = {"train": "training", "eval": "evaluation", "infer": "prediction"}


def text(program: Program) -> str:
    shared = program.shared
    settings = modules.Constants([*shared.reserved, *shared.carried])
    lines = pipelines(program, settings)
    return modules.module(SUMMARY, settings.lines(), "\n".join(lines), shared.carried)


def pipelines(program: Program, settings: modules.Constants) -> list[str]:
    shared, lines = program.shared, []
    known: dict[tuple[str, ...], str] = {}
    for name, each in program.plan.pipelines.items():
        own = body(each.block, settings, shared)
        first = known.setdefault((*own,), name)
        summary = (
            f'"""From {naming.as_prose(each.origin)}, as it builds for {_PURPOSES[each.mode]}."""'
        )
        lines += [
            f"def {name}():",
            *indented([summary, *(own if first == name else [f"return {first}()"])]),
            "",
        ]
    return lines


def body(block: ir.Block, settings: modules.Constants, shared: SharedState) -> list[str]:
    printer, tables = printer_for([block], settings, shared)
    return [f"{name} = {made}" for name, made in tables.items()] + printer.function(
        block, {}, frozenset()
    )


def printer_for(
    blocks: Sequence[ir.Block], settings: modules.Constants, shared: SharedState
) -> tuple[Printer, dict[str, str]]:
    """A printer for functions outside the model, and the lookup tables that must be made before them."""
    taken = [*shared.reserved, *shared.carried]
    tables: dict[ir.Member, str] = {}
    for part in (
        e for block in blocks for e in ir.walk_block(block) if isinstance(e, ir.MemberRef)
    ):
        wish = "columns" if part.member.kind is ir.Kind.COLUMNS else "table"
        tables.setdefault(part.member, naming.fresh(wish, [*taken, *tables.values()]))

    def leaf(expr: ir.Expr) -> str | None:
        return tables[expr.member] if isinstance(expr, ir.MemberRef) else settings.text(expr)

    template = functools.partial(primitives.template, shared=shared)
    printer = Printer(Context(None, leaf, condition_on(), template, [*taken, *tables.values()]))
    return printer, {
        name: printer.expression(ir.invoke(t.callee, *t.args, **t.options))
        for t, name in tables.items()
    }
