"""The faults that public projects met. docs/projects.md lists the projects."""

import importlib
import re
from unittest import mock

import pytest
import tensorflow.compat.v1 as tf
from support import judged_by_tf1, python
from test_contrib import assert_alike, recorded

import tpu_compat
from tpu_compat import UnsupportedError, errors, log, options
from tpu_compat.tf1.names import lookup


@pytest.mark.parametrize("name", recorded("project_habits"))
def test_a_habit_gives_what_it_gave_on_tf_1_15(name, backend):
    result, stored = judged_by_tf1("project_habits")
    options.process_defaults["backend"] = backend
    assert_alike(result(name), stored[name])


def test_an_example_still_refuses_what_is_no_integer():
    with pytest.raises(TypeError):
        tf.train.Int64List(value=[True, 0.5])


@pytest.mark.slow
def test_an_example_keeps_its_integers_under_pure_python_protobuf():
    program = (
        "import tpu_compat; tpu_compat.install(); from tensorflow import train as t;"
        "print(t.Feature(int64_list=t.Int64List(value=[1, True])).SerializeToString().hex())"
    )
    done = python("-c", program, env={"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"})
    assert done.stdout.split() == ["1a040a020101"]


def test_auto_shard_sets_todays_policy_and_a_misspelt_option_is_still_refused():
    options = tf.data.Options()
    options.experimental_distribute.auto_shard = False
    kept = tf.data.Dataset.range(2).with_options(options).options().experimental_distribute
    assert kept.auto_shard_policy == tf.data.experimental.AutoShardPolicy.OFF
    with pytest.raises(AttributeError):
        options.experimental_optimization.map_vectorization.enable = True


@pytest.mark.parametrize(
    "package, working, refused",
    [
        ("tpu", "export_estimator_savedmodel", "keras_to_tpu_model"),
        ("distribute", "DistributeConfig", "ParameterServerStrategy"),
        ("estimator", "multi_head", "multi_label_head"),
    ],
)
def test_a_package_of_the_table_has_googles_other_names(package, working, refused):
    path = f"tensorflow.contrib.{package}"
    module = lookup.load(path)
    assert getattr(module, working).__name__ == working and not hasattr(module, "misspelt")
    assert lookup.refusal(f"{path}.{working}") is None
    with pytest.raises(UnsupportedError, match="cannot run here"):
        getattr(module, refused)()


def test_a_module_that_left_contrib_before_1_15_is_not_blamed_on_us():
    with pytest.raises(ImportError, match="tf.contrib.tpu.proto is not in TF 1.15 either"):
        importlib.import_module("tensorflow.contrib.tpu.proto")


def test_progress_ends_at_the_step_where_the_input_did(tmp_path):
    def model_fn(features, mode):
        update = tf.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, loss=tf.to_float(features), train_op=update)

    estimator = tpu_compat.Estimator(model_fn, str(tmp_path), backend="modern")
    with mock.patch.object(log.logger, "info") as info:
        estimator.train(lambda: tf.data.Dataset.range(50))
    assert re.findall(r"step (\d+)", str(info.call_args_list))[-1] == "50"


@pytest.mark.parametrize("in_a_session", [False, True])
def test_an_ops_error_is_told_by_its_cause(in_a_session):
    def check(label):
        with tf.control_dependencies([tf.Assert(label < 3, ["label out of range"])]):
            return tf.identity(label)

    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        if in_a_session:
            with tf.Graph().as_default(), tf.Session() as session:
                label = tf.placeholder(tf.int32, [])
                session.run(check(label), {label: 5})
        else:
            tf.function(check)(tf.constant(5))
    assert "label out of range" in errors.brief(raised.value)
