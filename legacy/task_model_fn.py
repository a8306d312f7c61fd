"""A native Task as a model_fn, for Google's TPUEstimator to run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import scopes
from tpu_compat.checkpoints import transfer
from tpu_compat.checkpoints.layouts import Layout
from tpu_compat.checkpoints.views import AVERAGE
from tpu_compat.errors import UnsupportedError
from tpu_compat.internals import estimator_lib
from tpu_compat.internals.keras import is_keras_3
from tpu_compat.task import in_graph, keras_parts
from tpu_compat.task.definition import Task
from tpu_compat.types import (
    EstimatorSpec,
    ModelFn,
    Nest,
    Params,
    RunConfig,
    Scaffold,
    Session,
    Variable,
    Weight,
)


def model_fn_for(task: Task, checkpoint: str | None) -> ModelFn:
    def model_fn(
        features: Nest, labels: Nest, mode: str, params: Params, config: RunConfig
    ) -> EstimatorSpec:
        twin = in_graph.EagerModelTwin(task, features, config.tf_random_seed)
        if is_keras_3(twin.model):
            raise UnsupportedError(
                "The legacy backend runs tf-keras models, and this one is Keras 3. Build it with "
                "`import tf_keras`, or use backend='modern'."
            )
        match = (
            transfer.match_for_task(twin.model, checkpoint, task.mapping) if checkpoint else None
        )
        layouts = match.pairing.layouts if match else {name: Layout(name) for name in twin.weights}
        saved = {}
        for name, weight in twin.weights.items():
            for each in layouts[name].names:
                shape = match.view.stored[each] if match else weight.shape
                if each not in saved:
                    saved[each] = _variable_like(weight, each, shape, name in twin.trainable)
        variables = in_graph.laid_out(layouts, saved)
        if match and mode == "train":
            transfer.keep_mapping(match, config.model_dir)
        elif match and keras_parts.restored_from(task, None, match):
            averages = {name: f"{name}/{AVERAGE}" for name in saved}
            saved = {
                averages[n] if averages[n] in match.view.stored else n: v for n, v in saved.items()
            }
        outputs, losses, updates = twin.call(features, mode == "train", variables)

        def load_initial_values(unused_scaffold: Scaffold, session: Session) -> None:
            with scopes.eager():
                values = [weight.numpy() for weight in twin.weights.values()]
            for variable, value in zip(variables.values(), values):
                variable.load(value, session)  # there is no checkpoint, and so no layout

        def spec(**fields: Any) -> EstimatorSpec:
            return estimator_lib.tpu_estimator.TPUEstimatorSpec(
                mode,
                scaffold_fn=lambda: in_graph.saving_scaffold(
                    saved, config, init_fn=load_initial_values
                ),
                **fields,
            )

        if mode == "infer":
            named = keras_parts.named_outputs(outputs)
            return spec(
                predictions=named if isinstance(named, dict) else {"": named}, export_outputs={}
            )
        labels = keras_parts.labels_of(task, features, labels)
        loss = own_loss = in_graph.mean_loss(task, features, labels, outputs, losses)
        if params["use_tpu"]:
            loss = tf.tpu.cross_replica_sum(loss) / params["context"].num_replicas
        if mode == "eval":
            return spec(
                loss=loss,
                eval_metrics=task.metrics and in_graph.metric_ops(task, features, labels, outputs),
            )
        trainable = {name: variable for name, variable in saved.items() if variable.trainable}
        update, state = in_graph.minimize(task, own_loss, trainable, params["use_tpu"])
        saved.update(state)
        return spec(loss=loss, train_op=tf.group(update, *updates))

    return model_fn


def _variable_like(weight: Weight, name: str, shape: Sequence[int], trainable: bool) -> Variable:
    with tf.init_scope(), tf.name_scope(None):
        return tf.Variable(
            lambda: tf.zeros(shape, weight.dtype),
            trainable=trainable,
            name=name,
            constraint=weight.constraint,
            use_resource=True,
        )
