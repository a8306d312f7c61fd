"""Which of a port's steps XLA compiles, and that they then compute and fail as they should."""

import numpy as np
import pytest
import tensorflow as tf

from tpu_compat.porting.runtime.loop import run, speed

X, IDS = np.random.RandomState(0).randn(4, 6).astype("f"), np.int32([0, 2, 1, 5])


def convolved(x, shape, kernel):
    return tf.nn.conv2d(tf.reshape(x, shape), tf.ones([*kernel, 1, 1]), 1, "SAME")


@pytest.mark.parametrize(
    "step, compiles",
    [
        (lambda x, ids: tf.nn.sparse_softmax_cross_entropy_with_logits(ids, tf.tanh(x)), True),
        (lambda x, ids: x[:, 1:3], True),
        (lambda x, ids: convolved(x, [4, 1, 6, 1], [1, 3]), True),
        (lambda x, ids: convolved(x, [1, 4, 6, 1], [3, 3]), False),
        (lambda x, ids: tf.gather(x, ids), False),
        (lambda x, ids: x[ids[3]], False),
        (lambda x, ids: tf.range(tf.reduce_max(ids)), False),
        (lambda x, ids: tf.floor(x / 41), False),
        (lambda x, ids: tf.cast(x / 41, tf.int32), False),
        (lambda x, ids: tf.math.log(1 - x + 1e-10), False),
        (lambda x, ids: tf.debugging.check_numerics(x, ""), False),
        (lambda x, ids: x + tf.random.normal([6]), False),
        (lambda x, ids: tf.cast(x, tf.bfloat16), False),
    ],
)
def test_a_step_is_compiled_only_if_xla_gains_and_means_the_same(step, compiles):
    assert speed.gains_by_xla(tf.function(step).get_concrete_function(X, IDS)) == compiles


def test_batches_of_open_size_are_not_compiled():
    step = tf.function(tf.tanh).get_concrete_function(tf.TensorSpec([None, 6]))
    assert not speed.gains_by_xla(step)


class Trainer:
    def __init__(self):
        self.global_step, self.bias = tf.Variable(0, dtype=tf.int64), tf.Variable(tf.zeros([6]))

    def train_step(self, features, labels):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, features + self.bias)
        self.bias.assign_sub(0.1 * tape.gradient(losses, self.bias))
        self.global_step.assign_add(1)
        return tf.reduce_mean(losses)


def trained(compiles, labels):
    trainer, batches = Trainer(), iter(tf.data.Dataset.from_tensors((X, labels)).repeat())
    take_steps = run.training_loop(tf.distribute.get_strategy(), trainer, compiles)
    taken, loss = take_steps(batches, tf.constant(5))
    return int(taken), float(loss), trainer.bias.numpy()


@pytest.mark.parametrize("compiles", [True, False])
def test_compiled_or_not_it_takes_numpys_steps(compiles, capsys):
    bias = np.zeros(6)
    for _ in range(5):
        odds = np.exp(X + bias)
        bias -= 0.1 * (odds / odds.sum(1, keepdims=True) - np.eye(6)[IDS]).sum(0)
    np.testing.assert_allclose(trained(compiles, IDS)[2], bias, 1e-5)
    assert (speed.COMPILING in capsys.readouterr().err) == compiles


def test_a_label_out_of_range_ends_the_call_either_way():
    taken, loss, _ = trained(True, IDS + 1)
    assert taken == 1 and np.isnan(loss)
    with pytest.raises(tf.errors.InvalidArgumentError, match="label value of 6"):
        trained(False, IDS + 1)
