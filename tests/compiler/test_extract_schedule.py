"""The pass extract_schedule."""

import pytest

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.nodes import Const, Primitive, Ref, Var
from tpu_compat.porting.ir.program import SCHEDULE
from tpu_compat.porting.ir.weights import STEP
from tpu_compat.porting.passes.extract_schedule import extract_schedule

from .building import (
    ROOT,
    SCALAR,
    WEIGHTS,
    after,
    applied,
    gradient,
    gradients_of,
    lines,
    statement,
    steps_of,
    write,
)


def scheduled(factor, name="x"):
    node = statement(ir.operation("/", ir.Lit(factor), Var(STEP, True)), type=SCALAR)
    node.names = [((), ROOT, name)]
    return node


def test_an_optimizers_rate_becomes_a_function_of_the_step():
    rate, taken = scheduled(0.1), gradients_of(Const(0))
    update = applied([gradient(taken, name) for name in WEIGHTS], Ref(rate))
    program = after(steps_of([taken, rate, update]), extract_schedule)
    assert lines(program.functions[SCHEDULE]) == ["%1 = (0.1 / %0)", "return %1"]
    assert lines(*program.step_blocks)[1] == "%1 = SCHEDULE(@global_step)"


@pytest.mark.parametrize("names", [("learning_rate", "x"), ("x", "learning_rate")])
def test_a_rule_of_ones_own_has_the_rate_that_meets_the_gradients_whatever_it_is_called(names):
    rate, decay, taken = scheduled(0.1, names[0]), scheduled(0.9, names[1]), gradients_of(Const(0))
    update = write("a", ir.operation("*", Ref(rate), gradient(taken, "a")))
    step = [taken, rate, decay, update, write("average", Ref(decay))]
    program = after(steps_of(step, state=["average"]), extract_schedule)
    assert lines(program.functions[SCHEDULE])[0] == "%1 = (0.1 / %0)"


def test_a_rate_that_reads_the_step_on_both_sides_of_its_increment_stays():
    early, taken = scheduled(0.1), gradients_of(Const(0))
    rate = statement(ir.operation("+", Ref(early), Var(STEP, True)), type=SCALAR)
    update = applied([gradient(taken, name) for name in WEIGHTS], Ref(rate))
    step = [taken, early, write(STEP, Const(1), Primitive.ASSIGN_ADD), rate, update]
    assert SCHEDULE not in after(steps_of(step), extract_schedule).functions
