"""Makes a training step of the update's statements: the tape, the replicas, the schedule."""

from __future__ import annotations

import copy
import re

from tpu_compat.porting.code import dataflow
from tpu_compat.porting.code.expressions import (
    GIVEN,
    Block,
    Code,
    Expr,
    Func,
    Invoke,
    Lit,
    Node,
    Ref,
    Var,
    children,
    code,
    invoke,
    is_list,
    rewrite_block,
    walk,
    with_children,
)
from tpu_compat.porting.lifting.ordering import READ
from tpu_compat.porting.rules.training import APPLY, DENSE, SUMMED, TAPE_OF_SHARE
from tpu_compat.porting.shaping import per_weight
from tpu_compat.porting.shaping.regions import TAPES, Regions
from tpu_compat.porting.shaping.weight_loop import Weights

STEP = "global_step"
_RATE = re.compile(r"(^|_)(lr|rate)($|_)")


def sums_by_itself(step: Block) -> bool:
    """Whether the original says where the replicas' gradients are added up."""
    return any(SUMMED in (node.tag, node.hint) for node in dataflow.all_nodes(step))


def take_schedule(step: Block) -> Block | None:
    """Cut out the learning rate, as a function of the global step."""
    formula: dict[Node, None] = {}
    for node in step.nodes:
        refs = dataflow.free_refs([node])
        if (
            not dataflow.is_pinned(node)
            and dataflow.reads(node.code) <= {STEP}
            and all(r.node in formula for r in refs)
        ):
            formula[node] = None
    calls = (
        e for node in dataflow.all_nodes(step) for e in walk(node.code) if isinstance(e, Invoke)
    )
    given = [
        value for call in calls for name, value in call.keywords if name in ("rate", "lr", "alpha")
    ]
    named = [node for node in formula if any(_RATE.search(name) for _, _, name in node.names)]
    rates = [
        *(each.node for each in given if isinstance(each, Ref) and each.node in formula),
        *named[::-1],
    ]
    rate = next((node for node in rates if node.is_rate), None)
    above = dataflow.ancestors([rate] if rate else [])
    nodes = [node for node in formula if node in above]
    reads = [node for node in nodes if dataflow.reads(node.code)]
    if not rate or not reads:
        return _constant_schedule(step)
    span = step.nodes[step.nodes.index(reads[0]) : step.nodes.index(reads[-1])]
    if any(STEP in dataflow.writes(node) for node in span):
        return None
    param = Node(GIVEN, rate.place, "step")
    schedule = _copied(Block(nodes, Ref(rate), [param]), {param: param})
    kept: dict[Expr, Expr] = {
        Ref(node): Ref(param) for node in dataflow.all_nodes(schedule) if node.tag == READ
    }
    rewrite_block(
        schedule, lambda expr: Ref(param) if isinstance(expr, Var) else kept.get(expr, expr)
    )
    dataflow.prune(schedule)
    # It is computed where the original read the step.
    at, [variable] = (
        step.nodes.index(reads[0]),
        {e for n in reads for e in walk(n.code) if isinstance(e, Var)},
    )
    step.nodes.remove(rate)
    step.nodes.insert(at, rate)
    rate.code, rate.names = invoke("learning_rate", variable), [((), rate.scope, "rate")]
    dataflow.prune(step)
    return schedule


def _constant_schedule(step: Block) -> Block | None:
    """The rate is set at each step even so, or a checkpoint would bring an old one back."""
    for node in step.nodes:
        if node.tag != APPLY or not isinstance(call := node.code, Invoke):
            continue
        given = dict(call.keywords)
        if isinstance(rate := given.get("rate"), Lit):
            given["rate"] = invoke("learning_rate", Var(STEP, True))
            node.code = invoke(call.callee, *call.args, **given)
            return Block([], rate, [Node(GIVEN, node.place, "step")])
    return None


def _copied(block: Block, copies: dict[Node, Node]) -> Block:
    def changed(expr: Expr) -> Expr:
        if isinstance(expr, Func):
            return Func(_copied(expr.block, copies), expr.name, expr.decorator)
        if isinstance(expr, Ref):
            return Ref(copies[expr.node], expr.path)
        return with_children(expr, [changed(each) for each in children(expr)])

    for node in [*block.params, *block.nodes]:
        twin = copies.setdefault(node, copy.copy(node))
        twin.code = changed(node.code)
    params, nodes = ([copies[node] for node in each] for each in (block.params, block.nodes))
    return Block(nodes, block.result and changed(block.result), params)


