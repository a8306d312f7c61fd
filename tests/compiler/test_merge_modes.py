"""The pass merge_modes."""

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.nodes import Kind, Ref, invoke
from tpu_compat.porting.ir.program import MERGED
from tpu_compat.porting.passes.merge_modes import merge_modes

from .building import after, lines, parameters, program_of, statement


def mode(name, *codes):
    """Each code is a function of the value before it, and has a line of its own."""
    params, nodes = parameters("features", "labels"), []
    value = Ref(params[0])
    for line, code in codes:
        nodes.append(statement(code(value), name, line=line))
        value = Ref(nodes[-1])
    return ir.Block(nodes, ir.keyed([("y", value)]) if name == "infer" else value, params)


def merged(train, infer):
    functions = {"train": mode("train", *train), "infer": mode("infer", *infer)}
    return after(program_of(functions, modes=functions), merge_modes).functions[MERGED]


def relu(x):
    return invoke("relu", x)


def test_what_the_modes_share_is_there_once():
    block = merged([(1, relu), (2, lambda x: invoke("mean", x))], [(1, relu)])
    assert lines(block) == ["%2 = relu(%0)", "%3 = mean(%2)", "return (%3, {'y': %2})"]
    assert [sorted(node.cases) for node in block.nodes] == [["infer", "train"], ["train"]]


def test_another_number_becomes_a_choice_and_another_line_stays_apart():
    def scaled(factor):
        return lambda x: ir.operation("*", x, ir.Lit(factor))

    assert (
        lines(merged([(1, scaled(2))], [(1, scaled(3))]))[0]
        == "%2 = (%0 * choice(train: 2, infer: 3))"
    )
    assert len(merged([(1, relu)], [(2, relu)]).nodes) == 2


def test_dropout_that_only_training_has_gets_a_flag():
    layer = ir.MemberRef(ir.Member(Kind.DROPOUT, "Dropout"))
    block = merged([(1, lambda x: invoke(layer, x, training=ir.Lit(True))), (2, relu)], [(2, relu)])
    assert lines(block)[:2] == [
        "%2 = <Dropout()>(%0, training=choice(train: True, infer: False))",
        "%3 = relu(%2)",
    ]
