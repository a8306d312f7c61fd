"""Which tensors of a TF1 graph a parity run looks at.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.capture.notes import GraphNotes
from tpu_compat.checkpoints import counters
from tpu_compat.checkpoints.pairing import forget_bias
from tpu_compat.graph import gradients, model_boundary, walk
from tpu_compat.graph.lineage import Lineage
from tpu_compat.graph.model_boundary import is_visible
from tpu_compat.graph.ordering import without_waiting
from tpu_compat.parity.draws import sites
from tpu_compat.parity.reference import inner_gradients, late, model_end, near_switches
from tpu_compat.parity.reference.model_end import Guide
from tpu_compat.types import Element, Gradient, Graph, Nest, NodeDef, Op, Tensor, Variable

if TYPE_CHECKING:
    from tpu_compat.checkpoints.inventory import Described
    from tpu_compat.parity.reference.messages import Facts

_RATE_ARGUMENTS = ("lr", "alpha")
# What a MirroredStrategy adds to the names of further replicas' ops.
_REPLICA = re.compile(r"(?:^|while/)replica_(\d+)/")


@dataclasses.dataclass
class Probes:
    """`fetches` is what one replica reports of a step. `facts` is plain data about the graph."""

    fetches: dict[str, Nest]
    facts: Facts
    rate: Tensor | None = None
    # Where the model ends, as names in the guide's graph.
    boundary: list[str] = dataclasses.field(default_factory=list)
    # The ones that the backward pass starts from. Feeding them scales every gradient.
    seeds: list[Tensor] = dataclasses.field(default_factory=list)


def find(
    inputs: Mapping[str, Tensor],
    roots: Sequence[Element],
    loss: Tensor | None = None,
    calls: Sequence[gradients.GradientCall] = (),
    guide: Guide | None = None,
) -> Probes:
    """Add the few ops that the probes need to the current graph, and return them."""
    step = Lineage.trace(roots, inputs)
    in_order = sorted(of_this_replica(step.order), key=internals.graphs.position)
    pipeline = set(walk.ancestors(inputs.values()))  # the step may wait for it, and no more
    hidden = sites.unkeyed([op for op in in_order if op not in pipeline])
    probes = Probes({"inputs": dict(inputs)}, {"hidden_draws": hidden})
    dtypes = {tensor.dtype.name for op in step.order for tensor in op.outputs}
    probes.facts["coarsest"] = next(
        (name for name in ("bfloat16", "float16") if name in dtypes), ""
    )
    nodes = [node for op in step.order for node in walk.nodes_of(op)]
    probes.facts["forget_biases"] = forget_bias.in_ops(step.order, walk.inner_nodes)
    probes.facts["gelu"] = gelu_forms(nodes)
    if loss is not None:
        with tf.name_scope("parity"):
            _add_training_probes(probes, inputs, step, loss, calls, guide)
    return probes


def gelu_forms(nodes: Sequence[NodeDef]) -> list[str]:
    kinds = {node.op for node in nodes}
    scalars = (node.attr["value"].tensor for node in nodes if node.op == "Const")
    cubic = any(abs(v - 0.044715) < 1e-6 for t in scalars for v in [*t.float_val, *t.double_val])
    return ["exact"] * bool(kinds & {"Erf", "Erfc"}) + ["tanh"] * (cubic and "Tanh" in kinds)


def variables_of(graph: Graph) -> Mapping[str, Variable]:
    """The graph's variables, in creation order and under their checkpoint names."""
    named = GraphNotes.of(graph).saved_variables
    return named or {v.op.name: v for v in graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)}


def describe_variables(graph: Graph) -> list[Described]:
    trainable = {id(v) for v in graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)}
    return [
        {
            "name": name,
            "shape": variable.shape.as_list() if variable.shape.ndims is not None else [None],
            "trainable": id(variable) in trainable,
        }
        for name, variable in variables_of(graph).items()
    ]


def fingerprint(tensor: Tensor) -> Tensor:
    """A few sums that identify a layer's output, whatever its layout."""
    values = tf.cast(tensor, tf.float64)
    sums = [tf.reduce_sum(each) for each in (tf.abs(values), tf.square(values), values)]
    return tf.stack([tf.cast(tf.size(values), tf.float64), *sums])


