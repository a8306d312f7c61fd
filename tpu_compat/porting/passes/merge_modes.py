"""Makes one function of the three modes' own, in which each statement says when it runs."""

from __future__ import annotations

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.modes import EVAL, PREDICT, TRAIN
from tpu_compat.porting.ir.program import MERGED, Program
from tpu_compat.porting.passes import merging


def merge_modes(program: Program) -> None:
    """Leaves the function MERGED, which gives the loss and a dict of predictions."""
    blocks = {m: program.functions.pop(m) for m in (TRAIN, EVAL, PREDICT) if m in program.modes}
    whole, cases = blocks.pop(TRAIN), frozenset([TRAIN])
    loss, whole.result = whole.result, None
    predictions: ir.Expr = ir.keyed(())
    for mode, block in blocks.items():
        assert loss and block.result
        merger, new = merging.Merger(of_modes=True), frozenset([mode])
        merger.share_root(whole.params[0].scope, block.params[0].scope)
        merger.add(whole, block, cases, new)
        if mode == EVAL:
            loss = merger.either(loss, block.result, cases, new)
        else:
            predictions = merger.mapped(block.result)
        cases |= new
    assert loss
    whole.result = ir.tupled([loss, predictions])
    merging.pass_through(whole)
    merging.name_choices(whole)
    program.functions[MERGED] = whole
