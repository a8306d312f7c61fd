"""What a Task's Keras parts mean: how the model is called, built and named."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tpu_compat import internals, scopes
from tpu_compat.checkpoints.transfer import Match
from tpu_compat.errors import CheckpointError, UnsupportedError
from tpu_compat.internals.keras import is_keras_3
from tpu_compat.optimizers.averaging import keeps_averages
from tpu_compat.task.definition import Task
from tpu_compat.task.signatures import call_with_named
from tpu_compat.types import Dataset, InputFn, KerasModel, Nest, Tensor, Variable


def load_dataset(task: Task, mode: str, input_fn: InputFn | None = None) -> Dataset:
    params = {**task.user_params(), "batch_size": task.batch_size}
    dataset = call_with_named(input_fn or task.input_fn, params=params, mode=mode, config=None)
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(
            f"input_fn must return a tf.data.Dataset, got {type(dataset).__name__}. For an input_fn "
            "that returns tensors, use Task.from_model_fn or an Estimator."
        )
    return dataset


class StepBatches(NamedTuple):
    """What a step takes whose trainer has `earlier_steps`."""

    earlier: tuple[Nest, ...]
    last: Nest


def unpack(batch: Nest) -> tuple[Nest, Nest]:
    batch = batch.last if isinstance(batch, StepBatches) else batch
    if not isinstance(batch, tuple | list):
        return batch, None
    if len(batch) != 2:
        raise ValueError(
            f"input_fn must yield (features, labels) or features alone, got {len(batch)} parts. "
            "Put further tensors into a features dict."
        )
    return batch[0], batch[1]


def labels_of(task: Task, features: Nest, labels: Nest) -> Nest:
    return labels if task.label_key is None else _feature(features, task.label_key, "label_key")


def arguments_of(task: Task, features: Nest) -> list[Nest]:
    """The model's positional arguments."""
    if task.input_keys is not None:
        return [_feature(features, key, "input_keys") for key in task.input_keys]
    if task.label_key is not None and isinstance(features, Mapping):
        return [{key: value for key, value in features.items() if key != task.label_key}]
    return [features]


def call_model(task: Task, model: KerasModel, features: Nest, training: bool) -> Nest:
    # Keras 3 leaves Python control flow on tensors to the enclosing tf.function.
    context = internals.autograph_context.control_status_ctx()
    call = internals.autograph.tf_convert(model, context) if is_keras_3(model) else model
    return call(*arguments_of(task, features), training=training)


def loss_values(task: Task, labels: Nest, outputs: Nest, features: Nest) -> Tensor:
    """The task's loss, with a Keras Loss object held to one replica's mean."""
    loss = internals.keras.with_mean_on_replicas(task.require("loss"))
    return tf.convert_to_tensor(_with_features(loss, features)(labels, outputs))


def takes_features(function: Callable[..., Any]) -> bool:
    return "features" in inspect.signature(function).parameters


def _with_features(function: Callable[..., Any], features: Nest) -> Callable[..., Any]:
    return functools.partial(function, features=features) if takes_features(function) else function


def build_optimizer(task: Task, model: KerasModel | None) -> Any:
    build = task.require("optimizer")
    if "model" not in inspect.signature(build).parameters:
        return build()
    if model is None:
        raise UnsupportedError(
            "An optimizer= that takes the model needs a native Task on the modern backend. Swap "
            "the model and the loss too, or build the optimizer without the model."
        )
    return build(model=model)


def serves_averages(task: Task, model: KerasModel | None) -> bool:
    if task.averaged is not None or task.optimizer is None:
        return bool(task.averaged)
    with scopes.detached(), global_step_as(tf.Variable(0, False, dtype=tf.int64)):
        return keeps_averages(build_optimizer(task, model))


@contextlib.contextmanager
def global_step_as(step: Variable) -> Iterator[None]:
    """A TF1 schedule in an optimizer's factory asks the default graph for the global step."""
    listed = tf.compat.v1.get_default_graph().get_collection_ref("global_step")
    earlier, listed[:] = list(listed), [step]
    try:
        yield
    finally:
        listed[:] = earlier


