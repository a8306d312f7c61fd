"""What jit="auto" gives to XLA, and that the numbers and errors stay TensorFlow's."""

import contextlib
import re
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2
import tf_keras
from support import (
    Spec,
    assert_same,
    compiling_with,
    estimator,
    regression,
    rows,
    train_on_both,
    under_xla,
    variables,
)

import tpu_compat
from tpu_compat import malloc
from tpu_compat.modern.replay import embeddings
from tpu_compat.modern.xla import cpu_policy, rebuild, while_loops
from tpu_compat.modern.xla.compiled_step import CompiledStep, XlaMode

pytestmark = pytest.mark.xla

RNG = np.random.RandomState(0)
IMAGES, CLASSES = RNG.randn(40, 24, 24, 1).astype(np.float32), RNG.randint(0, 3, 40)


def images(labels=CLASSES, fixed=False):
    return lambda: tf.data.Dataset.from_tensor_slices((IMAGES, labels)).batch(16, fixed).repeat()


def classifier(body):
    def model_fn(features, labels, mode):
        logits = tf.layers.dense(tf.layers.flatten(body(features, mode == "train")), 3)
        if mode == "infer":
            return Spec(mode, {"logits": logits})
        loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            update = tf.train.MomentumOptimizer(1e-3, 0.9).minimize(
                loss, tf.train.get_global_step()
            )
        return Spec(mode, loss=loss, train_op=update)

    return model_fn


def small(x, training):
    return tf.layers.dense(x[:, 0, :4, 0], 4, tf.tanh)


def convolutional(x, training):
    x = tf.layers.batch_normalization(
        tf.layers.conv2d(x, 16, 3, 1, "same", use_bias=False), training=training
    )
    return tf.layers.dropout(tf.layers.max_pooling2d(tf.tanh(x), 2, 2), 0.2, training=training)


def broad(x, training):
    x = tf.layers.dense(x[..., 0], 256)
    return tf.layers.dropout(tf.tanh(x) * tf.sigmoid(x) + x, 0.2, training=training)


def recurrent(x, training):
    """Its loop ends early, after the longest sequence of the batch."""
    sequences = tf.layers.dense(x[:, :, :, 0], 4)
    lengths = 5 + tf.argmax(x[:, 0, :12, 0], 1)
    cell = tf.nn.rnn_cell.MultiRNNCell([tf.nn.rnn_cell.GRUCell(4), tf.nn.rnn_cell.LSTMCell(4)])
    return tf.nn.dynamic_rnn(cell, sequences, lengths, dtype=tf.float32)[0]


@contextlib.contextmanager
def compiled_types():
    types = set()
    with mock.patch.object(rebuild, "with_regions", wraps=rebuild.with_regions) as built:
        yield types
    types.update(op.type for call in built.mock_calls for each in call.args[1] for op in each.ops)


def said(capsys, activity="train"):
    [line] = re.findall(f"{activity} with jit=.*", capsys.readouterr().err)
    return line


@pytest.mark.parametrize(
    "body, path",
    [
        (small, "XLA compiles the whole loop"),
        (broad, r"XLA compiles \d+ of \d+ ops"),
        (convolutional, "no XLA"),
        (recurrent, "no XLA"),
    ],
)
def test_each_path_trains_as_legacy_does_through_ragged_batches(body, path, capsys):
    train_on_both(classifier(body), images(), steps=5, config=dict(save_checkpoints_steps=2))
    assert re.search(f"jit=auto: {path}", said(capsys))


@pytest.mark.slow
def test_a_recurrence_on_fixed_batches_is_compiled_and_parity_follows():
    model_fn, input_fn = classifier(recurrent), images(fixed=True)
    with compiled_types() as types:
        train_on_both(model_fn, input_fn, steps=4)
    assert types & while_loops.LOOPS
    task = tpu_compat.Task.from_model_fn(model_fn, input_fn, batch_size=16)
    report = tpu_compat.assert_parity(task, steps=1)
    assert report.path.startswith("XLA") and "XLA" not in str(report.not_compared)


@pytest.mark.parametrize(
    "term, compiled",
    [
        (lambda x, i: x, True),
        (lambda x, i: tf.reduce_sum(x[i : i + 3]), False),  # XLA would shift the last slices
        (lambda x, i: tf.gather(x, i), False),
        (lambda x, i: tf.cast(tf.cast(x, tf.int32), tf.float32), False),
        (lambda x, i: tf.random.uniform([]), False),
    ],
)
def test_a_loop_is_left_alone_if_xla_would_mean_something_else_by_it(term, compiled):
    def summed(x):
        def body(i, total):
            return i + 1, total + term(x, i)

        return tf.while_loop(lambda i, _: i < 6, body, (0, x), maximum_iterations=6)[1]

    choice = CompiledStep(summed, [tf.TensorSpec([6])], XlaMode.WHOLE)
    assert bool(choice.compiled_types & while_loops.LOOPS) == compiled


