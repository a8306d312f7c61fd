"""The benchmark's models, as a TF1 project would have them. They also run on TF 1.15."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf
from data import BERT, CLASSES, LSTM, WIDE


def mlp(features: Any, training: bool) -> Any:
    return tf.layers.dense(tf.layers.dense(features, 10, tf.nn.relu), 2)


def cnn(features: Any, training: bool) -> Any:
    for filters in (16, 32):
        features = tf.layers.conv2d(features, filters, 3, padding="same", use_bias=False)
        features = tf.nn.relu(tf.layers.batch_normalization(features, training=training))
        features = tf.layers.max_pooling2d(features, 2, 2)
    return tf.layers.dense(tf.layers.flatten(features), 2)


def bert(features: Any, training: bool) -> Any:
    from bert import modeling

    config = modeling.BertConfig(
        BERT["vocabulary"], BERT["width"], BERT["layers"], BERT["heads"], 4 * BERT["width"]
    )
    model = modeling.BertModel(config, training, features, use_one_hot_embeddings=False)
    return tf.layers.dense(model.get_pooled_output(), 2)


def lstm(features: Any, training: bool) -> Any:
    words = tf.gather(tf.get_variable("words", [LSTM["vocabulary"], LSTM["width"]]), features)
    _, last = tf.nn.dynamic_rnn(tf.nn.rnn_cell.LSTMCell(LSTM["width"]), words, dtype=tf.float32)
    return tf.layers.dense(last.h, 2)


def wide(features: Any, training: bool) -> Any:
    rows = tf.nn.embedding_lookup(tf.get_variable("ids", [WIDE["rows"], WIDE["width"]]), features)
    return tf.layers.dense(tf.layers.dense(tf.layers.flatten(rows), 64, tf.nn.relu), 2)


def conv1d(features: Any, training: bool) -> Any:
    for width in (5, 3, 3):
        features = tf.layers.conv1d(features, 64, width, padding="same", activation=tf.nn.relu)
    return tf.layers.dense(tf.reduce_max(features, 1), 2)


def attention(features: Any, training: bool) -> Any:
    for layer in range(2):
        kernels = [tf.get_variable(f"{name}_{layer}", [64, 4, 16]) for name in "qkvo"]
        query, key, value = (tf.einsum("btd,dhk->bthk", features, each) for each in kernels[:3])
        weights = tf.nn.softmax(tf.einsum("bthk,bshk->bhts", query, key) / 4)
        mixed = tf.einsum("bhts,bshk->bthk", weights, value)
        features += tf.einsum("bthk,dhk->btd", mixed, kernels[3])
    return tf.layers.dense(tf.reduce_mean(features, 1), 2)


def softmax(features: Any, training: bool) -> Any:
    return tf.layers.dense(tf.layers.dense(features, 128, tf.tanh), CLASSES)


def depthwise(features: Any, training: bool) -> Any:
    features = tf.layers.conv2d(features, 16, 3, padding="same")
    for filters, stride in ((32, 1), (64, 2), (64, 1)):
        features = tf.layers.separable_conv2d(features, filters, 3, stride, "same", use_bias=False)
        features = tf.nn.relu6(tf.layers.batch_normalization(features, training=training))
    return tf.layers.dense(tf.reduce_mean(features, [1, 2]), 2)


def _train_op(workload: str, loss: Any) -> Any:
    if workload == "bert":
        from bert import optimization

        return optimization.create_optimizer(loss, 1e-4, 100_000, 100, False)
    optimizer = tf.train.AdagradOptimizer(0.01) if workload == "wide" else tf.train.AdamOptimizer()
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        return optimizer.minimize(loss, tf.train.get_global_step())


def model_fn(features: Any, labels: Any, mode: str, params: dict[str, Any]) -> Any:
    workload, spec = params["workload"], tf.estimator.tpu.TPUEstimatorSpec
    logits = MODELS[workload](features, mode == "train")
    if mode == "infer":
        return spec(mode, predictions={"probabilities": tf.nn.softmax(logits)})
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    if mode == "train":
        return spec(mode, loss=loss, train_op=_train_op(workload, loss))

    def metrics(labels: Any, logits: Any) -> dict[str, Any]:
        return {"accuracy": tf.metrics.accuracy(labels, tf.argmax(logits, 1))}

    return spec(mode, loss=loss, eval_metrics=(metrics, [labels, logits]))


def plain_model_fn(features: Any, labels: Any, mode: str, params: dict[str, Any]) -> Any:
    return model_fn(features, labels, mode, params).as_estimator_spec()


MODELS = {
    model.__name__: model
    for model in (mlp, cnn, bert, lstm, wide, conv1d, attention, softmax, depthwise)
}
