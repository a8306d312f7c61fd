"""Keyed draws: what they give, and that a draw of another kind, rate, shape or place shows."""

import json
import subprocess

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import ROOT, regression, rows, tf1_python

import tpu_compat
from tpu_compat import Task
from tpu_compat.parity.draws import independence, numbers
from tpu_compat.parity.draws.numbers import Key
from tpu_compat.parity.draws.sites import Sites

COUNT = 40_000


@pytest.mark.parametrize(
    ("kind", "mean", "stddev", "reach"),
    [("uniform", 0.5, 12**-0.5, 1), ("normal", 0, 1, 6), ("truncated normal", 0, 0.8796, 2)],
)
def test_keyed_floats_have_their_distribution(kind, mean, stddev, reach):
    one, *others = (
        numbers.floats(kind, key, [COUNT], np.float32) for key in (Key(0, 0), Key(1, 0), Key(0, 1))
    )
    assert [one.mean(), one.std()] == pytest.approx([mean, stddev], abs=0.02)
    assert np.abs(one).max() < reach
    assert all(abs(np.corrcoef(one, other)[0, 1]) < 0.02 for other in [*others, np.roll(one, 1)])


def test_a_keyed_sampler_follows_its_logits_and_a_coin_shows_both_sides():
    chances = np.float32([0.1, 0.2, 0.7])
    logits = np.tile(np.log(chances), [COUNT, 1])
    drawn = numbers.like(np.zeros([COUNT, 1], np.int64), "categorical", Key(0, 0), [logits])
    assert np.bincount(drawn[:, 0]) / COUNT == pytest.approx(chances, abs=0.01)
    for site in range(12):
        tosses = [numbers.floats("uniform", Key(site, n), [], np.float32) < 0.5 for n in range(4)]
        assert len({*map(bool, tosses)}) == 2


EVERY_KIND = """
import tensorflow.compat.v1 as tf
from tpu_compat.parity.draws.sites import Sites

sites = Sites()
with tf.Graph().as_default(), tf.Session() as session:
    with sites.building():
        drawn = [
            tf.random.uniform([2]), tf.random.normal([2], dtype=tf.float64), tf.truncated_normal([2]),
            tf.random.uniform([3], 2, 90, tf.int32), tf.random.shuffle(tf.range(9)),
            tf.random.categorical([[0.0, 1.0, 0.5]], 9), tf.random.gamma([2], 2.0), tf.random.poisson(9.0, [3]),
            tf.nn.log_uniform_candidate_sampler([[1]], 1, 4, True, 90)[0],
            tf.image.sample_distorted_bounding_box([90, 90, 3], [[[0, 0, 1, 1.0]]])[1],
            tf.cond(tf.constant(True), lambda: tf.random.normal([2]), lambda: tf.zeros([2])),
            tf.map_fn(lambda x: x + tf.random.uniform([]), tf.zeros([2])),
        ]
    result = []
    for step in (0, 0, 1):
        sites.key_by_step(step)
        result.append([each.ravel().tolist() for each in session.run(drawn)])
"""


def test_each_kind_of_draw_is_a_function_of_its_key_and_the_same_on_tf_1_15():
    scope = {}
    exec(EVERY_KIND, scope)
    first, again, later = scope["result"]
    assert first == again and all(one != other for one, other in zip(first, later))
    if tf1_python():
        words = [tf1_python(), "-c", f"{EVERY_KIND}\nimport json; print(json.dumps(result[0]))"]
        done = subprocess.run(words, cwd=ROOT, env={}, capture_output=True, text=True, check=True)
        for found, expected in zip(first, json.loads(done.stdout), strict=True):
            assert found == pytest.approx(expected, rel=1e-5)


def test_a_loop_that_draws_until_it_succeeds_ends(monkeypatch):
    monkeypatch.setattr("tpu_compat.parity.draws.sites.MOST_CALLS", 50)
    sites = Sites()
    with tf.Graph().as_default(), tf.Session() as session:
        with sites.building():
            [small] = tf.nest.flatten(
                tf.while_loop(lambda x: x > 0.01, lambda x: tf.random.uniform([]), [1.0])
            )
        sites.key_by_step(0)
        assert session.run(small) <= 0.01 and sites.drawn()[0]["calls"] > 50


def test_under_a_graphs_seed_two_conds_draw_other_numbers():
    """As in TF 1.15, where they lay in one graph."""
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(1)
        noise = lambda: tf.random.uniform([4])  # noqa: E731
        drawn = session.run([noise(), *(tf.cond(tf.constant(True), noise, noise) for _ in "ab")])
    assert len({each.tobytes() for each in drawn}) == 3


def noisy(noise):
    def forward(x, training):
        hidden = tf.layers.dense(x, 6, name="hidden")
        return tf.layers.dense(noise(hidden) if training else hidden, 1, name="out")[:, 0]

    return Task.from_model_fn(regression(forward), rows(), batch_size=8)


def in_loop(step):
    return lambda x: tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, step(x)), (0, x))[1]


def dropping(rate=0.3, **options):
    return lambda x: tf.nn.dropout(x, rate=rate, **options)