@pytest.mark.parametrize("bound, compiled", [(10, True), (10**6, False)])
def test_a_loops_safety_limit_reserves_no_memory(bound, compiled):
    def slope(x):
        _, y = tf.while_loop(
            lambda i, _: i < 6, lambda i, y: (i + 1, tf.tanh(y)), (0, x), maximum_iterations=bound
        )
        return tf.gradients(y, x)

    choice = CompiledStep(slope, [tf.TensorSpec([1000])], XlaMode.WHOLE)
    assert bool(choice.compiled_types & while_loops.LOOPS) == compiled


@pytest.mark.parametrize("jit, path", [(False, "no XLA"), (True, "XLA compiles the whole step")])
def test_the_choice_can_be_overridden(jit, path, tmp_path, capsys):
    estimator(regression(), tmp_path / "modern", "modern", jit=jit).train(rows(), steps=4)
    assert said(capsys) == f"train with jit={jit}: {path}"
    estimator(regression(), tmp_path / "legacy", "legacy").train(rows(), steps=4)
    assert_same(variables(tmp_path / "modern"), variables(tmp_path / "legacy"))


def hidden_layer(x, training):
    return tf.layers.dense(tf.layers.dense(x, 8, tf.tanh), 1)[:, 0]


def twice(loss):
    step = tf.train.get_global_step()
    with tf.control_dependencies([tf.train.AdamOptimizer(0.1).minimize(loss, step)]):
        return step.assign_add(1)


@pytest.mark.parametrize("more", [{}, {"train_op": twice}])
def test_a_resumed_run_ends_at_the_same_bits(more, tmp_path, monkeypatch):
    monkeypatch.undo()  # it changes over to XLA on the way
    model_fn = regression(hidden_layer, **more)
    estimator(model_fn, tmp_path / "straight", "modern").train(rows(8), max_steps=300)
    for last in (2, 120, 300):
        estimator(model_fn, tmp_path / "resumed", "modern").train(rows(8), max_steps=last)
    assert_same(variables(tmp_path / "resumed"), variables(tmp_path / "straight"), 0, 0)


def test_xla_takes_over_after_the_first_steps_and_a_short_run_compiles_nothing(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.undo()
    model_fn = regression(hidden_layer)
    with mock.patch.object(rebuild, "lowers", side_effect=AssertionError):
        estimator(model_fn, tmp_path / "auto", "modern").train(rows(), steps=100)
    assert said(capsys) == "train with jit=auto: no XLA in the first 100 steps"
    estimator(model_fn, tmp_path / "off", "modern", jit=False).train(rows(), steps=100)
    assert_same(variables(tmp_path / "auto"), variables(tmp_path / "off"), 0, 0)
    capsys.readouterr()
    train_on_both(model_fn, steps=130, config=dict(save_summary_steps=7))
    assert said(capsys) == "train with jit=auto: XLA compiles the whole loop"


def test_an_evaluation_counts_each_batch_once_across_the_change_to_xla(tmp_path, monkeypatch):
    monkeypatch.undo()

    def model_fn(features, mode):
        total = tf.get_variable("total", initializer=0.0, collections=["local_variables"])
        metric = tf.identity(total), total.assign_add(tf.cast(features, tf.float32))
        return Spec(mode, loss=tf.constant(0.0), eval_metric_ops={"total": metric})

    for steps in (130, None):
        found = estimator(model_fn, tmp_path, "modern").evaluate(
            lambda: tf.data.Dataset.range(150), steps
        )
        assert found["total"] == sum(range(steps or 150))


def test_a_seeded_stream_does_not_start_again_at_the_change_to_xla(monkeypatch):
    monkeypatch.undo()

    def shuffled(x, training):
        return hidden_layer(x, training) + tf.random.shuffle(tf.range(50.0), seed=1)[0]

    train_on_both(regression(shuffled), steps=110)


@pytest.mark.parametrize("body", [small, broad])
def test_a_label_out_of_range_is_still_an_error(body, tmp_path):
    labels = np.where(np.arange(40) == 20, 7, CLASSES)
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"(?s)\[0, 3\).*7.*test_compiling.py:\d+"
    ):
        estimator(classifier(body), tmp_path, "modern").train(images(labels), steps=3)
    assert variables(tmp_path)["global_step"] == 0


