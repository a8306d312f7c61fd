"""The pass gather_config."""

import pytest

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Setting
from tpu_compat.porting.passes.define_classes import define_classes
from tpu_compat.porting.passes.gather_config import gather_config
from tpu_compat.porting.passes.outline import outline

from .building import ROOT, after, dense, model_of, run_of


@pytest.mark.parametrize("count", [2, 3])
def test_a_class_with_many_of_the_models_settings_takes_them_in_one_object(count):
    layers = [dense(f"k{at}") for at in range(count)]
    for at, layer in enumerate(layers):
        layer.args = [ir.Lit(at + 2, source=Setting(at + 2, f"width{at}"))]
    program = model_of((run_of("block"), *layers, "f"), (ROOT, "top"))
    block, model = after(program, outline, define_classes, gather_config).classes.definitions
    assert model.constructors[0].args == (ir.Name("config"),) * (count == 3)
    assert block.constructors[1].args == (ir.Argument("width1", in_config=count == 3),)
