"""Ports of the workloads: against TF 1.15, on replicas, under TPUStrategy and on JAX."""

import collections
import dataclasses
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from generated.worker import train_port
from support import ROOT, WORKLOADS, assert_same, command, python, start_from_recording, variables
from test_bert_scripts import cola
from test_workloads import ATOL, RTOL, differing, recorded

import tpu_compat
from tpu_compat import scopes
from tpu_compat.graph import walk
from tpu_compat.porting.port_state import load_task
from tpu_compat.task import custom_loop
from tpu_compat.tpu_check import tracing

pytestmark = pytest.mark.slow

JAX = ROOT / ".venv-jax" / "bin" / "python"
# The workloads were recorded without a TPU. These edits are what their authors would do for one.
FOR_A_TPU = {
    "bert": ("RATE, args.steps, 2, False)\n    return", "RATE, args.steps, 2, True)\n    return"),
    "resnet": (
        "tf.train.MomentumOptimizer(rate, 0.9)",
        "tf.tpu.CrossShardOptimizer(tf.train.MomentumOptimizer(rate, 0.9))",
    ),
}
ON_JAX = """
import sys
import keras, numpy as np
import model

assert keras.backend.backend() == "jax"
built = model.build_model()
built.load_weights("run/final.weights.h5")
batch = list(np.load("batch.npz").values())
outputs = built(keras.tree.pack_sequence_as(model.FEATURES, batch))
np.savez("predictions.npz", **{name: outputs[name] for name in model.PREDICTIONS})
"""


def ported(script, workload, folder, *options):
    start = WORKLOADS / workload / "tf1" / "model.ckpt-0"
    own = ["--out", folder / "port", "--no-flags", "--steps", 2, "--checkpoint", start, *options]
    command("port", *own, script, "--model_dir", folder / "unused")
    return folder / "port"


@pytest.mark.parametrize("workload", ["projection", "tagger", "gan"])
def test_a_port_takes_the_steps_of_tf_1_15(workload, tmp_path):
    folder = ported(WORKLOADS / workload / "train.py", workload, tmp_path)
    found, expected = train_port(folder, str(tmp_path / "run"), 8), recorded(workload, 8)
    expected = {name: value for name, value in expected.items() if "_power" not in name}
    assert not differing(recorded(workload, 0), found, expected)


@dataclasses.dataclass
class OnReplicas:
    """A workload that was trained on four replicas: on the stand-in, and by its port's train.py."""

    name: str
    port: Path
    original: Path
    result: dict


@pytest.fixture(scope="module", params=["bert", pytest.param("resnet", marks=pytest.mark.thorough)])
def trained(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    text = (WORKLOADS / name / "train.py").read_text()
    assert FOR_A_TPU[name][0] in text
    script = folder / "train.py"
    script.write_text(text.replace(*FOR_A_TPU[name]).replace("use_tpu=False", "use_tpu=True"))
    start_from_recording(name, folder / "original")
    words = ["--backend", "legacy", "--replicas", 4, script, "--model_dir", folder / "original"]
    result = json.loads(command("run", *words).stdout.splitlines()[-1])
    port = ported(script, name, folder, "--replicas", 1)
    python("train.py", "--model_dir=run", "--cpu_replicas=4", "--eval_steps=0", cwd=port)
    return OnReplicas(name, port, folder / "original", result)


def test_on_replicas_under_a_tpu_strategy_and_on_jax(trained):
    """One test, so that only one of pytest's workers makes each port."""
    raw = re.findall(r"raw_ops\.(\w+)", "".join(e.read_text() for e in trained.port.glob("*.py")))
    assert {*raw} <= {"FusedBatchNormV3"}  # TensorFlow 2 has no other name for that kernel
    with scopes.eager(), scopes.tf2_behavior():
        takes_the_steps_of_the_stand_in(trained)
        traces_under_a_tpu_strategy(trained.port)
        predicts_the_same_on_jax(trained.port)


def first_features(model, inputs):
    features = next(iter(inputs.train_input()))
    features = features[0] if isinstance(features, tuple) else features
    return {k: features[k] for k in model.FEATURES} if isinstance(features, dict) else features


def takes_the_steps_of_the_stand_in(trained):
    built = custom_loop.build(load_task(trained.port, 8), seed=0)
    saved = tf.train.latest_checkpoint(trained.port / "run")
    built.trainer.checkpoint().restore(saved).assert_existing_objects_matched()
    found = {name: variable.numpy() for name, variable in built.variables.items()}
    expected = variables(trained.original / "model.ckpt-8")
    assert not differing(recorded(trained.name, 0), found, expected)
    assert differing(recorded(trained.name, 0), found, recorded(trained.name, 8))  # on one replica

    lines = (trained.port / "run" / "predictions.jsonl").read_text().splitlines()
    rows = [value for line in lines for value in json.loads(line).values()]
    np.testing.assert_allclose(rows, trained.result["predictions"], RTOL, ATOL)


def traces_under_a_tpu_strategy(port):
    [train], strategy = tpu_compat.import_port(port, ["train"]), tracing.made_up_strategy(8)
    with strategy.scope():
        trainer = train.Trainer(train.build_model())
    on_host = tf.distribute.InputOptions(experimental_fetch_to_device=False)
    batches = iter(strategy.experimental_distribute_dataset(train.inputs.train_input(), on_host))
    graph = (
        train.training_loop(strategy, trainer).get_concrete_function(batches, tf.constant(2)).graph
    )
    nodes = [node for op in graph.get_operations() for node in walk.nodes_of(op)]
    on_cores = collections.Counter(node.op for node in nodes if "_tpu_replicate" in node.attr)
    [metadata] = [node for node in nodes if node.op == "TPUReplicateMetadata"]
    assert metadata.attr["num_replicas"].i == 8
    assert on_cores["CrossReplicaSum"] >= len(trainer.model.trainable_weights)


def predicts_the_same_on_jax(port):
    assert JAX.exists(), "`make test-slow` sets it up"
    model, inputs = tpu_compat.import_port(port, ["model", "inputs"])
    built, features = model.build_model(), first_features(model, inputs)
    built.load_weights(port / "run" / "final.weights.h5")
    np.savez(port / "batch.npz", *tf.nest.flatten(features))
    environment = {**os.environ, "KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
    subprocess.run([JAX, "-c", ON_JAX], cwd=port, env=environment, check=True)
    expected = built(features)
    found = dict(np.load(port / "predictions.npz"))
    assert_same(found, {name: expected[name].numpy() for name in model.PREDICTIONS})


@pytest.mark.thorough
def test_run_classifier_is_short_and_its_depth_is_an_argument(tmp_path):
    python(WORKLOADS / "bert" / "make_task.py", tmp_path)
    config = json.loads((tmp_path / "bert_config.json").read_text())
    config.update(hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
    (tmp_path / "bert_config.json").write_text(json.dumps(config))
    command(
        "port",
        "--out",
        tmp_path / "port",
        "--no-flags",
        "--steps",
        1,
        *cola(tmp_path, tmp_path / "out"),
    )
    assert (tmp_path / "port" / "model.py").read_text().count("\n") < 320
    [model] = tpu_compat.import_port(tmp_path / "port", ["model"])
    with scopes.eager(), scopes.tf2_behavior():
        assert len(model.Model(num_hidden_layers=12).bert.encoder.blocks) == 12
