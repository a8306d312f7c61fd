"""Cuts the merged modes into the model, the loss, the training step and the evaluation."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from tpu_compat.porting.ir import dataflow, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.modes import EVAL, TRAIN
from tpu_compat.porting.ir.origins import Place, Setting, leaves
from tpu_compat.porting.ir.program import EVALUATION, LOSS, MERGED, METRICS, MODEL, Program
from tpu_compat.porting.ir.shared import refusal
from tpu_compat.porting.ir.types import UNKNOWN, DictType, Type, one_or_several, stays_in_layer

_STEP = "train_step"


def split_model(program: Program) -> None:
    """Leaves the functions MODEL and LOSS, a step that calls them, and EVALUATION if there is one.

    LOSS and EVALUATION take the features, the labels and the model's outputs.
    """
    whole, modes = program.functions.pop(MERGED), program.modes
    (features, labels), nodes = whole.params, whole.nodes
    loss, predictions = ir.arguments(whole.result)[0], ir.entries(ir.arguments(whole.result)[1])
    of_loss = _above([loss], nodes)
    in_model = _model(whole, of_loss, predictions)
    _widen(nodes, in_model, features, modes)
    in_several = [node for node in nodes if len(node.cases) > 1]
    in_loss = (of_loss | dataflow.ancestors(in_several)).intersection(nodes) - in_model
    rest = [node for node in nodes if node not in in_model and node not in in_loss]
    place = Place(features.scope, "", 0)
    outputs = ir.Node(ir.PARAMETER, place, "outputs")
    model = ir.Block([node for node in nodes if node in in_model], None, [features, labels])
    losses = ir.Block(
        [node for node in nodes if node in in_loss], loss, [features, labels, outputs]
    )
    call_model, call_loss = stand_in(model, "outputs", place), stand_in(losses, "loss", place)
    groups = dict.fromkeys(in_model, call_model) | dict.fromkeys(in_loss, call_loss)
    trained = [node for node in nodes if TRAIN in node.cases]
    order = _training_order(trained, groups, call_model, call_loss)

    named = _give_outputs(model, ir.Block([*losses.nodes, *rest], loss), losses, predictions, modes)
    loss = _give_losses(losses, rest, call_loss)
    takes_labels = any(ref.node is labels for ref in dataflow.refs_in(model))
    call_model.code = ir.invoke(
        ir.Primitive.MODEL, ir.Ref(features), labels=ir.Ref(labels) if takes_labels else None
    )
    used = {ref.node for ref in dataflow.refs_in(losses)}
    given = {param.hint: ir.Ref(param) for param in losses.params if param in used}
    call_loss.code = ir.invoke(ir.Primitive.LOSS, ir.Const(True), **given)
    call_model.type = outputs.type = DictType({key: type_of(each) for key, each in named.items()})
    program.functions |= {MODEL: model, LOSS: losses}
    if EVAL in modes:
        evaluated = [node for node in rest if EVAL in node.cases]
        _evaluate(program, ir.Block([call_loss, *evaluated], loss, losses.params))
    step = program.functions[_STEP] = ir.Block(order, loss, [features, labels])
    ir.rewrite_block(step, dataflow.replacing({ir.Ref(outputs): ir.Ref(call_model)}))
    program.steps, program.predictions = [_STEP], program.predictions or [*(predictions or named)]
    _note_needs(program, [model, losses], step)
    if program.earlier_steps:
        _split_steps(program, step, [call_model, call_loss])


def _split_steps(program: Program, whole: ir.Block, forward: list[ir.Node]) -> None:
    """Each train op that a hook runs gets a step of its own, with the statements that write for it."""
    earlier = dict(program.earlier_steps)
    written = [name for names in earlier.values() for name in names]
    if any(node.writes for node in forward) or len(set(written)) < len(written):
        what = "the train ops that hooks run share a variable, or the forward pass updates one"
        raise refusal(next((n.place for n in whole.nodes if n.writes and n.place.file), None), what)
    for name, own in [*earlier.items(), (_STEP, None)]:
        copies: dict[ir.Node, ir.Node] = {}
        step = program.functions[name] = dataflow.copied(whole, copies)
        for node in (each for each in whole.nodes if each not in forward):
            writes = dataflow.writes(node)
            if dataflow.has_effect(node) and not (
                writes & own if own else writes.isdisjoint(written)
            ):
                step.nodes.remove(copies[node])
        step.result = None if own else step.result
        dataflow.prune(step)
    program.steps = [*earlier, _STEP]


def stand_in(block: ir.Block, hint: str, place: Place) -> ir.Node:
    """A statement for a call of the block."""
    node = ir.Node(ir.Const(None), place, hint, is_pinned=True, is_effect=True)
    node.writes = frozenset().union(*map(dataflow.writes, block.nodes))
    node.reads = frozenset().union(*map(dataflow.touches, block.nodes))
    return node


def type_of(expr: ir.Expr | None) -> Type:
    return expr.type if isinstance(expr, ir.Ref) else UNKNOWN


def _give_outputs(
    model: ir.Block,
    later: ir.Block,
    losses: ir.Block,
    predictions: Mapping[str, ir.Expr],
    modes: ir.Cases,
) -> dict[str, ir.Expr]:
    """Have the model return the predictions and all that `later` needs of it, by their keys."""
    own = set(model.nodes)
    taken = [ref for ref in dataflow.free_refs(later.nodes, later.result) if ref.node in own]
    keys = {value: key for key, value in reversed([*predictions.items()])}
    named = dict(predictions)
    for ref in taken:
        if ref not in keys:
            otherwise = "logits" if len(taken) == 1 else ref.node.hint
            wish = naming.author_name(ref, None, True) or otherwise
            keys[ref] = naming.fresh(naming.snake(wish), named)
            named[keys[ref]] = ref
    model.result = ir.keyed(named.items())
    if any(ref.node.cases and ref.node.cases < modes for ref in dataflow.refs(model.result)):
        model.result = ir.invoke("computed", model.result)
    outputs = ir.Ref(losses.params[-1])
    ir.rewrite_block(later, dataflow.replacing({ref: outputs[keys[ref]] for ref in taken}))
    losses.result = later.result
    return named


def _give_losses(losses: ir.Block, rest: list[ir.Node], call: ir.Node) -> ir.Ref:
    """Have the block return the loss and all that `rest` needs of it. Returns the call's loss."""
    own, loss = set(losses.nodes), losses.result
    assert loss
    extra = [ref for ref in dataflow.free_refs(rest) if ref.node in own and ref != loss]
    results = [loss, *extra]
    losses.result, parts = ir.one_or_tuple(results), ir.parts_of(call, len(results))
    call.type = one_or_several([*map(type_of, results)])
    names = ["loss", *(naming.suggested_name(ref, None) for ref in extra)]
    call.names = [(part.path, call.scope, name) for part, name in zip(parts, names)]
    moved: dict[ir.Expr, ir.Expr] = {
        old: new for old, new in zip(results, parts) if isinstance(old, ir.Ref)
    }
    ir.rewrite_block(ir.Block(rest), dataflow.replacing(moved))
    return parts[0]


