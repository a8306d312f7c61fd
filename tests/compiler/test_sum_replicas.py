"""The pass sum_replicas."""

import pytest

from tpu_compat.porting.ir.nodes import Primitive, Ref, invoke
from tpu_compat.porting.passes.sum_replicas import sum_replicas

from .building import (
    SCALAR,
    WEIGHTS,
    after,
    applied,
    gradient,
    gradients_of,
    lines,
    statement,
    steps_of,
)


def step(between=None, hint=""):
    loss = statement(invoke("loss"), type=SCALAR, hint=hint)
    nodes = [loss, taken := gradients_of(Ref(loss))]
    values = [gradient(taken, name) for name in WEIGHTS]
    if between:
        nodes += [statement(invoke(between, each), hint=hint) for each in values]
        values = [Ref(node) for node in nodes[-2:]]
    return [*nodes, applied(values)]


def summed(*steps):
    program = after(steps_of(*steps), sum_replicas)
    return ["\n".join(lines(block)) for block in program.step_blocks]


@pytest.mark.parametrize("between", [None, Primitive.DENSIFY])
def test_an_optimizer_that_gets_the_gradients_as_they_are_adds_up_their_shares(between):
    [text] = summed(step(between))
    assert "%1 = SHARE(%0)\n%2 = GRADIENT(%1, " in text and "is_share=True" in text
    assert "REPLICA_MEAN" not in text


@pytest.mark.parametrize("hint", ["", "summed", "gradient", "share"])
def test_gradients_are_averaged_before_clipping_whatever_things_are_called(hint):
    [text] = summed(step("clip", hint))
    assert "REPLICA_MEAN(GRADIENT(%0, " in text and "is_share=False" in text


def test_each_train_op_is_judged_by_itself_and_its_own_sums_are_left_alone():
    own, plain = summed(step(Primitive.REPLICA_SUM), step("clip"))
    assert "REPLICA_MEAN" not in own and "SHARE" not in own and "REPLICA_MEAN" in plain