def sampling(scale):
    return lambda x: x * tf.one_hot(tf.random.categorical(scale * x, 1)[:, 0], 6)


def hoisted(x):
    mask = dropping()(tf.ones_like(x))
    return in_loop(lambda x: x * mask)(x)


def twice(**options):
    return lambda x: dropping(**options)(x) + dropping(**options)(tf.tanh(x))


def rare(x):
    return tf.cond(tf.random.uniform([]) < 1e-4, lambda: -x, lambda: x)


CHANGED = {
    "rate in a loop": (in_loop(dropping()), in_loop(dropping(0.5)), "its rate and place"),
    "shape": (dropping(), dropping(noise_shape=[1, 6]), r"shape [8, 6]"),
    "kind": (
        lambda x: x + tf.random.normal([6]),
        lambda x: x + tf.random.uniform([6]),
        "the candidate uniform numbers",
    ),
    "logits of a sampler": (sampling(1.0), sampling(30.0), "layer"),
    "out of its loop": (in_loop(dropping()), hoisted, "each turn of a loop"),
    "a rare event is lost": (rare, tf.identity, "did not act in these steps"),
}


@pytest.mark.parametrize("change", CHANGED)
def test_another_draw_is_a_difference_with_its_cause(change):
    *sides, cause = CHANGED[change]
    first = tpu_compat.compare(*map(noisy, sides), steps=2).first_difference
    assert first.stage == "forward" and cause in first.cause, first


@pytest.mark.slow
def test_draws_that_share_a_seed_on_one_side_only_are_a_difference():
    first = tpu_compat.compare(noisy(twice()), noisy(twice(seed=5)), steps=2).first_difference
    assert "only in the candidate does it draw the same numbers" in first.cause


def test_repeated_and_shared_streams_are_told_from_independent_ones():
    def found(*streams):
        named = [independence.Streams(name, *each) for name, each in zip("ab", streams)]
        return [(each.side, each.name) for each in independence.differences(named)]

    assert found(([1, 2, 3], [4, 5, 6]), ([7, 8, 9], [10, 11, 12])) == []
    assert found(([1, 2, 3], [4, 5, 6]), ([1, 2, 3], [4, 5, 6])) == []
    assert found(([1, 2, 3, 4], [5, 5, 6, 6])) == [("candidate", "a")]
    assert found(([1, 2, 3], [4, 5, 6]), ([1, 2, 3], [7, 8, 9])) == [("reference", "a")]


class Reordered(keras.Model):
    """It draws its mask before its noise, unlike the original."""

    def __init__(self):
        super().__init__()
        self.hidden, self.out = keras.layers.Dense(6), keras.layers.Dense(1)
        self.dropout = keras.layers.Dropout(0.3)

    def call(self, x, training=False):
        hidden = self.hidden(x)
        if training:
            mask = self.dropout(tf.ones_like(hidden), training=True)
            hidden = (hidden + tf.random.uniform([6])) * mask
        return self.out(hidden)[:, 0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"replicas": 2}, marks=pytest.mark.slow),
        pytest.param({"jit": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_keras_port_is_compared_in_every_stage_whatever_the_order_of_its_draws(options):
    def model_fn(features, labels, mode, params):
        hidden = tf.layers.dense(features, 6)
        hidden = dropping()(hidden + tf.random.uniform([6])) if mode == "train" else hidden
        guess, spec = tf.layers.dense(hidden, 1)[:, 0], tf.estimator.tpu.TPUEstimatorSpec
        if mode == "infer":
            return spec(mode, {"guess": guess})
        loss, rule = (
            tf.losses.mean_squared_error(labels, guess),
            tf.train.GradientDescentOptimizer(0.1),
        )
        rule = tf.tpu.CrossShardOptimizer(rule) if params["use_tpu"] else rule
        return spec(mode, loss=loss, train_op=rule.minimize(loss, tf.train.get_global_step()))

    original = Task.from_model_fn(model_fn, rows(), batch_size=8)
    port = original.replace(
        model=Reordered,
        loss=lambda y, guess: tf.square(y - guess),
        optimizer=lambda: keras.optimizers.SGD(0.1),
    )
    report = tpu_compat.assert_parity(original, port, steps=2, **options)
    assert report.stages["loss"].compared == 3 and report.stages["gradients"].compared


@pytest.mark.slow
def test_a_draw_that_cannot_be_keyed_leaves_the_verdict_open():
    def pooled(x):
        image = tf.reshape(tf.tile(x, [1, 6]), [8, 6, 6, 1])
        return tf.reduce_max(tf.nn.fractional_avg_pool(image, [1, 1.5, 1.5, 1])[0], [1, 3])

    def forward(x, training):
        return tf.reduce_sum(pooled(tf.layers.dense(x, 6)), 1)

    tasks = [Task.from_model_fn(regression(forward), rows(), batch_size=8) for _ in range(2)]
    report = tpu_compat.compare(*tasks, steps=1)
    assert not report.ok and not report.first_difference
    assert {"forward", "loss", "gradients"} <= report.left_out.keys()
    lines = report.summary().splitlines()
    assert lines[0].startswith("INCOMPLETE") and "FractionalAvgPool draws numbers" in lines[-1]
