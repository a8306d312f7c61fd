"""Three originals, with faithful ports and with ports that hold one planted mistake each."""

import keras
import numpy as np
import tensorflow.compat.v1 as tf1
import tensorflow.compat.v2 as tf
import tf_keras
import tf_slim as slim
from models import LABELS, cross_entropy, decay, input_fn, keras_adam, keras_model, original, port

import tpu_compat
from tpu_compat import Task

layers, train = tf_keras.layers, tf1.train
_rng = np.random.RandomState(1)
IMAGES = _rng.rand(48, 6, 6, 2).astype(np.float32)
TOKENS = _rng.randint(0, 30, (48, 5)).astype(np.int32)


def _spec(mode, logits, labels, minimize):
    if mode == "infer":
        return tf1.estimator.EstimatorSpec(mode, {"logits": logits})
    tf1.losses.sparse_softmax_cross_entropy(labels, logits)
    loss = tf1.losses.get_total_loss()
    return tf1.estimator.EstimatorSpec(
        mode, loss=loss, train_op=minimize(loss) if mode == "train" else None
    )


def images(params):
    return (
        tf.data.Dataset.from_tensor_slices((IMAGES, LABELS))
        .shuffle(48)
        .repeat()
        .batch(params["batch_size"], True)
    )


def cnn(rate=lambda: train.piecewise_constant(train.get_global_step(), [41999], [0.1, 0.01])):
    """slim: batch norm, halved L2, dropout, momentum, a late decay, shuffled input."""

    def model_fn(features, labels, mode):
        x = slim.conv2d(features, 4, 3, weights_regularizer=slim.l2_regularizer(0.02), scope="conv")
        x = slim.batch_norm(x, 0.9, is_training=mode == "train", scope="norm")
        x = slim.dropout(slim.flatten(x), 0.8, is_training=mode == "train")
        logits = slim.fully_connected(x, 3, None, scope="head")
        return _spec(
            mode,
            logits,
            labels,
            lambda loss: slim.learning.create_train_op(loss, train.MomentumOptimizer(rate(), 0.9)),
        )

    return Task.from_model_fn(model_fn, images, batch_size=8)


def cnn_port(l2=0.01, padding="same", rate=0.2, boundary=41999, nesterov=False, norm=None, **parts):
    def model():
        conv = layers.Conv2D(
            4,
            3,
            padding=padding,
            activation="relu",
            kernel_regularizer=tf_keras.regularizers.l2(l2),
        )
        rest = [layers.Flatten(), *([layers.Dropout(rate)] if rate else []), layers.Dense(3)]
        return tf_keras.Sequential(
            [conv, (norm or layers.BatchNormalization)(momentum=0.9, scale=False), *rest]
        )

    def optimizer():
        schedule = tf_keras.optimizers.schedules.PiecewiseConstantDecay([boundary], [0.1, 0.01])
        return tf_keras.optimizers.SGD(schedule, 0.9, nesterov)

    return port(**{"model": model, "optimizer": optimizer, "input_fn": images, **parts})


def texts(params):
    return (
        tf.data.Dataset.from_tensor_slices({"tokens": TOKENS, "label": LABELS})
        .repeat()
        .batch(params["batch_size"], True)
    )


def text(optimizer=lambda: train.AdagradOptimizer(0.1)):
    """Sparse embeddings, labels among the features, clipping."""

    def model_fn(features, mode):
        x = tf.reduce_mean(tf.gather(tf1.get_variable("embedding", [30, 4]), features["tokens"]), 1)
        logits = tf1.layers.dense(tf1.layers.dense(x, 4, tf.nn.relu, name="mix"), 3, name="out")

        def minimize(loss):
            weights = tf1.trainable_variables()
            clipped, _ = tf.clip_by_global_norm(tf.gradients(loss, weights), 0.05)
            return optimizer().apply_gradients(zip(clipped, weights), train.get_global_step())

        return _spec(mode, logits, features["label"], minimize)

    return Task.from_model_fn(model_fn, texts, batch_size=8)