def _evaluate(program: Program, block: ir.Block) -> None:
    """`block` begins with the training's call of the loss. Its mean becomes the first metric."""
    original = block.nodes[0]
    assert isinstance(original.code, ir.Invoke) and block.result
    call = block.nodes[0] = dataclasses.replace(
        original, code=original.code.updated(ir.Const(False))
    )
    mean = ir.MemberRef(ir.Member(ir.Kind.METRIC, "keras.metrics.Mean", hint="loss"))
    block.nodes.append(
        ir.Node(ir.method(mean, "update_state", block.result), call.place, is_effect=True)
    )
    block.result, results = None, program.functions[METRICS]
    ir.rewrite_block(block, dataflow.replacing({ir.Ref(original): ir.Ref(call)}))
    results.result = ir.keyed(
        {"loss": ir.method(mean, "result"), **ir.entries(results.result)}.items()
    )
    program.functions[EVALUATION] = block


def _note_needs(program: Program, forward: list[ir.Block], step: ir.Block) -> None:
    """Which variables are stored and trained, and whether the batch size is written into the code."""
    used = [each.name for each in ir.walk_block(step) if isinstance(each, ir.Var)]
    program.stored = [*dict.fromkeys([*program.stored, *used])]
    nodes = (node for block in forward for node in block.nodes if TRAIN in node.cases)
    read = {name for node in nodes for name in dataflow.reads(node.code)}
    program.connected = [
        name
        for name, facts in program.shared.variables.items()
        if facts.trainable and (name in read or facts.regularizer)
    ]
    exprs = (each for block in (*forward, step) for each in ir.walk_block(block))
    sources = (
        leaf for e in exprs if isinstance(e, ir.Lit) and e.source for leaf in leaves(e.source)
    )
    # TPUEstimator's own key in `params`.
    program.fixed_batch |= any(isinstance(e, Setting) and e.name == "batch_size" for e in sources)


