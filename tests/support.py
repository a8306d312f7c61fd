"""Small models, and helpers that many tests share."""

import contextlib
import functools
import glob
import io
import json
import multiprocessing
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf

import tpu_compat
from tpu_compat import options, scripts
from tpu_compat.capture.notes import EstimatorNotes

ROOT = Path(__file__).parents[1]
WORKLOADS = ROOT / "tests" / "workloads"
QUICKSTART = ROOT / "examples" / "quickstart.py"
Spec = tf.estimator.EstimatorSpec

_rng = np.random.RandomState(0)
X = _rng.randn(64, 3).astype(np.float32)
Y = (X @ [1, -2, 3] + 0.1 * _rng.randn(64)).astype(np.float32)


def rows(count=64, batch=8, repeat=True):
    def input_fn(params):
        dataset = tf.data.Dataset.from_tensor_slices((X[:count], Y[:count]))
        size = params.get("batch_size", batch)
        return dataset.repeat().batch(size, True) if repeat else dataset.batch(size)

    return input_fn


def regression(forward=None, train_op=None, **spec):
    """A model_fn for y = forward(x). By default that is x @ w, under gradient descent at 0.1."""

    def model_fn(features, labels, mode, params):
        if forward:
            guess = forward(features, mode == "train")
        else:
            guess = tf.linalg.matvec(features, tf.get_variable("w", initializer=tf.zeros([3])))
        if mode == "infer":
            return Spec(mode, {"guess": guess})
        loss = tf.reduce_mean(tf.square(guess - labels), name="mse")
        if mode == "eval":
            return Spec(mode, loss=loss, eval_metric_ops={"mean": tf.metrics.mean(labels)})
        more = {name: make() for name, make in spec.items()}
        return Spec(mode, loss=loss, train_op=(train_op or descend)(loss), **more)

    return model_fn


def descend(loss):
    return tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())


def descend_in_numpy(batches, w=(0.0, 0.0, 0.0), rate=0.1):
    """The weights, and the loss before each update, for the default regression()."""
    losses = []
    for batch in batches:
        error = X[batch] @ w - Y[batch]
        losses.append(np.mean(error**2))
        w = w - rate * 2 * X[batch].T @ error / len(error)
    return w, losses


def batches(count, size=8):
    return [np.arange(step * size, (step + 1) * size) % len(X) for step in range(count)]


def estimator(model_fn, folder, backend, config=None, **keywords):
    run_config = tf.estimator.RunConfig(str(folder), **{"tf_random_seed": 1, **(config or {})})
    return tpu_compat.Estimator(model_fn, config=run_config, backend=backend, **keywords)


@contextlib.contextmanager
def compiling_with(**replaced):
    """Replace functions of the XLA rebuild. Nothing compiled with or without them is reused by the other."""
    from tpu_compat.modern.xla import rebuild, reuse

    own = mock.patch.object(reuse, "_slot", functools.cache(reuse._slot.__wrapped__))
    with own, mock.patch.multiple(rebuild, **replaced):
        yield


def variables(checkpoint):
    reader = tf.train.load_checkpoint(str(checkpoint))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def assert_same(found, expected, rtol=1e-5, atol=1e-6):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, dict):
            assert_same(found[name], value, rtol, atol)
        else:
            np.testing.assert_allclose(found[name], value, rtol, atol, err_msg=name)


def train_on_both(model_fn, input_fn=None, steps=6, config=None, **keywords):
    """Asserts that the two backends end at the same variables, and returns them."""
    found = []
    for backend in options.BACKENDS:
        with tempfile.TemporaryDirectory() as folder:
            trainer = estimator(model_fn, folder, backend, config, **keywords)
            trainer.train(input_fn or rows(), steps=steps)
            found.append(variables(folder))
    assert_same(found[1], found[0])
    return found[1]


def two_cpus():
    """A user's own strategy. Two with the default collectives would collide in one process."""
    distribute = tf.compat.v2.distribute
    return distribute.MirroredStrategy(["CPU:0", "CPU:1"], distribute.ReductionToOneDevice())


