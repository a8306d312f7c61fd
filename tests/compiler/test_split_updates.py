"""The pass split_updates."""

from tpu_compat.porting.ir.nodes import Const
from tpu_compat.porting.ir.weights import STEP
from tpu_compat.porting.passes.split_updates import split_updates

from .building import WEIGHTS, after, applied, lines, steps_of


def test_the_rate_is_set_before_the_update_and_the_step_is_counted_after_it():
    program = after(steps_of([applied([Const(1), Const(2)])]), split_updates)
    [step] = program.step_blocks
    rate, update, count = lines(step)
    assert (rate, count) == ("%0 = SET_RATE(<SGD()>, 0.1)", "%2 = ASSIGN_ADD(@global_step, 1)")
    assert update.startswith("%1 = APPLY([1, 2], weights") and "rate" not in update
    assert [sorted(node.writes) for node in step.nodes] == [WEIGHTS, WEIGHTS, [STEP]]
