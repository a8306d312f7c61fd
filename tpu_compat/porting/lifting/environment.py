"""Keeps the values of environment variables out of a port, which reads those variables too."""

from __future__ import annotations

import os

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.tracing.authorship import AuthorsSource, EnvironmentVariable


def read_at_run_time(program: Program, authors: AuthorsSource) -> None:
    def change(expr: ir.Expr) -> ir.Expr:
        if not (isinstance(expr, ir.Lit) and isinstance(expr.value, str | bytes)):
            return expr
        parts = authors.around_environment(os.fsdecode(expr.value))
        if not any(isinstance(each, EnvironmentVariable) for each in parts):
            return expr
        return ir.operation("+", *map(_part, parts))

    for _, block in program.blocks():
        ir.rewrite_block(block, change)
    for member in program.shared.members.values():
        member.args = [ir.rewrite(each, change) for each in member.args]
    program.shared.files = {
        "".join(f"${each}" if type(each) is not str else each for each in parts): None
        for parts in map(authors.around_environment, program.shared.files)
    }


def _part(text: str) -> ir.Expr:
    is_name = isinstance(text, EnvironmentVariable)
    return ir.follow(ir.Name("os.environ"), (str(text),)) if is_name else ir.Const(text)