def gradient_norm(all_gradients: Sequence[Gradient]) -> Tensor:
    squares = [
        tf.reduce_sum(tf.square(tf.cast(gradients.parts(g)[0], tf.float64))) for g in all_gradients
    ]
    return tf.sqrt(tf.add_n(squares))


def replica_id() -> int:
    """Of the MirroredStrategy's replica that is being built, or 0."""
    context = tf.distribute.get_replica_context()
    return int(tf.get_static_value(context.replica_id_in_sync_group)) if context else 0


def of_this_replica(ops: Sequence[Op]) -> Sequence[Op]:
    """Under a MirroredStrategy, each replica's train_op leads to the ops of all."""
    if (
        tf.distribute.get_strategy().num_replicas_in_sync == 1
        or not tf.distribute.get_replica_context()
    ):
        return ops
    scopes, own = (_REPLICA.search(op.name) for op in ops), replica_id()
    return [op for op, scope in zip(ops, scopes) if (int(scope.group(1)) if scope else 0) == own]


def _is_fed(op: Op) -> bool:
    """By a hook, whose schedule no graph shows."""
    return op.type.startswith("Placeholder") and op.outputs[0].dtype != tf.resource


def _add_training_probes(
    probes: Probes,
    inputs: Mapping[str, Tensor],
    step: Lineage,
    loss: Tensor,
    calls: Sequence[gradients.GradientCall],
    guide: Guide | None,
) -> None:
    outermost = walk.outermost(loss.graph)
    forward = Lineage.trace([loss], inputs)
    penalties = model_boundary.find_penalties(loss, forward)
    penalty = tf.add_n([tf.reduce_sum(term) for term in penalties]) if penalties else tf.zeros([])
    probes.fetches.update(loss=loss, penalty=penalty, outputs={}, layers=[])
    if guide:
        probes.facts["guide_errors"] = guide.errors
    if guide and not loss.graph.building_function:
        probes.fetches.update(near_switches.fetches([op for op in forward.order if is_visible(op)]))
    if guide and guide.call:
        pairs = model_end.boundary(guide.call, forward)
        probes.facts["end_is_guessed"] = not model_end.named_predictions(
            guide.call.spec.predictions
        )
        probes.boundary = [pair.in_predict.name for pair in pairs]
        later = model_end.own_end(pairs, forward) if guide.is_for_port else []
        ends = [*(pair.in_loss for pair in pairs), *later]
        probes.fetches["outputs"] = {each.op.name: each for each in ends}
        probes.fetches["tail"] = model_end.tail(guide.call, pairs, inputs)
        model = Lineage.trace([pair.in_loss for pair in pairs], inputs) if pairs else forward
        _add_layers(probes, model)
    elif guide:
        _add_layers(probes, forward)
    counters = [op for op in step.order if walk.variable_name(op) == "global_step"]
    probes.facts["turns"] = late.turns(step.order, counters)
    probes.facts["takes_gradients"] = any(
        "Apply" in node.op or "gradients/" in node.name
        for op in step.order
        if op.type != "Const"
        for node in walk.nodes_of(op)
    )
    calls = gradients.used_by(calls, step.order)
    by_name: dict[str, Gradient] = {}
    for call in calls:
        for variable, gradient in zip(call.variables, call.gradients):
            by_name[gradients.nth_name(inner_gradients.name_of(variable), by_name)] = gradient
    probes.fetches["gradients"] = {name: gradients.parts(g)[:2] for name, g in by_name.items()}
    if by_name:
        raw = list(by_name.values())
        clipped = [_clipped(gradient) for gradient in raw]
        probes.facts["clips_after_sum"] = _clips_after_sum(step.order)
        probes.facts["clips"] = any(c is not gradients.parts(g)[0] for c, g in zip(clipped, raw))
        probes.facts = {**probes.facts, **_rule_facts(step)}
        probes.seeds = [seed for call in calls for seed in call.seeds]
        update = GraphNotes.of(outermost).optimizer
        if update is not None:
            summed = any(op.type == "CrossReplicaSum" for op in step.order)
            clipped = raw if summed else list(update.clipped(raw))
            probes.facts = {**probes.facts, **update.facts(summed)}
        probes.fetches["norms"] = [gradient_norm(raw), gradient_norm(clipped)]
        rate = _rate(step, [gradients.parts(g)[0] for g in raw])
        if rate is not None and not any(map(_is_fed, walk.data_ancestors([rate]))):
            probes.rate = without_waiting(rate)


