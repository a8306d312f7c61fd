"""Kills, signals, full disks and damaged files, on the modern backend."""

import os
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import (
    ROOT,
    assert_same,
    batches,
    descend_in_numpy,
    estimator,
    regression,
    rows,
    saved_steps,
    variables,
)

from tpu_compat import files
from tpu_compat.checkpoints import state
from tpu_compat.errors import CheckpointError, InputFileError, ModelDirBusyError
from tpu_compat.modern.callbacks import model_dir

TRAINER = """
import conftest, resource, signal, sys, support, tensorflow.compat.v1 as tf
signal.signal(signal.SIGINT, signal.default_int_handler)
folder, every, *size_limit = sys.argv[1:]

class FillTheDisk(tf.train.CheckpointSaverListener):
    def after_save(self, session, step):
        if size_limit and step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

forward = lambda x, _: x[:, 0] * tf.reduce_mean(tf.get_variable("large", [300_000]))
config = dict(save_checkpoints_steps=int(every), keep_checkpoint_max=1, save_summary_steps=0, log_step_count_steps=None)
trainer = support.estimator(support.regression(forward), folder, "modern", config)
trainer.train(support.rows(), saving_listeners=[FillTheDisk()])
"""


def start(folder, every, *more):
    command = [sys.executable, "-c", TRAINER, str(folder), str(every), *more]
    return subprocess.Popen(command, cwd=ROOT / "tests", stderr=subprocess.PIPE, text=True)


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.slow
def test_sigkill_in_mid_save_and_a_second_trainer(tmp_path):
    def forward(x, training):
        return x[:, 0] * tf.reduce_mean(tf.get_variable("large", [300_000]))

    trainer = estimator(regression(forward), tmp_path, "modern", dict(keep_checkpoint_max=1))
    with start(tmp_path, 1) as process:
        try:
            wait_until(
                lambda: (
                    (tmp_path / "checkpoint").exists()
                    and not (tmp_path / "model.ckpt-0.index").exists()
                ),
                process,
            )
            with pytest.raises(ModelDirBusyError, match="already training"):
                trainer.train(rows(), steps=1)
            wait_until(
                lambda: any(name.endswith(".saving") for name in os.listdir(tmp_path)), process
            )
        finally:
            process.kill()
    reached = saved_steps(tmp_path)[-1]
    assert trainer.train(rows(), steps=2).get_variable_value("global_step") in (
        reached + 2,
        reached + 3,
    )
    assert not [name for name in os.listdir(tmp_path) if "saving" in name or "tmp" in name]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits_non_zero(tmp_path, number):
    with start(tmp_path, 10**9) as process:
        next(line for line in process.stderr if "step 1," in line)
        process.send_signal(number)
        assert "is saved" in process.stderr.read()
    assert (
        process.returncode != 0
        and saved_steps(tmp_path)[-1] > 0
        and not state.damage(state.latest(str(tmp_path)))
    )


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path):
    with start(tmp_path, 2, "full") as process:
        assert "The last good checkpoint is" in process.stderr.read()
    assert process.returncode == 1 and variables(tmp_path)["global_step"] == 2
    assert not list(tmp_path.glob("*saving"))


@pytest.mark.parametrize("step", [1, 2], ids=["same step again", "next step"])
def test_a_crash_at_each_file_operation_of_a_save(tmp_path, step):
    class Crash(BaseException):
        pass

    def save(folder, step, value):
        values = {"global_step": np.int64(step), "w": np.full(3, value)}
        model_dir.CheckpointFolder(str(folder), 1, 10000).save(
            step, lambda prefix: state.write(prefix, values)
        )

    for allowed in range(100):
        folder, left = tmp_path / str(allowed), iter(range(allowed))
        save(folder, 1, 10)

        def counted(operation, left=left):
            def run(*args, **kwargs):
                if next(left, None) is None:
                    raise Crash
                return operation(*args, **kwargs)

            return run

        gfile = model_dir.gfile
        try:
            with mock.patch.multiple(
                gfile,
                **{n: counted(getattr(gfile, n)) for n in ("rename", "copy", "remove", "rmtree")},
            ):
                save(folder, step, 20)
            break
        except Crash:
            assert variables(folder)["w"][0] in (10, 20)
            model_dir.recover(str(folder))
            assert variables(folder)["w"][0] == 20 and not list(folder.glob("*saving"))
    assert 4 < allowed < 99