@pytest.mark.parametrize("divisor", [lambda: 41.0, lambda: tf.get_variable("d", initializer=41.0)])
def test_a_quotient_is_rounded_down_as_on_legacy(divisor, capsys):
    def train_op(loss):
        step, stairs = (
            tf.train.get_global_step(),
            tf.get_variable("stairs", initializer=tf.zeros([50])),
        )
        multiples = tf.cast(41 * (step + np.arange(50)), tf.float32)
        return tf.group(stairs.assign_add(tf.floor(multiples / divisor())), step.assign_add(1))

    train_on_both(regression(train_op=train_op))
    assert "the whole loop" in said(capsys)


@pytest.mark.parametrize("body", [small, broad])
def test_what_xla_refuses_runs_plain(body, capsys):
    with compiling_with(lowers=lambda *given: False, _is_surely_taken=lambda op: False):
        train_on_both(classifier(body), images(), steps=2)
    assert said(capsys).endswith("no XLA")


def test_xla_is_not_given_a_shape_that_depends_on_the_data():
    def reshaped(x, sizes):
        return tf.reduce_sum(tf.reshape(x, sizes))

    specs = tf.TensorSpec([6]), tf.TensorSpec([2], tf.int32)
    assert not rebuild.lowers(tf.function(reshaped, jit_compile=True).get_concrete_function(*specs))


def test_ops_that_xla_may_take_give_tensorflows_results():
    """Also at ties and zeros, and through each optimizer's two updates."""
    one = "abs ceil cos erf exp floor negative sigmoid sign sin softplus square tanh".split()
    activations = "elu leaky_relu log_softmax relu relu6 softmax l2_loss".split()
    positive = "log log1p reciprocal rsqrt sqrt".split()
    two = "divide_no_nan maximum minimum squared_difference".split()
    rules = [
        tf.train.AdadeltaOptimizer(),
        tf.train.AdagradOptimizer(0.1),
        tf.train.AdamOptimizer(0.1),
        tf.train.GradientDescentOptimizer(0.1),
        tf.train.MomentumOptimizer(0.1, 0.9, use_nesterov=True),
        tf.train.RMSPropOptimizer(0.1, momentum=0.5),
        tf_keras.optimizers.legacy.Adagrad(0.1),
        tf_keras.optimizers.legacy.SGD(0.1, 0.9, True),
    ]
    x = tf.constant(RNG.randint(-3, 4, (2, 4, 4, 2)) * 2.0, tf.float32)
    made = []

    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            found = [getattr(tf.math, name)(x) for name in one] + [
                getattr(tf.nn, n)(x) for n in activations
            ]
            found += [getattr(tf.math, name)(x * x + 1) for name in positive]
            found += [getattr(tf.math, name)(x, tf.transpose(x, [0, 2, 1, 3])) for name in two]
            found += [tf.reduce_max(x, 1), x**3, x / 7]
        slopes = [
            tape.gradient(y, x, tf.random.stateless_uniform(y.shape, [1, 2]), "zero") for y in found
        ]
        for rule, weight in zip(rules, weights):
            rule.apply_gradients([(x, weight)])
        return [*found, *slopes, tf.argmax(x, 1), *map(tf.identity, weights)]

    def noting(next_creator, **keywords):
        made.append(next_creator(**keywords))
        return made[-1]

    with tf.variable_creator_scope(noting):
        weights = [tf2.Variable(x) for _ in rules]
        choice = CompiledStep(step, [tf.TensorSpec(x.shape)], XlaMode.WHOLE)
    compiled = {op.type for region in choice.regions for op in region.ops}
    assert {op for op in cpu_policy.OPS if op.startswith("ResourceApply")} <= compiled
    starts, results = [variable.numpy() for variable in made], []
    for function in (tf.function(lambda x: choice(x)), choice.traced):
        for variable, start in zip(made, starts):
            variable.assign(start)
        results.append(dict(enumerate([function(x), function(x)][1])))
    assert_same(*results, 1e-4, 1e-4)


