"""The benchmark's models, as a TF1 project would have them. They also run on TF 1.15."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import tensorflow.compat.v1 as tf


def mlp(model: SimpleNamespace, features: Any, training: bool) -> Any:
    for units in model.units:
        features = tf.layers.dense(features, units, tf.nn.relu)
    return tf.layers.dense(features, 2)


def cnn(model: SimpleNamespace, features: Any, training: bool) -> Any:
    kind, window = model.pooling
    for filters in model.filters:
        features = tf.layers.conv2d(features, filters, model.kernel, padding="same", use_bias=False)
        features = tf.nn.relu(tf.layers.batch_normalization(features, training=training))
        features = getattr(tf.layers, f"{kind}_pooling2d")(features, window, 2)
    return tf.layers.dense(tf.layers.flatten(features), 2)


def bert(model: SimpleNamespace, features: Any, training: bool) -> Any:
    from bert import modeling

    config = modeling.BertConfig(
        model.vocabulary, model.width, model.layers, model.heads, 4 * model.width
    )
    encoder = modeling.BertModel(config, training, features, use_one_hot_embeddings=False)
    return tf.layers.dense(encoder.get_pooled_output(), 2)


def lstm(model: SimpleNamespace, features: Any, training: bool) -> Any:
    words = tf.gather(tf.get_variable("words", [model.vocabulary, model.width]), features)
    cell = getattr(tf.nn.rnn_cell, model.cell)(model.units)
    _, last = tf.nn.dynamic_rnn(cell, words, dtype=tf.float32)
    return tf.layers.dense(getattr(last, "h", last), 2)


def wide(model: SimpleNamespace, features: Any, training: bool) -> Any:
    rows = tf.nn.embedding_lookup(tf.get_variable("ids", [model.vocabulary, model.width]), features)
    return tf.layers.dense(tf.layers.dense(tf.layers.flatten(rows), 64, tf.nn.relu), 2)


def conv1d(model: SimpleNamespace, features: Any, training: bool) -> Any:
    for width in model.kernels:
        features = tf.layers.conv1d(
            features, model.filters, width, padding="same", activation=tf.nn.relu
        )
    return tf.layers.dense(_pooled(model, features, 1), 2)


def attention(model: SimpleNamespace, features: Any, training: bool) -> Any:
    shape = [model.width, model.heads, model.width // model.heads]
    for layer in range(model.layers):
        kernels = [tf.get_variable(f"{name}_{layer}", shape) for name in "qkvo"]
        query, key, value = (tf.einsum("btd,dhk->bthk", features, each) for each in kernels[:3])
        weights = tf.nn.softmax(tf.einsum("bthk,bshk->bhts", query, key) / shape[2] ** 0.5)
        mixed = tf.einsum("bhts,bshk->bthk", weights, value)
        features += tf.einsum("bthk,dhk->btd", mixed, kernels[3])
    return tf.layers.dense(_pooled(model, features, 1), 2)


def softmax(model: SimpleNamespace, features: Any, training: bool) -> Any:
    return tf.layers.dense(tf.layers.dense(features, model.units, tf.tanh), model.classes)


def depthwise(model: SimpleNamespace, features: Any, training: bool) -> Any:
    features = tf.layers.conv2d(features, 16, 3, padding="same")
    for filters, stride in zip(model.filters, (1, 2, 1)):
        features = tf.layers.separable_conv2d(
            features, filters, model.kernel, stride, "same", use_bias=False
        )
        features = tf.nn.relu6(tf.layers.batch_normalization(features, training=training))
    return tf.layers.dense(_pooled(model, features, [1, 2]), 2)


def _pooled(model: SimpleNamespace, features: Any, axes: Any) -> Any:
    return (tf.reduce_max if model.pooling == "max" else tf.reduce_mean)(features, axes)


def _train_op(name: str, loss: Any) -> Any:
    if name == "bert":
        from bert import optimization

        return optimization.create_optimizer(loss, 1e-4, 100_000, 100, False)
    optimizer = {
        "adam": tf.train.AdamOptimizer,
        "momentum": lambda rate: tf.train.MomentumOptimizer(rate, 0.9),
        "rmsprop": tf.train.RMSPropOptimizer,
        "adagrad": tf.train.AdagradOptimizer,
        "sgd": tf.train.GradientDescentOptimizer,
    }[name](1e-3)
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        return optimizer.minimize(loss, tf.train.get_global_step())


def model_fn(features: Any, labels: Any, mode: str, params: dict[str, Any]) -> Any:
    model, spec = params["model"], tf.estimator.tpu.TPUEstimatorSpec
    logits = MODELS[model.name](model, features, mode == "train")
    if mode == "infer":
        return spec(mode, predictions={"probabilities": tf.nn.softmax(logits)})
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    if mode == "train":
        return spec(mode, loss=loss, train_op=_train_op(model.optimizer, loss))

    def metrics(labels: Any, logits: Any) -> dict[str, Any]:
        return {"accuracy": tf.metrics.accuracy(labels, tf.argmax(logits, 1))}

    return spec(mode, loss=loss, eval_metrics=(metrics, [labels, logits]))


MODELS = {
    model.__name__: model
    for model in (mlp, cnn, bert, lstm, wide, conv1d, attention, softmax, depthwise)
}
