"""Ports that train under JAX."""

import json
import os
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import ROOT, WORKLOADS, Spec, command, estimator, python, regression, rows, variables
from test_workloads import differing, recorded

import tpu_compat
from tpu_compat.errors import ConversionError
from tpu_compat.porting import compiler
from tpu_compat.porting.job import rehearsed
from tpu_compat.porting.rehearsal.calls import Directions

FOUR = "--cpu_replicas=4"
HERE = ROOT / "tests" / "on_jax"
# Its train.py may use neither tpu_compat, nor TensorFlow's tape or variables.
ALONE = """
import os, runpy, sys
os.environ["KERAS_BACKEND"] = "jax"
import keras, numpy, tensorflow as tf
tf.GradientTape = tf.gradients = tf.Variable = None
sys.modules.update(dict.fromkeys(["tpu_compat", "tf_keras", "tensorflow_estimator"]))
sys.argv, sys.path[0] = sys.argv[1:], "."
import loop
def seeded(flags, connect=loop.connect):
    # All runs draw one seed. Of several hosts only the first does, and must hand it on.
    if flags.process_id == 0:
        os.urandom = lambda count, real=os.urandom: bytes([7, 0, 0, 0]) if count == 4 else real(count)
    connect(flags)
    if flags.process_id is None:
        loop.set_seed(7)
loop.connect = seeded
runpy.run_path("train.py", run_name="__main__")
"""
BACK = """
import model, tpu_compat
built = model.build_model()
built.load_weights("run/final.weights.h5")
tpu_compat.save_tf1_weights(built, "run/back", mapping="mapping.json")
"""


def written(model_fn, folder, input_fn=None):
    made = estimator(model_fn, folder / "run", "legacy")
    (folder / "port").mkdir()
    with rehearsed(lambda: made.train(input_fn or rows()), Directions()) as (original, _):
        compiler.write_sources(original, folder / "port", False, "", for_jax=True)
    return {each.stem: each.read_text() for each in (folder / "port").glob("*.py")}


def dense(x):
    return tf.layers.dense(x, 3)


def until_large(x, training):
    w, count = tf.get_variable("w", [3]), tf.argmax(x[0], 0, output_type=tf.int32)
    _, x = tf.while_loop(lambda i, x: i < count, lambda i, x: (i + 1, x * w), (0, x))  # fmt: skip
    return x[:, 0]


@pytest.mark.parametrize(
    "forward, what",
    [
        (lambda x, _: tf.reduce_sum(tf.boolean_mask(dense(x), x > 0)) + x[:, 0], "a shape that depends on data"),
        (lambda x, _: tf.reduce_sum(dense(x)[:, : tf.argmax(x[0], 0, output_type=tf.int32)], 1), "a shape that depends on data"),
        (lambda x, _: tf.linalg.matvec(x, tf.math.lgamma(tf.get_variable("w", [3]) + 3)), "tf.math.lgamma"),
        (until_large, "the gradient of a loop that data ends"),
    ],
)  # fmt: skip
def test_what_jax_cannot_do_is_refused_by_its_line(forward, what, tmp_path):
    with pytest.raises(ConversionError, match=rf"test_port_jax.py:\d+: {what}.*TensorFlow target"):
        written(regression(forward), tmp_path)


def test_strings_and_tables_leave_the_model(tmp_path):
    def model_fn(features, labels, mode, params):
        ids = tf.strings.to_hash_bucket_fast(tf.as_string(features[:, 0]), 5)
        scores = tf.gather(tf.get_variable("table", [5, 2]), ids)
        if mode == "infer":
            return Spec(mode, {"name": tf.gather(["no", "yes"], tf.argmax(scores, 1)), "s": scores})
        loss = tf.reduce_mean(tf.maximum(scores[:, 0], labels))
        train_op = tf.train.AdagradOptimizer(0.1).minimize(loss, tf.train.get_global_step())
        return Spec(mode, loss=loss, train_op=train_op)

    texts = written(model_fn, tmp_path)
    before, _, after = texts["inputs"].partition("def finish")
    assert "to_hash_bucket_fast" in before and '["no", "yes"]' in after and "ops." not in after
    assert "tensorflow" not in texts["model"] and "import tensorflow" not in texts["train"]
    assert "extra_ops.maximum(" in texts["train"]  # with TensorFlow's gradient at a tie


