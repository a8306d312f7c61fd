"""Cuts the merged modes into the model, the loss, the training step and the evaluation."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from tpu_compat.porting.code import dataflow, naming, printing
from tpu_compat.porting.code.expressions import (
    GIVEN,
    Block,
    Cases,
    Choice,
    Code,
    Expr,
    Node,
    Part,
    Ref,
    arguments,
    invoke,
    keyed,
    one_or_tuple,
    parts_of,
    rewrite,
    walk,
)
from tpu_compat.porting.lifting import ordering
from tpu_compat.porting.lifting.holdings import refusal
from tpu_compat.porting.rules.losses import PENALTIES
from tpu_compat.porting.rules.training import TAPE, TAPE_OF_SHARE
from tpu_compat.porting.tracing.records import Place

TRAIN, EVAL, PREDICT = "train", "eval", "infer"
TAPES = (TAPE, TAPE_OF_SHARE)


@dataclasses.dataclass
class Regions:
    """All blocks share `features` and `labels`. In the last three, `outputs` is the model's result."""

    features: Node
    labels: Node
    outputs: Node
    model: Block
    loss: Block
    # The statement that stands for the loss's call. Like `outputs`, its code is the caller's to write.
    losses: Node
    step: Block
    evaluation: Block | None
    predictions: list[str]  # the keys of `outputs` that PREDICT has, or all without it


def cut(whole: Block, loss: Expr, predictions: Mapping[str, Expr], modes: Cases) -> Regions:
    features, labels = whole.params
    nodes = whole.nodes
    of_loss = _above([loss], nodes)
    model = _model(whole, of_loss, predictions)
    _widen(nodes, model, features, modes)
    shared = [node for node in nodes if len(node.cases) > 1]
    in_loss = (of_loss | dataflow.ancestors(shared)).intersection(nodes) - model
    rest = [node for node in nodes if node not in model and node not in in_loss]
    order = _training_order([node for node in nodes if TRAIN in node.cases], model, in_loss, loss)
    place = Place(features.scope, "", 0)
    outputs, losses = (
        Node(Code("None"), place, hint, is_pinned=True, tag="effect")
        for hint in ("outputs", "loss")
    )
    blocks = of_model, of_losses = [
        Block([node for node in nodes if node in group]) for group in (model, in_loss)
    ]
    outputs.writes, losses.writes = (
        frozenset().union(*map(dataflow.writes, b.nodes)) for b in blocks
    )
    outputs.reads, losses.reads = (
        frozenset().union(*map(dataflow.touches, b.nodes)) for b in blocks
    )

    taken = [
        ref for ref in dataflow.free_refs([*of_losses.nodes, *rest], loss) if ref.node in model
    ]
    keys = {value: key for key, value in reversed([*predictions.items()])}
    named = dict(predictions)
    for ref in taken:
        if ref not in keys:
            wish = printing.author_name(ref, None, True) or (
                "logits" if len(taken) == 1 else ref.node.hint
            )
            keys[ref] = naming.fresh(naming.snake(wish), named)
            named[keys[ref]] = ref
    of_model.result, of_model.params = keyed(named.items()), [features, labels]
    if any(ref.node.cases and ref.node.cases < modes for ref in dataflow.refs(of_model.result)):
        of_model.result = invoke("computed", of_model.result)
    from_model = dataflow.replacing({ref: Ref(outputs, (f"[{keys[ref]!r}]",)) for ref in taken})
    for node in [*of_losses.nodes, *rest]:
        node.code = rewrite(node.code, from_model)

    loss = rewrite(loss, from_model)
    extra = [ref for ref in dataflow.free_refs(rest) if ref.node in in_loss and ref != loss]
    of_losses.result = one_or_tuple([loss, *extra])
    parts = parts_of(losses, 1 + len(extra))
    losses.width = len(parts) * (len(parts) > 1)
    names = ["loss", *(printing.suggested_name(ref, None) for ref in extra)]
    losses.names = [(part.path, place.scope, name) for part, name in zip(parts, names)]
    moved = dict(zip([loss, *extra], parts))
    from_loss = dataflow.replacing({old: new for old, new in moved.items() if isinstance(old, Ref)})
    for node in rest:
        node.code = rewrite(node.code, from_loss)

    stand_ins = {"model": outputs, "loss": losses}
    step = Block([stand_ins[each] if isinstance(each, str) else each for each in order], parts[0])
    evaluation = Block([losses, *(node for node in rest if EVAL in node.cases)], parts[0])
    return Regions(
        features,
        labels,
        outputs,
        of_model,
        of_losses,
        losses,
        step,
        evaluation if EVAL in modes else None,
        [*(predictions or named)],
    )


