"""A command that only reads leaves each file that existed as it was."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import nbformat
import pytest
import tensorflow.compat.v1 as tf
from support import QUICKSTART, ROOT, command, run_script, tf1_python, write

from tpu_compat import masking
from tpu_compat.checkpoints import state
from tpu_compat.cli.main import main
from tpu_compat.errors import InputFileError, ProtectedFileError
from tpu_compat.keeping import guard, watching
from tpu_compat.porting import folders

DESTROYER = ROOT / "tests" / "programs" / "destroyer.py"
STORED_PORT = ROOT / "tests" / "stored" / "port-0c89808"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def damaged(folder, before):
    now = contents(folder)
    return {name for name, content in before.items() if now.get(name) != content}


@pytest.fixture
def ways(load):
    return load(DESTROYER.read_text()).WAYS


@pytest.fixture
def owned(tmp_path, ways):
    for name in ways:
        write(tmp_path / "owned" / name, f"the owner's {name}")
    return tmp_path / "owned"


def test_what_the_script_deleted_and_made_again_alike_is_not_removed_as_its_own(tmp_path):
    data, spare, empty = tmp_path / "data.txt", tmp_path / "spare.txt", tmp_path / "empty"
    write(data, "rows")
    shutil.copy2(data, spare)
    empty.mkdir()
    with watching.protected():
        data.unlink()
        shutil.copy2(spare, data)
        empty.rmdir()
        empty.mkdir()
        write(tmp_path / "result.txt", "of a short run")
        guard.script_has_stopped(tmp_path / "model")
        guard.leave_no_trace(str(tmp_path / "scratch"))
    assert sorted(os.listdir(tmp_path)) == ["data.txt", "empty", "spare.txt"]


def test_the_script_sees_each_change_and_each_is_undone(owned, ways, monkeypatch):
    monkeypatch.chdir(owned)
    before = contents(owned)
    with watching.protected():
        for name, damage in ways.items():
            damage(name)
            assert damaged(owned, before) == {name}
            guard.put_back()
            assert not damaged(owned, before)
        os.remove("open")
    assert not damaged(owned, before)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["parity", "--steps=1"],
        ["convert", "--out=m.keras"],
        ["port", "--steps=1", "--out=port"],
        pytest.param(
            ["parity", "--steps=1", "--tf1", "--record=reference"],
            marks=pytest.mark.skipif(not tf1_python(), reason="needs a real TF 1.15"),
        ),
    ],
    ids=" ".join,
)
def test_each_command_leaves_every_byte_in_place(owned, words, monkeypatch):
    monkeypatch.chdir(owned.parent)
    before = contents(owned)
    command(
        *(w.replace("--tf1", f"--legacy-python={tf1_python()}") for w in words), DESTROYER, owned
    )
    assert not damaged(owned, before)
    # What a rehearsal makes comes of calls that were cut short, so `port` removes it.
    assert (owned / "rename-moved").exists() == (words[0] != "port")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parity", "convert --out=m.keras", "port --out=port"])
def test_files_come_back_after_a_kill(owned, name, monkeypatch):
    monkeypatch.chdir(owned.parent)
    before = contents(owned)
    words = [sys.executable, "-m", "tpu_compat", *name.split(), DESTROYER, owned, "hang"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, start_new_session=True) as process:
        while not (owned / "hangs").exists():
            assert process.poll() is None
            time.sleep(0.05)
        assert damaged(owned, before) == {*before}
        os.killpg(process.pid, signal.SIGKILL)
        process.stderr.read()  # ends with the process that restores, which has it too
    assert not damaged(owned, before)


def test_check_runs_nothing_of_a_script(owned, monkeypatch):
    monkeypatch.chdir(owned)
    before = contents(owned)
    main(["check", str(DESTROYER)])
    assert contents(owned) == before


def test_a_notebooks_shell_commands_are_undone(tmp_path, monkeypatch):
    for name in ("line", "cell", "magic"):
        write(tmp_path / "owned" / name, name)
    cells = ["!rm line", "%%bash\necho new > cell", "%rm magic", "!test -e line || touch seen"]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    nbformat.write(notebook, tmp_path / "owned" / "n.ipynb")
    monkeypatch.chdir(tmp_path / "owned")
    before = contents(tmp_path / "owned")
    command("parity", "n.ipynb", status=2)
    assert contents(tmp_path / "owned") == {**before, "seen": b""}


def test_a_cleared_model_dir_is_converted_with_its_weights(tmp_path):
    run_script(QUICKSTART, "--model_dir", tmp_path / "run", "--steps", 3)
    before = contents(tmp_path / "run")
    clears = f"\nimport shutil; shutil.rmtree({str(tmp_path / 'run')!r})\nimport "
    script = write(tmp_path / "train.py", QUICKSTART.read_text().replace("\nimport ", clears, 1))
    words = ["convert", "--out", tmp_path / "m.keras", script, "--model_dir", tmp_path / "run"]
    assert "model.ckpt-3" in command(*words).stdout
    assert not damaged(tmp_path / "run", before)
    assert "pass --overwrite" in command(*words, status=2).stderr
    (tmp_path / "run" / "checkpoint").unlink()
    for part in (tmp_path / "run").glob("model.ckpt-0.*"):
        part.unlink()
    assert state.trained(str(tmp_path / "run")).endswith("model.ckpt-3")
    assert state.trained(str(tmp_path)) is None


def test_what_cannot_be_kept_stops_the_script_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(guard, "MOST_BYTES", 3)
    write(tmp_path / "large", "1234")
    monkeypatch.setattr(tf.io.gfile, "exists", lambda path: path == "bucket://kept")
    with watching.protected():
        assert not os.system("ls")
        with pytest.raises(ProtectedFileError, match="too large"):
            os.system("rm large")
        assert (tmp_path / "large").exists()
        with pytest.raises(ProtectedFileError, match="bucket"):
            tf.io.gfile.remove("bucket://kept")


def test_a_report_replaces_only_a_report(tmp_path, capsys):
    first, second = (write(tmp_path / name, "x = 1\n") for name in ("a.py", "b.py"))
    assert main(["check", "--json", str(first), str(second)]) == 2
    assert "not one that it wrote" in capsys.readouterr().err and first.read_text() == "x = 1\n"
    for _ in range(2):
        main(["check", "--json", str(tmp_path / "r.json"), str(first)])
        assert "format_version" in json.loads((tmp_path / "r.json").read_text())
        assert not capsys.readouterr().err


def test_a_port_replaces_only_a_ports_files_and_keeps_edits(tmp_path):
    out, draft = tmp_path / "out", tmp_path / "draft"
    shutil.copytree(STORED_PORT, draft, ignore=shutil.ignore_patterns("__pycache__"))
    write(out / "data.json", "mine")
    write(out / "checkpoint" / "model.ckpt-5.index", "mine")
    mine = contents(out)
    folders.replace(out, draft)
    write(out / "model.py", "edited")
    folders.replace(folders.checked_folder(out, True, "--overwrite"), draft)
    assert contents(out) == {**mine, **contents(draft), "edited-1/model.py": b"edited"}

    write(tmp_path / "project" / "train.py", "the original")
    with pytest.raises(InputFileError, match="train.py, which no port wrote"):
        folders.checked_folder(tmp_path / "project", True, "--overwrite")


def test_a_released_port_is_copied_whole_and_a_failure_leaves_it(tmp_path, monkeypatch):
    out, draft = tmp_path / "out", tmp_path / "draft"
    for folder in (out, draft):
        shutil.copytree(STORED_PORT, folder, ignore=shutil.ignore_patterns("__pycache__"))
    write(draft / "model.py", "new")
    before = contents(out)
    with monkeypatch.context() as full, pytest.raises(OSError):
        full.setattr(shutil, "copy2", lambda source, target: shutil.copyfile(source, "/dev/full"))
        folders.replace(out, draft)
    assert contents(out) == before
    folders.replace(out, draft)
    assert contents(out / "edited-1") == before and (out / "model.py").read_text() == "new"


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("--token abc --steps 3", "--token *** --steps 3"),
        (
            "--db_password=abc --eos_token=2 --max_tokens 5",
            "--db_password=*** --eos_token=2 --max_tokens 5",
        ),
        ("--hparams=rate=1,apiKey=abc", "--hparams=rate=1,apiKey=***"),
        ('--params {"a":{"secret":"abc"}}', '--params {"a": {"secret": "***"}}'),
        ("--data ftp://me:abc@host/x", "--data ftp://me:***@host/x"),
    ],
)
def test_secrets_among_the_flags_are_masked(given, shown):
    assert " ".join(masking.masked(given.split())) == shown


LEAKY = """
    import os
    import numpy as np
    import tensorflow as tf

    CONFIG = {"rows": 4, "unused": "private-note", "source": "db://" + os.environ["DB_PASSWORD"]}
    SITE = os.getenv("SITE")
    PEOPLE = [(name.upper(), {1: name.encode()}, SITE + "/a") for name in ("ada", "bob")]

    def rows():
        while True:
            yield np.eye(CONFIG["rows"], dtype="f") * len(CONFIG["source"] + SITE + str(PEOPLE)) / 99

    def model_fn(features, mode):
        guess = tf.layers.dense(features, 1)
        loss = tf.reduce_mean(tf.square(guess))
        update = tf.train.GradientDescentOptimizer(1e-3).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, guess, loss, update)

    input_fn = lambda: tf.data.Dataset.from_generator(rows, tf.float32, [4, 4])
    tf.estimator.Estimator(model_fn).train(input_fn, steps=5 / 2)
"""


@pytest.mark.slow
def test_a_port_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "from-the-environment")
    monkeypatch.setenv("SITE", "a-private-host")
    script = write(tmp_path / "train.py", LEAKY)
    done = command(
        "port", "--steps=1", "--out", tmp_path / "port", script, "--token", "from-a-flag"
    )
    assert "retracing" not in done.stderr
    whole = b"".join(contents(tmp_path / "port").values())
    assert b"DB_PASSWORD" in whole and "ADA" not in (tmp_path / "port" / "inputs.py").read_text()
    secrets = b"from-the-environment", b"from-a-flag", b"private-note", b"private-host"
    assert not [each for each in secrets if each in whole]
