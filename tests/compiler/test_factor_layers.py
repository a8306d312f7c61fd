"""The pass factor_layers."""

import pytest

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.nodes import invoke
from tpu_compat.porting.passes.define_classes import define_classes
from tpu_compat.porting.passes.factor_layers import factor_layers
from tpu_compat.porting.passes.outline import outline

from .building import ROOT, after, dense, model_of


@pytest.mark.parametrize(("count", "callee"), [(3, "keras.layers.Dense"), (4, "dense")])
def test_many_layers_with_one_kind_of_initialiser_get_a_function(count, callee):
    program = model_of((ROOT, *(dense(f"k{at}") for at in range(count))))
    for facts in program.shared.variables.values():
        facts.initializer = invoke("Normal", stddev=ir.Lit(0.02))
    classes = after(program, outline, define_classes, factor_layers).classes
    assert {each.callee.text for each in classes.definitions[-1].constructors} == {callee}
    assert [*classes.factories.values()] == ["dense"] * (count == 4)
