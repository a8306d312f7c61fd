"""Which tensors of a TF1 graph a parity run looks at.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.capture.model_fn import ModelFnCall
from tpu_compat.capture.modes import ModelSource, capture_mode
from tpu_compat.capture.notes import GraphNotes
from tpu_compat.graph import gradients, model_boundary, random_ops, walk
from tpu_compat.graph.lineage import Lineage, named_leaves
from tpu_compat.graph.model_boundary import SharedTensor
from tpu_compat.graph.ordering import without_waiting
from tpu_compat.graph.replay import Replay
from tpu_compat.types import (
    Element,
    Estimator,
    Gradient,
    Graph,
    InputFn,
    Nest,
    Op,
    Tensor,
    Variable,
)

if TYPE_CHECKING:
    from tpu_compat.checkpoints.inventory import Described
    from tpu_compat.parity.reference.messages import Facts

_RATE_ARGUMENTS = ("lr", "alpha")


@dataclasses.dataclass
class Probes:
    """`fetches` is what one replica reports of a step. `facts` is plain data about the graph."""

    fetches: dict[str, Nest]
    facts: Facts
    rate: Tensor | None = None
    # Where the model ends, as names in the PREDICT graph.
    boundary: list[str] = dataclasses.field(default_factory=list)


def capture_predict(
    estimator: Estimator, input_fn: InputFn, for_session: bool
) -> ModelFnCall | None:
    """The PREDICT graph, only to see where the model ends. None if there is none."""
    try:
        call = capture_mode(ModelSource(estimator, input_fn), "infer", for_session=for_session)
        named_predictions(call.spec.predictions)
    except Exception:
        return None
    return call


def named_predictions(predictions: Nest) -> dict[str, Tensor]:
    leaves = named_leaves(predictions if isinstance(predictions, dict) else {"": predictions})
    return {name or "predictions": tf.convert_to_tensor(leaf) for name, leaf in leaves.items()}


def hidden_draws(ops: Sequence[Op]) -> list[str]:
    """Names of the ops whose random numbers cannot be handed over: samplers, loops, functions."""
    return [
        op.name
        for op in ops
        if (random_ops.is_random(op.type) and not random_ops.distribution(op.type))
        or any(random_ops.is_random(node.op) for node in walk.inner_nodes(op))
    ]


def find(
    inputs: Mapping[str, Tensor],
    roots: Sequence[Element],
    loss: Tensor | None = None,
    calls: Sequence[gradients.GradientCall] = (),
    prediction: ModelFnCall | None = None,
) -> Probes:
    """Add the few ops that the probes need to the current graph, and return them."""
    step = Lineage.trace(roots, inputs)
    in_order = sorted(step.order, key=internals.graphs.position)
    draws = [op.outputs[0] for op in in_order if random_ops.distribution(op.type)]
    probes = Probes(
        {"inputs": dict(inputs), "draws": draws},
        {
            "draws": [str(random_ops.distribution(draw.op.type)) for draw in draws],
            "hidden_draws": hidden_draws(in_order),
        },
    )
    dtypes = {tensor.dtype.name for op in step.order for tensor in op.outputs}
    probes.facts["coarsest"] = next(
        (name for name in ("bfloat16", "float16") if name in dtypes), ""
    )
    if loss is not None:
        with tf.name_scope("parity"):
            _add_training_probes(probes, inputs, step, loss, calls, prediction)
    return probes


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


def _add_training_probes(
    probes: Probes,
    inputs: Mapping[str, Tensor],
    step: Lineage,
    loss: Tensor,
    calls: Sequence[gradients.GradientCall],
    prediction: ModelFnCall | None,
) -> None:
    outermost = walk.outermost(loss.graph)
    forward = Lineage.trace([loss], inputs)
    penalties = model_boundary.find_penalties(loss, forward)
    penalty = tf.add_n([tf.reduce_sum(term) for term in penalties]) if penalties else tf.zeros([])
    probes.fetches.update(loss=loss, penalty=penalty, outputs={}, layers=[])
    if prediction is not None:
        outputs = list(named_predictions(prediction.spec.predictions).values())
        pairs = model_boundary.find_boundary(outputs, prediction.lineage(), forward)
        probes.boundary = [pair.in_predict.name for pair in pairs]
        probes.fetches["outputs"] = {pair.in_loss.op.name: pair.in_loss for pair in pairs}
        probes.fetches["tail"] = _tail(prediction, pairs, inputs)
        _add_layers(probes, Lineage.trace([pair.in_loss for pair in pairs], inputs))
    calls = gradients.used_by(calls, step.order)
    by_name = {}
    for call in calls:
        for variable, gradient in zip(call.variables, call.gradients):
            name = variable.op.name
            by_name[name + " (again)" if name in by_name else name] = gradient
    probes.fetches["gradients"] = {name: gradients.parts(g)[:2] for name, g in by_name.items()}
    if by_name:
        raw = list(by_name.values())
        clipped = [_clipped(gradient) for gradient in raw]
        probes.facts["clips_after_sum"] = _clips_after_sum(step.order)
        update = GraphNotes.of(outermost).optimizer
        if update is not None:
            summed = any(op.type == "CrossReplicaSum" for op in step.order)
            clipped = raw if summed else list(update.clipped(raw))
            probes.facts = {**probes.facts, **update.facts(summed)}
        probes.fetches["norms"] = [gradient_norm(raw), gradient_norm(clipped)]
        rate = _rate(step, [gradients.parts(g)[0] for g in raw])
        probes.rate = None if rate is None else without_waiting(rate)


def _tail(
    prediction: ModelFnCall, pairs: Sequence[SharedTensor], inputs: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """PREDICT's last ops, such as the softmax, on top of this graph's boundary."""
    given = {pair.in_predict.name: pair.in_loss for pair in pairs}
    given.update({t.name: inputs[path] for path, t in prediction.inputs.items() if path in inputs})
    replay = Replay(given)
    return {
        name: replay([output])[0]
        for name, output in named_predictions(prediction.spec.predictions).items()
        if output.dtype.is_floating and all(map(_is_plain, walk.ancestors([output], given)))
    }


def _is_plain(op: Op) -> bool:
    calls_a_function = any(True for _ in walk.inner_nodes(op))
    return not (internals.graphs.is_stateful(op) or op.type == "Placeholder" or calls_a_function)


def _add_layers(probes: Probes, forward: Lineage) -> None:
    """Fingerprints of what goes into and comes out of each group of variables."""
    layers: dict[str, list[Op]] = {}
    for op in sorted(filter(forward.applies_weights, forward.order), key=internals.graphs.position):
        weight = next(filter(forward.is_weight, op.inputs))
        name = min(forward.variables[weight.name])
        layers.setdefault(name.rpartition("/")[0] or name, []).append(op)
    points = []
    for layer, ops in layers.items():
        entering = ops[0].outputs[0]
        while entering.op is ops[0] or f"{layer}/" in entering.op.name and entering.op.inputs:
            entering = next(t for t in entering.op.inputs if forward.inputs[t.name])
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
            and tensor.shape.ndims == 0
            and not step.inputs[tensor.name]
            and step.variables[tensor.name] <= {"global_step"}
        )

    for op in step.order:
        if "Apply" in op.type:
            for argument, tensor in zip(op.op_def.input_arg, op.inputs):
                if argument.name in _RATE_ARGUMENTS:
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
