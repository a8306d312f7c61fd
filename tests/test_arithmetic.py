"""Grappler and XLA change rounding only: badly conditioned inputs give the source's result."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2
from support import Spec, estimator, variables

from tpu_compat.modern.xla import cpu_policy, while_loops
from tpu_compat.modern.xla.compiled_step import CompiledStep, XlaMode

pytestmark = pytest.mark.xla

RNG = np.random.RandomState(0)
A = RNG.rand(41).astype(np.float32) + 0.1
SIZES = [1e-30, 1e-10, 1e-4, 0.5, 1, 17, 30, 80, 100, 1e4, 1e10, 1e30]
EXTREMES = np.float32([0, *SIZES, *(-size for size in SIZES)])
# Of (a, b, one), where b equals a. Each has an exact result that some rewrite loses.
EXACT = {
    "epsilon after a constant": lambda a, b, one: 1 - one + 1e-8,
    "epsilon after a difference": lambda a, b, one: a - b + 1e-8,
    "epsilon in front": lambda a, b, one: 1e-8 + (tf.ones_like(one) - one),
    "epsilon after a negation": lambda a, b, one: -(one - 1) + 1e-8,
    "epsilon after a view": lambda a, b, one: tf.identity(1 + -one) * 1.0 + 1e-8,
    "offset that swallows": lambda a, b, one: (a + 1e8) - 1e8,
    "difference of squares": lambda a, b, one: tf.sqrt(tf.square(a) - b * b),
    "sum of opposite products": lambda a, b, one: a * a + (-b) * b,
    "deviation from equal values": lambda a, b, one: 3 * one - tf.reduce_mean(3 * one),
    "share of the largest": lambda a, b, one: (
        tf.reduce_max(41 * one / tf.reduce_max(41 * one)) - one
    ),
    "quotient of a quotient": lambda a, b, one: tf.sign(a * 1e20 / (one * 1e25) / (b * 1e25)),
    "logarithm of an underflow": lambda a, b, one: tf.log(tf.exp(-200 * one)),
    "product of exponentials": lambda a, b, one: tf.exp(100 * one) * tf.exp(-200 * one),
    "masked infinity": lambda a, b, one: tf.cast(a < 0, tf.float32) * tf.exp(100 * one),
}


def compiled(function, *arguments):
    step = CompiledStep(
        function, [tf.TensorSpec(a.shape, a.dtype) for a in arguments], XlaMode.WHOLE
    )
    return tf2.function(lambda *given: step(*given), autograph=False)(
        *arguments
    ), step.compiled_types


def formulas(a, b, one):
    return {name: formula(a, b, one) for name, formula in EXACT.items()}


def in_a_loop(a, b, one):
    """The formulas' inputs change with the iteration, as far as a compiler can tell."""

    def body(i, _):
        factor = tf.cast(i < 9, tf.float32)
        return i + 1, formulas(a * factor, b * factor, one * factor)

    start = (0, dict.fromkeys(EXACT, a))
    return tf.while_loop(lambda i, _: i < 2, body, start, maximum_iterations=2)[1]


@pytest.mark.parametrize("function", [formulas, in_a_loop])
def test_formulas_give_what_their_ops_give_one_by_one(function):
    arguments = [tf.constant(each) for each in (A, A, np.ones_like(A))]
    expected = formulas(*arguments)
    by_xla, types = compiled(function, *arguments)
    assert types & (while_loops.LOOPS if function is in_a_loop else {"Sub"})
    by_grappler = tf2.function(function, autograph=False)(*arguments)
    wrong = [name for name in EXACT if not np.array_equal(by_xla[name], expected[name], True)]
    # TF 1.15's Grappler regroups products as today's does.
    sums = [name for name in EXACT if name.startswith(("epsilon", "offset"))]
    assert not wrong + [n for n in sums if not np.array_equal(by_grappler[n], expected[n])]