def text_port(
    k=tf_keras,
    clip=0.05,
    frozen=False,
    extra=False,
    stop=False,
    end=None,
    start="glorot_uniform",
    **parts,
):
    def model():
        pool = k.layers.Lambda(
            lambda x: (tf.stop_gradient if stop else tf.identity)(tf.reduce_mean(x, 1))
        )
        stack = [
            k.layers.Embedding(30, 4, start, trainable=not frozen),
            pool,
            k.layers.Dense(4, "relu"),
        ]
        return k.Sequential(
            [*stack, *([k.layers.PReLU()] if extra else []), k.layers.Dense(3, end)]
        )

    whole = dict(
        model=model,
        optimizer=lambda: k.optimizers.Adagrad(0.1, epsilon=1e-30, global_clipnorm=clip),
    )
    return port(
        **{**whole, "input_fn": texts, "label_key": "label", "input_keys": ["tokens"], **parts}
    )


class StaleNorm(layers.BatchNormalization):
    def add_update(self, updates):
        pass


def _converted():
    return tpu_compat.to_keras(original(dropout=0.3), outputs="out/BiasAdd")


def _summed(labels, logits):
    return tf.reduce_sum(cross_entropy(labels, logits))


def _mapped(function, source=input_fn):
    return lambda params: source(params).map(function)


@tf.custom_gradient
def _summed_gradient(x):
    return x, lambda upstream: 8 * upstream


# name: (original, port)
FAITHFUL = {
    "mlp": lambda: (original(), port()),
    "mlp with dropout": lambda: (
        original(dropout=0.3),
        port(model=lambda: keras_model(dropout=0.3)),
    ),
    "mlp in Keras 3": lambda: (
        original(dropout=0.3),
        port(model=lambda: keras_model(keras, 0.3), optimizer=lambda: keras_adam(keras)),
    ),
    "mlp, TF1 optimizer": lambda: (
        original(),
        port(optimizer=lambda: train.AdamOptimizer(decay())),
    ),
    "mlp, converted model": lambda: (original(dropout=0.3), port(model=_converted)),
    "mlp, model swapped": lambda: (
        original(dropout=0.3),
        original(dropout=0.3).replace(model=lambda: keras_model(dropout=0.3)),
    ),
    "mlp, optimizer swapped": lambda: (original(), original().replace(optimizer=keras_adam)),
    "native on both": lambda: (port(model=lambda: keras_model(dropout=0.3)), None),
    "cnn": lambda: (cnn(lambda: 0.1), cnn_port(boundary=10**7)),
    "text": lambda: (text(), text_port()),
    "text, ends in a softmax": lambda: (
        Task.from_model_fn(_with_softmax(text().model_fn), texts, batch_size=8),
        text_port(end="softmax", loss=lambda y, p: -tf.math.log(tf.gather(p, y, batch_dims=1))),
    ),
}


def _with_softmax(model_fn):
    def wrapped(features, mode):
        spec = model_fn(features, mode)
        return (
            spec._replace(predictions={"p": tf.nn.softmax(spec.predictions["logits"])})
            if mode == "infer"
            else spec
        )

    return wrapped


def _mlp(**parts):
    return original(), port(**parts)


def _rmsprop():
    """Its steps are TF1's. Its mean square starts at 0, and TF1's at 1."""
    rule = lambda: tf_keras.optimizers.legacy.RMSprop(0.01, 0.9, 0.5, 1e-10, global_clipnorm=0.05)  # noqa: E731
    return text(lambda: train.RMSPropOptimizer(0.01, momentum=0.5)), text_port(optimizer=rule)


def _rippled(k):
    """One loss for every k, whose gradient hangs on how the logits are rounded."""
    return lambda y, z: cross_entropy(y, z + 1e-6 * tf.sin((z + 1) * k * (1e6 / k)))


def _rate_falls_at_2():
    return train.piecewise_constant(train.get_global_step(), [1], [0.1, 0.01])


