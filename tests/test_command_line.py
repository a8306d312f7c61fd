"""Whole processes. Each costs an import of TensorFlow, so one test checks several things."""

import platform
import shutil
import subprocess

import pytest
from support import QUICKSTART, ROOT, command, python, run_script, saved_steps, tf1_python, write

from tpu_compat import __version__


def test_importing_the_package_and_help_leave_tensorflow_alone():
    program = """
import sys, tpu_compat
from tpu_compat.cli.main import main
try:
    main(["--help"])
except SystemExit:
    assert not {"tensorflow", "numpy", "rich"} & set(sys.modules)
"""
    assert "parity" in python("-c", program).stdout
    assert python("-m", "tpu_compat", "--version").stdout == f"tpu-compat {__version__}\n"
    assert f"\n## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_mistakes_on_the_command_line():
    assert "'legacy', 'modern'" in command("run", "--backend", "fast", "x.py", status=2).stderr
    assert "no script at 'absent.py'" in command("run", "absent.py", status=1).stderr
    assert "could not compare" in command("parity", "absent.py", status=2).stderr


def test_a_script_keeps_its_flags_stdout_and_status(tmp_path):
    script = write(
        tmp_path / "train.py",
        """
        import sys
        import tensorflow.compat.v1 as tf
        tf.disable_v2_behavior()

        def model_fn(features, mode):
            w = tf.get_variable("w", initializer=1.0)
            loss = tf.cond(features[0] > 0, lambda: w * w, lambda: w) * features.shape[0].value
            step = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
            return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

        estimator = tf.estimator.Estimator(model_fn)
        estimator.train(lambda: tf.data.Dataset.from_tensors([1.0, 2.0]).repeat(), steps=2)
        print(sys.argv[1:], round(float(estimator.get_variable_value("w")), 4))
        sys.exit(3)
        """,
    )
    done = command("run", "--backend", "modern", script, "--backend", "own", "-h", status=3)
    assert done.stdout == "['--backend', 'own', '-h'] 0.36\n"
    assert "running on the modern backend" in done.stderr


def test_install_after_importing_tensorflow():
    program = """
import tensorflow as tf
import tpu_compat
tpu_compat.install()
tpu_compat.install()
from tensorflow.keras import layers
print(tf.__version__, tf.layers.Dense.__module__[:8], layers.Dense.__module__[:8], tf.contrib.tpu.TPUConfig()[0])
"""
    assert python("-c", program).stdout.split() == ["1.15.5", "tf_keras", "tf_keras", "2"]


def test_install_after_keras_3_says_so():
    program = "import tensorflow as tf, tpu_compat; tf.keras.layers; tpu_compat.install()"
    assert "came too late" in python("-c", program, status=1).stderr


def test_parity_passes_and_leaves_the_model_dir_alone(tmp_path):
    done = command("parity", "--steps", 3, QUICKSTART, "--model_dir", tmp_path / "model")
    assert done.stdout.startswith("SAME")
    assert "not compared" not in done.stdout.lower()
    assert not (tmp_path / "model").exists()


def test_an_error_in_model_fn_shows_the_users_line(tmp_path):
    script = tmp_path / "broken.py"
    script.write_text(QUICKSTART.read_text().replace("hidden, 3, name", "hiden, 3, name"))
    done = command("parity", script, status=2)
    assert 'broken.py", line' in done.stderr and "hiden" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_copy_runs_beside_a_projects_own_legacy_module(tmp_path, source):
    checkout, target, project = tmp_path / "checkout", tmp_path / "site", tmp_path / "project"
    for folder in ("tpu_compat", "legacy", "modern"):
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "-q"]
    if source == "wheel":
        python("-m", "pip", "wheel", *offline, "-w", tmp_path, checkout)
        [origin] = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy"]):
            subprocess.run(["git", *words], cwd=checkout, check=True)
        origin = f"git+{checkout.as_uri()}"
    python("-m", "pip", "install", *offline, "--target", target, origin)
    assert {path.name for path in target.iterdir() if "dist-info" not in path.name} == {
        "bin",
        "tpu_compat",
    }
    for name in ("legacy", "modern"):
        write(project / f"{name}.py", f"OWNER = 'own {name}'")
    lines = "import legacy, modern, tpu_compat.modern as m\nprint(legacy.OWNER, modern.OWNER, m.__file__)"
    write(project / "train.py", QUICKSTART.read_text() + lines)
    backend = "modern" if source == "wheel" else "legacy"
    words = ["run", "--backend", backend, "train.py", "--steps", 5]
    done = python(
        target / "bin" / "tpu-compat", *words, cwd=project, env={"PYTHONPATH": str(target)}
    )
    assert "step 5: loss" in done.stdout
    assert f"own legacy own modern {target}" in done.stdout


@pytest.mark.skipif(not tf1_python(), reason="no TF 1.15 interpreter; see docs/development.md")
def test_tf_1_15_continues_a_modern_run(tmp_path):
    run_script(QUICKSTART, "--model_dir", tmp_path, "--steps", 5, backend="modern")
    words = [tf1_python(), QUICKSTART, "--model_dir", tmp_path, "--steps", "7"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "step 7: loss" in done.stdout
    assert saved_steps(tmp_path) == [0, 5, 7]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_parity_starts_again_with_glibcs_settings_unless_other_code_ran_first(tmp_path, is_wrapped):
    script = """
        import os
        print("seen", b"tcache" in open("/proc/self/environ", "rb").read(), "GLIBC_TUNABLES" in os.environ, flush=True)
        os._exit(0)
    """
    wrapper = "import tpu_compat.__main__"
    start = ["-c", wrapper] if is_wrapped else ["-m", "tpu_compat"]
    done = python(*start, "parity", write(tmp_path / "train.py", script))
    assert f"seen {not is_wrapped} False" in done.stdout + done.stderr