def test_nan_weights_never_replace_the_last_good_checkpoint(tmp_path):
    def train_op(loss):
        step = tf.train.get_global_step()
        return tf.train.GradientDescentOptimizer(tf.where(step >= 3, np.nan, 0.1)).minimize(
            loss, step
        )

    trainer = estimator(
        regression(train_op=train_op),
        tmp_path,
        "modern",
        dict(save_checkpoints_steps=1, keep_checkpoint_max=1),
    )
    with pytest.raises(tf.train.NanLossDuringTrainingError, match="w holds NaN at step 4"):
        trainer.train(rows(), steps=9)
    assert saved_steps(tmp_path) == [3] and np.isfinite(variables(tmp_path)["w"]).all()


def test_training_that_never_advances_the_step_is_saved(tmp_path, capsys):
    model_fn = regression(
        train_op=lambda loss: tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    )
    estimator(model_fn, tmp_path, "modern").train(rows(24, repeat=False), steps=1)
    assert "did not advance the global step" in capsys.readouterr().err
    np.testing.assert_allclose(variables(tmp_path)["w"], descend_in_numpy(batches(3))[0], 1e-5)


@pytest.fixture
def trained(tmp_path):
    estimator(regression(), tmp_path / "old", "modern", dict(save_checkpoints_steps=2)).train(
        rows(), steps=4
    )
    return tmp_path / "old"


@pytest.mark.parametrize("part", ["index", "data-00000-of-00001"])
def test_a_truncated_checkpoint_is_named_with_the_newest_good_one(trained, part):
    os.truncate(trained / f"model.ckpt-4.{part}", 9)
    trainer = estimator(regression(), trained, "modern")
    for call in (trainer.train, trainer.evaluate):
        with pytest.raises(
            CheckpointError,
            match=r"model.ckpt-4 is truncated.*newest good one is \S+model.ckpt-2\.",
        ):
            call(rows(), steps=1)


def test_a_moved_model_dir_with_crlf_spaces_and_accents(trained, tmp_path, backend):
    moved = shutil.copytree(trained, tmp_path / "mödel dir é")
    lines = [
        f'{key}: "{trained}/model.ckpt-4"'
        for key in ("model_checkpoint_path", "all_model_checkpoint_paths")
    ]
    (moved / "checkpoint").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    trainer = estimator(regression(), moved, backend, dict(keep_checkpoint_max=1)).train(
        rows(), steps=1
    )
    assert (
        saved_steps(moved) == [5]
        and saved_steps(trained) == [0, 2, 4]
        and state.exists(f"{trained}/model.ckpt-4")
    )
    for form in ("", "/model.ckpt-4", "/model.ckpt-4.index", "/model.ckpt-4.data-00000-of-00001"):
        assert trainer.evaluate(rows(), 1, checkpoint_path=f"{trained}{form}")["global_step"] == 4
    (moved / "checkpoint").write_text("model_checkpoint_path: model")
    with pytest.raises(CheckpointError, match="Cannot read"):
        trainer.train(rows(), steps=1)


def test_a_model_dir_that_only_gfile_can_reach(trained):
    trainer = estimator(
        regression(),
        "ram://bucket/run",
        "modern",
        dict(save_checkpoints_steps=1, keep_checkpoint_max=2),
    )
    assert trainer.train(rows(), steps=4).evaluate(rows(), 1)["global_step"] == 4
    assert_same(variables("ram://bucket/run"), variables(trained))
    trainer.train(rows(), steps=1)
    assert [prefix[-1] for prefix in state.prefixes_in("ram://bucket/run")] == ["4", "5"]


def test_json_files(tmp_path):
    path = tmp_path / "params.json"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text('{\r\n"name": "é"}\r\n', encoding)
        assert files.read_json_object(path) == {"name": "é"}
    for text, why in (
        ("{'a': 1}", "not valid JSON"),
        ("[]", "JSON object"),
        ('{"a": 1, "a": 2}', "two different"),
    ):
        path.write_text(text)
        with pytest.raises(InputFileError, match=why):
            files.read_json_object(path)
    os.truncate(path, 1 << 30)
    with pytest.raises(InputFileError, match="16 MiB"):
        files.read_json_object(path)
