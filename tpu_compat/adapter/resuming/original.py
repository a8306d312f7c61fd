"""Runs the original beside a hand-written model, to confirm a pairing that names do not."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import scopes
from tpu_compat.capture.model_fn import ModelFnCall
from tpu_compat.capture.modes import capture_mode
from tpu_compat.checkpoints import state
from tpu_compat.errors import ConversionError, brief
from tpu_compat.graph import model_boundary, walk
from tpu_compat.internals.variables import stored_as
from tpu_compat.task import keras_parts
from tpu_compat.task.definition import Task
from tpu_compat.task.model_fns import source_of
from tpu_compat.types import KerasModel, Nest

# Far above round-off, and far below what two swapped weights do.
_TOLERANCE = 1e-3


def serving_graph(task: Task) -> ModelFnCall:
    """PREDICT's, or else EVAL's, on the task's own input."""
    with scopes.detached():
        try:
            call = capture_mode(source_of(task), "infer")
            if walk.elements(call.spec.predictions):
                return call
        except ConversionError:
            raise
        except Exception:  # a pretraining model_fn has no PREDICT
            pass
        return capture_mode(source_of(task), "eval")


def unconfirmed(
    task: Task, call: ModelFnCall, prefix: str, model: KerasModel, doubtful: Collection[str]
) -> list[str] | str:
    """The `doubtful` variables that no agreeing output comes from, or why none can run."""
    lineage = call.lineage()
    try:
        with scopes.building(call.graph), tf.Session() as session:
            _start(session, prefix)
            features, inputs = session.run([call.features, call.inputs])
            with scopes.detached():
                outputs = _outputs(task, model, features)
            feeds = {call.inputs[path]: value for path, value in inputs.items()}
            tensors = [
                tensor
                for op in filter(model_boundary.is_visible, lineage.order)
                for tensor in op.outputs
                if tensor.dtype.is_floating and lineage.inputs[tensor.name]
                if any(_may_hold(tensor.shape, each.size) for each in outputs)
            ]
            values = session.run(tensors, feeds)
    except Exception as error:  # either model may raise anything
        return brief(error)
    covered: set[str] = set()
    for tensor, value in zip(tensors, values):
        if any(_agree(value, each) for each in outputs):
            covered |= {stored_as(call.variables[n]).name for n in lineage.variables[tensor.name]}
    return [name for name in doubtful if name not in covered]


def _start(session: tf.Session, prefix: str) -> None:
    stored = state.shapes(prefix)
    if saved := [each for each in tf.global_variables() if stored_as(each).name in stored]:
        tf.train.Saver(saved).restore(session, prefix)
    session.run([tf.local_variables_initializer(), tf.tables_initializer()])
    session.run([op for op in session.graph.get_operations() if op.type == "MakeIterator"])
    if session.graph.get_collection(tf.GraphKeys.QUEUE_RUNNERS):
        raise ValueError("its input comes through a queue")


def _outputs(task: Task, model: KerasModel, features: Nest) -> list[np.ndarray]:
    given = tf.nest.map_structure(tf.convert_to_tensor, features)
    outputs = tf.nest.flatten(keras_parts.call_model(task, model, given, training=False))
    return [np.asarray(each) for each in outputs if tf.is_tensor(each) and each.dtype.is_floating]


def _may_hold(shape: tf.TensorShape, size: int) -> bool:
    known = int(np.prod([each for each in shape.as_list() if each])) if shape.rank else 1
    return size == known if shape.is_fully_defined() else size % known == 0


def _agree(expected: np.ndarray, actual: np.ndarray) -> bool:
    """Against their spread: a constant agrees with anything."""
    if np.size(expected) != actual.size or not actual.size:
        return False
    spread = np.ptp(expected) if actual.size > 1 else abs(expected).max()
    return bool(np.abs(np.ravel(expected) - actual.ravel()).max() < _TOLERANCE * spread)