# name: (original and port, step, stage, what the name and the cause must say)
MISTAKES = {
    "inputs scaled": (lambda: _mlp(input_fn=_mapped(lambda x, y: (x / 255, y))), 0, "inputs", "features.*factor of 0.0039"),
    "labels shifted": (lambda: _mlp(input_fn=_mapped(lambda x, y: (x, (y + 1) % 3))), 0, "inputs", "labels.*no known pattern"),
    "input ends": (lambda: _mlp(input_fn=lambda params: input_fn(params).take(2)), 2, "inputs", "repeat"),
    "shuffle lost": (
        lambda: (cnn(), cnn_port(input_fn=lambda params: tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).repeat().batch(8))),
        0, "inputs", "only the reference shuffles",
    ),
    "frozen": (lambda: (text(), text_port(frozen=True)), 0, "variables", "embedding.*frozen variable"),
    "extra": (lambda: (text(), text_port(extra=True)), 0, "variables", "alpha.*extra variable"),
    "missing": (lambda: (original(), original().replace(model=lambda: keras_model(norm=False))), 0, "variables", "missing variable"),
    "padding": (lambda: (cnn(), cnn_port(padding="valid")), 0, "variables", "head/weights"),
    "activation": (lambda: _mlp(model=lambda: keras_model(activation="relu")), 0, "forward", "^hidden "),
    "norm epsilon": (lambda: _mlp(model=lambda: keras_model(epsilon=1e-5)), 0, "forward", "^norm "),
    "dropout lost": (lambda: (cnn(), cnn_port(rate=0)), 0, "forward", "dropout"),
    "keep for drop": (lambda: (cnn(), cnn_port(rate=0.8)), 0, "forward", "^norm .*between it and head"),
    "L2 dropped": (lambda: _mlp(model=lambda: keras_model(l2=0)), 0, "loss", "gap equals the regularisation terms"),
    "L2 not halved": (lambda: (cnn(), cnn_port(l2=0.02)), 0, "loss", "L2's half"),
    "sum for mean": (lambda: _mlp(loss=_summed), 0, "loss", "factor of 8: a sum against a mean"),
    "other loss": (lambda: _mlp(loss=lambda y, z: cross_entropy(y, tf.nn.softmax(z))), 0, "loss", "no known pattern"),
    "NaN": (lambda: _mlp(loss=lambda y, z: cross_entropy(y, z) * np.nan), 0, "loss", "NaN"),
    "stop_gradient": (lambda: (text(), text_port(stop=True)), 0, "gradients", "embedding.*frozen"),
    "gradient summed": (lambda: (text(), text_port(loss=lambda y, z: cross_entropy(y, _summed_gradient(z)))), 0, "gradients", "factor of 8"),
    "gradient bent": (lambda: _mlp(loss=lambda y, z: cross_entropy(y, z + 0.01 * (z * z - tf.stop_gradient(z * z)))), 0, "gradients", "no known pattern"),
    "too sensitive": (lambda: (original().replace(loss=_rippled(1)), port(loss=_rippled(7))), 0, "gradients", "perhaps round-off"),
    "rate": (lambda: (text(), text_port(optimizer=lambda: tf_keras.optimizers.Adagrad(0.2, epsilon=0, global_clipnorm=0.05))), 0, "update", "rate parts at global step 0"),
    "decay lost": (lambda: _mlp(optimizer=lambda: keras_adam(learning_rate=0.05)), 3, "update", "rate parts at global step 3"),
    "late decay lost": (lambda: (cnn(), cnn_port(boundary=10**7)), 42000, "update", "rate parts at global step 42000"),
    "Keras momentum": (lambda: (cnn(_rate_falls_at_2), cnn_port(boundary=1)), 2, "update", "inside its velocity"),
    "Keras momentum, late": (lambda: (cnn(), cnn_port()), 42000, "update", "inside its velocity"),
    "initialiser": (lambda: (text(), text_port(start="uniform")), 0, "start", "embedding another initialiser"),
    "RMSProp's start": (_rmsprop, 0, "start", "start their RMSProp slots"),
    "Nesterov": (lambda: (cnn(), cnn_port(nesterov=True)), 0, "update", "Nesterov momentum: only the candidate"),
    "clipping lost": (lambda: (text(), text_port(clip=None)), 0, "update", "clipping"),
    "clipping added": (lambda: _mlp(optimizer=lambda: keras_adam(clipvalue=0.01)), 0, "update", "clipping"),
    "Adam epsilon": (lambda: _mlp(optimizer=lambda: keras_adam(epsilon=1e-7)), 0, "update", "epsilon is larger"),
    "other optimizer": (lambda: _mlp(optimizer=lambda: tf_keras.optimizers.SGD(0.05)), 0, "update", "another optimizer"),
    "norm momentum": (lambda: _mlp(model=lambda: keras_model(momentum=0.99)), 0, "state", "batch-norm momentum"),
    "norm never updated": (lambda: (cnn(), cnn_port(norm=StaleNorm)), 0, "state", "never updated in the candidate"),
    "metric": (lambda: _mlp(metrics={"accuracy": lambda y, z: tf.ones_like(y) * 2}), 3, "metrics", "accuracy"),
}  # fmt: skip
