"""What a script's call of its estimator holds, as a Task or as an input."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import log, scopes
from tpu_compat.capture import model_scope
from tpu_compat.capture.modes import ModelSource, capture_mode
from tpu_compat.capture.notes import EstimatorNotes
from tpu_compat.capture.tpu_use import on_cpu
from tpu_compat.errors import InputFileError, abbreviate
from tpu_compat.graph.hooks import hooks_with_effects, only_watches
from tpu_compat.internals import estimator_lib
from tpu_compat.scripts import Invocation, Request, with_entries
from tpu_compat.task import made_up_text
from tpu_compat.task.definition import Task
from tpu_compat.task.signatures import call_with_named
from tpu_compat.types import Dataset, Estimator, EstimatorSpec, InputFn, Nest, Params

# What a TPUEstimator adds to params, as the one that runs a Task does.
_ADDED = ("batch_size", "use_tpu", "context")
_HOOKS = {"train": "training_hooks", "eval": "evaluation_hooks", "infer": "prediction_hooks"}
_ROWS, _LENGTH = 2, 8
# Of each Task that from_script made.
INVOCATIONS: weakref.WeakKeyDictionary[Task, Invocation] = weakref.WeakKeyDictionary()


def task_of(request: Request) -> Task:
    """A request as a Task, whose model_fn and input_fn get the script's own params and config.

    The call's hooks become the model_fn's, but for those that only save, log or stop.
    """
    estimator = request.estimator
    own_fn = EstimatorNotes.of(estimator).model_fn or estimator._model_fn
    is_tpu, own = hasattr(estimator, "_ctx"), estimator.params
    hooks = hooks_with_effects(request.arguments.get("hooks"))

    def as_scripts(params: Params) -> Params:
        given = {k: v for k, v in params.items() if is_tpu or k not in _ADDED}
        if isinstance(own, Mapping) and "batch_size" in own:
            given["batch_size"] = params["batch_size"]
        return with_entries(own, given)

    def model_fn(features: Nest, labels: Nest, mode: str, params: Params) -> EstimatorSpec:
        given = dict(features=features, labels=labels, mode=mode, config=estimator.config)
        spec = call_with_named(own_fn, params=as_scripts(params), **given)
        if not hooks or mode != request.mode:
            return spec
        return spec._replace(**{_HOOKS[mode]: (*hooks, *(getattr(spec, _HOOKS[mode]) or ()))})

    def input_fn(params: Params, mode: str = request.mode) -> Nest:
        given = dict(params=as_scripts(params), mode=mode, config=estimator.config)
        return call_with_named(request.input_fn, **given)

    params = {k: v for k, v in own.items() if k != "batch_size"} if isinstance(own, Mapping) else {}
    return Task.from_model_fn(model_fn, input_fn, batch_size=batch_size_of(request), params=params)


def task_for_a_user(request: Request) -> Task:
    """As task_of, and says which of the call's hooks it lacks."""
    if left_out := [*filter(only_watches, request.arguments.get("hooks") or ())]:
        log.logger.warning(
            f"the Task leaves out the script's {abbreviate(type(h).__name__ for h in left_out)}: "
            "whatever runs a Task decides when to save, log and stop."
        )
    return task_of(request)


def made_up_input(specs: Nest, texts: Callable[[], Nest]) -> InputFn:
    """For a serving input, which is placeholders: two batches of values that fit them.

    `texts` gives the string for each of `specs`, once the input is used.
    """

    def value(spec: tf.TypeSpec, seed: tf.Tensor, text: bytes) -> Nest:
        if spec.shape.rank is None:
            raise InputFileError("An input of the model has no known rank. Give it a shape.")
        shape = [size or (_LENGTH if at else _ROWS) for at, size in enumerate(spec.shape.as_list())]
        if spec.dtype.is_floating:
            dense = tf.cast(tf.random.stateless_uniform(shape, tf.stack([seed, 0])), spec.dtype)
        else:
            dense = tf.fill(shape, text) if spec.dtype == tf.string else tf.ones(shape, spec.dtype)
        dense = tf.placeholder_with_default(dense, spec.shape)
        return tf.sparse.from_dense(dense) if isinstance(spec, tf.SparseTensorSpec) else dense

    def input_fn(params: Params = None) -> Dataset:
        words = texts()
        return tf.data.Dataset.range(2).map(
            lambda seed: tf.nest.map_structure(lambda s, text: value(s, seed, text), specs, words)
        )

    return input_fn


def serving_input(estimator: Estimator, receiver_fn: Callable[[], Any]) -> InputFn:
    with scopes.building(tf.Graph()):
        specs = tf.nest.map_structure(tf.type_spec_from_value, receiver_fn().features)
    any_texts = tf.nest.map_structure(lambda spec: made_up_text.ANY_WORD, specs)

    @functools.cache
    def texts() -> Nest:
        """Words that the model's vocabularies have."""
        if all(spec.dtype != tf.string for spec in tf.nest.flatten(specs)):
            return any_texts
        source = ModelSource(estimator, made_up_input(specs, lambda: any_texts))
        with scopes.detached():
            features = capture_mode(source, "infer").features
        return tf.nest.map_structure(
            lambda each: made_up_text.text_for(getattr(each, "values", each), {}), features
        )

    return made_up_input(specs, texts)


def batch_size_of(request: Request) -> int:
    estimator = request.estimator
    with on_cpu(estimator):
        mode = {"infer": "predict"}.get(request.mode, request.mode)
        if size := getattr(getattr(estimator, "_ctx", None), f"_{mode}_batch_size", None):
            return size
        if isinstance(estimator.params, Mapping) and estimator.params.get("batch_size"):
            return estimator.params["batch_size"]
        with scopes.detached(), model_scope.estimator_graph(estimator):
            made = estimator._call_input_fn(request.input_fn, request.mode)
            first = tf.nest.flatten(estimator_lib.util.parse_input_fn_result(made)[0])[0]
    # The input_fn batches by itself, so where its size is not static, nothing reads this.
    return (first.shape.as_list()[0] if first.shape.rank else None) or 1