def test_each_op_that_xla_may_take_agrees_at_extreme_inputs():
    unary = (
        "Abs Ceil Cos Elu Erf Exp Floor LeakyRelu Log Log1p Neg Reciprocal Relu Relu6 Rsqrt Sigmoid "
        "Sign Sin Softplus Sqrt Square Tanh IsFinite IsNan L2Loss"
    ).split()
    binary = "DivNoNan Maximum Minimum Pow RealDiv SquaredDifference".split()
    x, y = (tf.constant(each) for each in np.meshgrid(EXTREMES, EXTREMES))

    def call(name, *values):
        function = getattr(tf.raw_ops, name).__wrapped__
        return function(*values)

    def every_op(x, y):
        pairs = tf.reshape(tf.stack([x, y], -1), [-1, 2])
        classes = tf.zeros(pairs.shape[:1], tf.int32)
        with tf2.GradientTape(persistent=True) as tape:
            tape.watch([x, pairs])
            found = {name: call(name, x) for name in unary}
            found.update({name: call(name, x, y) for name in binary})
            on_pairs = {name: call(name, pairs) for name in ("Softmax", "LogSoftmax")}
            on_pairs["dense"] = call(
                "SoftmaxCrossEntropyWithLogits", pairs, tf.one_hot(classes, 2)
            )[0]
            on_pairs["sparse"] = call(cpu_policy.CHECKED, pairs, classes)[0]
        for source, results in ((x, dict(found)), (pairs, on_pairs)):
            for name, value in results.items():
                found[name] = value
                if value.dtype.is_floating:
                    found[f"slope of {name}"] = tape.gradient(value, source, None, "zero")
        return found

    found, types = compiled(every_op, x, y)
    assert {*unary, *binary} <= types
    wrong = {}
    for name, expected in every_op(x, y).items():
        # A saturating function is off by a rounding of 1, however small its result is.
        floor = 5e-7 if name.endswith(("Tanh", "Elu", "Softmax", "dense", "sparse")) else 1e-36
        close = np.isclose(found[name], expected, 2e-5, floor, equal_nan=True)
        if not close.all():
            wrong[name] = (
                np.flatnonzero(~close)[:4],
                found[name].numpy()[~close][:4],
                expected.numpy()[~close][:4],
            )
    assert not wrong, "\n".join(f"{name}: {values}" for name, values in wrong.items())


@pytest.mark.parametrize("fixed", [True, False])
def test_a_confident_prediction_keeps_its_epsilon(fixed, backend, tmp_path):
    def input_fn():
        return tf.data.Dataset.from_tensor_slices([[20.0], [0.0]]).repeat().batch(2, fixed)

    def model_fn(features, mode):
        p = tf.sigmoid(tf.matmul(features, tf.get_variable("w", initializer=[[1.0]])))
        loss = -tf.reduce_mean(p * tf.log(p + 1e-8) + (1 - p) * tf.log(1 - p + 1e-8))
        update = tf.train.GradientDescentOptimizer(0.01).minimize(loss, tf.train.get_global_step())
        return Spec(mode, loss=loss, train_op=update)

    trainer = estimator(model_fn, tmp_path, backend).train(input_fn, steps=3)
    assert np.isfinite(variables(tmp_path)["w"])
    assert trainer.evaluate(input_fn, steps=1)["loss"] == pytest.approx(np.log(2) / 2)


@pytest.mark.parametrize(
    "name, in_numpy", [("tanh", np.tanh), ("sigmoid", lambda x: 1 / (1 + np.exp(-x)))]
)
def test_an_activation_may_follow_a_convolution_and_batch_norm(name, in_numpy):
    @tf2.function(autograph=False)
    def layer(x):
        x = tf.nn.conv2d(x, tf.ones([1, 1, 1, 1]), 1, "SAME")
        y = tf.nn.fused_batch_norm(x, [1.0], [0.0], [0.5], [3.999], is_training=False)[0]
        return getattr(tf, name)(y)

    x = A.reshape(1, -1, 1, 1)
    np.testing.assert_allclose(layer(x), in_numpy((x - 0.5) / 2), atol=1e-6)
