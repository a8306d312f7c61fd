"""What the commands print, and the page that explains their errors."""

import ast
import re
import sys
from unittest import mock

import pytest
from support import QUICKSTART, ROOT, command, python, write

from tpu_compat.cli import main, quiet


def cold(*words):
    """As a user starts it: a new process, and no log level."""
    with mock.patch.dict("os.environ") as environment:
        environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
        return python("-m", "tpu_compat", *words)


def test_the_quickstart_prints_a_few_lines(tmp_path):
    done = cold("run", QUICKSTART, "--model_dir", tmp_path)
    lines = (done.stderr + done.stdout).splitlines()
    assert len(lines) <= 12, done.stderr
    assert all(
        line.startswith(("tpu_compat: ", "WARNING:tensorflow:", "step 200")) for line in lines
    )
    assert "deprecated" not in done.stderr


LOGGING = """
import warnings, tensorflow as tf
tf.logging.set_verbosity(tf.logging.INFO)
tf.logging.info("my flag is deprecated")
warnings.warn("my own warning")
x = tf.layers.dense(tf.to_float([[1]]), 1)
tf.Session().run(tf.print("my print", output_stream=tf.logging.info))
"""


@pytest.mark.parametrize("verbose", [[], ["--verbose"]])
def test_the_scripts_own_logging_stays_and_verbose_shows_the_rest(tmp_path, verbose):
    said = command("run", *verbose, write(tmp_path / "a.py", LOGGING)).stderr
    assert "my flag is deprecated" in said and "my own warning" in said
    assert verbose or "my print" in said
    for notice in ("`tf.layers.dense` is deprecated", "to_float (from"):
        assert (notice in said) == bool(verbose)


def test_only_known_start_up_lines_are_held_back(capfd):
    kept = "W0000 00:00:1.2 7 gpu_device.cc:1] Cannot dlopen some GPU libraries.\nmine\n"
    with mock.patch.object(quiet, "_on", True), quiet.starting_up():
        sys.__stderr__.write("I0000 00:00:1.2 7 port.cc:1] oneDNN is on\n" + kept)
        sys.__stderr__.flush()
    assert capfd.readouterr().err == kept


@pytest.mark.slow
def test_parity_and_convert_show_progress(tmp_path):
    said = command("parity", "--steps", 1, "--jit", "off", QUICKSTART).stderr
    assert re.search("(?s)comparing training.*comparing evaluation.*comparing prediction", said)
    said = command("convert", "--out", tmp_path / "m.keras", QUICKSTART).stderr
    assert re.search("(?s)converting the model.*writing its 8 weights.*opening it again", said)


@pytest.mark.parametrize(
    "words", ["parity --tf1 a.py", "parity --legacy-python p a.py", "check --tpu v5e:2x4 a.py"]
)
def test_what_cannot_work_on_windows_is_refused_there(words, capsys):
    with mock.patch.object(main, "sys", platform="win32"), mock.patch.object(quiet, "begin"):
        assert main.main(words.split()) == 2
    assert "does not work on Windows" in capsys.readouterr().err


def unknown_headings(page):
    """Those whose parts, between the `...`, are no message of ours."""
    texts = "\n".join(
        node.value
        for folder in ("tpu_compat", "legacy", "modern")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    headings = re.findall(r"^### (.*)", page, re.MULTILINE)
    assert headings
    return [h for h in headings if not all(part.strip() in texts for part in h.split("..."))]


def test_the_headings_of_the_troubleshooting_page_are_real_messages():
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    assert unknown_headings(page + "\n### No such ... text\n") == ["No such ... text"]
