"""Notebooks: in a live IPython, and as files for run, parity, convert and check."""

import importlib.util
import json
import shutil

import nbformat
import pytest
from support import command, python, tf1_python, write

from tpu_compat.cli.main import main
from tpu_compat.notebooks import as_python, commands, reading

MODEL = """\
%%time
def model_fn(features, mode):
    w = tf.get_variable("w", initializer=1.0)
    guess = tf.nn.dropout(w * features, 1.0)
    loss = tf.reduce_sum(guess * guess)
    step = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, guess, loss, step)
"""
TRAINING = [
    "%load_ext tpu_compat\n%tensorflow_version 1.x\n%matplotlib inline\n!pip install tensorflow==1.15",
    "%%writefile data.py\nROW = [1.0]",
    "from __future__ import division\nimport tensorflow as tf\nimport data",
    MODEL,
    "model = tf.estimator.Estimator(model_fn)\nrows = lambda: tf.data.Dataset.from_tensors(data.ROW).repeat()",
    "%time model.train(rows, steps=2)\nprint('w', round(float(model.get_variable_value('w')), 4))",
]


def notebook(path, *cells, **metadata):
    """A text cell, and then these. The first of them is therefore cell 2."""
    made = [nbformat.v4.new_markdown_cell("# Title"), *map(nbformat.v4.new_code_cell, cells)]
    return write(path, json.dumps(nbformat.v4.new_notebook(cells=made, metadata=metadata)))


def test_cells_are_tf1_in_a_live_shell(tmp_path):
    write(tmp_path / "helper.py", "import tensorflow as tf\nkeep = lambda x: tf.nn.dropout(x, 1.0)")
    program = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
def run(cell):
    shell.run_cell(cell).raise_error()
run("import numpy as np, tensorflow as tf")
run("%load_ext tpu_compat\\n%tensorflow_version 1.x")
run("import helper\\nx = tf.placeholder(tf.float32, [None, 2])")
run("print(tf.__version__, x.shape[1].value, tf.Session().run(helper.keep(x), {x: [[1, 2]]}))")
run("print(np.percentile([1, 2], 50, interpolation='lower'))")
run("%reset -f")
run("%reload_ext tpu_compat\\nimport tensorflow as tf\\nprint(tf.__version__)")
for wrong in ("2.x", "3"):
    assert not shell.run_cell(f"%tensorflow_version {wrong}").success
