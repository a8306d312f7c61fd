"""A later call takes over an earlier one's trace, and plain slices are not traced at all."""

import contextlib
import gc
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import (
    Spec,
    X,
    Y,
    assert_same,
    batches,
    descend_in_numpy,
    estimator,
    regression,
    rows,
    variables,
)

from tpu_compat.modern import GraphRuntime, GraphSession, strategies
from tpu_compat.modern.replay import whole_slices
from tpu_compat.modern.stacked_calls import StackedCalls


@contextlib.contextmanager
def spying(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        yield spy


def weighted(change):
    def forward(x, training):
        return tf.linalg.matvec(change(x), tf.get_variable("w", initializer=tf.ones([3])))

    return regression(forward)


@pytest.mark.parametrize("jit", ["auto", False])
def test_training_and_evaluating_in_turn_traces_each_once(jit, tmp_path):
    model = estimator(regression(), tmp_path, "modern", jit=jit)
    with spying(StackedCalls, "_loop_for") as traced:
        for turn in (1, 2, 3):
            found = model.train(rows(), steps=4).evaluate(rows(), steps=8)
            w, _ = descend_in_numpy(batches(4) * turn)
            assert found["loss"] == pytest.approx(np.mean((X @ w - Y) ** 2), 1e-4)
    assert traced.call_count == 2


def test_a_step_that_differs_in_one_detail_is_traced_anew(tmp_path):
    def branch(factor):
        return lambda x: tf.cond(tf.reduce_sum(x) < 1e9, lambda: x * factor, lambda: x)

    cases = [
        (lambda x: x * 2.0, 8, X * 2),
        (lambda x: x * 3.0, 8, X * 3),
        (lambda x: x * 3.0, 4, X * 3),
        (lambda x: tf.cumsum(x, 1), 8, X.cumsum(1)),
        (lambda x: tf.cumsum(x, 1, True), 8, X.cumsum(1) - X),
        (branch(2.0), 8, X * 2),
        (branch(3.0), 8, X * 3),
    ]
    for change, size, expected in cases:
        found = estimator(weighted(change), tmp_path, "modern").evaluate(rows(batch=size), 2)
        error = (expected.sum(1) - Y)[: 2 * size]
        assert found["loss"] == pytest.approx(np.mean(error**2), 1e-5)


def test_a_kept_trace_reads_the_new_runs_table_and_files(tmp_path):
    path = tmp_path / "number.txt"

    def from_table(x):
        source = tf.lookup.TextFileInitializer(str(path), tf.int64, -1, tf.float32, 0)
        return x * tf.lookup.StaticHashTable(source, 0.0).lookup(tf.constant(0, tf.int64))

    for change, traces in [(from_table, 1), (lambda x: x * tf.to_float(read_number(path)), 2)]:
        with spying(StackedCalls, "_loop_for") as traced:
            for number in (2, 5):
                path.write_text(str(number))
                found = estimator(weighted(change), tmp_path, "modern").evaluate(rows(), 8)
                expected = np.mean((number * X.sum(1) - Y) ** 2)
                assert found["loss"] == pytest.approx(expected, 1e-5)
        assert traced.call_count == traces


def read_number(path):
    return tf.strings.to_number(tf.io.read_file(str(path)))


@pytest.mark.parametrize(
    "noisy",
    [
        lambda x: tf.nn.dropout(x, rate=0.5),
        lambda x: tf.random.shuffle(x),
        lambda x: tf.map_fn(lambda row: row * tf.random.uniform([]), x, parallel_iterations=1),
    ],
)
def test_seeded_streams_start_again_in_each_call(noisy, tmp_path):
    for backend in ("legacy", "modern"):
        model = estimator(weighted(noisy), tmp_path / backend, backend)
        model.train(rows(), steps=3).train(rows(), steps=3)
    assert_same(variables(tmp_path / "modern"), variables(tmp_path / "legacy"))


@pytest.mark.parametrize("jit", ["auto", False])
def test_a_kept_trace_still_names_the_line_of_a_bad_label(jit, tmp_path):
    def model_fn(features, mode):
        logits = tf.get_variable("logits", [1, 3])
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=features, logits=logits)
        return Spec(mode, loss=tf.reduce_sum(loss))

    model = estimator(model_fn, tmp_path, "modern", jit=jit)
    with spying(StackedCalls, "_loop_for") as traced:
        model.evaluate(lambda: tf.data.Dataset.from_tensors([2]).repeat(), 2)
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)\[0, 3\).*building_once"):
            model.evaluate(lambda: tf.data.Dataset.from_tensors([7]).repeat(), 2)
    assert traced.call_count == 1


def test_a_kept_trace_holds_no_variable(tmp_path):
    def handles():
        gc.collect()
        tensors = (each for each in gc.get_objects() if type(each) is type(tf.constant(0)))
        return sum(each.dtype == tf.resource for each in tensors)

    before, held = handles(), tf.compat.v2.Variable(0.0)
    estimator(regression(), tmp_path, "modern").train(rows(), steps=2)
    assert held.handle is not None and handles() == before + 1


def test_initialising_saving_and_restoring_are_not_traced(tmp_path):
    def model_fn(features, labels, mode, params):
        with tf.device("/cpu:0"):
            partitioner = tf.fixed_size_partitioner(2)
            w = tf.get_variable("w", [3], partitioner=partitioner)
        return regression(lambda x, _: tf.linalg.matvec(x, w))(features, labels, mode, params)

    with spying(GraphRuntime, "_trace") as traced:
        for backend in ("legacy", "modern"):
            model = estimator(model_fn, tmp_path / backend, backend)
            model.train(rows(), steps=2).train(rows(), steps=2)
    ops = {op.type for call in traced.mock_calls for op in call.args[1]}
    assert ops and not ops & {"RandomUniform", "SaveV2", "RestoreV2"}
    assert_same(variables(tmp_path / "modern"), variables(tmp_path / "legacy"))


def test_only_a_slice_without_a_race_is_taken_whole():
    with tf.Graph().as_default() as graph:
        v = tf.get_variable("v", initializer=1.0, use_resource=True)
        fed = tf.placeholder(tf.float32, [])
        read, write = v.read_value(), v.assign(fed, read_value=False)
        with tf.control_dependencies([fed, v.op]):
            both = tf.split(tf.stack([read, read + 1]), 2)
    runtime = GraphRuntime(graph, strategies.local(1, 0))
    session = GraphSession(graph, runtime.run)
    with spying(whole_slices, "function_of") as whole:
        session.run(write, {fed: 2.0})
        assert session.run([read, read, both], {fed: 0.0}) == [2, 2, [2, 3]]
        assert whole.call_count == 2
        assert session.run([read, write], {fed: 4.0}) == [2, None]
        assert session.run(both, {both[0]: [9.0], fed: 0.0}) == [9, 5]
        assert session.run([]) == []
        assert whole.call_count == 2
    runtime.close()