def finish(regions: Regions, weights: Weights, trained: list[str]) -> None:
    """`trained` are the weights that a tape has a gradient for, unless it is told otherwise."""
    step = regions.step
    own_sums = sums_by_itself(step)
    tapes = [node for node in step.nodes if node.tag in TAPES]
    is_direct = _go_straight_to_keras(step, tapes)
    taped = dataflow.ancestors(ref.node for node in tapes for ref in dataflow.refs(node.code))
    for node in tapes:
        assert isinstance(node.code, Invoke)
        objective, listed = node.code.args
        names = [each.name for each in children(listed) if isinstance(each, Var)]
        if node.tag == TAPE_OF_SHARE or (is_direct and not own_sums):
            share = code(
                "[each / replicas() for each in {}]" if is_list(objective) else "{} / replicas()",
                objective,
            )
            scaled = Node(
                share,
                node.place,
                "share",
                cases=node.cases,
                comment="The optimizer adds up the replicas' gradients.",
            )
            step.nodes.insert(step.nodes.index(node), scaled)
            taped.add(scaled)
            objective = Ref(scaled)
        if set(names) == set(trained):
            node.code = invoke("tape.gradient", objective, weights.code)
        else:
            node.code = invoke(
                "gradients_of",
                Code("tape"),
                objective,
                weights.code,
                weights.some(names, node.place),
            )
        if not (own_sums or is_direct):
            node.code = invoke("mean_over_replicas", node.code)
    step.nodes = [
        each
        for node in step.nodes
        for each in (
            _applied(node, weights, is_direct and not own_sums) if node.tag == APPLY else [node]
        )
    ]
    if tapes:
        _open_tape(step, taped | {regions.outputs, regions.losses}, len(tapes) > 1)
    per_weight.share_repeats(step)
    per_weight.roll(step, weights)


def _go_straight_to_keras(step: Block, tapes: list[Node]) -> bool:
    """Whether nothing lies between the gradients and the Keras optimizers, which sum them."""
    gradients = set(tapes)
    for node in step.nodes:
        if any(ref.node in gradients for ref in dataflow.refs(node.code)) and node.tag != APPLY:
            if node.tag != DENSE and node.hint != "gradient":
                return False
            gradients.add(node)
    return True


def _applied(node: Node, weights: Weights, is_share: bool) -> list[Node]:
    call = node.code
    assert isinstance(call, Invoke) and isinstance(call.callee, Code)
    [optimizer], (gradients, variables), given = call.callee.args, call.args, dict(call.keywords)

    def statement(expr: Expr, *written: str) -> Node:
        return Node(expr, node.place, cases=node.cases, writes=frozenset(written), tag="effect")

    summed = is_share or node.hint == SUMMED
    names = [each.name for each in children(variables) if isinstance(each, Var)]
    listed = "{}" if len(names) == len(weights.names) else "without_none({})"
    listed = listed if summed else f"shares({listed})"
    node.code = Invoke(call.callee, (gradients, weights.some(names, node.place)))
    node.wraps = listed
    node.tag, node.hint, node.writes = per_weight.PARALLEL, "gradient", node.writes - {STEP}
    before = (
        [statement(code("{}.learning_rate = {}", optimizer, given["rate"]), *node.writes)]
        if "rate" in given
        else []
    )
    after = [statement(code("{}.assign_add(1)", given["step"]), STEP)] if "step" in given else []
    return [*before, node, *after]


def _open_tape(step: Block, taped: set[Node], persistent: bool) -> None:
    """All that is differentiated moves up to the loss, as far as its order allows."""
    before = dataflow.predecessors(step.nodes)
    for node in [each for each in step.nodes if each in taped and each.hint == "share"]:
        last = max(step.nodes.index(each) for each in before[node])
        step.nodes.remove(node)
        step.nodes.insert(last + 1, node)
    turns = [at for at, node in enumerate(step.nodes) if node in taped]
    place = step.nodes[turns[0]].place
    closing = Node(Code("pass"), place, tag=dataflow.CLOSES, is_pinned=True)
    step.nodes.insert(turns[-1] + 1, closing)
    opening = Code("tf.GradientTape(persistent=True)" if persistent else "tf.GradientTape()")
    step.nodes.insert(turns[0], Node(opening, place, tag=dataflow.OPENS, is_pinned=True))