"""
    done = python("-c", program, cwd=tmp_path, env={"IPYTHONDIR": str(tmp_path)})
    assert done.stdout.splitlines()[-3:] == ["1.15.5 2 [[1. 2.]]", "1", "1.15.5"]
    assert "Restart the kernel" in done.stderr and "takes 1.x or 2.x" in done.stderr


def test_run_trains_in_the_notebooks_folder(tmp_path):
    last = "def say(word):\n    !echo {word} && pip install -q numpy==1.18\nsay('said')\n!false"
    done = command("run", notebook(tmp_path / "train.ipynb", *TRAINING, last))
    assert "w 0.64\nsaid\n" in done.stdout and (tmp_path / "data.py").exists()
    assert "skipped `pip install tensorflow==1.15`" in done.stderr
    assert "`false` ended with status 1" in done.stderr


@pytest.mark.parametrize(
    ("first", "printed"),
    [
        ("old = lambda: tf.placeholder", "1.15.5 False"),
        ("%tensorflow_version 1.15", "1.15.5 False"),
        (
            "%tensorflow_version 1.x\nimport tensorflow as tf\ntf.enable_eager_execution()",
            "1.15.5 True",
        ),
        ("try:\n    %tensorflow_version 2.x\nexcept Exception:\n    pass", "2 True"),
    ],
)
def test_the_whole_notebook_decides_its_dialect(tmp_path, first, printed):
    last = "import tensorflow as tf\nprint(tf.__version__.split('.2')[0], tf.executing_eagerly())"
    assert command("run", notebook(tmp_path / "a.ipynb", first, last)).stdout == f"{printed}\n"


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ("\n\nx = 1\n1 / 0", 'cell 2", line 4'),
        ("%%time\nx = 1\n1 / 0", 'cell 2", line 3'),
        ("%%capture\n\n1 / 0", 'cell 2", line 3'),
        ("\nprint 'old'", 'cell 2", line 2'),
        ("%run broken.py", "ZeroDivisionError"),
        ("%no_such_magic", "cell 2: Line magic function `%no_such_magic` not found"),
        ("import sys\nsys.exit()", "cells after it did not run"),
        ("%%bash\nexit 3", "exit status 3"),
    ],
)
def test_a_failed_cell_ends_the_run(tmp_path, cell, said):
    write(tmp_path / "broken.py", "1 / 0")
    done = command("run", notebook(tmp_path / "a.ipynb", cell, "print('went on')"), status=1)
    assert said in done.stderr and "went on" not in done.stdout


@pytest.mark.slow
def test_a_script_that_a_cell_starts_is_tf1_and_its_failure_counts(tmp_path):
    write(tmp_path / "old.py", "import tensorflow as tf\nprint(tf.VERSION)\nraise SystemExit(4)")
    cells = "%tensorflow_version 1.x", "!python old.py \\\n  --flag"
    done = command("run", notebook(tmp_path / "a.ipynb", *cells), status=1)
    assert done.stdout == "1.15.5\n" and "status 4" in done.stderr


@pytest.mark.parametrize(
    ("line", "becomes"),
    [
        ("cd x && pip3 -q install 'a;b' 2>&1 | tail", "cd x && true | tail"),
        ("{sys.executable} -m pip uninstall -y tensorflow; ls", "true ; ls"),
        ("sudo apt-get -qq install a \\\n b\nls", "true \nls"),
        ("pip list; echo pip install", "pip list; echo pip install"),
        ("A=1 python3 -u a/b.py -x; python -m a.b", "A=1 RUN a/b.py -x; RUN -m a.b"),
        ("python --version; python setup.py build", "python --version; python setup.py build"),
    ],
)
def test_shell_commands(line, becomes):
    runner = commands.under_tpu_compat("python a.py").removesuffix(" a.py")
    found = commands.under_tpu_compat(commands.without_installs(line))
    assert found.replace(runner, "RUN") == becomes


def test_a_notebook_of_format_3_runs_under_any_name(tmp_path):
    cell = {"cell_type": "code", "language": "python", "input": ["print(\n", "'é')"], "outputs": []}
    old = {"nbformat": 3, "nbformat_minor": 0, "metadata": {}, "worksheets": [{"cells": [cell]}]}
    (path := tmp_path / "old.ipynb.txt").write_text(
        json.dumps(old, ensure_ascii=False), "utf-8-sig"
    )
    assert command("run", path).stdout == "é\n"


def test_what_cannot_be_run_says_why(tmp_path, capsys, monkeypatch):
    kernel = {"name": "ir", "display_name": "R", "language": "R"}
    for path, said in [
        (notebook(tmp_path / "r.ipynb", "1", kernelspec=kernel), "a notebook in R"),
        (notebook(tmp_path / "empty.ipynb", " "), "no code cell"),
        (write(tmp_path / "page.ipynb", "<!DOCTYPE html>"), "cannot be read as a notebook"),
        (write(tmp_path / "list.ipynb", "[]"), "cannot be read as a notebook"),
        (write(tmp_path / "bare.ipynb", "{}"), "cannot be read as a notebook"),
    ]:
        assert main(["run", str(path)]) == 1 and said in capsys.readouterr().err
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["run", str(notebook(tmp_path / "a.ipynb", "1"))]) == 1
    assert "tpu_compat[notebooks]" in capsys.readouterr().err


@pytest.mark.slow
def test_parity_stops_at_the_first_training(tmp_path):
    done = command("parity", "--steps", 2, notebook(tmp_path / "train.ipynb", *TRAINING))
    assert done.stdout.startswith("SAME") and "w 0.64" not in done.stderr


@pytest.mark.slow
def test_convert_writes_where_it_was_told(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("convert", "--out", "m.keras", notebook(tmp_path / "sub" / "train.ipynb", *TRAINING))
    assert (tmp_path / "m.keras").exists()


@pytest.mark.slow
@pytest.mark.skipif(not tf1_python(), reason="no TF 1.15 interpreter; see docs/development.md")
def test_tf_1_15_runs_the_cells_without_ipython(tmp_path):
    path = notebook(tmp_path / "train.ipynb", *TRAINING)
    done = command("parity", "--steps", 2, "--legacy-python", tf1_python(), path)
    assert done.stdout.startswith("SAME")


def test_colabs_forms_and_cell_tags(tmp_path):
    texts = ["mkdir made", "cd made", "#@title Set-up\n%%capture\nprint('hidden')"]
    texts += ["1 / 0", "print('skipped')", "import os; print(os.path.basename(os.getcwd()))"]
    cells = [*map(nbformat.v4.new_code_cell, texts)]
    cells[3].metadata.tags, cells[4].metadata.tags = ["raises-exception"], ["skip-execution"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "a.ipynb")
    command("check", tmp_path / "a.ipynb")
    printed = command("run", tmp_path / "a.ipynb").stdout
    assert printed.endswith("\nmade\n") and "hidden" not in printed and "skipped" not in printed
    # TF 1.15 gets the same cells as a script.
    shutil.rmtree(tmp_path / "made")
    script = as_python.script(reading.code_cells(tmp_path / "a.ipynb"), tmp_path / "a.ipynb")
    assert python(write(tmp_path / "a.py", script)).stdout.endswith("made\n")


def test_a_variable_hides_a_bare_magic_and_an_unknown_cell_is_refused(tmp_path):
    path = notebook(tmp_path / "a.ipynb", "history, _ = 1, 2", "history", "who", "%%bash\necho x")
    assert [each.name for each in as_python.program(reading.code_cells(path)).magics] == [
        "who",
        "bash",
    ]
    write(path, path.read_text().replace('"code"', '"python"', 1))
    assert "cell 2 is of the unknown type 'python'" in command("run", path, status=1).stderr


@pytest.mark.parametrize("start", ["sudo -H pip3", "python -u -m pip", "sudo python3 -mpip"])
def test_each_way_to_start_pip_is_an_install(start):
    assert commands.without_installs(f"{start} install tensorflow==1.15; ls") == "true ; ls"
