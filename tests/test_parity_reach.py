"""What parity compares beside its ordinary steps: the start, late steps, the real input, types."""

import functools

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import Spec, X, Y, descend, regression, rows

import tpu_compat
from tpu_compat import Task
from tpu_compat.graph import walk
from tpu_compat.parity.draws import numbers
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.judge.start import distribution_gap
from tpu_compat.parity.judge.survey import SurveyCheck
from tpu_compat.parity.reference import input_survey, late
from tpu_compat.parity.report import Report


def task(input_fn=None, **parts):
    return Task.from_model_fn(regression(**parts), input_fn or rows(), batch_size=8)


def first_difference(reference, candidate, **options):
    return tpu_compat.compare(reference, candidate, steps=1, **options).first_difference


def test_a_stage_that_was_left_out_is_never_same():
    report = Report()
    for stage in report.stages.values():
        stage.compared = 1
    assert report.ok
    Ledger(report).leave_out(["loss"], "of a planted reason")
    Ledger(report).waive("loss", "a later excuse")
    assert not report.ok and report.summary().endswith("loss (of a planted reason).")
    assert '"ok": false' in report.to_json() and "Could not compare" in report.to_html()


# The start


def keyed(kind, shape, scale=1.0):
    return scale * numbers.floats(kind, numbers.FIXED, shape, np.float32)


def orthogonal(seed, gain):
    return gain * np.linalg.qr(np.random.RandomState(seed).randn(6, 4))[0].astype("f")


@pytest.mark.parametrize(
    ("expected", "actual", "detail"),
    [
        (keyed("normal", [3, 2], 0.1), keyed("normal", [3, 2], 0.101), "stddev 0.1 against"),
        (keyed("normal", [3, 2]), keyed("truncated normal", [3, 2]), "against truncated normal"),
        (keyed("normal", [3, 2]), np.zeros([3, 2], "f"), "against mean 0 and stddev 0"),
        (keyed("normal", [2]), keyed("uniform", [2]), "against"),
        (orthogonal(0, 1), orthogonal(1, 1.2), "against"),
        (keyed("normal", [3, 2]).T, keyed("normal", [2, 3]), None),
        (orthogonal(0, 1), orthogonal(1, 1), None),
    ],
)
def test_initialisers_are_compared_by_their_distribution(expected, actual, detail):
    whole = expected if expected.flags.c_contiguous else expected.T
    gap = distribution_gap(expected, actual, whole)
    assert gap.ok if detail is None else not gap.ok and detail in gap.detail


def two_layers(first, second):
    def model():
        dense = keras.layers.Dense
        total = keras.layers.Lambda(lambda x: tf.reduce_sum(x, 1))
        return keras.Sequential([*(dense(3, None, False, e()) for e in (first, second)), total])

    loss = lambda y, out: tf.square(out - y)  # noqa: E731
    optimizer = functools.partial(keras.optimizers.SGD, 0.1)
    return Task(model=model, input_fn=rows(), loss=loss, optimizer=optimizer, batch_size=8)


@pytest.mark.slow
def test_a_keras_initialiser_that_differs_or_is_shared_is_found():
    def forward(x, training):
        for _ in range(2):
            x = tf.layers.dense(x, 3, None, False, tf.random_normal_initializer(stddev=0.1))
        return tf.reduce_sum(x, 1)

    normal = functools.partial(keras.initializers.RandomNormal, stddev=0.1)
    original = task(forward=forward)
    first = first_difference(original, two_layers(normal, lambda: normal(stddev=0.11)))
    assert (first.stage, first.name) == ("start", "dense_1/kernel") and "0.11" in first.detail
    shared = normal()
    assert (
        "one Keras initialiser"
        in first_difference(original, two_layers(*[lambda: shared] * 2)).cause
    )


