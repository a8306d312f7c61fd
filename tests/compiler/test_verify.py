"""Each check of `verify` is shown a damaged program."""

import pytest

from tpu_compat.porting import passes
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.nodes import Const, Primitive, Ref, Var, invoke
from tpu_compat.porting.ir.types import TensorType, TupleType
from tpu_compat.porting.ir.verify import InvalidIR

from .building import MATRIX, SCALAR, gradients_of, parameters, program_of, statement, steps_of

A, B = parameters("a", "b")
VALUE = statement(invoke("f"), type=MATRIX)
PAIR = statement(invoke("f"), type=TupleType((SCALAR, SCALAR)))
COUNT = statement(invoke("f"), type=TensorType("int32", ()))
TWICE = ir.Choice(((frozenset(["train"]), Const(1)), (frozenset(["train", "eval"]), Const(2))))
INNER = statement(ir.Func(ir.Block([VALUE], Ref(VALUE))))
FAULTS = {
    "is defined twice": [VALUE, VALUE],
    "is a misplaced parameter": [A],
    "not defined before it": [statement(Ref(VALUE)), VALUE],
    "uses a value that is not defined": [INNER, statement(Ref(VALUE))],
    "not computed for eval": [VALUE, statement(invoke("f", Ref(VALUE)), "train", "eval")],
    "takes the part .2,. of a": [PAIR, statement(Ref(PAIR)[2])],
    "takes the part": [VALUE, statement(Ref(VALUE)[ir.Field("values")])],
    "uses an unknown variable": [statement(Var("c"))],
    "writes an unknown variable": [statement(invoke("f"), writes=["c"])],
    "writes a and does not say so": [statement(invoke(Primitive.ASSIGN, Var("a"), Const(1)))],
    "two values for one case": [statement(TWICE)],
    "too few or many lists": [statement(ir.ForLoop(ir.Block([], None, [A, B]), (Const(()),)))],
    "gradient of an integer": [COUNT, gradients_of(Ref(COUNT))],
    "is not pinned": [statement(gradients_of(Const(0)).code)],
}


@pytest.mark.parametrize("said", FAULTS)
def test_a_pass_that_damages_the_program_is_named(said):
    def careless(program):
        program.functions["step0"].nodes = FAULTS[said]

    with pytest.raises(InvalidIR, match=f"^after careless, in step0, the statement .*{said}"):
        passes.run(steps_of([]), [careless])


def test_a_value_of_one_mode_may_be_chosen_in_that_mode_or_returned():
    options = (frozenset(["train"]), Ref(VALUE)), (frozenset(["eval"]), Const(0))
    chosen = statement(ir.Choice(options), "train", "eval")
    program = program_of({"f": ir.Block([VALUE, chosen], Ref(VALUE))})
    passes.run(program, [])
    chosen.code = ir.Choice(((options[0][0], Const(0)), (options[1][0], Ref(VALUE))))
    with pytest.raises(InvalidIR, match="after lifting, .* not computed for eval"):
        passes.run(program, [])
