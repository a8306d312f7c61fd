"""Builds a model_fn for one mode on placeholders, to be taken apart."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import tempfile
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, scopes
from tpu_compat.errors import ConversionError
from tpu_compat.estimator import building, capture
from tpu_compat.estimator.front import TPUEstimator
from tpu_compat.estimator.tpu_use import on_cpu
from tpu_compat.graph import anatomy, gradients, walk
from tpu_compat.graph.anatomy import Lineage
from tpu_compat.task.definition import Task
from tpu_compat.task.estimators import as_input_fn, as_model_fn


@dataclasses.dataclass(frozen=True)
class Source:
    estimator: Any
    input_fn: Any
    owns_model_dir: bool = False


@dataclasses.dataclass
class ModeGraph:
    graph: Any
    inputs: dict[str, Any]
    spec: Any
    calls: list[gradients.GradientCall]

    @functools.cached_property
    def lineage(self) -> Lineage:
        """Of the predictions, or of the loss."""
        ends = self.spec.predictions if self.spec.mode == "infer" else self.spec.loss
        return Lineage.trace(walk.elements(ends), self.inputs)

    @property
    def variables(self) -> dict[str, Any]:
        listed = self.graph.get_collection("variables") + self.graph.get_collection(
            "local_variables"
        )
        return {variable.op.name: variable for variable in listed}


def source_of(
    origin: Any, input_fn: Any = None, params: Any = None, batch_size: int | None = None
) -> Source:
    """`origin` is a model_fn, an Estimator, or a Task made from a model_fn."""
    if isinstance(origin, Task):
        if origin.model_fn is None:
            raise ConversionError("This Task has no TF1 model_fn to convert: its parts are native.")
        params = origin.user_params() if params is None else params
        return source_of(
            origin.model_fn, input_fn or origin.input_fn, params, batch_size or origin.batch_size
        )
    if input_fn is None:
        raise TypeError("input_fn is needed, to learn the features' names, types and shapes.")
    if isinstance(origin, internals.estimator.Estimator):
        if params is not None or batch_size is not None:
            raise ValueError(
                "An Estimator has its own params and batch sizes. Drop those arguments."
            )
        return Source(origin, input_fn, owns_model_dir=True)
    if not callable(origin):
        raise TypeError(f"Expected a model_fn or an Estimator, got {origin!r}.")
    params = copy.copy(params) or {}
    if isinstance(params, dict):
        batch_size = batch_size or params.get("batch_size")
        params.pop("batch_size", None)
    sizes: dict[str, Any] = {
        f"{mode}_batch_size": batch_size for mode in ("train", "eval", "predict")
    }
    config = internals.tpu_config.RunConfig(
        model_dir=tempfile.gettempdir(), log_step_count_steps=None
    )
    estimator = TPUEstimator(
        as_model_fn(origin), config=config, params=params, use_tpu=False, eval_on_tpu=False, **sizes
    )
    return Source(estimator, as_input_fn(input_fn))


def build(source: Source, mode: str, any_batch: bool = True) -> ModeGraph:
    """With `any_batch`, the batch dimension is left open if the model_fn allows that."""
    if any_batch:
        with contextlib.suppress(Exception):
            return _build(source, mode, any_batch=True)
    try:
        return _build(source, mode, any_batch=False)
    except Exception as error:
        if isinstance(error, KeyError) and error.args == ("batch_size",):
            raise ConversionError(
                "The code reads params['batch_size']: pass batch_size=."
            ) from error
        if mode != "infer":
            raise
        raise ConversionError(
            f"The model_fn fails in PREDICT mode ({type(error).__name__}: {error}), and the "
            "predictions are what defines the model. Add a branch that returns "
            "EstimatorSpec(mode, predictions=...) before it uses the labels."
        ) from error


def _build(source: Source, mode: str, any_batch: bool) -> ModeGraph:
    estimator = source.estimator
    with contextlib.ExitStack() as stack:
        stack.enter_context(on_cpu(estimator))
        shards = internals.tpu_function.get_tpu_context()
        stack.enter_context(scopes.replaced(shards, "_number_of_shards", 1))
        graph = stack.enter_context(capture.new_graph(estimator, mode))
        result = estimator._call_input_fn(source.input_fn, mode)
        features, labels, _ = internals.estimator_util.parse_input_fn_result(result)
        features, labels = tf.nest.map_structure(
            lambda leaf: _placeholder(leaf, any_batch),
            (features, None if mode == "infer" else labels),
        )
        inputs = anatomy.input_leaves(features, labels)
        with building.model_fn_scope(), gradients.noting_gradients() as calls:
            spec = estimator._call_model_fn(features, labels, mode, estimator.config)
        if spec.mode != mode:
            raise ValueError(f"it returns a spec for mode {spec.mode!r}")
    return ModeGraph(graph, inputs, spec, calls)


def _placeholder(leaf: Any, any_batch: bool) -> Any:
    if not tf.is_tensor(leaf):
        return leaf
    spec = tf.type_spec_from_value(leaf)
    if any_batch and spec.shape.rank:
        spec = spec._unbatch()._batch(None)
    return tf.nest.map_structure(
        lambda part: tf.placeholder(part.dtype, part.shape, "input"), spec, expand_composites=True
    )