def test_weights_that_a_hook_loads_are_part_of_the_start():
    class Loader(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            session.graph.get_collection("trainable_variables")[0].load([1, 2, 3], session)

    first = first_difference(task(training_hooks=lambda: [Loader()]), task())
    assert (first.stage, first.name) == ("start", "w") and "a hook" in first.cause


# Late steps


def turns_of(build):
    with tf.Graph().as_default():
        step = tf.train.create_global_step()
        ops = walk.ancestors([build(step)])
        return late.steps_for(late.turns(ops, [step.op]), range(1000, 1002), 9999)[:-1]


@pytest.mark.parametrize(
    ("build", "steps"),
    [
        (lambda step: step > 1500, [1499, 1500, 1501]),
        (lambda step: step > 500, []),
        (lambda step: tf.minimum(tf.cast(step + 1, "float32") / 4000, 0.5), [1998, 1999, 2000]),
        (
            lambda step: tf.equal(step % 700, 5),
            [at + by for at in (1400, 1405, 2100, 2105) for by in (-1, 0, 1)],
        ),
        (lambda step: tf.cast(step, "float32") >= [2000.5, 99999], [2000, 2001]),
        (
            lambda step: tf.cond(tf.random.uniform([]) > 0, lambda: step < 3000, lambda: True),
            [2999, 3000, 3001],
        ),
        (lambda step: tf.train.exponential_decay(1.0, step, 1200, 0.5, True), [1199, 1200, 1201]),
    ],
)
def test_steps_are_taken_around_each_constant_that_the_global_step_meets(build, steps):
    assert turns_of(build) == steps


def scaled_when(condition):
    def train_op(loss):
        return descend(loss * tf.where(condition(tf.train.get_global_step()), 0.5, 1.0))

    return train_op


def test_behaviour_that_only_the_candidate_has_for_a_while_is_found_after_the_input_ended():
    window = scaled_when(lambda step: (step >= 700) & (step < 705))
    short = rows(16, repeat=False)
    first = first_difference(task(short), task(short, train_op=window))
    assert (first.global_step, first.stage) == (700, "gradients")


# Gradients and types


def summed(*factors):
    def train_op(loss):
        [w] = tf.trainable_variables()
        total = tf.add_n([tf.gradients(factor * loss, w)[0] for factor in factors])
        step = tf.train.get_global_step()
        return tf.train.GradientDescentOptimizer(0.1).apply_gradients([(total, w)], step)

    return train_op


def test_every_gradient_of_a_variable_is_compared():
    first = first_difference(task(train_op=summed(1, 2, 1)), task(train_op=summed(1, 3, 1)))
    assert (first.stage, first.name) == ("gradients", "w (again)")


def test_a_gradient_inside_a_cond_is_compared():
    def forward_inside(factor):
        def train_op(loss):
            [w] = tf.trainable_variables()
            update = lambda: tf.group(descend(factor * tf.reduce_sum(tf.square(w - 1))))  # noqa: E731
            return tf.cond(loss > 0, update, tf.no_op)

        return task(train_op=train_op)

    first = first_difference(forward_inside(1.0), forward_inside(2.0))
    assert first.stage == "gradients" and "factor of 2" in first.cause


@pytest.mark.parametrize(
    ("change", "detail"),
    [
        (tf.to_float, "dtype int32 against float32"),
        (lambda x: x[:, None], "shape (8,) against (8, 1)"),
    ],
)
def test_a_predictions_type_and_shape_are_compared(change, detail):
    def predicting(finish):
        def model_fn(features, labels, mode, params):
            spec = regression()(features, labels, mode, params)
            guess = spec.predictions and spec.predictions["guess"]
            return Spec(mode, {"up": finish(tf.to_int32(guess > 0))}) if mode == "infer" else spec

        return Task.from_model_fn(model_fn, rows(), batch_size=8)

    first = first_difference(predicting(tf.identity), predicting(change))
    assert (first.stage, first.detail) == ("predictions", detail)


# The input as it really runs


def examples():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def surveyed(reference, candidate, planned=1000):
    def survey(pipeline):
        estimator = tf.estimator.Estimator(regression())
        opener = input_survey.of_estimator(estimator, lambda: pipeline().batch(8), "train")
        return input_survey.survey(opener, 24)

    ledger, paths = Ledger(Report()), {"features": "features", "labels": "labels"}
    SurveyCheck(ledger, survey(reference), survey(candidate), paths).judge(planned, False)
    return ledger.report


def zipped(*seeds):
    parts = (tf.data.Dataset.from_tensor_slices(each) for each in (X, Y))
    return tf.data.Dataset.zip(tuple(p.shuffle(64, seed) for p, seed in zip(parts, seeds))).repeat()


def jittered(*seeds):
    noise = lambda: sum(tf.random.normal([3], seed=seed) for seed in seeds)  # noqa: E731
    return examples().repeat().map(lambda x, y: (x + noise(), y), num_parallel_calls=4)


def unknown_length(epochs):
    return examples().filter(lambda x, y: True).repeat(epochs)


def generated(make):
    def pairs():
        random = make()
        while True:
            yield random.randn(3), random.randn()

    return tf.data.Dataset.from_generator(pairs, (tf.float32, tf.float32), ([3], []))


INPUTS = {
    "reach": (lambda: examples().shuffle(64), lambda: examples().shuffle(8), "[64] against [8]"),
    "place": (
        lambda: examples().shuffle(32).repeat(),
        lambda: examples().repeat().shuffle(32),
        "stands elsewhere",
    ),
    "one order": (
        lambda: examples().shuffle(64).repeat(),
        lambda: examples().shuffle(64, reshuffle_each_iteration=False).repeat(),
        "reshuffle_each_iteration",
    ),
    "labels": (lambda: zipped(4, 4), lambda: zipped(None, None), "do not keep their labels"),
    "ends": (lambda: examples().repeat(), lambda: examples().repeat(2), "against 16 batches"),
    "ends late": (lambda: examples().repeat(40), lambda: examples().repeat(30), "against 240"),
    "ends unseen": (lambda: unknown_length(None), lambda: unknown_length(30), "repeat(30)"),
    "one seed": (lambda: jittered(1, 2), lambda: jittered(1, 1), "the same numbers as"),
}


@pytest.mark.parametrize("change", INPUTS)
def test_another_input_is_a_difference_with_its_cause(change):
    *sides, saying = INPUTS[change]
    first = surveyed(*sides).first_difference
    assert saying in f"{first.detail} {first.cause}", first


@pytest.mark.parametrize(
    "sides",
    [
        (lambda: examples().shuffle(64).repeat(), lambda: examples().shuffle(999).repeat(500)),
        (
            lambda: examples().apply(tf.data.experimental.shuffle_and_repeat(20)),
            lambda: examples().shuffle(20).repeat(),
        ),
        (lambda: jittered(None, None), lambda: jittered(1, 2)),
        (lambda: zipped(4, 4), lambda: zipped(7, 7)),
        (lambda: generated(lambda: np.random),) * 2,
    ],
    ids=["buffers that hold it all", "fused", "parallel noise", "zipped", "NumPy's own generator"],
)
def test_inputs_that_mean_the_same_agree(sides):
    report = surveyed(*sides)
    assert not report.first_difference and not report.stages["inputs"].is_left_out


def test_an_input_that_cannot_be_made_to_repeat_is_left_out():
    report = surveyed(*[lambda: generated(np.random.RandomState)] * 2)
    assert not report.first_difference and "Seed the generator" in report.left_out["inputs"]
