"""inputs.py."""

from __future__ import annotations

from collections.abc import Mapping

from tpu_compat.porting.code import naming
from tpu_compat.porting.code.expressions import Block, Expr, Member, Part, invoke, walk_block
from tpu_compat.porting.code.printing import Context, Printer, indented
from tpu_compat.porting.files import modules
from tpu_compat.porting.lifting.holdings import Holdings
from tpu_compat.porting.shaping import modes


def text(pipelines: Mapping[str, Block], origin: str, holdings: Holdings) -> str:
    """`pipelines` has the block of "train", and that of "eval" if there is one."""
    taken = [*holdings.reserved, *holdings.carried]
    constants = modules.Constants(taken)
    bodies = {mode: _body(block, constants, taken) for mode, block in pipelines.items()}
    if bodies.get("eval", bodies["train"]) == bodies["train"]:
        bodies["eval"] = ["return train_input()"]
    lines = []
    for mode, purpose in (("train", "training"), ("eval", "evaluation")):
        summary = f'"""From {naming.as_prose(origin)}, as it builds for {purpose}."""'
        lines += [f"def {mode}_input():", *indented([summary, *bodies[mode]]), ""]
    return modules.module(
        "The input pipelines.", constants.lines(), "\n".join(lines), holdings.carried
    )


def _body(block: Block, constants: modules.Constants, taken: list[str]) -> list[str]:
    tables: dict[Member, str] = {}
    for part in (each for each in walk_block(block) if isinstance(each, Part)):
        tables.setdefault(part.member, naming.fresh("table", [*taken, *tables.values()]))

    def leaf(expr: Expr) -> str | None:
        return tables[expr.member] if isinstance(expr, Part) else constants.text(expr)

    printer = Printer(Context(None, leaf, modes.condition, [*taken, *tables.values()]))
    made = [
        f"{name} = {printer.expression(invoke(table.callee, *table.args))}"
        for table, name in tables.items()
    ]
    return made + printer.function(block, {}, frozenset())
