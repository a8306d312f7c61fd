"""TF1's three modes, and how generated code tells them apart: by `training` and `for_loss`."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from tpu_compat.porting.ir import nodes as ir

TRAIN, EVAL, PREDICT = "train", "eval", "infer"
MODES = frozenset([TRAIN, EVAL, PREDICT])
FLAGS = ("training", "for_loss")


class Test(NamedTuple):
    """A condition on the flags."""

    text: str
    flags: set[str]
    holds_in: set[str]


# The simplest first.
_TESTS = (
    Test("training", {"training"}, {TRAIN}),
    Test("not training", {"training"}, {EVAL, PREDICT}),
    Test("for_loss", {"for_loss"}, {TRAIN, EVAL}),
    Test("not for_loss", {"for_loss"}, {PREDICT}),
    Test("for_loss and not training", {*FLAGS}, {EVAL}),
    Test("training or not for_loss", {*FLAGS}, {TRAIN, PREDICT}),
)


def test_for(cases: ir.Cases, among: ir.Cases, flags: Collection[str] = FLAGS) -> Test:
    """A test on these flags that holds in `cases`, and in no other of `among`."""
    return next(t for t in _TESTS if among & t.holds_in == cases and t.flags <= {*flags})


def flags_in(block: ir.Block, cases: ir.Cases) -> list[str]:
    """The flags that a block needs, to run in these modes."""
    needed = {each.name for each in ir.walk_block(block) if isinstance(each, ir.Flag)}
    for some, among in _distinctions(block, cases):
        if some and some < among:
            needed |= test_for(some, among).flags
    return [flag for flag in FLAGS if flag in needed]


def _distinctions(block: ir.Block, whole: ir.Cases) -> Iterator[tuple[ir.Cases, ir.Cases]]:
    def inside(expr: ir.Expr, among: ir.Cases) -> Iterator[tuple[ir.Cases, ir.Cases]]:
        if isinstance(expr, ir.Choice):
            options = [(cases & among, value) for cases, value in expr.options if cases & among]
            for cases, value in options:
                yield cases, frozenset() if cases == options[-1][0] else among
                yield from inside(value, cases)
                among -= cases
            return
        if isinstance(expr, ir.Func | ir.ForLoop):
            yield from _distinctions(expr.block, among)
        for child in ir.children(expr):
            yield from inside(child, among)

    for node in block.nodes:
        yield node.cases & whole, whole
        yield from inside(node.code, node.cases & whole or whole)
    yield from inside(block.result, whole) if block.result else ()