def saved_steps(folder):
    state = tf.train.get_checkpoint_state(str(folder))
    return [int(path.rpartition("-")[2]) for path in state.all_model_checkpoint_paths]


def events(folder):
    """{tag: [(step, value)]} of a folder's event files."""
    tf.summary.FileWriterCache.clear()
    found = {}
    for path in sorted(glob.glob(f"{glob.escape(str(folder))}/events.*")):
        for event in tf.train.summary_iterator(path):
            for value in event.summary.value:
                number = (
                    tf.make_ndarray(value.tensor)
                    if value.HasField("tensor")
                    else value.simple_value
                )
                found.setdefault(value.tag, []).append((event.step, number))
    return found


def run_script(script, *words, **defaults):
    """Run a script in this process. Returns its globals and what it printed."""
    with (
        mock.patch.dict(options.process_defaults, defaults),
        mock.patch.object(sys, "argv", [str(script), *map(str, words)]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        scope = runpy.run_path(str(script), run_name="__main__")
    return scope, printed.getvalue()


def start_from_recording(workload, model_dir):
    model_dir.mkdir()
    for part in (WORKLOADS / workload / "tf1").glob("model.ckpt-0.*"):
        shutil.copyfile(part, model_dir / part.name)
    (model_dir / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-0"\n')


def recorded_result(workload):
    return json.loads((WORKLOADS / workload / "tf1" / "result.json").read_text())


def first_request(script, *words):
    """The estimator and input_fn of a script's first train call, which is not carried out."""

    class Stop(BaseException):
        pass

    def stop(request):
        raise Stop(request)

    with mock.patch.object(scripts.watch, "interceptor", stop):
        try:
            run_script(script, *words)
        except Stop as stopped:
            return stopped.args[0]
    raise AssertionError(f"{script} never trained")


def model_fn_of(tpu_estimator):
    return EstimatorNotes.of(tpu_estimator).model_fn


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def python(*words, status=0, env=None, **keywords):
    """Run a fresh interpreter, with nothing that this process's install() has set."""
    clean = {k: v for k, v in os.environ.items() if k != "TF_USE_LEGACY_KERAS"}
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        capture_output=True,
        text=True,
        env={**clean, **(env or {})},
        timeout=600,
        **keywords,
    )
    assert done.returncode == status, done.stderr[-3000:] + done.stdout[-2000:]
    return done


def command(*words, status=0):
    """Run `tpu-compat WORDS` in a child of a process that has TensorFlow loaded; see warm.py."""
    import warm

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["warm"])
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        arguments = ([*map(str, words)], dict(os.environ), os.getcwd(), *outputs)
        child = context.Process(target=warm.run, args=arguments)
        # The server does not inherit sys.path, and would start each child cold without a word.
        with mock.patch.dict(os.environ, PYTHONPATH=f"{ROOT}{os.pathsep}{ROOT / 'tests'}"):
            child.start()
        child.join(600)
        child.kill()
        done = subprocess.CompletedProcess(words, child.exitcode, *(p.read_text() for p in outputs))
    assert done.returncode == status, done.stderr[-3000:] + done.stdout[-2000:]
    return done


def tf1_python():
    """An interpreter with a real TF 1.15, which `make test` sets up where it finds Python 3.7."""
    path = Path(os.environ.get("TF1_PYTHON", ROOT / ".venv-tf1" / "bin" / "python"))
    return path if path.exists() else None


def judged_by_tf1(name):
    """The function `result` of a program in tests/programs, and what it gave on TF 1.15."""
    stored = json.loads((ROOT / "tests" / "stored" / f"{name}-tf1.15.json").read_text())
    return runpy.run_path(str(ROOT / "tests" / "programs" / f"{name}.py"))["result"], stored


def under_xla(op_type, change):
    """Plants a fault: `change` is given the first input of each such op that XLA compiles."""
    from tpu_compat.modern.xla import arithmetic

    copy = arithmetic.copy

    def changed(op, inputs, constants):
        return copy(
            op, [change(inputs[0]), *inputs[1:]] if op.type == op_type else inputs, constants
        )

    return compiling_with(arithmetic=mock.Mock(copy=changed))