def _above(exprs: Collection[Expr], nodes: Collection[Node]) -> set[Node]:
    return dataflow.ancestors(r.node for e in exprs for r in dataflow.refs(e)).intersection(nodes)


def _below(param: Node, nodes: list[Node]) -> set[Node]:
    found = {param}
    for node in nodes:
        if any(ref.node in found for ref in dataflow.refs(node.code)):
            found.add(node)
    return found


def _model(whole: Block, of_loss: set[Node], predictions: Mapping[str, Expr]) -> set[Node]:
    """The predictions, every layer, and what else applies or updates a variable before the loss."""
    nodes = whole.nodes
    on_features, on_labels = (_below(param, nodes) for param in whole.params)
    end = max(
        (node.time for node in of_loss if TRAIN in node.cases and node.tag != ordering.READ),
        default=0,
    )
    roots = _above(predictions.values(), nodes)
    for node in nodes:
        has_layer = any(isinstance(e, Part) and e.member.kind == "layer" for e in walk(node.code))
        is_forward = TRAIN in node.cases and node.time < end and dataflow.has_effect(node)
        applies = node in of_loss and node in on_features and node not in on_labels
        if has_layer or is_forward or (applies and dataflow.reads(node.code)):
            roots.add(node)
    model = dataflow.ancestors(roots).intersection(nodes)
    for node in nodes:
        if isinstance(node.code, Choice) and all(r.node in model for r in dataflow.refs(node.code)):
            model.add(node)
        if node in model and (node.tag in TAPES or PENALTIES in walk(node.code)):
            late = next(n for n in nodes if n in roots and node in dataflow.ancestors([n]))
            what = "the model runs again after the gradients or the loss are taken, as with a second training op"
            raise refusal(late.place, what)
    return model


def _widen(nodes: list[Node], model: set[Node], features: Node, modes: Cases) -> None:
    """The predictions' last steps, such as a softmax, may as well run in training too."""
    trained = [node for node in nodes if TRAIN in node.cases]
    before_training = dataflow.ancestors(trained)
    offered = {
        ref.path for node in trained for ref in dataflow.refs(node.code) if ref.node is features
    }
    for node in nodes:
        is_plain = not any(isinstance(each, Part | Choice) for each in walk(node.code))
        is_plain &= not dataflow.blocks(node.code) and not dataflow.is_pinned(node)
        refs = dataflow.refs(node.code)
        is_ready = all(
            r.path in offered if r.node is features else r.node.cases == modes for r in refs
        )
        if node in model and node not in before_training and is_plain and is_ready:
            node.cases = modes


def _training_order(
    nodes: list[Node], model: set[Node], in_loss: set[Node], loss: Expr
) -> list[Node | str]:
    """With the model and the loss as one statement each, and next what else is differentiated."""
    place = Place(nodes[0].scope, "", 0)
    groups = {name: Node(GIVEN, place, name) for name in ("model", "loss")}

    def group(node: Node) -> Node:
        return groups["model"] if node in model else groups["loss"] if node in in_loss else node

    before: dict[Node, set[Node]] = {groups["model"]: set(), groups["loss"]: {groups["model"]}}
    for node, earlier in dataflow.predecessors(nodes).items():
        before.setdefault(group(node), set()).update({*map(group, earlier)} - {group(node)})
    taped = _above([arguments(node.code)[0] for node in nodes if node.tag in TAPES], nodes)
    wished = sorted(
        (node for node in nodes if group(node) is node), key=lambda node: node not in taped
    )
    try:
        order = ordering.topological([*groups.values(), *wished], before)
    except ordering.Cycle as cycle:
        where = next((node.place for node in cycle.nodes if node.place.file), place)
        raise refusal(
            where, "a part of the update must run in the middle of the forward pass"
        ) from None
    for node in order:
        if node in taped and any(earlier.tag in TAPES for earlier in dataflow.ancestors([node])):
            raise refusal(node.place, "a gradient is taken of something that another gradient gave")
    return [node.hint if node in groups.values() else node for node in order]
