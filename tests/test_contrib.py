"""Google's tf.contrib on current TensorFlow, held against what it gave on TF 1.15."""

import json
import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import ROOT, WORKLOADS, assert_same, command, judged_by_tf1, run_script, write

from tpu_compat import UnsupportedError, cache, options
from tpu_compat.tf1.names import lookup, table


def recorded(name):
    return list(json.loads((ROOT / "tests" / "stored" / f"{name}-tf1.15.json").read_text()))


def assert_alike(found, expected):
    for ours, theirs in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        if isinstance(theirs, float):
            np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6)
        else:
            assert ours == theirs


@pytest.mark.slow
@pytest.mark.parametrize("name", recorded("contrib_steps"))
@pytest.mark.parametrize("backend", ["modern", pytest.param("legacy", marks=pytest.mark.thorough)])
def test_a_model_trains_as_on_tf_1_15(name, backend):
    result, stored = judged_by_tf1("contrib_steps")
    options.process_defaults["backend"] = backend
    assert_same(result(name), stored[name], 1e-4, 1e-5)


@pytest.mark.parametrize("name", recorded("contrib_values"))
def test_a_function_gives_what_it_gave_on_tf_1_15(name):
    result, stored = judged_by_tf1("contrib_values")
    assert_alike(result(name), stored[name])


def test_the_common_names_match_tf_1_15():
    found = json.loads(run_script(WORKLOADS / "contrib_names.py")[1])
    stored = json.loads((ROOT / "tests" / "stored" / "contrib_names.json").read_text())
    assert found["hparams"] == stored["hparams"]
    assert_same(found["graphs"], stored["graphs"], 1e-4, 1e-5)


WITHOUT_THE_WHEEL = """
import tensorflow as tf
print(tf.contrib.tpu.TPUConfig(3).iterations_per_loop)
try:
    import tensorflow.contrib.slim as slim
except ImportError as error:
    print(error)
try:
    from tensorflow.contrib import rnn
except ImportError as error:
    print(error)
tf.contrib.layers.layer_norm
"""


def test_without_the_wheel_run_and_check_ask_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    script = write(tmp_path / "train.py", WITHOUT_THE_WHEEL)
    asking = r"tf\.contrib\.(\w+)\S* is not set up yet\. Run `tpu-compat setup --contrib`"
    ran = command("run", script, status=1)
    assert ran.stdout.startswith("3\n")
    for said in (ran.stdout + ran.stderr, command("check", script, status=1).stdout):
        assert re.findall(asking, said) == ["slim", "rnn", "layers"]


def imported_apart(folder, script):
    """The lines that `script` prints. Some modules define flags, which would clash with BERT's."""
    return command("run", write(folder / "importing.py", script)).stdout.splitlines()


@pytest.mark.slow
def test_every_module_imports_and_few_are_refused_whole(tmp_path):
    script = """
    import importlib, sys
    from tpu_compat.tf1.names import wheel_files
    root = wheel_files.root()
    for file in sorted((root / "contrib").rglob("*.py")):
        parts = file.relative_to(root).with_suffix("").parts
        importlib.import_module(".".join(["tensorflow", *parts]).removesuffix(".__init__"))
    for name, module in list(sys.modules.items()):
        if name.startswith("tensorflow.contrib.") and "__load_error__" in vars(module):
            print(name.split(".")[2])
    """
    refused = set(imported_apart(tmp_path, script))
    assert refused - {name.split(".")[2] for name in table.TABLE_FIRST} == {
        "data",  # its CheckpointInputPipelineHook
        "remote_fused_graph",
        "stat_summarizer",
    }


def test_a_name_that_cannot_work_imports_and_is_refused_when_used(load):
    subject = load(
        """
        import tensorflow as tf
        from tensorflow.contrib import ffmpeg, tensorrt
        from tensorflow.contrib.boosted_trees.python.ops import model_ops
        from tensorflow.contrib.stat_summarizer import StatSummarizer

        class Mine(StatSummarizer):
            pass
        """
    )
    with tf.Graph().as_default():
        for use, advice in {
            lambda: subject.ffmpeg.decode_audio(b"", "mp3", 8000, 1): "decode_wav",
            lambda: subject.model_ops.tree_ensemble_variable(0, "", "trees"): "setup --tf1",
            lambda: subject.tensorrt.create_inference_graph(None, []): "compiled kernel",
            subject.Mine: "does not load",
        }.items():
            with pytest.raises(UnsupportedError, match=advice):
                use()
    assert "decode_wav" in lookup.refusal("tensorflow.contrib.ffmpeg.decode_audio")
    assert lookup.refusal("tensorflow.contrib.seq2seq.gather_tree") is None
    with pytest.raises(ImportError, match="tf.contrib.gan is not in TF 1.15 either"):
        load("from tensorflow.contrib import gan", "older")


def test_contrib_leaves_tensorflows_own_modules_whole():
    from tensorflow.contrib.framework import nest

    assert nest.flatten_up_to and nest.is_nested_or_composite and nest.is_sequence([])


@pytest.mark.slow
def test_every_private_name_of_the_listing_resolves(tmp_path):
    script = """
    import importlib
    from tpu_compat.tf1.names import lookup, private
    for path in private.changed_modules():
        # Other tables answer for these.
        if not (path.endswith(("tpu_embedding", "estimator_training")) or lookup.serves(path)):
            for name in private.sources(path):
                print(path, name, hasattr(importlib.import_module(path), name))
    """
    lines = imported_apart(tmp_path, script)
    assert "tensorflow.python.layers.core Dense True" in lines
    assert not [line for line in lines if line.endswith("False")]


def test_a_private_name_means_what_the_public_one_does(load):
    subject = load(
        """
        from tensorflow.python import pywrap_tensorflow
        from tensorflow.python.layers.core import Dense
        from tensorflow.python.training.tracking import data_structures, tracking
        from tensorflow.python.framework import ops
        """
    )
    assert subject.Dense is tf.layers.Dense
    assert subject.pywrap_tensorflow.NewCheckpointReader is tf.train.NewCheckpointReader
    holder = subject.tracking.AutoTrackable()
    holder.plain = subject.data_structures.NoDependency([])
    assert type(holder.plain) is list
    with pytest.raises(AttributeError, match="has gone since TF 1.15"):
        subject.ops.enter_eager_name_scope()
