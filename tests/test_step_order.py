"""The order of a step's reads and writes is one that TF 1.15 gives."""

import contextlib
import json
import re
import subprocess
from unittest import mock

import pytest
import tensorflow.compat.v1 as tf
from support import (
    ROOT,
    assert_same,
    descend,
    estimator,
    judged_by_tf1,
    regression,
    rows,
    saved_steps,
    tf1_python,
    train_on_both,
    variables,
)

from tpu_compat import options
from tpu_compat.capture import model_scope
from tpu_compat.capture.as_tf1 import control_flow, variable_kinds
from tpu_compat.graph.variable_uses import VariableNotes

result, ON_TF1 = judged_by_tf1("step_order")


@pytest.mark.parametrize("name", ON_TF1)
def test_a_step_gives_tf_1_15s_result(name, backend):
    options.process_defaults["backend"] = backend
    assert_same(result(name), ON_TF1[name])


@pytest.mark.slow
@pytest.mark.skipif(not tf1_python(), reason="needs a real TF 1.15")
@pytest.mark.parametrize("name", ["step_order", "mirrored_steps", "shortcuts"])
@pytest.mark.thorough
def test_the_stored_results_are_tf_1_15s(name, tmp_path, monkeypatch):
    program, found = ROOT / "tests" / "programs" / f"{name}.py", tmp_path / "found"
    monkeypatch.delenv("TF2_BEHAVIOR")  # Importing TensorFlow 2 sets it, and 1.15 obeys.
    subprocess.run([tf1_python(), program, found], check=True, capture_output=True)
    assert_same(json.loads(found.read_text()), judged_by_tf1(name)[1])


def test_a_script_that_asks_for_resource_variables_gets_their_reads():
    with mock.patch.object(variable_kinds.asked, "resources", False):
        tf.enable_resource_variables()
        found = result("average_of_cached_weights")
    assert_same(found, ON_TF1["average_of_cached_resources"])


def test_the_step_is_a_reference_except_in_distributed_training(tmp_path):
    """TF 1.15 makes a resource variable only in the strategy's scope."""
    config = dict(train_distribute=tf.distribute.OneDeviceStrategy("/cpu:0"))
    trainer, found = estimator(regression(), tmp_path, "modern", config), {}
    for mode in ("train", "eval"):
        with model_scope.estimator_graph(trainer):
            model_scope.add_global_step(trainer, mode)
            found[mode] = VariableNotes.of(tf.train.get_global_step().op).stands_for_reference
    assert found == {"train": False, "eval": True}


def test_two_unordered_updates_of_one_variable_both_count():
    def train_op(loss):
        v = tf.get_variable("v", initializer=1.0, trainable=False)
        return tf.group(descend(loss), tf.assign(v, v * 2), tf.assign(v, v + 3))

    assert train_on_both(regression(train_op=train_op), steps=2)["v"] == (1 * 2 + 3) * 2 + 3


@pytest.mark.parametrize(
    "name, races",
    [
        ("clip_beside_the_update", True),
        ("rate_decayed_beside_the_update", True),
        ("clip_after_the_update", False),
        ("average_of_cached_weights", False),
        ("one_power_iteration_built_twice", False),
    ],
)
def test_a_race_is_reported_once_with_its_lines(name, races, capsys):
    result(name), result(name)
    warnings = re.findall(r"warning: a step races.*", capsys.readouterr().err)
    assert len(warnings) == races
    assert all(len(re.findall(r"step_order.py:\d+", each)) == 2 for each in warnings)


def test_a_checkpoint_from_before_variables_had_their_conds_name_resumes(backend, tmp_path):
    def train_op(loss):
        optimizer, step = tf.train.AdamOptimizer(0.1), tf.train.get_global_step()
        pairs = optimizer.compute_gradients(loss)
        return tf.cond(loss > 0, lambda: tf.group(optimizer.apply_gradients(pairs, step)), tf.no_op)

    def train(folder, steps):
        estimator(regression(train_op=train_op), folder, backend).train(rows(8), max_steps=steps)
        return variables(folder)

    with mock.patch.object(control_flow, "bodies_as_outside", contextlib.nullcontext):
        assert "beta1_power" in train(tmp_path / "old", 2)
    assert_same(train(tmp_path / "old", 4), train(tmp_path / "new", 4))


@pytest.mark.xla
def test_the_loop_sees_a_step_that_a_cond_advanced(tmp_path):
    def train_op(loss):
        scaled = tf.mixed_precision.MixedPrecisionLossScaleOptimizer
        return scaled(tf.train.AdamOptimizer(), "dynamic").minimize(
            loss, tf.train.get_global_step()
        )

    trainer = estimator(
        regression(train_op=train_op), tmp_path, "modern", dict(save_checkpoints_steps=7)
    )
    trainer.train(rows(), max_steps=20)
    assert saved_steps(tmp_path) == [0, 7, 14, 20]
