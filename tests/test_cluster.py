"""Two real processes on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from support import (
    ROOT,
    batches,
    descend_in_numpy,
    estimator,
    events,
    regression,
    rows,
    saved_steps,
    variables,
    write,
)

import tpu_compat

SCRIPT = """
import sys
import tensorflow.compat.v1 as tf
import support

def input_fn(input_context=None):
    rows = support.rows(batch=4)({})
    return rows.shard(2, input_context.input_pipeline_id) if input_context else rows

folder, steps = sys.argv[1], int(sys.argv[2])
trainer = support.estimator(support.regression(), folder, None, dict(save_checkpoints_steps=5))
tf.estimator.train_and_evaluate(
    trainer, tf.estimator.TrainSpec(input_fn, steps), tf.estimator.EvalSpec(input_fn, 1, start_delay_secs=0, throttle_secs=1))
"""


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def tasks(script, folder, steps, roles=("chief", "worker")):
    cluster = {"chief": [free_address()], "worker": [free_address()]}
    with contextlib.ExitStack() as stack:
        started = []
        for role in roles:
            config = json.dumps({"cluster": cluster, "task": {"type": role, "index": 0}})
            process = subprocess.Popen(
                [sys.executable, "-m", "tpu_compat", "run", script, folder, str(steps)],
                env={**os.environ, "TF_CONFIG": config, "PYTHONPATH": str(ROOT / "tests")},
                stderr=subprocess.PIPE,
                text=True,
            )
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield started


@pytest.mark.slow
def test_a_killed_worker_a_restart_and_an_evaluator(tmp_path):
    script, folder = write(tmp_path / "train.py", SCRIPT), tmp_path / "run"
    with tasks(script, folder, 10**9) as (chief, worker):
        assert any("step 1/" in line for line in worker.stderr)
        worker.kill()
        assert "Run again to resume" in chief.communicate(timeout=120)[1] and chief.returncode
    reached, start = saved_steps(folder)[-1], variables(folder)["w"]
    with tasks(script, folder, reached + 4, ("chief", "worker", "evaluator")) as started:
        for process in started:
            assert (process.communicate(timeout=240)[1], process.returncode)[1] == 0
    np.testing.assert_allclose(variables(folder)["w"], descend_in_numpy(batches(4), start)[0], 1e-5)
    assert events(folder / "eval")["loss"][-1][0] == reached + 4
    assert (
        len(list(folder.glob("events.*"))) == 2
    )  # the chief's two runs; the worker writes nothing


def test_a_parameter_server_is_refused_by_name(tmp_path, monkeypatch):
    cluster = {role: [free_address()] for role in ("chief", "worker", "ps")}
    monkeypatch.setenv(
        "TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "chief", "index": 0}})
    )
    with pytest.raises(tpu_compat.UnsupportedError, match="'ps' tasks"):
        estimator(regression(), tmp_path, "modern").train(rows(), steps=1)
