"""The pass share_repeats."""

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.nodes import Const, Ref, Var, invoke
from tpu_compat.porting.passes.share_repeats import share_repeats

from .building import after, statement, steps_of, write


def kept(code, *between, **fields):
    first, second = (statement(code, **fields) for _ in range(2))
    step = [first, *between, second, write("b", ir.operation("+", Ref(first), Ref(second)))]
    [block] = after(steps_of(step), share_repeats).step_blocks
    return sum(node.code == code for node in block.nodes)


def test_one_of_two_equal_statements_stays():
    assert kept(invoke("sqrt", Var("a"))) == 1


def test_both_stay_if_they_draw_or_a_write_lies_between():
    assert kept(invoke("uniform"), is_pinned=True) == 2
    assert kept(invoke("sqrt", Var("a")), write("a", Const(1))) == 2
