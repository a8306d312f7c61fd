"""Graphs that TF 1.15 wrote train inside a model_fn as they did there."""

import json
import runpy
import subprocess
import zipfile

import pytest
import tensorflow.compat.v1 as tf
from support import (
    ROOT,
    Spec,
    assert_same,
    estimator,
    judged_by_tf1,
    tf1_python,
    two_cpus,
    variables,
)

import tpu_compat
from tpu_compat import options
from tpu_compat.errors import ConversionError

result, ON_TF1 = judged_by_tf1("imported_graphs")
with zipfile.ZipFile(ROOT / "tests" / "stored" / "imported_graphs-tf1.15.zip") as archive:
    GRAPHS = {name: archive.read(name) for name in archive.namelist()}
PROGRAM = runpy.run_path(str(ROOT / "tests" / "programs" / "imported_graphs.py"))


def model_fn(name):
    return PROGRAM["model_fn_for"](name, GRAPHS[name])


@pytest.mark.parametrize("name", ON_TF1)
def test_an_imported_graph_gives_tf_1_15s_result(name, backend):
    options.process_defaults["backend"] = backend
    assert_same(result(name, GRAPHS[name]), ON_TF1[name])


@pytest.mark.slow
@pytest.mark.xla
@pytest.mark.parametrize("name", ON_TF1)
def test_compiling_leaves_the_result_alone(name):
    assert_same(result(name, GRAPHS[name]), ON_TF1[name], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nested", "rnn"])
def test_two_replicas_with_one_batch_train_as_one(name, tmp_path):
    def twice():
        return PROGRAM["input_fn"]().flat_map(lambda x: tf.data.Dataset.from_tensors(x).repeat(2))

    config = dict(train_distribute=two_cpus())
    estimator(model_fn(name), tmp_path, "modern", config).train(twice, steps=4)
    assert_same({**variables(tmp_path), "loss": ON_TF1[name]["loss"]}, ON_TF1[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batch_norm", "rnn"])
def test_parity_takes_an_imported_graph(name):
    tpu_compat.assert_parity(
        tpu_compat.Task.from_model_fn(model_fn(name), PROGRAM["input_fn"], batch_size=2), steps=2
    )


def test_conversion_to_keras_names_what_it_cannot_take():
    with pytest.raises(ConversionError, match="TF1's control flow.*modern backend"):
        tpu_compat.to_keras(model_fn("frozen_rnn"), PROGRAM["input_fn"])


def test_a_branch_that_is_not_taken_has_no_value(backend, tmp_path):
    def model_fn(features, mode):
        return Spec(mode, tf.raw_ops.Switch(data=features, pred=features[0] > 0)[1] * 2)

    rows = estimator(model_fn, tmp_path, backend).predict(
        lambda: tf.data.Dataset.from_tensor_slices([[3], [-3]])
    )
    assert next(rows) == 6
    with pytest.raises(tf.errors.InvalidArgumentError, match="value"):
        next(rows)


@pytest.mark.slow
@pytest.mark.skipif(not tf1_python(), reason="needs a real TF 1.15")
@pytest.mark.thorough
def test_the_stored_results_are_tf_1_15s(tmp_path, monkeypatch):
    monkeypatch.delenv("TF2_BEHAVIOR")  # Importing TensorFlow 2 sets it, and 1.15 obeys.
    # Outside training, 1.15's fused batch norm leaves its batch statistics unwritten, and a NaN
    # that happens to lie there reaches the moving averages. This makes glibc hand out zeros.
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.perturb=255:glibc.malloc.tcache_count=0")
    program = ROOT / "tests" / "programs" / "imported_graphs.py"
    subprocess.run([tf1_python(), program, tmp_path], check=True, capture_output=True)
    assert_same(json.loads((tmp_path / "imported_graphs-tf1.15.json").read_text()), ON_TF1)