def restored_from(task: Task, model: KerasModel | None, match: Match) -> dict[str, str]:
    """For evaluation and prediction: the variables that are restored from their moving averages."""
    averages = match.averages()
    if not averages and not task.averaged:
        return {}
    if not serves_averages(task, model):
        if task.averaged is None:
            raise CheckpointError(
                f"{match.prefix} has moving averages, and this Task's optimizer keeps none. Pass "
                "averaged=True to the Task to use them, or averaged=False for the raw weights."
            )
        return {}
    if not averages:
        raise CheckpointError(f"{match.prefix} has no moving averages. Drop averaged=True.")
    return averages


def named_outputs(outputs: Nest) -> Tensor | dict[str, Tensor]:
    """Predictions as Estimator has them: a tensor, or a flat dict."""
    if isinstance(outputs, Mapping) or tf.is_tensor(outputs):
        return dict(outputs) if isinstance(outputs, Mapping) else outputs
    return {f"output_{index}": value for index, value in enumerate(tf.nest.flatten(outputs))}


def build_model(task: Task, feature_specs: Nest, seed: int | None = None) -> KerasModel:
    """A fresh eager model with all its weights made. Nothing is computed."""

    def build(features: Nest) -> None:
        call_model(task, model, features, training=True)

    with internals.keras.fresh_names(), _seeded(seed):
        model = task.model()
        if not hasattr(type(model), "trainable_weights"):
            raise TypeError(f"model() must return a Keras model or layer, got {model!r}.")
        if is_keras_3(model) and tf.distribute.get_strategy().num_replicas_in_sync > 1:
            # Keras 3 cannot make mirrored weights while a function is being traced.
            symbol = sys.modules["keras"].KerasTensor
            symbols = tf.nest.map_structure(lambda s: symbol(s.shape, s.dtype.name), feature_specs)
            model(*arguments_of(task, symbols))
        tf.function(build, autograph=False).get_concrete_function(feature_specs)
    return model


def fresh_model(build: Callable[[], KerasModel], seed: int | None) -> KerasModel:
    """Build a model with a function that makes its weights too."""
    with internals.keras.fresh_names(), _seeded(seed):
        return build()


def build_metrics(task: Task) -> dict[str, Any]:
    """{name: a fresh Keras metric, or a function of (labels, outputs)}."""
    given: Any = task.metrics or {}
    if callable(given) and not hasattr(given, "update_state"):
        parameters = inspect.signature(given).parameters.values()
        if not any(each.default is each.empty for each in parameters):
            given = given()
    if not isinstance(given, Mapping):
        listed = [_fresh(each) for each in (given if isinstance(given, list | tuple) else [given])]
        return {getattr(each, "name", None) or each.__name__: each for each in listed}
    return {name: _fresh(each) for name, each in given.items()}


def features_for_metrics(task: Task, features: Nest) -> Nest:
    """The features to send to the host, which is done only if a metric asks for them."""
    with scopes.detached():
        functions = [m for m in build_metrics(task).values() if not hasattr(m, "update_state")]
    return features if any(map(takes_features, functions)) else ()


def metric_values(
    name: str, function: Callable[..., Nest], labels: Nest, outputs: Nest, features: Nest
) -> dict[str, Tensor]:
    """A metric function may return one tensor, or a dict of them."""
    values = _with_features(function, features)(labels, outputs)
    values = values if isinstance(values, Mapping) else {name: values}
    return {key: tf.cast(value, tf.float32) for key, value in values.items()}


def _fresh(metric: Any) -> Any:
    if inspect.isclass(metric):
        return metric()
    if hasattr(metric, "update_state"):
        return type(metric).from_config(metric.get_config())
    if not callable(metric):
        raise TypeError(f"A metric must be a Keras metric or a function, got {metric!r}.")
    return metric if inspect.signature(metric).parameters else metric()


def _feature(features: Nest, key: str, option: str) -> Tensor:
    if not isinstance(features, Mapping) or key not in features:
        offered = sorted(features) if isinstance(features, Mapping) else "not a dict"
        raise ValueError(f"{option} names the feature {key!r}, but the features are {offered}.")
    return features[key]


@contextlib.contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    """Both Kerases seed their initialisers from Python's generator."""
    with contextlib.ExitStack() as stack:
        if seed is not None:
            stack.callback(random.setstate, random.getstate())
            random.seed(seed)
            if "tf_keras" in sys.modules:
                stack.enter_context(internals.keras.seeding_layers_from(None))
        yield