@pytest.mark.slow
def test_extra_ops_compute_what_tensorflow_does():
    words = "-m pytest -q --noconftest -p no:cacheprovider".split()
    python(
        *words, HERE / "extra_ops_checks.py", env={"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
    )


@pytest.mark.slow
def test_a_port_takes_the_steps_of_tf_1_15_and_goes_back(tmp_path):
    """It has a table, a sparse embedding under momentum, lengths that vary, and an export."""
    folder, tagger = tmp_path / "port", WORKLOADS / "tagger"
    own = ["--no-flags", "--steps", 2, "--checkpoint", tagger / "tf1" / "model.ckpt-0"]
    script = [tagger / "train.py", "--model_dir", tmp_path / "unused"]
    said = command("port", "--target", "jax", "--out", folder, *own, *script).stdout
    assert "served answers" in said and "TPU lowering" in said
    # A padded word is a use of its row, and momentum moves only those that were used.
    assert "in the mode train, JAX compiles for each length" in said
    assert 'padded=["eval", "infer"]' in (folder / "train.py").read_text()

    train = ["-c", ALONE, "train.py", "--model_dir=run", "--mode=train"]
    refused = python(*train, "--max_shapes=1", cwd=folder, status=1).stderr
    assert "over 1 shapes" in refused and "--max_shapes" in refused
    python(*train, cwd=folder)
    python("-c", BACK, cwd=folder)
    found = {k: v for k, v in variables(folder / "run" / "back").items() if k != "global_step"}
    expected = {k: v for k, v in recorded("tagger", 8).items() if k in found}
    assert len(expected) == 5 and not differing(recorded("tagger", 0), found, expected)


@pytest.mark.slow
def test_a_tpus_input_may_draw(tmp_path, monkeypatch):
    """For either target: there the input is built inside the model_fn, and num_shards is not 1."""
    monkeypatch.setenv("NOISY", "1")
    options = ["--no-flags", "--replicas", 4, "--steps", 1, "--out", tmp_path / "port"]
    assert (
        "trained weights"
        in command("port", *options, HERE / "cores.py", tmp_path / "unused").stdout
    )


@pytest.mark.slow
def test_a_task_is_ported_and_compared_again(tmp_path):
    """With a gradient in its loss, and a late change that only the edited port has."""

    def forward(x, training):
        guess = tf.layers.dense(x, 1, tf.tanh)[:, 0]
        return guess + tf.reduce_sum(tf.square(tf.gradients(guess, x)[0]), 1) * training

    task = tpu_compat.Task.from_model_fn(regression(forward), rows(), batch_size=8)
    result = tpu_compat.port(task, tmp_path, steps=2, target="jax")
    assert result.ok, result.verdict()
    text = (tmp_path / "train.py").read_text()
    late = "ops.where((self.global_step > 500) & (self.global_step < 600), 2.0, 1.0) * 0.1"
    assert text.count("= learning_rate(self.global_step)") == 1
    (tmp_path / "train.py").write_text(
        text.replace("= learning_rate(self.global_step)", f"= {late}")
    )
    report = tpu_compat.compare(task, runpy.run_path(str(tmp_path / "parity.py"))["port"](task), 2)
    assert 500 < report.first_difference.global_step < 600


@pytest.mark.slow
def test_padding_that_changes_a_result_is_left_out_and_caught(tmp_path):
    def input_fn(params):
        lengths = tf.data.Dataset.range(1, 4).repeat().map(lambda n: (tf.ones([n]), 2.0))
        return lengths.padded_batch(2, ([None], []))

    def forward(x, training):
        return tf.get_variable("w", initializer=1.0) * tf.reduce_mean(x, 1)

    task = tpu_compat.Task.from_model_fn(regression(forward), input_fn, batch_size=2)
    result = tpu_compat.port(task, tmp_path, steps=1, target="jax")
    text = (tmp_path / "train.py").read_text()
    assert result.ok and "padded=[]" in text and "would change the loss" in str(result.leftovers)
    (tmp_path / "train.py").write_text(text.replace("padded=[]", 'padded=["train"]'))
    report = tpu_compat.compare(task, tpu_compat.JaxPort(tmp_path), 1)
    assert (report.first_difference.stage, report.first_difference.name) == ("padding", "the loss")


def start(folder, model_dir, *flags):
    clean = {k: v for k, v in os.environ.items() if k != "TF_USE_LEGACY_KERAS"}
    words = [sys.executable, "-c", ALONE, "train.py", f"--model_dir={model_dir}", *flags]
    return subprocess.Popen(words, cwd=folder, env=clean, stderr=subprocess.PIPE, text=True)  # fmt: skip


def two_hosts(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = ["--cpu_replicas=2", f"--coordinator={address}", "--num_processes=2", "--max_steps=80"]
    return [start(folder, "two", *flags, f"--process_id={at}") for at in range(2)]


def ended(process, status=0):
    said = process.communicate(timeout=300)[1]
    assert process.returncode == status, said[-3000:]
    return said


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, process.communicate()[1][-3000:]
        time.sleep(0.02)


def weights_in(model_dir):
    found = {}
    with h5py.File(model_dir / "final.weights.h5") as file:
        file.visititems(lambda k, v: found.update({k: v[()]} if hasattr(v, "shape") else {}))
    return found


@pytest.mark.slow
def test_a_tpu_script_on_cores_on_hosts_and_resumed(tmp_path, monkeypatch):
    """One test, so that only one of pytest's workers makes the port."""
    folder, script = tmp_path / "port", [HERE / "cores.py", tmp_path / "unused"]
    options = ["--replicas", 4, "--steps", 2]
    said = command(
        "port", "--target", "jax", "--no-flags", "--out", folder, *options, *script
    ).stdout
    assert "on 4 replicas" in said.splitlines()[0] and "for 4 TPU cores" in said
    monkeypatch.setenv("RATE", "0.3")
    said = command("parity", "--port", folder / "parity.py", *options, *script, status=1).stdout
    assert re.search(r"forward .* DIFFERENT", said)

    unbroken, short = start(folder, "one", FOUR), start(folder, "broken", FOUR, "--max_steps=80")
    ended(short)
    after_80 = weights_in(folder / "broken")
    stopped = start(folder, "broken", FOUR)
    wait_for(folder / "broken" / "checkpoints" / "115", stopped)
    stopped.send_signal(signal.SIGTERM)
    assert "stopped on a signal" in ended(stopped, 128 + signal.SIGTERM)
    ended(start(folder, "broken", FOUR))
    ended(unbroken)
    np.testing.assert_equal(weights_in(folder / "broken"), weights_in(folder / "one"))
    scores = (folder / "broken" / "eval" / "scores.jsonl").read_text().splitlines()
    assert [json.loads(each)["global_step"] for each in scores] == [30]

    first, second = two_hosts(folder)
    wait_for(folder / "two" / "checkpoints" / "25", second)
    for each in (second, first):
        each.kill()
        each.communicate()
    assert all("two/checkpoints/" in said for said in map(ended, two_hosts(folder)))
    for name, value in weights_in(folder / "two").items():
        np.testing.assert_allclose(value, after_80[name], 1e-4, 1e-5, err_msg=name)

    wrong = shutil.copytree(folder, tmp_path / "wrong", ignore=shutil.ignore_patterns("one", "two"))
    with np.load(folder / "arrays.npz") as arrays:
        np.savez(wrong / "arrays.npz", **{k: v + (v.dtype.kind == "i") for k, v in arrays.items()})
    assert "the id 9 is out of range, for a size of 9" in ended(start(wrong, "run"), 1)