def test_constants_in_a_region_may_be_of_any_kind_and_depth():
    image, kernel = RNG.randn(1, 6, 6, 1).astype("f"), RNG.randn(3, 3, 1, 1).astype("f")

    def step(x):
        dilated, total = tf.nn.conv2d(image, kernel, 1, "SAME", dilations=2), tf.constant(0.0)
        for _ in range(400):
            total += 1.0
        return x * dilated + total

    choice = CompiledStep(step, [tf.TensorSpec(image.shape)], XlaMode.WHOLE)
    assert choice.regions
    np.testing.assert_allclose(tf.function(lambda x: choice(x))(image), step(image), 1e-6)


def broad_task():
    return tpu_compat.Task.from_model_fn(classifier(broad), images(), batch_size=16)


def test_parity_takes_the_compiled_path_and_catches_a_fault_in_it():
    with under_xla("TanhGrad", lambda y: 0.9 * y):
        report = tpu_compat.compare(broad_task(), steps=1)
    first = report.first_difference
    assert (first.step, first.stage) == (0, "gradients") and "jit=False" in first.cause
    assert report.path.startswith("XLA")


@pytest.mark.slow
def test_parity_says_so_if_its_own_step_could_not_be_compiled():
    with mock.patch(
        "tpu_compat.parity.candidate.xla_probe.CompiledStep",
        lambda *given: CompiledStep(*given[:2], XlaMode.PLAIN),
    ):
        report = tpu_compat.assert_parity(broad_task(), steps=1)
    assert re.search("XLA's version of .*TanhGrad", str(report.not_compared))


def test_freed_memory_is_kept_only_during_the_call_and_never_against_the_users_setting(tmp_path):
    with mock.patch.object(malloc, "_set") as changed, mock.patch.object(malloc, "_is_glibc", True):
        with mock.patch.dict("os.environ", MALLOC_ARENA_MAX="2"):
            malloc.keep_freed()
        assert not changed.called
        with mock.patch.object(malloc, "_is_ours_to_tune", return_value=True):
            estimator(classifier(convolutional), tmp_path, "modern").train(images(), steps=1)
    assert [call.args[0] for call in changed.call_args_list] == [malloc._KEEPING, malloc._USUAL]


@pytest.mark.parametrize(
    "rule",
    [
        lambda: tf.train.AdagradOptimizer(0.5),
        lambda: tf.train.MomentumOptimizer(0.1, 0.9),
        lambda: tf.train.MomentumOptimizer(0.1, 0.9, use_nesterov=True),
    ],
)
def test_a_large_embeddings_rows_are_updated_at_once_as_on_legacy(rule):
    def model_fn(features, mode):
        table = tf.get_variable("table", [40000, 8], initializer=tf.ones_initializer())
        loss = tf.nn.l2_loss(tf.gather(table, features))
        return Spec(mode, loss=loss, train_op=rule().minimize(loss, tf.train.get_global_step()))

    def input_fn():
        return tf.data.Dataset.from_tensor_slices([[3, 7, 3], [7, 39999, 0]]).repeat()

    raw_ops = embeddings.tf.raw_ops
    with mock.patch.object(
        raw_ops, "ResourceScatterUpdate", wraps=raw_ops.ResourceScatterUpdate
    ) as written:
        train_on_both(model_fn, input_fn, steps=4)
    assert written.called


def test_einsum_is_compiled_with_what_lies_around_it(capsys):
    def attention(x, training):
        x = tf.tanh(tf.einsum("bth,hd->btd", x[..., 0], tf.get_variable("in", [24, 256])))
        weights = tf.nn.softmax(tf.einsum("btd,bsd->bts", x, x) / 16)
        return tf.tanh(tf.einsum("bts,bsd->btd", weights, x) * 2 + x)

    train_on_both(classifier(attention), images(fixed=True), steps=3)
    assert said(capsys).endswith("in 1 part")


def test_a_large_weight_is_updated_once_in_a_step_with_a_large_result():
    """A step's results wait for all of its updates, through an op that is made after them."""
    start = np.random.RandomState(1).randn(8, 50000).astype("f")
    table, count = tf2.Variable(start), tf2.Variable(0.0)

    def step(x):
        for _ in range(250):
            x = tf.tanh(x)
        change = tf.tanh(table * 2) * 3
        with tf.control_dependencies([table.assign_add(change, read_value=False)]):
            count.assign_add(1.0, read_value=False)
        return x, change

    compiled = CompiledStep(step, [tf2.TensorSpec([2])], XlaMode.PARTS)
    tf2.function(lambda x: compiled(x), autograph=False)(tf.ones([2]))
    assert "AssignAddVariableOp" in compiled.compiled_types and count.numpy() == 1
    np.testing.assert_allclose(table.numpy(), start + np.tanh(start * 2) * 3, 1e-4, 1e-5)
