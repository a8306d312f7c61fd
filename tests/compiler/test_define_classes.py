"""The pass define_classes."""

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.nodes import Primitive
from tpu_compat.porting.passes.define_classes import define_classes
from tpu_compat.porting.passes.outline import outline

from .building import ROOT, after, dense, model_of, run_of


def defined(*widths, lines_apart=False):
    runs = [
        (run_of("block", 5 + at * lines_apart), dense(f"k{at}", width), "f", "g")
        for at, width in enumerate(widths)
    ]
    return after(model_of(*runs, (ROOT, "top")), outline, define_classes).classes


def test_units_that_differ_in_a_number_share_a_class_that_takes_it():
    block, model = defined(2, 3, lines_apart=True).definitions
    assert (block.name, model.name) == ("Block", "Model")
    assert block.constructors[0].args == (ir.Argument("value"),)
    assert [dict(each.keywords)["value"] for each in model.constructors] == [ir.Lit(2), ir.Lit(3)]


def test_a_row_of_like_calls_is_a_list_and_a_loop():
    classes = defined(2, 2, 2)
    [made] = classes.definitions[-1].constructors
    assert made.callee is Primitive.REPEAT and made.args[1] == ir.Lit(3)
    assert isinstance(classes.root.block.nodes[0].code, ir.ForLoop)
    assert ir.path_text(classes.path(classes.root, "k2")) == ".blocks[2].dense.kernel"
