"""Small programs in the IR, built by hand."""

import re

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.dump import dump_block
from tpu_compat.porting.ir.nodes import Const, Kind, Primitive, Ref, Var, invoke
from tpu_compat.porting.ir.origins import Place, Scope
from tpu_compat.porting.ir.program import LOSS, MODEL, Program
from tpu_compat.porting.ir.shared import SharedState, VariableFacts
from tpu_compat.porting.ir.types import PER_WEIGHT, TensorType
from tpu_compat.porting.ir.verify import verify
from tpu_compat.porting.ir.weights import STEP, WeightOrder

ROOT = Scope("model_fn", "a.py", 1, None)
SCALAR, MATRIX = TensorType("float32", ()), TensorType("float32", (None, 2))
WEIGHTS = ["a", "b"]


def statement(code, *cases, line=0, scope=ROOT, writes=(), **fields):
    place, cases = Place(scope, "a.py", line), frozenset(cases or ["train"])
    return ir.Node(code, place, cases=cases, writes=frozenset(writes), **fields)


def parameters(*hints):
    return [ir.Node(ir.PARAMETER, Place(ROOT, "", 0), hint) for hint in hints]


def write(name, value, how=Primitive.ASSIGN_SUB):
    return statement(invoke(how, Var(name), value), writes=[name])


def gradients_of(objective, **keywords):
    taken = invoke(Primitive.GRADIENT, objective, ir.listed(map(Var, WEIGHTS)), **keywords)
    return statement(taken, type=PER_WEIGHT, is_pinned=True)


def gradient(gradients, weight):
    return Ref(gradients)[ir.WeightIndex(weight)]


def applied(values, rate=ir.Lit(0.1), is_share=False):  # noqa: B008
    optimizer = ir.MemberRef(ir.Member(Kind.OPTIMIZER, "SGD", hint="optimizer"))
    given = dict(optimizer=optimizer, is_share=Const(is_share), rate=rate, step=Var(STEP, True))
    call = invoke(Primitive.APPLY, ir.listed(values), ir.listed(map(Var, WEIGHTS)), **given)
    return statement(call, writes=[*WEIGHTS, STEP])


def dense(kernel, units=2, **options):
    weights = {kernel: "kernel"}
    return ir.Member(Kind.LAYER, "keras.layers.Dense", [ir.Lit(units)], options, weights, "dense")


def program_of(functions, *state, modes=("train",), layers=()):
    """Its variables are WEIGHTS, the layers' own, the global step, and `state`."""
    shared, trained = SharedState(), [*WEIGHTS, *(n for each in layers for n in each.weights)]
    for name in dict.fromkeys([*trained, STEP, *state]):
        facts = VariableFacts(name, [2], "float32", name in trained, Place(ROOT, "", 0), fill=0)
        shared.variables[name] = facts
    for each in layers:
        shared.hold(tuple(each.weights), each)
    return Program(shared, functions, frozenset(modes), stored=[*shared.variables])


def steps_of(*steps, state=()):
    """A program as it stands once its weights have their order. Each step is a list of statements."""
    blocks = {f"step{at}": ir.Block(nodes) for at, nodes in enumerate(steps)}
    program = program_of({LOSS: ir.Block([], Const(0)), **blocks}, *state)
    program.steps, program.connected = [*blocks], WEIGHTS
    program.order = WeightOrder({name: f"model/{name}" for name in WEIGHTS}, WEIGHTS)
    program.weights = program.order.covering(WEIGHTS)
    return program


def after(program, *passes):
    for each in passes:
        each(program)
        verify(program, each.__name__)
    return program


def lines(block):
    """Its dump, without the head, the types and the notes."""
    text = re.sub(r"(%\d+): .*? = ", r"\1 = ", dump_block(block))
    return [line.partition("  #")[0].strip() for line in text.splitlines()[1:]]


def model_of(*runs):
    """Each run is a scope, and the layers or function names that it applies one after the other."""
    params, nodes = parameters("features", "labels"), []
    value = Ref(params[0])
    for scope, *callees in runs:
        for line, each in enumerate(callees):
            callee = ir.MemberRef(each) if isinstance(each, ir.Member) else each
            nodes.append(statement(invoke(callee, value), line=line, scope=scope, type=MATRIX))
            value = Ref(nodes[-1])
    layers = [each for _, *callees in runs for each in callees if isinstance(each, ir.Member)]
    functions = {MODEL: ir.Block(nodes, value, params), LOSS: ir.Block([], Const(0))}
    program = program_of(functions, layers=layers)
    program.stored = []
    return program


def run_of(name, called_at=5):
    return Scope(name, "a.py", sum(map(ord, name)), ROOT, called_at=called_at)