def _rule_facts(step: Lineage) -> Facts:
    written = [walk.variable_name(op) or "" for op in walk.written_by(step.order)]
    facts: Facts = {"corrects_bias": any(map(counters.is_beta_power, written))}
    for op in step.order:
        if "Apply" in op.type and "Momentum" in op.type:
            facts["nesterov"] = op.get_attr("use_nesterov")
    return facts


def _add_layers(probes: Probes, forward: Lineage) -> None:
    """Fingerprints of what goes into and comes out of each group of variables."""
    layers: dict[str, list[Op]] = {}
    visible = filter(is_visible, forward.order)
    for op in sorted(filter(forward.applies_weights, visible), key=internals.graphs.position):
        weight = next(filter(forward.is_weight, op.inputs))
        name = min(forward.variables[weight.name])
        layers.setdefault(name.rpartition("/")[0] or name, []).append(op)
    points = []
    for layer, ops in layers.items():
        entering = ops[0].outputs[0]
        while entering.op is ops[0] or f"{layer}/" in entering.op.name:
            earlier = [t for t in entering.op.inputs if forward.inputs.get(t.name)]
            if not earlier or not is_visible(earlier[0].op):
                break
            entering = earlier[0]
        for side, tensor in (("in", entering), ("out", ops[-1].outputs[0])):
            usable = tensor.dtype.is_floating and (tensor.shape.ndims or 0) > 1
            points.append((layer, side, usable))
            if usable:
                probes.fetches["layers"].append(fingerprint(tensor))
    probes.facts["layers"] = points


def _clipped(gradient: Gradient) -> Tensor:
    """What TensorFlow's clipping functions make of a gradient, before any sum over replicas."""
    result = start = gradients.parts(gradient)[0]
    todo = [start]
    while todo:
        for op in todo.pop().consumers():
            clips = "clip_by" in op.name
            if (clips or op.type == "Identity") and op.type in (
                "Identity", "Mul", "RealDiv", "Minimum", "Maximum",
            ):  # fmt: skip
                todo.append(op.outputs[0])
                if clips and internals.graphs.position(op) > internals.graphs.position(result.op):
                    result = op.outputs[0]
    return result


def _clips_after_sum(order: Sequence[Op]) -> bool:
    summed = walk.reached(order, [op.outputs[0] for op in order if op.type == "CrossReplicaSum"])
    return any("clip_by" in name for name in summed)


def _rate(step: Lineage, gradient_values: Sequence[Tensor]) -> Tensor | None:
    """The learning rate: a scalar, made from the global step alone, that meets the gradients."""

    def fits(tensor: Tensor) -> bool:
        return (
            tensor.dtype.is_floating
            and is_visible(tensor.op)
            and tensor.shape.ndims == 0
            and not step.inputs[tensor.name]
            and step.variables[tensor.name] <= {"global_step"}
        )

    for op in step.order:
        if "Apply" in op.type:
            for argument, tensor in zip(op.op_def.input_arg, op.inputs):
                if argument.name in _RATE_ARGUMENTS:
                    while tensor.op.type in ("Switch", "Enter"):  # the way into a TF1 cond or loop
                        tensor = tensor.op.inputs[0]
                    return tensor if fits(tensor) else None
    updates = walk.reached(step.order, gradient_values)
    scheduled = {
        tensor.name: tensor
        for op in step.order
        if any(tensor.name in updates for tensor in op.inputs)
        for tensor in op.inputs
        if fits(tensor) and step.variables[tensor.name]
    }
    return next(iter(scheduled.values())) if len(scheduled) == 1 else None
