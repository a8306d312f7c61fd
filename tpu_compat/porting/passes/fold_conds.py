"""Puts its branch in the place of a cond whose test is a constant."""

from __future__ import annotations

from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.program import Program

_CONSTANT = ir.Name("ops.array"), ir.Name("tf.constant")


def fold_conds(program: Program) -> None:
    """It comes before the modes are merged, since each may take another branch."""
    for block in program.functions.values():
        inner = [each.block for each in ir.walk_block(block) if isinstance(each, ir.Func)]
        for each in [*reversed(inner), block]:
            _fold(each)
        dataflow.prune(block)


def _taken(code: ir.Expr) -> ir.Block | None:
    if not ir.calls(code, ir.Name("tf.cond")):
        return None
    test, *branches = code.args
    test = test.args[0] if ir.calls(test, *_CONSTANT) else test
    if not (isinstance(test, ir.Lit) and isinstance(branch := branches[not test.value], ir.Func)):
        return None
    results = ir.arguments(branch.block.result) if isinstance(branch.block.result, ir.Tuple) else ()
    # A bare number was a tensor only by the cond's doing.
    is_whole = all(isinstance(each, ir.Ref) for each in results or [branch.block.result])
    return branch.block if is_whole or branch.block.result == ir.tupled(()) else None


def _fold(block: ir.Block) -> None:
    nodes = []
    moved: dict[ir.Expr, ir.Expr] = {}
    for node in block.nodes:
        node.code = ir.rewrite(node.code, dataflow.replacing(moved))
        if (branch := _taken(node.code)) is None:
            nodes.append(node)
            continue
        nodes += branch.nodes
        is_tuple = isinstance(branch.result, ir.Tuple)
        results = ir.arguments(branch.result) if is_tuple else [branch.result]
        for part, result in zip(ir.parts_of(node, len(results)), results):
            assert isinstance(result, ir.Ref)
            moved[part] = result
            result.node.names[:0] = [(result.path, *e[1:]) for e in node.names if e[0] == part.path]
    block.nodes = nodes
    block.result = block.result and ir.rewrite(block.result, dataflow.replacing(moved))
