"""The pass outline."""

from tpu_compat.porting.ir.nodes import Kind
from tpu_compat.porting.ir.program import MODEL
from tpu_compat.porting.passes.outline import outline

from .building import ROOT, after, dense, model_of, run_of


def kinds(*runs):
    return [each.kind for each in after(model_of(*runs, (ROOT, "top")), outline).classes.units]


def test_a_function_with_weights_is_a_class_and_one_without_stays_a_function():
    runs = (run_of("block"), dense("k"), "f", "g"), (run_of("gelu"), "f", "g", "h")
    assert kinds(*runs) == [Kind.CLASS, Kind.FUNCTION, Kind.CLASS]


def test_a_short_function_is_written_out_where_it_is_called():
    assert kinds((run_of("block"), dense("k"), "f")) == [Kind.CLASS]


def test_a_second_run_on_the_same_weights_is_the_same_layer():
    layer = dense("k")
    runs = [(run_of("block"), layer, "f", "g") for _ in range(2)]
    program = after(model_of(*runs, (ROOT, "top")), outline)
    first, second, _ = program.functions[MODEL].nodes
    assert len(program.classes.units) == 2 and first.code.callee == second.code.callee