def _above(exprs: Collection[ir.Expr], nodes: Collection[ir.Node]) -> set[ir.Node]:
    return dataflow.ancestors(r.node for e in exprs for r in dataflow.refs(e)).intersection(nodes)


def _model(
    whole: ir.Block, of_loss: set[ir.Node], predictions: Mapping[str, ir.Expr]
) -> set[ir.Node]:
    """The predictions, every layer, and what else applies or updates a variable before the loss."""
    nodes = whole.nodes
    on_features, on_labels = (dataflow.descendants([param], nodes) for param in whole.params)
    end = max(
        (
            node.time
            for node in of_loss
            if TRAIN in node.cases and not ir.calls(node.code, ir.Primitive.READ)
        ),
        default=0,
    )
    end = min([end, *(n.time for n in nodes if ir.calls(n.code, ir.Primitive.GRADIENT))])
    roots = _above(predictions.values(), nodes)
    for node in nodes:
        has_layer = any(
            isinstance(e, ir.MemberRef) and e.member.kind.is_layer for e in ir.walk(node.code)
        )
        is_forward = TRAIN in node.cases and node.time < end and dataflow.has_effect(node)
        applies = node in of_loss and node in on_features and node not in on_labels
        if has_layer or is_forward or (applies and dataflow.reads(node.code)):
            roots.add(node)
    model = dataflow.ancestors(roots).intersection(nodes)
    for node in nodes:
        if any(ref.node in model and stays_in_layer(ref.type) for ref in dataflow.refs(node.code)):
            model |= dataflow.ancestors([node]).intersection(nodes)
    for node in nodes:
        if isinstance(node.code, ir.Choice) and all(
            r.node in model for r in dataflow.refs(node.code)
        ):
            model.add(node)
        if node in model and any(
            e in (ir.Primitive.GRADIENT, ir.Primitive.PENALTIES) for e in ir.walk(node.code)
        ):
            late = next(n for n in nodes if n in roots and node in dataflow.ancestors([n]))
            what = "the model runs again after the gradients or the loss are taken, as with a second training op"
            raise refusal(late.place, what)
    return model


def _widen(nodes: list[ir.Node], model: set[ir.Node], features: ir.Node, modes: ir.Cases) -> None:
    """The predictions' last steps, such as a softmax, may as well run in training too."""
    trained = [node for node in nodes if TRAIN in node.cases]
    before_training = dataflow.ancestors(trained)
    offered = {
        ref.path for node in trained for ref in dataflow.refs(node.code) if ref.node is features
    }
    written: set[str] = set()
    for node in nodes:
        written.update(dataflow.writes(node) if TRAIN in node.cases else ())
        is_plain = not any(
            isinstance(each, ir.MemberRef | ir.Choice) for each in ir.walk(node.code)
        )
        is_plain &= ir.Primitive.INNER_GRADIENT not in ir.walk(node.code)
        is_plain &= not dataflow.blocks(node.code) and not dataflow.is_pinned(node)
        # In training, one that follows the update would read the new weights.
        is_plain &= written.isdisjoint(dataflow.reads(node.code))
        refs = dataflow.refs(node.code)
        is_ready = all(
            r.path in offered if r.node is features else r.node.cases == modes for r in refs
        )
        if node in model and node not in before_training and is_plain and is_ready:
            node.cases = modes


def _training_order(
    nodes: list[ir.Node], groups: Mapping[ir.Node, ir.Node], model: ir.Node, loss: ir.Node
) -> list[ir.Node]:
    """The step's statements: the calls of the model and the loss, and next what else is differentiated."""
    before: dict[ir.Node, set[ir.Node]] = {model: set(), loss: {model}}
    for node, earlier in dataflow.predecessors(nodes).items():
        own = groups.get(node, node)
        before.setdefault(own, set()).update({groups.get(each, each) for each in earlier} - {own})
    gradients = {node for node in nodes if ir.calls(node.code, ir.Primitive.GRADIENT)}
    taped = _above([ir.arguments(node.code)[0] for node in gradients], nodes)
    wished = sorted((n for n in nodes if n not in groups), key=lambda node: node not in taped)
    try:
        order = dataflow.topological([model, loss, *wished], before)
    except dataflow.Cycle as cycle:
        where = next((node.place for node in cycle.nodes if node.place.file), None)
        what = "a part of the update must run in the middle of the forward pass"
        raise refusal(where, what) from None
    return order
