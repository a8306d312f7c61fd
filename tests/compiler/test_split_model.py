"""The pass split_model."""

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.nodes import Ref, invoke
from tpu_compat.porting.ir.program import EVALUATION, LOSS, MERGED, METRICS, MODEL
from tpu_compat.porting.passes.split_model import split_model

from .building import (
    MATRIX,
    SCALAR,
    after,
    dense,
    gradient,
    gradients_of,
    lines,
    parameters,
    program_of,
    statement,
    write,
)


def whole(*later):
    features, labels = params = parameters("features", "labels")
    both, layer = ("train", "eval"), dense("a")
    logits = statement(invoke(ir.MemberRef(layer), Ref(features)), *both, "infer", type=MATRIX)
    loss = statement(invoke("error", Ref(logits), Ref(labels)), *both, type=SCALAR)
    nodes = [logits, loss, gradients := gradients_of(Ref(loss))]
    nodes += [make(gradients) for make in later]
    block = ir.Block(nodes, ir.tupled([Ref(loss), ir.keyed([("y", Ref(logits))])]), params)
    functions = {MERGED: block, METRICS: ir.Block([], ir.keyed(()))}
    return program_of(functions, modes=[*both, "infer"], layers=[layer])


def test_the_step_calls_the_model_and_the_loss():
    program = after(whole(lambda g: write("a", gradient(g, "a"))), split_model)
    model, loss, evaluation = (lines(program.functions[k]) for k in (MODEL, LOSS, EVALUATION))
    assert model == ["%2 = <keras.layers.Dense(2)>(%0)", "return {'y': %2}"]
    assert loss == ["%3 = error(%2['y'], %1)", "return %3"]
    assert lines(*program.step_blocks)[:3] == [
        "%2 = MODEL(%0)",
        "%3 = LOSS(True, labels=%1, outputs=%2)",
        "%4 = GRADIENT(%3, [@a, @b])",
    ]
    assert evaluation[0] == "%3 = LOSS(False, labels=%1, outputs=%2)"
    assert (program.predictions, program.connected) == (["y"], ["a"])
