"""examples/projection_classifier, and the code in docs/porting.md."""

import json
import re
import runpy
import sys
import threading
from unittest import mock

import numpy as np
import pytest
from absl import flags
from support import ROOT, run_script, variables

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "projection_classifier"
NAMES = ["values/kernel", "values/bias", "scores/kernel", "logits/kernel", "logits/bias"]


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    config = json.loads((EXAMPLE / "runner_config.json").read_text())
    config.update(
        train_steps=12, save_checkpoints_steps=4, learning_rate_decay_steps=5, eval_steps=2
    )
    (tmp_path / "config.json").write_text(json.dumps(config))

    def run(script, folder, *more, **defaults):
        words = [
            f"--config_path={tmp_path / 'config.json'}",
            f"--output_dir={tmp_path / folder}",
            *more,
        ]
        flags.FLAGS.unparse_flags()
        with mock.patch("absl.app.run", lambda main: main(flags.FLAGS(sys.argv))):
            return run_script(EXAMPLE / f"{script}.py", *words, **defaults)[1]

    # absl's flags are global, and other tests' packages define some of the same names.
    with mock.patch.dict(flags.FLAGS._flags(), clear=True):
        yield run
    for name in ("runner", "keras_runner", "stage1_tpu_estimator"):
        sys.modules.pop(name, None)


def weights(folder):
    """The model's weights from either kind of checkpoint, told apart by their shapes and order."""
    found = variables(folder)
    if NAMES[0] in found:
        return sorted((found[name] for name in NAMES), key=np.sum)
    return sorted(
        (v for k, v in found.items() if k.startswith("model/") and np.ndim(v)), key=np.sum
    )


def assert_equal_weights(first, second):
    assert len(weights(first)) == len(weights(second)) == len(NAMES)
    for ours, theirs in zip(weights(first), weights(second)):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_the_four_stages_end_at_the_same_weights_and_a_run_continues_natively(stage, tmp_path):
    stage("stage1_tpu_estimator", "1", backend="legacy")
    stage("stage2_flag", "2", "--backend=modern")
    start = f"--tf1_checkpoint={tmp_path / '1' / 'model.ckpt-0'}"
    stage("stage3_converted", "3", start)
    stage("stage4_native", "4", start)
    for other in "234":
        assert_equal_weights(tmp_path / "1", tmp_path / other)
    assert re.fullmatch(
        r"step 12: accuracy \S+\n", stage("stage4_native", "4", "--runner_mode=eval")
    )

    stage("stage4_native", "continued", f"--tf1_checkpoint={tmp_path / '1' / 'model.ckpt-8'}")
    (tmp_path / "1" / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-8"')
    stage("stage1_tpu_estimator", "1", backend="legacy")
    assert_equal_weights(tmp_path / "1", tmp_path / "continued")


def test_eval_follows_new_checkpoints(stage, tmp_path):
    stage("stage1_tpu_estimator", "run")
    state = tmp_path / "run" / "checkpoint"
    state.write_text('model_checkpoint_path: "model.ckpt-4"')

    def publish_after_first_evaluation():
        while not list((tmp_path / "run").glob("eval/events*")) and not done.wait(0.05):
            pass
        (tmp_path / "next").write_text('model_checkpoint_path: "model.ckpt-12"')
        (tmp_path / "next").replace(state)

    done = threading.Event()
    threading.Thread(target=publish_after_first_evaluation).start()
    try:
        printed = stage("stage1_tpu_estimator", "run", "--runner_mode=eval", "--eval_timeout=60")
    finally:
        done.set()
    assert re.findall(r"step (\d+)", printed) == ["4", "12"]


def test_the_guides_code_runs(stage, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "porting.md").read_text(), re.S)
    (tmp_path / "guide.py").write_text("\n".join(blocks))
    (tmp_path / "runner_config.json").write_bytes((tmp_path / "config.json").read_bytes())
    monkeypatch.chdir(tmp_path)
    scope = runpy.run_path("guide.py")
    assert scope["report"].ok and scope["scores"]["global_step"] == 20
