"""The pass loop_over_weights."""

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.nodes import Const, Ref, Var, invoke
from tpu_compat.porting.passes.loop_over_weights import loop_over_weights

from .building import WEIGHTS, after, gradient, gradients_of, lines, statement, steps_of, write


def rolled(*statements):
    return after(steps_of(list(statements)), loop_over_weights).step_blocks[0]


def test_what_is_done_to_each_weight_becomes_one_loop_with_a_choice_where_they_differ():
    taken = gradients_of(Const(0))
    scaled = {w: ir.operation("*", ir.Lit(n), gradient(taken, w)) for n, w in enumerate(WEIGHTS)}
    step = rolled(taken, *(write(weight, each) for weight, each in scaled.items()))
    [_, loop] = step.nodes
    assert loop.code.lists == (ir.WeightList(), Ref(taken))
    assert lines(loop.code.block) == [
        "%2 = ASSIGN_SUB(%0, (choice(weight a: 0, weight b: 1) * %1))"
    ]


def test_a_norm_takes_the_whole_list():
    taken, norm = gradients_of(Const(0)), ir.Name("norm", ir.ListUse.UNORDERED)
    call = invoke(norm, ir.listed(gradient(taken, name) for name in WEIGHTS[::-1]))
    assert lines(rolled(taken, statement(call, is_effect=True)))[1:] == ["%1 = norm(%0)"]


def test_a_weight_that_is_made_from_another_waits_for_its_loop():
    step = rolled(write("a", Const(1)), write("b", Const(1)), write("a", Var("b")))
    assert isinstance(step.nodes[0].code, ir.ForLoop) and lines(step)[-1].endswith("(@a, @b)")
