import json
import runpy
import shutil

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import (
    ROOT,
    Spec,
    assert_same,
    batches,
    descend_in_numpy,
    python,
    regression,
    rows,
    variables,
)

from tpu_compat import TrainRunner, UnsupportedError


def train(runner, model_fn=None, input_fn=None, params=None):
    runner.initialize(input_fn or rows(), model_fn or regression(), params or {"batch_size": 8})
    runner.train()
    return variables(runner.model_dir)


def test_steps_are_rounded_up_and_added(backend, tmp_path, capsys):
    (tmp_path / "params.json").write_text(json.dumps({"batch_size": 8}) + "\r\n", "utf-8-sig")
    for _ in range(2):
        runner = TrainRunner(2, 3, backend=backend, model_dir=tmp_path)
        found = train(runner, params=tmp_path / "params.json")
        runner.shutdown()
    assert found["global_step"] == 8
    np.testing.assert_allclose(found["w"], descend_in_numpy(batches(4) * 2)[0], 1e-5)
    assert "examples/sec" in capsys.readouterr().err


def test_a_train_op_that_does_nothing_still_reads_the_input(backend):
    def counting(params):
        return tf.data.Dataset.range(3)

    def model_fn(features, mode):
        return Spec(mode, loss=tf.constant(0.0), train_op=tf.no_op())

    assert train(TrainRunner(2, 2, backend=backend), model_fn, counting)["global_step"] == 2
    assert train(TrainRunner(2, 10, backend=backend), model_fn, counting)["global_step"] == 3


@pytest.mark.slow
def test_language_model_example_is_the_same_everywhere(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "language_model.py"))
    parts = example["model_fn"], example["input_fn"], example["PARAMS"]
    start = train(TrainRunner(2, 2, "legacy", tmp_path / "start"), *parts)
    found = []
    for name, options in enumerate(
        [dict(backend="legacy"), dict(backend="modern"), dict(backend="legacy", replicas=2)]
    ):
        shutil.copytree(tmp_path / "start", tmp_path / str(name))
        ended = train(TrainRunner(2, 2, model_dir=tmp_path / str(name), **options), *parts)
        found.append({key: ended[key] for key in ("wte", "h0/c_fc/kernel", "global_step")})
    assert np.abs(found[0]["wte"] - start["wte"]).max() > 1e-3
    for other in found[1:]:
        assert_same(other, found[0], 1e-3, 1e-4)


@pytest.mark.slow
def test_runners_on_one_server_are_isolated_or_share():
    server = tf.distribute.Server({"worker": ["127.0.0.1:0"]})

    def steps_after(**options):
        return train(TrainRunner(2, 2, "legacy", master=server.target, **options))["global_step"]

    assert [steps_after(isolate_session_state=False) for _ in range(2)] == [2, 4]
    assert [steps_after() for _ in range(2)] == [2, 2]
    program = f"""
import conftest, support, tpu_compat
from tpu_compat.modern.replay.runtime import GraphRuntime
distribute = GraphRuntime.distribute
GraphRuntime.distribute = lambda self, step: (distribute(self, step), print([v.device for v in self.variables.values()]))
runner = tpu_compat.TrainRunner(2, 4, "modern", master={server.target!r})
runner.initialize(support.rows(), support.regression(), {{"batch_size": 8}})
runner.train()
print(support.variables(runner.model_dir)["w"].tolist())
"""
    devices, weights = python("-c", program, cwd=ROOT / "tests").stdout.splitlines()
    assert devices.count("/job:worker") == 2
    np.testing.assert_allclose(json.loads(weights), descend_in_numpy(batches(4))[0], 1e-5)


def test_mistakes():
    with pytest.raises(RuntimeError, match="initialize"):
        TrainRunner(1, 1).train()
    with pytest.raises(ValueError, match="batch_size"):
        train(TrainRunner(1, 1), params={"lr": 1})
    with pytest.raises(UnsupportedError, match="isolate_session_state"):
        TrainRunner(1, 1, "modern", isolate_session_state=False)
