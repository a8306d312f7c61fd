"""What a bucket does and a disk does not: cut-off reads, transient errors, costly operations."""

import collections
import contextlib
import os
import time
import uuid
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import assert_same, command, estimator, regression, rows, variables, write

import tpu_compat
from tpu_compat import storage
from tpu_compat.checkpoints import state
from tpu_compat.errors import CheckpointError, InterruptedRunError, UnsupportedError
from tpu_compat.modern.callbacks import model_dir

gfile = model_dir.gfile
OPERATIONS = "copy exists isdir listdir makedirs remove rename rmtree stat GFile".split()
CUT_OFF = 'model_checkpoint_path: "model.ckpt-1000"\nall_model_checkpoint_paths: "model.ckpt-10'


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(storage, "PAUSES", (0.0,) * len(storage.PAUSES))


@contextlib.contextmanager
def watched(see):
    """`see` is given the name of each file operation, before it runs."""

    def seen(name, operation):
        return lambda *args, **kwargs: see(name) or operation(*args, **kwargs)

    with mock.patch.multiple(gfile, **{n: seen(n, getattr(gfile, n)) for n in OPERATIONS}):
        yield


def save(folder, step):
    folder.save(step, lambda prefix: state.write(prefix, {"global_step": np.int64(step)}))


def test_a_poller_waits_out_a_cut_off_checkpoint_file(tmp_path, backend, capsys):
    write(tmp_path / "checkpoint", CUT_OFF)
    assert list(tf.train.checkpoints_iterator(str(tmp_path), timeout=0)) == []
    model = estimator(regression(), tmp_path, backend)
    assert model.latest_checkpoint() is None and "Cannot read" in capsys.readouterr().err
    # These would otherwise start afresh, or answer from initial values.
    for call in (model.train, model.evaluate, lambda source, steps: next(model.predict(source))):
        with pytest.raises(CheckpointError, match="Cannot read"):
            call(rows(), steps=1)


def test_in_a_bucket_a_cut_off_file_is_read_again():
    folder = f"ram://{uuid.uuid4().hex}"
    save(model_dir.CheckpointFolder(folder, 5, 10000), 3)
    texts = iter([CUT_OFF, 'model_checkpoint_path: "model.ckpt-3"'])
    file = mock.MagicMock(**{"__enter__.return_value.size.return_value": 80})
    file.__enter__.return_value.read = lambda: next(texts).encode()
    with mock.patch.object(gfile, "GFile", return_value=file):
        assert state.latest(folder) == f"{folder}/model.ckpt-3"


def test_file_operations_do_not_grow_with_the_number_of_checkpoints(tmp_path):
    counts = {}
    for kept in (2, 40):
        folder = model_dir.CheckpointFolder(str(tmp_path / str(kept)), kept, 10000)
        for step in range(kept):
            save(folder, step)
        counts[kept] = collections.Counter()
        with watched(lambda name, kept=kept: counts[kept].update([name])):
            save(model_dir.CheckpointFolder(folder.folder, kept, 10000), 100)
            assert tf.train.latest_checkpoint(folder.folder) == folder.prefix(100)
    assert counts[2] == counts[40] and 10 < counts[2].total() < 50


@pytest.mark.parametrize("step", [1, 2], ids=["same step again", "next step"])
def test_a_transient_error_at_each_file_operation_of_a_save(tmp_path, step):
    for failing in range(100):
        folder = model_dir.CheckpointFolder(str(tmp_path / str(failing)), 1, 10000)
        save(folder, 1)
        seen = []

        def see(name, seen=seen, failing=failing):
            seen.append(name)
            if len(seen) == failing + 1:
                raise tf.errors.UnavailableError(None, None, "503")

        with watched(see):
            save(folder, step)
        assert state.listed(folder.folder) == [folder.prefix(step)]
        assert len(os.listdir(folder.folder)) == 3 and not state.damage(folder.prefix(step))
        if len(seen) <= failing:
            break
    assert 10 < failing < 99


@pytest.mark.parametrize(
    ("error", "kind", "said"),
    [
        (tf.errors.PermissionDeniedError, CheckpointError, "403.*get the right to write"),
        (tf.errors.UnavailableError, InterruptedRunError, "cannot go on: 403"),
    ],
)
def test_a_lasting_error_is_named_for_what_it_is(tmp_path, error, kind, said):
    with mock.patch.object(gfile, "rename", side_effect=error(None, None, "403")):
        with pytest.raises(kind, match=said), mock.patch("time.sleep"):
            estimator(regression(), tmp_path, "modern").train(rows(), steps=1)


def test_without_a_lock_another_trainers_save_is_left_alone(tmp_path):
    staged = write(tmp_path / "model.ckpt-5.saving" / "model.ckpt-5.index", "")
    model_dir.recover(str(tmp_path), alone=False)
    assert staged.exists()
    os.utime(staged, (time.time() - 4000,) * 2)
    model_dir.recover(str(tmp_path), alone=False)
    assert not os.listdir(tmp_path)


def test_a_save_that_went_to_another_machines_disk(tmp_path):
    with pytest.raises(CheckpointError, match="left no file that this machine can see"):
        model_dir.CheckpointFolder(str(tmp_path), 5, 10000).save(1, lambda prefix: None)
    assert not os.listdir(tmp_path)


def test_events_reach_a_bucket_by_the_end_of_the_call(tmp_path):
    bucket = f"ram://{uuid.uuid4().hex}"
    for folder in (bucket, tmp_path):
        model = estimator(regression(), folder, "modern", dict(save_summary_steps=1))
        model.train(rows(), steps=2).train(rows(), steps=1)
    [path] = gfile.glob(f"{bucket}/events.*")
    values = (value for event in tf.train.summary_iterator(path) for value in event.summary.value)
    assert [value.tag for value in values].count("loss") == 3
    assert_same(variables(bucket), variables(tmp_path))


@pytest.mark.parametrize("scheme", ["s3", "hdfs"])
def test_file_systems_that_moved_name_tensorflow_io(tmp_path, backend, scheme):
    path = f"{scheme}://bucket/run"
    with pytest.raises(UnsupportedError, match="tensorflow-io"):
        estimator(regression(), path, backend).train(rows(), steps=1)
    with pytest.raises(UnsupportedError, match="tensorflow-io"):
        tpu_compat.load_model(f"{path}.keras")

    def input_fn(params):
        lines = tf.data.TextLineDataset(path).map(tf.strings.to_number)
        return lines.map(lambda number: (tf.fill([3], number), number)).batch(2)

    with pytest.raises(tf.errors.UnimplementedError, match="tensorflow-io"):
        estimator(regression(), tmp_path, backend).train(input_fn, steps=1)


def test_check_warns_of_a_file_system_that_moved(tmp_path):
    script = write(tmp_path / "a.py", 'import tensorflow as tf\ntf.gfile.Glob("s3://b/*")\n')
    assert (
        "a.py:2: warning" in (said := command("check", script).stdout) and "tensorflow-io" in said
    )


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "mapping.json"
    storage.write_text(path, "old")
    with pytest.raises(KeyboardInterrupt), storage.replacing(path) as draft:
        Path(draft).write_text("half")
        raise KeyboardInterrupt
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "old")]
