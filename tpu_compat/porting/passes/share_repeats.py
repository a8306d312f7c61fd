"""Keeps one of several statements that compute the same, as an optimizer's scalars for each weight do."""

from __future__ import annotations

from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.program import Program


def share_repeats(program: Program) -> None:
    for step in program.step_blocks:
        _share(step)


def _share(block: ir.Block) -> None:
    seen: dict[ir.Expr, ir.Node] = {}
    moved: dict[ir.Expr, ir.Expr] = {}
    for node in block.nodes:
        node.code = ir.rewrite(node.code, dataflow.replacing(moved))
        for inner in dataflow.functions(node.code):
            _share(inner)
        if written := dataflow.writes(node):
            seen = {known: by for known, by in seen.items() if not dataflow.touches(by) & written}
        elif not dataflow.is_pinned(node) and seen.setdefault(node.code, node) is not node:
            if seen[node.code].cases == node.cases:
                moved[ir.Ref(node)] = ir.Ref(seen[node.code])
    block.result = block.result and ir.rewrite(block.result, dataflow.replacing(moved))
    dataflow.prune(block)
