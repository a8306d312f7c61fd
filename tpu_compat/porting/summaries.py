"""The summaries and the logged tensors of a training step, as statements of the port's."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.graph import random_ops, walk
from tpu_compat.porting.capturing import TracedMode
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Place
from tpu_compat.porting.ir.shared import SharedState
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.tracing.functions import GRADIENTS
from tpu_compat.types import Hook, Op, Tensor

_KINDS = ("Scalar", "Histogram", "Image")
# What a summary may compute beyond the step. More would be a second model.
_MOST_OPS = 100


@dataclasses.dataclass
class Summary:
    """`kind` is one of _KINDS, or "log"."""

    kind: str
    tag: str
    value: Tensor
    place: Place
    most_images: int = 3


def chosen(traced: TracedMode, hooks: Sequence[Hook], shared: SharedState) -> list[Summary]:
    """Those that can be written. The rest are listed."""
    spec, kept = traced.call.spec, []
    live = set(walk.ancestors(walk.elements([spec.loss, spec.train_op])))
    for each in (*_of_ops(traced, shared), *_logged(traced, hooks)):
        if each.kind == "Scalar" and each.tag in ("loss", "loss_1") and each.value is spec.loss:
            continue  # the loop writes it
        if why := _obstacle(each, traced, live) or (
            "this is the plain version" * (not shared.uses_keras)
        ):
            shared.leave(
                each.place,
                f"{each.tag!r} is not {'logged' if each.kind == 'log' else 'summarised'}, since {why}",
            )
        else:
            kept.append(each)
    return kept


def _of_ops(traced: TracedMode, shared: SharedState) -> Iterator[Summary]:
    """TF1's own ops, and those of a host_call, which take a writer and a step first."""
    trace = traced.trace
    for op in trace.ops:
        kind, place = op.type.removeprefix("Write").removesuffix("Summary"), trace.place_of(op)
        if "Summary" not in op.type or "Writer" in op.type or kind == "Merge" or not place.line:
            continue
        tag, value = (
            [*op.inputs, None, None][2:4] if op.type.startswith("Write") else [*op.inputs, None][:2]
        )
        text = tf.get_static_value(_outside(tag)) if kind in _KINDS else None
        if text is None:
            shared.leave(place, "a summary is not ported: only scalars, histograms and images are")
            continue
        most = op.get_attr("max_images") if kind == "Image" else 0
        yield Summary(
            kind,
            tf.compat.as_str(
                tf.nest.flatten(text)[0] if not hasattr(text, "item") else text.item()
            ),
            _outside(value),
            place,
            most,
        )


def _outside(tensor: Tensor) -> Tensor:
    """A host_call's summary lies in a cond."""
    while tensor.op.type == "Identity" and hasattr(tensor.graph, "captures"):
        tensor = tensor.op.inputs[0]
    outer = (each for each, inner in getattr(tensor.graph, "captures", ()) if inner is tensor)
    return next(map(_outside, outer), tensor)


def _logged(traced: TracedMode, hooks: Sequence[Hook]) -> Iterator[Summary]:
    for hook in (each for each in hooks if isinstance(each, tf.train.LoggingTensorHook)):
        for key, given in internals.sessions.logged_by(hook).items():
            value = traced.call.graph.as_graph_element(
                given
                if isinstance(given, str) and ":" in given or not isinstance(given, str)
                else f"{given}:0"
            )
            name = key if isinstance(key, str) else walk.op_of(value).name
            yield Summary("log", name, value, traced.trace.place_of(walk.op_of(value)))


def _obstacle(summary: Summary, traced: TracedMode, live: set[Op]) -> str:
    if not isinstance(summary.value, tf.Tensor) or summary.value.graph is not traced.call.graph:
        return "it lies in a cond or a loop"
    above = walk.ancestors([summary.value])
    extra = [op for op in above if op not in live]
    inputs = {each.op for each in traced.call.inputs.values()}
    if walk.written_by(extra) or any(op.type == "VarHandleOp" for op in extra):
        return "it is a running metric, or needs other state of its own"
    if any(
        random_ops.holds_stream(op)
        or "PyFunc" in op.type
        or op.type == "Placeholder"
        and op not in inputs
        for op in extra
    ):
        return "it draws random numbers, is fed, or calls Python"
    if any(op.type.startswith(walk.INPUT_OPS) for op in extra):
        return "the input_fn made it, beside the batch"
    is_late = traced.trace.times.get(summary.value.op, 0) >= (traced.trace.first_gradient or 0)
    of_gradient = is_late and any(traced.trace.call_around(op, GRADIENTS) for op in above)
    if summary.kind != "Scalar" and of_gradient:
        return "it is of a gradient"
    has_layer = any(op.type == "ReadVariableOp" for op in extra) and any(
        op.type.startswith(("MatMul", "Conv", "Gather", "ResourceGather")) for op in extra
    )
    return "it runs a model of its own" * (len(extra) > _MOST_OPS or has_layer)


def lift(summaries: Sequence[Summary], lifter: Lifter) -> None:
    """Their values are among the lifter's results. They come last in the step."""
    for at, each in enumerate(summaries):
        weight = lifter.variable_read(each.value)
        value = lifter.variable(weight, raw=True) if weight else lifter.value(each.value)
        name = "log" if each.kind == "log" else f"tf.summary.{each.kind.lower()}"
        code = ir.invoke(name, ir.Const(each.tag), value)
        if each.kind == "Image":
            code = code.updated(
                ir.Const(each.tag),
                ir.invoke("as_images", value),
                max_outputs=ir.Const(each.most_images),
            )
        lifter.add(code, "", len(lifter.trace.ops) + at, each.place).is_effect = True
