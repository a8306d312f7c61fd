"""A native Task as a model_fn, for Google's TPUEstimator to run."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, scopes
from tpu_compat.checkpoints import keras_weights
from tpu_compat.errors import UnsupportedError
from tpu_compat.task import graph_parts, native
from tpu_compat.task.definition import Task


def model_fn_for(task: Task, checkpoint: str | None) -> Any:
    def model_fn(features: Any, labels: Any, mode: str, params: Any, config: Any) -> Any:
        template = graph_parts.Template(task, features, config.tf_random_seed)
        if keras_weights.is_keras_3(template.model):
            raise UnsupportedError(
                "The legacy backend runs tf-keras models, and this one is Keras 3. Build it with "
                "`import tf_keras`, or use backend='modern'."
            )
        stored = list(keras_weights.stored_names(template.model, checkpoint, task.mapping))
        variables = {
            name: _variable_like(weight, stored_name, name in template.trainable)
            for (name, weight), stored_name in zip(template.weights.items(), stored)
        }
        saved = dict(zip(stored, variables.values()))
        outputs, losses, updates = template.call(features, mode == "train", variables)

        def load_initial_values(unused_scaffold: Any, session: Any) -> None:
            with scopes.eager():
                values = [weight.numpy() for weight in template.weights.values()]
            for variable, value in zip(variables.values(), values):
                variable.load(value, session)

        def spec(**fields: Any) -> Any:
            return internals.tpu_estimator.TPUEstimatorSpec(
                mode,
                scaffold_fn=lambda: graph_parts.saving(saved, config, init_fn=load_initial_values),
                **fields,
            )

        if mode == "infer":
            named = native.named_outputs(outputs)
            return spec(
                predictions=named if isinstance(named, dict) else {"": named}, export_outputs={}
            )
        labels = native.labels_of(task, features, labels)
        loss = own_loss = graph_parts.mean_loss(task, labels, outputs, losses)
        if params["use_tpu"]:
            loss = tf.tpu.cross_replica_sum(loss) / params["context"].num_replicas
        if mode == "eval":
            return spec(
                loss=loss,
                eval_metrics=task.metrics and graph_parts.metric_ops(task, labels, outputs),
            )
        trainable = {name: variable for name, variable in saved.items() if variable.trainable}
        update, state = graph_parts.minimize(task, own_loss, trainable, params["use_tpu"])
        saved.update(state)
        return spec(loss=loss, train_op=tf.group(update, *updates))

    return model_fn


def _variable_like(weight: Any, name: str, trainable: bool) -> Any:
    with tf.init_scope(), tf.name_scope(None):
        return tf.Variable(
            lambda: tf.zeros(weight.shape, weight.dtype),
            trainable=trainable,
            name=name,
            constraint=weight.constraint,
            use_resource=True,
        )
