"""Random small model_fns, on which the two backends must agree."""

import os

import pytest
import tensorflow.compat.v1 as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from support import regression, rows, train_on_both

import tpu_compat

THOROUGH = bool(os.environ.get("TPU_COMPAT_THOROUGH"))
LAYERS = {
    "dense": lambda x: tf.layers.dense(x, 4, tf.tanh),
    "norm": lambda x: tf.layers.batch_normalization(x, momentum=0.8, training=True),
    "dropout": lambda x: tf.nn.dropout(x, rate=0.2),
    "residual": lambda x: x + tf.nn.swish(tf.layers.dense(x, x.shape[-1])),
    "lookup": lambda x: (
        x + tf.gather(tf.get_variable("table", [2, 1]), tf.cast(x[:, 0] > 0, tf.int32))
    ),
}
OPTIMIZERS = [
    tf.train.GradientDescentOptimizer,
    tf.train.AdagradOptimizer,
    tf.train.RMSPropOptimizer,
    lambda rate: tf.train.MomentumOptimizer(rate, 0.9),
    lambda rate: tf.train.AdamOptimizer(rate, epsilon=1e-3),
]
SCHEDULES = [
    lambda step: 0.02,
    lambda step: tf.train.exponential_decay(0.03, step, 2, 0.5, staircase=True),
    lambda step: tf.train.piecewise_constant(step, [2], [0.03, 0.01]),
    lambda step: tf.train.cosine_decay(0.03, step, 6),
]
CLIPPING = [lambda found: found, lambda found: tf.clip_by_global_norm(found, 0.5)[0]]


@pytest.mark.slow
@settings(
    max_examples=60 if THOROUGH else 8,
    derandomize=True,
    deadline=None,
    database=None,
)
@given(
    st.lists(st.sampled_from(sorted(LAYERS)), min_size=1, max_size=3),
    *map(st.sampled_from, (OPTIMIZERS, SCHEDULES, CLIPPING)),
    st.integers(1, 9),
    st.integers(1, 5),
    st.booleans(),
)
def test_backends_are_equal(layers, optimizer, schedule, clip, steps, loop_length, repeat):
    def forward(x, training):
        for index, name in enumerate(layers):
            with tf.variable_scope(f"layer{index}"):
                x = LAYERS[name](x)
        return tf.layers.dense(x, 1)[:, 0]

    def train_op(loss):
        step, weights = tf.train.get_global_step(), tf.trainable_variables()
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            return optimizer(schedule(step)).apply_gradients(
                zip(clip(tf.gradients(loss, weights)), weights), step
            )

    config = dict(save_checkpoints_steps=loop_length)  # a call ends at each save
    model_fn, input_fn = regression(forward, train_op), rows(45, repeat=repeat)
    train_on_both(model_fn, input_fn, steps, config, jit=False)
    if THOROUGH:  # XLA's round-off grows in a free run, so its steps are judged one by one
        tpu_compat.assert_parity(
            tpu_compat.Task.from_model_fn(model_fn, input_fn, batch_size=8), steps=3
        )
