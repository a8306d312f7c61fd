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
    command,
    descend_in_numpy,
    estimator,
    regression,
    rows,
    saved_steps,
    variables,
    write,
)

from tpu_compat import files
from tpu_compat.checkpoints import state
from tpu_compat.errors import CheckpointError, InputFileError, ModelDirBusyError
from tpu_compat.modern.callbacks import model_dir

TRAINER = f"""
import resource, signal, sys
sys.path.append({str(ROOT / "tests")!r})
import conftest, support, tensorflow.compat.v1 as tf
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


def start(folder, every):
    words = [sys.executable, "-c", TRAINER, str(folder), str(every)]
    return subprocess.Popen(words, cwd=ROOT / "tests", stderr=subprocess.PIPE, text=True)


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


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 1)])
def test_a_signal_saves_and_exits_non_zero(tmp_path, number, status):
    once_it_trains = f"""
import logging, os, threading
def signal_soon(record):
    if "step 1," in record.getMessage():
        threading.Timer(0.01, os.kill, [os.getpid(), {int(number)}]).start()
    return True
logging.getLogger("tpu_compat").addFilter(signal_soon)
"""
    script, folder = write(tmp_path / "train.py", once_it_trains + TRAINER), tmp_path / "run"
    assert "is saved" in command("run", script, folder, 10**9, status=status).stderr
    assert saved_steps(folder)[-1] > 0 and not state.damage(state.latest(str(folder)))


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path):
    script, folder = write(tmp_path / "train.py", TRAINER), tmp_path / "run"
    assert (
        "The last good checkpoint is" in command("run", script, folder, 2, "full", status=1).stderr
    )
    assert variables(folder)["global_step"] == 2 and not list(folder.glob("*saving"))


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
            # The first operation makes the save complete. Before it, the earlier one stands.
            kept = step if allowed else 1
            assert variables(folder)["w"][0] == (20 if allowed else 10)
            left = {
                "checkpoint",
                f"model.ckpt-{kept}.index",
                f"model.ckpt-{kept}.data-00000-of-00001",
            }
            assert set(os.listdir(folder)) == left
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


def test_nothing_of_the_users_is_deleted_or_overwritten(tmp_path):
    theirs = [
        "model.ckpt-2_temperature.json",
        "model.ckpt-2_temp_best/w.npy",
        "model.ckpt-0.notes",
        "model.ckpt-7.saving/notes.txt",
        "checkpoint.tmp",
        "graph.pbtxt.tmp",
        "x.tempstate1",
        "a.saving/complete",
    ]
    for name in theirs:
        write(tmp_path / name, name)
    config = dict(save_checkpoints_steps=1, keep_checkpoint_max=1)
    estimator(regression(), tmp_path, "modern", config).train(rows(), steps=3)
    assert [(tmp_path / name).read_text() for name in theirs] == theirs
    assert on_disk(tmp_path) == ["model.ckpt-3"]


def on_disk(folder):
    return [os.path.basename(prefix) for prefix in state.prefixes_in(str(folder))]


@pytest.mark.parametrize(
    ("limits", "saver", "count"),
    [
        ([0, 5], None, 10),
        ([None, 2], None, 10),
        ([20, 2], None, 9),
        ([2, 2], None, 2),
        ([2, 2], dict(max_to_keep=50, defer_build=True), 10),
        ([2, 2], dict(max_to_keep=1, keep_checkpoint_every_n_hours=1e-9), 10),
    ],
)
def test_every_checkpoint_that_googles_saver_keeps_is_kept(tmp_path, limits, saver, count):
    spec = {"scaffold": lambda: tf.train.Scaffold(saver=tf.train.Saver(**saver))} if saver else {}
    for backend in ("legacy", "modern"):
        for limit, steps in zip(limits, (8, 1)):
            config = dict(save_checkpoints_steps=1, keep_checkpoint_max=limit)
            estimator(regression(**spec), tmp_path / backend, backend, config).train(
                rows(), steps=steps
            )
    assert set(on_disk(tmp_path / "legacy")) <= set(on_disk(tmp_path / "modern"))
    assert len(on_disk(tmp_path / "modern")) == count


def test_a_checkpoint_that_was_listed_by_hand_or_by_a_hook_is_kept(trained):
    values = variables(trained)
    for name in ("pretrained.ckpt", "model.ckpt-900"):
        state.write(str(trained / name), values)
    state.write_state(str(trained), [str(trained / "pretrained.ckpt")])

    class KeepTheBest(tf.train.CheckpointSaverListener):
        def after_save(self, session, step):
            state.write_state(str(trained), [str(trained / "model.ckpt-900")])

    config = dict(save_checkpoints_steps=1, keep_checkpoint_max=1)
    estimator(regression(), trained, "modern", config).train(
        rows(), steps=3, saving_listeners=[KeepTheBest()]
    )
    assert {"pretrained.ckpt", "model.ckpt-900", "model.ckpt-7"} <= set(on_disk(trained))


def test_the_interrupted_save_of_an_earlier_release_is_finished(trained):
    state.write(str(trained / "model.ckpt-9.saving" / "model.ckpt-9"), variables(trained))
    write(trained / "model.ckpt-9.saving" / "complete", "")
    model_dir.recover(str(trained))
    assert saved_steps(trained) == [0, 2, 4, 9] and not list(trained.glob("*saving"))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["modern", pytest.param("legacy", marks=pytest.mark.thorough)])
def test_a_variable_of_more_than_2_gb(tmp_path, backend):
    script = write(
        tmp_path / "train.py",
        """
        import tensorflow as tf
        class Look(tf.train.SessionRunHook):
            def begin(self):
                self.rows = tf.gather(tf.trainable_variables()[0], [1, 34_999_999])[:, 0]
            def end(self, session):
                print(*session.run(self.rows))
        def model_fn(features, mode):
            w = tf.get_variable("w", [35_000_000, 16], initializer=tf.zeros_initializer())
            loss = tf.reduce_sum(tf.square(tf.gather(w, features) - 1))
            step = tf.train.GradientDescentOptimizer(0.25).minimize(loss, tf.train.get_global_step())
            return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)
        config = tf.estimator.RunConfig(save_checkpoints_steps=None, save_checkpoints_secs=None)
        tf.estimator.Estimator(model_fn, config=config).train(
            lambda: tf.data.Dataset.from_tensors([1]).repeat(), [Look()], steps=2)
        """,
    )
    assert command("run", "--backend", backend, script).stdout.split() == ["0.75", "0.0"]
