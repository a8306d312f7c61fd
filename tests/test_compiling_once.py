"""Equal blocks share one XLA function, in a step and between calls. Unequal ones never do."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2
from support import Spec, compiling_with, estimator, train_on_both, variables

from tpu_compat.modern.xla import draws, rebuild, repeats, reuse
from tpu_compat.modern.xla.compiled_step import CompiledStep, XlaMode

pytestmark = pytest.mark.xla

ROWS = np.random.RandomState(0).randn(1024, 64).astype(np.float32)


def rows():
    return tf.data.Dataset.from_tensors(ROWS).repeat()


@contextlib.contextmanager
def region_names():
    names = []
    with mock.patch.object(rebuild, "with_regions", wraps=rebuild.with_regions) as built:
        yield names
    names += [each.function.name for call in built.mock_calls for each in call.args[1]]


def deep(scales):
    def model_fn(features, mode):
        x = features
        for scale in scales:
            for activation in (tf.tanh, tf.sigmoid, tf.nn.elu):
                y = activation(tf.layers.dense(x, 64))
                x += scale * (y - tf.reduce_mean(y, 1, keepdims=True)) * y
        loss = tf.reduce_mean(tf.square(x))
        update = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, tf.train.get_global_step())
        return Spec(mode, loss=loss, train_op=update)

    return model_fn


def test_layers_share_their_functions_and_keep_their_own_weights_and_constants():
    with region_names() as names:
        train_on_both(deep([0.05] * 3 + [0.02] * 3), rows, steps=3)
    assert len(set(names)) <= len(names) - 4


@pytest.mark.parametrize(
    "text, least, expected",
    [
        ("xababab", 1, "x AB AB AB"),
        ("ababyccc", 1, "AB AB y C C C"),
        ("ababyccc", 60, "AB AB yccc"),
        ("abcab", 1, "abcab"),
    ],
)
def test_repeats_are_found(text, least, expected):
    items = [(letter, at) for letter in text for at in range(30)]
    spans = repeats.spans(items, [1] * len(items), least)
    words = [(text[each.start // 30 : each.stop // 30], each.is_repeated) for each in spans]
    assert " ".join(word.upper() if again else word for word, again in words) == expected


def test_steps_that_differ_in_one_detail_do_not_share():
    a, b = ROWS[:4, :4], ROWS[4:8, :4]

    def looped(factor):
        def body(i, x):
            return i + 1, x * factor

        return lambda x, y: tf.while_loop(lambda *_: True, body, (0, x - y), maximum_iterations=2)[
            1
        ]

    cases = [
        (lambda x, y: (x - y) * x, (a - b) * a),
        (lambda x, y: (x - y) * y, (a - b) * b),
        (lambda x, y: x * 2.0 + y, a * 2 + b),
        (lambda x, y: x * 3.0 + y, a * 3 + b),
        (lambda x, y: x * tf.abs(-3.0) + y, a * 3 + b),
        (lambda x, y: x * tf.negative(3.0) + y, a * -3 + b),
        (lambda x, y: x * tf.unstack([2.0, 3.0])[0] + y, a * 2 + b),
        (lambda x, y: x * tf.unstack([2.0, 3.0])[1] + y, a * 3 + b),
        (lambda x, y: tf.matmul(x, y), a @ b),
        (lambda x, y: tf.matmul(x, y, True), a.T @ b),
        (lambda x, y: [z := x - y, tf.abs(z)][1], abs(a - b)),
        (lambda x, y: [z := x - y, tf.abs(z)], [a - b, abs(a - b)]),
        (looped(2.0), (a - b) * 4),
        (looped(3.0), (a - b) * 9),
    ]
    for function, expected in cases:
        step = CompiledStep(function, [tf.TensorSpec([4, 4])] * 2, XlaMode.WHOLE)
        assert step.regions
        found = tf2.function(lambda x, y, step=step: step(x, y), autograph=False)(a, b)
        np.testing.assert_allclose(found, expected, 1e-5, 1e-6)


def test_a_later_call_uses_the_same_loop_on_its_own_variables(tmp_path):
    def counting(amount):
        def model_fn(features, mode):
            total = tf.get_variable("total", initializer=0.0)
            step = tf.train.get_global_step().assign_add(1)
            update = tf.group(total.assign_add(amount * features), step)
            return Spec(mode, loss=tf.identity(features), train_op=update)

        return model_fn

    def ones():
        return tf.data.Dataset.from_tensors(1.0).repeat()

    with compiling_with(lowers=(lowered := mock.Mock(wraps=rebuild.lowers))):
        for folder, amount in [("a", 2.0), ("b", 2.0), ("a", 2.0), ("c", 3.0)]:
            estimator(counting(amount), tmp_path / folder, "modern").train(ones, steps=5)
    assert lowered.call_count == 2
    assert [variables(tmp_path / each)["total"] for each in "abc"] == [20, 10, 15]


def test_the_fast_generator_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # from 1234567
    found = draws.uniform(3)(tf.constant(1234567, tf.int64))
    assert found.numpy().tolist() == [(each >> 41) / 2**23 for each in published]


@pytest.mark.parametrize("seed", [None, 1])
def test_only_draws_without_a_seed_use_it_and_all_are_independent(seed, tmp_path):
    def model_fn(features, mode):
        kept = [tf.nn.dropout(tf.tanh(features) * 0 + 0.75, rate=0.25) for _ in range(2)]
        step = tf.train.get_global_step()
        totals = [tf.get_variable(name, initializer=0 * ROWS) for name in "ab"]
        update = [total.assign_add(each) for total, each in zip(totals, kept)]
        return Spec(mode, loss=tf.zeros([]), train_op=tf.group(update, step.assign_add(1)))

    found = []
    with mock.patch.object(draws, "uniform", wraps=draws.uniform) as fast:
        for folder in (tmp_path / "first", tmp_path / "second"):
            estimator(model_fn, folder, "modern", {"tf_random_seed": seed}).train(rows, steps=16)
            found += [variables(folder)[name].ravel() for name in "ab"]
    assert fast.called == (seed is None)
    # Binomial counts, if the steps are independent. Each bound is over 7 standard errors wide.
    np.testing.assert_allclose(np.mean(found, 1), 12, atol=0.05)
    np.testing.assert_allclose(np.var(found, 1), 3, atol=0.12)
    expected = np.eye(4) if seed is None else np.tile(np.eye(2), (2, 2))
    np.testing.assert_allclose(np.corrcoef(found), expected, atol=0.03)


def test_a_function_taken_for_local_variables_is_not_assumed_for_remote_ones():
    here, there = (mock.Mock(device=f"/job:{job}/device:CPU:0") for job in ("localhost", "worker"))
    taken = mock.sentinel.function
    assert reuse.function_for(b"by device", [here], lambda: taken) is taken
    assert reuse.function_for(b"by device", [here], lambda: None) is taken
    assert reuse.function_for(b"by device", [there], lambda: None) is None
