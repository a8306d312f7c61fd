"""Where a training graph's model ends and its loss begins: what the `forward` stage compares.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import dataclasses
import os
import traceback
from collections.abc import Mapping, Sequence

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.capture.model_fn import ModelFnCall
from tpu_compat.capture.modes import ModelSource, capture_mode
from tpu_compat.errors import brief
from tpu_compat.graph import model_boundary, walk
from tpu_compat.graph.blame import users_frames
from tpu_compat.graph.lineage import Lineage, named_leaves
from tpu_compat.graph.model_boundary import SharedTensor, is_visible
from tpu_compat.graph.replay import Replay
from tpu_compat.types import Estimator, InputFn, Nest, Op, Tensor

_MOST_ENDS = 6
_TF1_CONTROL_FLOW = ("Switch", "Merge", "Enter", "Exit", "NextIteration")


@dataclasses.dataclass
class Guide:
    """The graph of another mode, which shows where the model ends. It is never run."""

    call: ModelFnCall | None  # of PREDICT, or else of EVAL
    errors: list[str]  # of the modes that were tried before it
    is_for_port: bool = False  # whose model may end later than PREDICT's has in common with it


def capture_guide(estimator: Estimator, input_fn: InputFn, for_session: bool) -> Guide:
    errors: list[str] = []
    for mode, label in (("infer", "PREDICT"), ("eval", "EVAL")):
        try:
            call = capture_mode(ModelSource(estimator, input_fn), mode, for_session=for_session)
            if mode == "infer" and not named_predictions(call.spec.predictions):
                raise ValueError("the EstimatorSpec has no predictions")
            return Guide(call, errors)
        except Exception as error:
            errors.append(f"{label} fails with {located(error)}")
    return Guide(None, errors)


def located(error: BaseException) -> str:
    """An error in one line, with the place in the user's code."""
    frames = users_frames(traceback.extract_tb(error.__traceback__))
    where = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    return brief(error) + where


def by_prediction_name(predictions: Nest) -> dict[str, Nest]:
    leaves = named_leaves(predictions if isinstance(predictions, dict) else {"": predictions})
    return {name or "predictions": leaf for name, leaf in leaves.items()}


def named_predictions(predictions: Nest) -> dict[str, Tensor]:
    return {k: tf.convert_to_tensor(leaf) for k, leaf in by_prediction_name(predictions).items()}


def boundary(guide: ModelFnCall, forward: Lineage) -> list[SharedTensor]:
    """The last tensors that the guide's outputs and the training loss have in common."""
    outputs = list(named_predictions(guide.spec.predictions).values())
    if not outputs:
        outputs = model_boundary.likely_outputs(guide.spec.loss, guide.lineage())
    # One side may have a function where the other has Switch and Merge, and both must choose alike.
    eligible = [
        op for op in forward.order if is_visible(op) and not model_boundary.calls_a_function(op)
    ]
    return model_boundary.find_boundary(
        outputs, Lineage.trace(outputs, guide.inputs), dataclasses.replace(forward, order=eligible)
    )


def own_end(pairs: Sequence[SharedTensor], forward: Lineage) -> list[Tensor]:
    """Where training applies weights after the boundary, as a decoder's: the first tensors after all."""
    shared = frozenset().union(*(forward.variables[pair.in_loss.name] for pair in pairs))
    applied = [op for op in forward.order if forward.applies_weights(op)]
    used = frozenset().union(*(forward.variables[op.outputs[0].name] for op in applied))
    if not (used - shared) & forward.trainable:
        return []
    ends = (
        tensor
        for op in forward.order
        if is_visible(op) and not model_boundary.calls_a_function(op)
        for tensor in op.outputs[:1]
        if tensor.dtype.is_floating and tensor.shape.ndims != 0 and forward.inputs[tensor.name]
    )
    widest = [each for each in ends if forward.variables[each.name] >= used & forward.trainable]
    return widest[:_MOST_ENDS]


def tail(
    guide: ModelFnCall, pairs: Sequence[SharedTensor], inputs: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The predictions' last ops, such as the softmax, on top of this graph's boundary."""
    given = {pair.in_predict.name: pair.in_loss for pair in pairs}
    given.update({t.name: inputs[path] for path, t in guide.inputs.items() if path in inputs})
    replay = Replay(given)
    return {
        name: replay([output])[0]
        for name, output in named_predictions(guide.spec.predictions).items()
        if output.dtype.is_floating and all(map(_is_plain, walk.ancestors([output], given)))
    }


def _is_plain(op: Op) -> bool:
    return not (
        internals.graphs.is_stateful(op)
        or op.type == "Placeholder"
        or op.type.endswith(_TF1_CONTROL_FLOW)
        or model_boundary.calls_a_function(op)
    )
