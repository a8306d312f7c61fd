"""Which tensors of a TF1 graph a parity run looks at.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat.graph import anatomy, gradients, walk
from tpu_compat.graph.anatomy import Lineage
from tpu_compat.graph.ordering import without_waiting
from tpu_compat.graph.walk import Op, Tensor

_DRAW = re.compile(
    r"(?:Stateless)?(RandomUniformInt|RandomUniform|Random(?:Standard)?Normal|TruncatedNormal)(?:V2)?"
)
_RANDOM = re.compile(r"Random|Multinomial|Sampler|TruncatedNormal|SampleDistorted")
_RATE_ARGUMENTS = ("lr", "alpha")


@dataclasses.dataclass
class Prediction:
    """A PREDICT graph, kept to find where the model ends in the other modes."""

    outputs: dict[str, Tensor]
    inputs: dict[str, Tensor]
    lineage: Lineage

    @classmethod
    def of(cls, predictions: Any, features: Any) -> Prediction:
        outputs = anatomy.leaves(
            predictions if isinstance(predictions, dict) else {"": predictions}
        )
        outputs = {name or "predictions": tf.convert_to_tensor(t) for name, t in outputs.items()}
        inputs = anatomy.input_leaves(features, None)
        return cls(outputs, inputs, Lineage.trace(outputs.values(), inputs))


@dataclasses.dataclass
class Probes:
    """`fetches` is what one replica reports of a step. `facts` is plain data about the graph."""

    fetches: dict[str, Any]
    facts: dict[str, Any]
    rate: Tensor | None = None
    # Where the model ends, as names in the PREDICT graph.
    boundary: list[str] = dataclasses.field(default_factory=list)


def draw_kind(op_type: str) -> str | None:
    """The distribution of a random op whose output can be handed to the other side."""
    found = _DRAW.fullmatch(op_type)
    return found and found.group(1).replace("Standard", "")


def is_random(op_type: str) -> bool:
    return bool(_RANDOM.search(op_type)) and "GetKeyCounter" not in op_type and "Alg" not in op_type


def hidden_draws(ops: Sequence[Op]) -> list[str]:
    """Names of the ops whose random numbers cannot be handed over: samplers, loops, functions."""
    return [
        op.name
        for op in ops
        if (is_random(op.type) and not draw_kind(op.type))
        or any(is_random(node.op) for node in walk.inner_nodes(op))
    ]


def find(
    inputs: Mapping[str, Tensor],
    roots: Sequence[Any],
    loss: Tensor | None = None,
    calls: Sequence[gradients.GradientCall] = (),
    prediction: Prediction | None = None,
) -> Probes:
    """Add the few ops that the probes need to the current graph, and return them."""
    step = Lineage.trace(roots, inputs)
    in_order = sorted(step.order, key=lambda op: op._id)
    draws = [op.outputs[0] for op in in_order if draw_kind(op.type)]
    found = Probes(
        {"inputs": dict(inputs), "draws": draws},
        {
            "draws": [draw_kind(draw.op.type) for draw in draws],
            "hidden_draws": hidden_draws(in_order),
        },
    )
    dtypes = {tensor.dtype.name for op in step.order for tensor in op.outputs}
    found.facts["coarsest"] = next((name for name in ("bfloat16", "float16") if name in dtypes), "")
    if loss is not None:
        with tf.name_scope("parity"):
            _add_training_probes(found, inputs, step, loss, calls, prediction)
    return found


def variables_of(graph: Any) -> dict[str, Any]:
    """The graph's variables, in creation order and under their checkpoint names."""
    named = getattr(graph, "_tpu_compat_variables", None)
    return named or {v.op.name: v for v in graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)}


def describe_variables(graph: Any) -> list[dict[str, Any]]:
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


def gradient_norm(found: Sequence[Any]) -> Tensor:
    squares = [tf.reduce_sum(tf.square(tf.cast(gradients.parts(g)[0], tf.float64))) for g in found]
    return tf.sqrt(tf.add_n(squares))


