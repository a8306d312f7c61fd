"""One small classifier, as a TF1 model_fn and as its Keras port."""

import numpy as np
import tensorflow.compat.v1 as tf1
import tensorflow.compat.v2 as tf
import tf_keras

import tpu_compat

_rng = np.random.RandomState(0)
LABELS = _rng.randint(0, 3, 48).astype(np.int32)
POINTS = (_rng.randn(48, 5) + 2 * np.eye(3, 5)[LABELS]).astype(np.float32)


def input_fn(params):
    return (
        tf.data.Dataset.from_tensor_slices((POINTS, LABELS))
        .repeat()
        .batch(params["batch_size"], True)
    )


def one_epoch(params):
    return tf.data.Dataset.from_tensor_slices((POINTS[:21], LABELS[:21])).batch(
        params["batch_size"]
    )


def decay():
    return tf1.train.exponential_decay(0.05, tf1.train.get_global_step(), 3, 0.5, staircase=True)


def model_fn_builder(optimizer=None, dropout=0.0, norm=True, activation=tf.tanh, clip=None):
    def model_fn(features, labels, mode, params):
        training, l2 = mode == "train", tf_keras.regularizers.l2(0.01)
        x = tf1.layers.dense(features, 6, activation, kernel_regularizer=l2, name="hidden")
        if norm:
            x = tf1.layers.batch_normalization(x, momentum=0.9, training=training, name="norm")
        x = tf1.layers.dropout(x, dropout, training=training) if dropout else x
        logits = tf1.layers.dense(x, 3, name="out")
        spec = tf1.estimator.tpu.TPUEstimatorSpec
        if mode == "infer":
            return spec(mode, {"p": tf.nn.softmax(logits)})
        loss = tf1.losses.sparse_softmax_cross_entropy(labels, logits)
        loss += tf1.losses.get_regularization_loss()
        if mode == "eval":
            return spec(mode, loss=loss, eval_metrics=(_metric_fn, [labels, logits]))
        rule = optimizer() if optimizer else tf1.train.AdamOptimizer(decay())
        rule = tf1.tpu.CrossShardOptimizer(rule) if params["use_tpu"] else rule
        with tf.control_dependencies(tf1.get_collection(tf1.GraphKeys.UPDATE_OPS)):
            if not clip:
                return spec(
                    mode, loss=loss, train_op=rule.minimize(loss, tf1.train.get_global_step())
                )
            weights = tf1.trainable_variables()
            pairs = zip(clip(tf.gradients(loss, weights)), weights)
            return spec(
                mode, loss=loss, train_op=rule.apply_gradients(pairs, tf1.train.get_global_step())
            )

    return model_fn


def _metric_fn(labels, logits):
    return {"accuracy": tf1.metrics.accuracy(labels, tf.argmax(logits, 1))}


def original(**choices):
    return tpu_compat.Task.from_model_fn(model_fn_builder(**choices), input_fn, batch_size=8)


def keras_model(keras=tf_keras, dropout=0.0, norm=True, l2=0.01, activation="tanh", **norm_options):
    layers = keras.layers
    stack = [
        layers.Dense(6, activation, kernel_regularizer=l2 and keras.regularizers.l2(l2) or None)
    ]
    stack += [layers.BatchNormalization(**{"momentum": 0.9, **norm_options})] if norm else []
    stack += [layers.Dropout(dropout)] if dropout else []
    return keras.Sequential([*stack, layers.Dense(3)])


def keras_adam(keras=tf_keras, **options):
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 3, 0.5, staircase=True)
    return keras.optimizers.Adam(**{"learning_rate": rate, "epsilon": 1e-8, **options})


def cross_entropy(labels, logits):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def port(**parts):
    whole = dict(model=keras_model, input_fn=input_fn, loss=cross_entropy, optimizer=keras_adam)
    return tpu_compat.Task(**{**whole, "batch_size": 8, **parts})
