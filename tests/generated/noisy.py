"""Turns a seed into a TF1 program that draws: in its initialisers, its model, its loss and its input.

TF 1.15 cannot judge such a program number by number, so these serve to measure the proof.
"""

import re

from . import models, program, updates
from .draws import Draws, under

STEPS = 80
INITIALISER = (
    "<<tf.truncated_normal_initializer(stddev=0.3)|tf.random_normal_initializer(0.0, 0.25)"
    "|tf.random_uniform_initializer(-0.5, 0.5)|tf.glorot_uniform_initializer()"
    "|tf.variance_scaling_initializer(2.0)>>"
)
NOISE = {
    "dropout": "net = tf.layers.dropout(net, <<0.2|0.4>>, training=training)",
    "dropout_under_tensor": "net = tf.layers.dropout(net, 0.3, training=tf.placeholder_with_default(training, []))",
    "keep_prob": "net = tf.nn.dropout(net, keep_prob=0.8) if training else net",
    "two_dropouts": """
        net = tf.layers.dropout(net, 0.2, training=training)
        net += tf.layers.dropout(tf.layers.dense(net, 4, tf.tanh), 0.3, training=training)
    """,
    "shared_mask": "net = tf.nn.dropout(net, rate=0.25, noise_shape=[1, 4]) if training else net",
    "gaussian_noise": "net += tf.random.<<normal|truncated_normal>>(tf.shape(net), stddev=0.2)",
    "coin": """
        if training:
            net = tf.cond(tf.random.uniform([]) < 0.5, lambda: tf.tanh(net), lambda: net * 0.5)
    """,
    "dropout_in_rnn": """
        cell = tf.nn.rnn_cell.<<GRUCell|BasicRNNCell>>(4)
        if training:
            cell = tf.nn.rnn_cell.DropoutWrapper(cell, <<input|output|state>>_keep_prob=0.75)
        outputs, _ = tf.nn.dynamic_rnn(cell, tf.stack([net, -net, net], 1), dtype=tf.float32)
        net = tf.reduce_sum(outputs, 1)
    """,
    "noise_in_loop": """
        _, net = tf.while_loop(
            lambda i, net: i < 2,
            lambda i, net: (i + 1, tf.tanh(net + tf.random.uniform(tf.shape(net), -0.2, 0.2))),
            (0, net))
    """,
}
SAMPLED_LOSSES = {
    "no_sampler": "",
    "sampled_loss": """
        classes, offsets = tf.get_variable("classes", [9, 4]), tf.get_variable("offsets", [9])
        sampled = tf.nn.<<nce_loss|sampled_softmax_loss>>(classes, offsets, features["ids"][:, :1], net, num_sampled=3, num_classes=9)
        loss += 0.3 * tf.reduce_mean(sampled) if training else 0.0
    """,
    "own_samples": """
        guess = tf.random.categorical(2.0 * net, 1)
        loss += 0.2 * tf.losses.sparse_softmax_cross_entropy(guess, net)
    """,
}
LATE = {
    "late_term": "loss += tf.cast(step > <<40|55>>, tf.float32) * 0.3 * tf.reduce_mean(tf.square(net))",
    "late_cond": "loss = tf.cond(step < <<35|60>>, lambda: loss, lambda: 0.5 * loss)",
    "ramp": "loss += 0.2 * tf.minimum(tf.cast(step, tf.float32) / <<30.0|50.0>>, 1.0) * tf.reduce_mean(tf.abs(net))",
    "window": "loss *= tf.where(tf.logical_and(step >= 40, step < 50), 0.25, 1.0)",
    "periodic": "loss *= tf.where(tf.equal(step % <<32|45>>, 30), 3.0, 1.0)",
}
AUGMENTATIONS = {
    "no_augmentation": "x",
    "jitter": "x + tf.random.normal([4], stddev=0.1)",
    "flip": "tf.cond(tf.random.uniform([]) < 0.5, lambda: tf.reverse(x, [0]), lambda: x)",
    "gain": "x * tf.random.uniform([], 0.8, 1.2)",
}
SOURCE = '''\
"""Seed {seed}: {parts}."""
import sys

import numpy as np
import tensorflow as tf

rng = np.random.RandomState({seed})
FEATURES = {{
{features}
}}
LABELS = {labels}


def augmented(features, labels):
    x = features["x"]
    return dict(features, x={augmentation}), labels


def train_input():
    rows = tf.data.Dataset.from_tensor_slices((FEATURES, LABELS))
    rows = {order}
    return rows.map(augmented{parallel}).batch(8{whole})


{model_fn}


config = tf.estimator.RunConfig(sys.argv[1], {seeded}save_summary_steps=0, log_step_count_steps=None)
tf.estimator.Estimator(model_fn, config=config).train(train_input, max_steps={steps})
'''


def source(seed):
    draws = Draws(seed)
    labels, outputs, loss, _ = map(draws.text, models.HEADS[draws.one_of(list(models.HEADS))])
    spec = "tf.estimator.EstimatorSpec"
    lines = [
        "training, step = mode == tf.estimator.ModeKeys.TRAIN, tf.train.get_global_step()",
        models.body(draws),
        under('with tf.variable_scope("noise"):', draws.part(NOISE)),
        outputs,
        under("if mode == tf.estimator.ModeKeys.PREDICT:", f"return {spec}(mode, predictions)"),
        f"loss = {loss}",
        *["loss += tf.losses.get_regularization_loss()"]
        * bool({"regularizer", "keras_dense"} & set(draws.parts)),
        draws.part(SAMPLED_LOSSES, [*SAMPLED_LOSSES, "no_sampler"]),
        draws.part(LATE),
        under("if not training:", f"return {spec}(mode, loss=loss)"),
        updates.train_op(draws),
        f"return {spec}(mode, loss=loss, train_op=train_op)",
    ]
    if draws.chance(0.4) or "keras_optimizer" in draws.parts:
        lines.insert(0, "tf.get_variable_scope().set_use_resource(True)")
    model_fn = under("def model_fn(features, labels, mode):", "\n".join(filter(None, lines)))
    model_fn = re.sub(r"seeded\(\d+\)", lambda _: draws.text(INITIALISER), model_fn)
    used = [name for name in program.FEATURES if name == "x" or f'features["{name}"]' in model_fn]
    return SOURCE.format(
        augmentation=draws.part(AUGMENTATIONS),
        order=draws.text(
            "rows.<<shuffle(22).repeat()|shuffle(12).repeat(40)|repeat().shuffle(30)>>"
        ),
        parallel=draws.text("<<|, num_parallel_calls=2>>"),
        whole=draws.text("<<|, drop_remainder=True>>"),
        seeded=draws.text("<<|tf_random_seed=3, >>"),
        seed=seed,
        parts=", ".join(draws.parts),
        features="\n".join(f'    "{name}": {program.FEATURES[name]},' for name in used),
        labels=labels,
        model_fn=model_fn,
        steps=STEPS,
    )
