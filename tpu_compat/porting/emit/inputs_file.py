"""inputs.py."""

from __future__ import annotations

import functools

from tpu_compat.porting.emit import modules, primitives
from tpu_compat.porting.emit.printing import Context, Printer, condition_on, indented
from tpu_compat.porting.ir import naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.ir.shared import SharedState


def text(program: Program, origin: str) -> str:
    """`origin` names the author's input_fn."""
    shared, pipelines = program.shared, program.pipelines
    taken = [*shared.reserved, *shared.carried]
    settings = modules.Constants(taken)
    bodies = {mode: _body(block, settings, taken, shared) for mode, block in pipelines.items()}
    if bodies.get("eval", bodies["train"]) == bodies["train"]:
        bodies["eval"] = ["return train_input()"]
    lines = []
    for mode, purpose in (("train", "training"), ("eval", "evaluation")):
        summary = f'"""From {naming.as_prose(origin)}, as it builds for {purpose}."""'
        lines += [f"def {mode}_input():", *indented([summary, *bodies[mode]]), ""]
    return modules.module(
        "The input pipelines.", settings.lines(), "\n".join(lines), shared.carried
    )


def _body(
    block: ir.Block, settings: modules.Constants, taken: list[str], shared: SharedState
) -> list[str]:
    tables: dict[ir.Member, str] = {}
    for part in (each for each in ir.walk_block(block) if isinstance(each, ir.MemberRef)):
        tables.setdefault(part.member, naming.fresh("table", [*taken, *tables.values()]))

    def leaf(expr: ir.Expr) -> str | None:
        return tables[expr.member] if isinstance(expr, ir.MemberRef) else settings.text(expr)

    template = functools.partial(primitives.template, shared=shared)
    printer = Printer(Context(None, leaf, condition_on(), template, [*taken, *tables.values()]))
    made = [
        f"{name} = {printer.expression(ir.invoke(table.callee, *table.args))}"
        for table, name in tables.items()
    ]
    return made + printer.function(block, {}, frozenset())