def _add_training_probes(
    found: Probes,
    inputs: Mapping[str, Tensor],
    step: Lineage,
    loss: Tensor,
    calls: Sequence[gradients.GradientCall],
    prediction: Prediction | None,
) -> None:
    outermost = walk.outermost(loss.graph)
    forward = Lineage.trace([loss], inputs)
    penalties = anatomy.find_penalties(loss, forward)
    penalty = tf.add_n([tf.reduce_sum(term) for term in penalties]) if penalties else tf.zeros([])
    found.fetches.update(loss=loss, penalty=penalty, outputs={}, layers=[])
    if prediction is not None:
        outputs = list(prediction.outputs.values())
        pairs = anatomy.find_boundary(outputs, prediction.lineage, forward)
        found.boundary = [theirs.name for theirs, _ in pairs]
        found.fetches["outputs"] = {ours.op.name: ours for _, ours in pairs}
        found.fetches["tail"] = _tail(prediction, pairs, inputs)
        _add_layers(found, Lineage.trace([ours for _, ours in pairs], inputs))
    calls = gradients.used_by(calls, step.order)
    by_name = {}
    for call in calls:
        for variable, gradient in zip(call.variables, call.gradients):
            name = variable.op.name
            by_name[name + " (again)" if name in by_name else name] = gradient
    found.fetches["gradients"] = {name: gradients.parts(g)[:2] for name, g in by_name.items()}
    if by_name:
        raw = list(by_name.values())
        clipped = [_clipped(gradient) for gradient in raw]
        found.facts["clips_after_sum"] = _clips_after_sum(step.order)
        rule = getattr(outermost, "_tpu_compat_keras_rule", None)
        if rule is not None:
            summed = any(op.type == "CrossReplicaSum" for op in step.order)
            clipped = raw if summed else rule.clipped(raw)
            found.facts.update(rule.facts(summed))
        found.fetches["norms"] = [gradient_norm(raw), gradient_norm(clipped)]
        rate = _rate(step, [gradients.parts(g)[0] for g in raw])
        found.rate = None if rate is None else without_waiting(rate)


def _tail(prediction: Prediction, pairs: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """PREDICT's last ops, such as the softmax, on top of this graph's boundary."""
    values = {theirs.name: ours for theirs, ours in pairs}
    values.update({t.name: inputs[path] for path, t in prediction.inputs.items() if path in inputs})
    found = {}
    for name, output in prediction.outputs.items():
        order = walk.ancestors([output], values)
        if not output.dtype.is_floating or any(
            op._is_stateful or op.type == "Placeholder" or any(True for _ in walk.inner_nodes(op))
            for op in order
        ):
            continue
        for op in order:
            attributes = {k: v for k, v in op.node_def.attr.items() if not k.startswith("_")}
            copy = tf.get_default_graph()._create_op_internal(
                op.type,
                [values[tensor.name] for tensor in op.inputs],
                [tensor.dtype for tensor in op.outputs],
                attrs=attributes,
            )
            values.update(zip((tensor.name for tensor in op.outputs), copy.outputs))
        found[name] = values[output.name]
    return found


def _add_layers(found: Probes, forward: Lineage) -> None:
    """Fingerprints of what goes into and comes out of each group of variables."""
    layers: dict[str, list[Op]] = {}
    for op in sorted(filter(forward.applies_weights, forward.order), key=lambda op: op._id):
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
            points.append([layer, side, usable])
            if usable:
                found.fetches["layers"].append(fingerprint(tensor))
    found.facts["layers"] = points


def _clipped(gradient: Any) -> Tensor:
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
                if clips and op._id > result.op._id:
                    result = op.outputs[0]
    return result


def _clips_after_sum(order: Sequence[Op]) -> bool:
    summed = walk.reached(order, [op.outputs[0] for op in order if op.type == "CrossReplicaSum"])
    return any("clip_by" in name for name in summed)


def _rate(step: Lineage, found: Sequence[Tensor]) -> Tensor | None:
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
    updates = walk.reached(step.order, found)
    scheduled = {
        tensor.name: tensor
        for op in step.order
        if any(tensor.name in updates for tensor in op.inputs)
        for tensor in op.inputs
        if fits(tensor) and step.variables[tensor.name]
    }
    return next(iter(scheduled.values())) if len(scheduled) == 1 else None
