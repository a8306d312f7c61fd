"""Builds the graphs that a conversion cuts up, also where PREDICT is missing or takes other input."""

from __future__ import annotations

import dataclasses
import logging
import re
from collections.abc import Mapping

import tensorflow.compat.v1 as tf

from tpu_compat import log
from tpu_compat.capture.model_fn import ModelFnCall
from tpu_compat.capture.modes import ModelSource, capture_for_conversion
from tpu_compat.errors import ConversionError, abbreviate, brief
from tpu_compat.graph import model_boundary, walk
from tpu_compat.graph.lineage import named_leaves
from tpu_compat.graph.replay import Replay
from tpu_compat.internals import estimator_lib
from tpu_compat.task.signatures import call_with_named
from tpu_compat.types import InputFn, Nest, Params, RunConfig, Tensor


@dataclasses.dataclass
class Graphs:
    """A model's graphs by mode. "infer" may be EVAL's graph, in which case its `mode` says so."""

    calls: dict[str, ModelFnCall]
    input_fn: InputFn  # what calls["infer"] takes
    why_not_trainable: str = ""
    why_no_eval: str = ""


def capture_graphs(
    source: ModelSource, predict_input_fn: InputFn | None, has_outputs: bool, inference_only: bool
) -> Graphs:
    graphs = _serving(source, predict_input_fn, has_outputs)
    if inference_only:
        graphs.why_not_trainable = "it was converted with inference_only=True"
        return graphs
    for mode in ("train", "eval"):
        try:
            call = _capture(source, mode)
            if graphs.input_fn is not source.input_fn:
                call = _taking_the_same(call, graphs.calls["infer"])
            graphs.calls[mode] = call
        except Exception as error:
            why = f"the model_fn fails in {mode.upper()} mode on this input ({error!r})"
            if mode == "train":
                graphs.why_not_trainable = why
                log.logger.warning(f"the model is for inference only: {why}.")
            else:
                graphs.why_no_eval = why
                log.logger.warning(f"the model has no evaluation loss of its own: {why}.")
    return graphs


def _serving(source: ModelSource, predict_input_fn: InputFn | None, has_outputs: bool) -> Graphs:
    own = dataclasses.replace(source, input_fn=predict_input_fn or source.input_fn)
    try:
        return Graphs({"infer": _capture(own, "infer")}, own.input_fn)
    except ConversionError as error:
        failure = error
    try:
        call = _capture(source, "eval")
    except Exception:
        raise failure from failure.__cause__
    if any(_in_order(leaf) is not leaf for leaf in named_leaves(call.features).values()):
        own = dataclasses.replace(source, input_fn=_rearranging(source))
        try:
            graphs = Graphs({"infer": _capture(own, "infer")}, own.input_fn)
            log.logger.info("the model takes its input as PREDICT does, not transposed for a TPU.")
            return graphs
        except ConversionError:
            pass
    if not has_outputs:
        raise ConversionError(
            f"The model_fn fails in PREDICT mode ({brief(failure.__cause__ or failure)}), so nothing says "
            "where the model ends. Name tensors of its EVAL graph with outputs=, such as "
            f"{abbreviate(_candidates(call), 8) or 'one that you name with tf.identity'}. If PREDICT "
            "needs another input, give it with predict_input_fn=."
        ) from failure.__cause__
    log.logger.info("the model_fn fails in PREDICT mode, so the model is cut from EVAL.")
    return Graphs({"infer": call}, source.input_fn)


def _capture(source: ModelSource, mode: str) -> ModelFnCall:
    """With the batch dimension left open, if the model_fn allows that."""
    try:
        return capture_for_conversion(source, mode, open_batch=True)
    except Exception as error:  # the model_fn may raise anything
        why = brief(error.__cause__ or error)
    call = capture_for_conversion(source, mode)
    log.once(
        f"the model_fn's {mode} mode fails with an open batch size ({why}), so there the model "
        "takes only batches of the input_fn's size. To lift that, it must not rely on a static batch size.",
        logging.WARNING,
    )
    return call


def _candidates(call: ModelFnCall) -> list[str]:
    """The last layers' results, and what the author has named."""
    lineage = call.lineage()
    ends = model_boundary.likely_outputs(call.spec.loss, lineage)
    ends += [
        op.outputs[0]
        for op in reversed(lineage.order)
        if op.type == "Identity" and not re.search(r"(Identity|read)(_\d+)?$", op.name)
    ]
    usable = (
        t
        for t in ends
        if lineage.variables[t.name] and lineage.inputs[t.name] and t.shape.rank
        if not lineage.needs_labels(t)
    )
    return list(dict.fromkeys(f"{t.op.name} {t.shape.as_list()}" for t in usable))


def _in_order(feature: Tensor) -> Tensor:
    """A TPU's input often comes batch-last, and the model_fn's first act is to turn it back."""
    end = tensor = feature
    while True:
        users = [op for op in tensor.consumers() if op.type not in ("Shape", "Size")]
        if len(users) != 1 or users[0].type not in ("Reshape", "Transpose", "Identity"):
            return end
        tensor = users[0].outputs[0]
        end = tensor if users[0].type == "Transpose" else end


def _rearranging(source: ModelSource) -> InputFn:
    """The source's features, turned back as EVAL does it."""
    call = capture_for_conversion(source, "eval")

    def input_fn(params: Params, config: RunConfig) -> Nest:
        made = call_with_named(source.input_fn, params=params, mode="eval", config=config)

        def turn(features: Nest, *labels: Nest) -> Nest:
            def one(leaf: Tensor, value: Tensor) -> Tensor:
                return Replay({leaf.name: value})([_in_order(leaf)])[0]

            return tf.nest.map_structure(one, call.features, features)

        if isinstance(made, tf.compat.v2.data.Dataset):
            return made.map(tf.autograph.experimental.do_not_convert(turn))
        return turn(estimator_lib.util.parse_iterator_result(made)[0])

    return input_fn


def _taking_the_same(call: ModelFnCall, predict: ModelFnCall) -> ModelFnCall:
    """TRAIN or EVAL, cut where its features have become what PREDICT takes."""
    used = walk.ancestors(walk.elements(predict.spec.predictions))
    wanted = {path: t for path, t in predict.inputs.items() if t.op in used}
    for features in (tf.nest.map_structure(_in_order, call.features), call.features):
        if isinstance(predict.features, Mapping) and not isinstance(features, Mapping):
            features = dict.fromkeys(predict.features, features)  # as a serving input names it
        cut = dataclasses.replace(call, features=features)
        if all(p in cut.inputs and t.is_compatible_with(cut.inputs[p]) for p, t in _specs(wanted)):
            return cut
    raise ValueError("it takes other features than PREDICT does")


def _specs(tensors: Mapping[str, Tensor]) -> list[tuple[str, tf.TensorSpec]]:
    return [
        (path, tf.TensorSpec([None, *t.shape[1:]] if t.shape.rank else t.shape, t.dtype))
        for path, t in tensors.items()
    ]
