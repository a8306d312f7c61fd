"""`tpu-compat port` and `tpu_compat.port`, on small programs."""

import ast
import json
import re
import shutil
import subprocess
import sys
import tempfile

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from generated.worker import train_port
from support import (
    QUICKSTART,
    ROOT,
    Spec,
    X,
    Y,
    assert_same,
    batches,
    command,
    descend,
    descend_in_numpy,
    estimator,
    events,
    python,
    regression,
    rows,
    variables,
    write,
)

import tpu_compat
from tpu_compat import Task, import_port
from tpu_compat.errors import CompilerCrashError, ConversionError, InputFileError
from tpu_compat.parity import arrays
from tpu_compat.porting import keras_model
from tpu_compat.porting.api import port
from tpu_compat.porting.emit import modules
from tpu_compat.porting.ir.nodes import invoke
from tpu_compat.porting.lifting import table
from tpu_compat.porting.port_state import load_task

EXAMPLE = ROOT / "examples" / "quickstart_port"
OWN_FILES = ("model.py", "inputs.py", "train.py", "serving.py", "loop.py")
OF_TF1 = r"compat\.v1|tpu_compat|tf_keras|tensorflow_estimator|tensorflow\.python|GraphDef"


def task_of(model_fn, input_fn=None):
    return Task.from_model_fn(model_fn, input_fn or rows(), batch_size=8)


def test_the_example_is_what_the_command_writes(tmp_path):
    """To renew it, see docs/development.md."""
    done = command("port", "--out", tmp_path, "--steps", 3, QUICKSTART)
    assert done.stdout.startswith("SAME") and "It trains as the original does" in done.stdout
    for name in (*OWN_FILES, "helpers.py", "parity.py", "mapping.json"):
        assert (tmp_path / name).read_text() == (EXAMPLE / name).read_text(), name
    assert not any(re.search(OF_TF1, (tmp_path / name).read_text()) for name in OWN_FILES)
    with np.load(tmp_path / "arrays.npz") as new, np.load(EXAMPLE / "arrays.npz") as old:
        assert all(np.array_equal(new[name], old[name]) for name in {*old, *new})
    rules = ["--isolated", "--no-cache", "--line-length=100", "--select=E,F,W,B,UP"]
    subprocess.run([sys.executable, "-m", "ruff", "check", *rules, tmp_path], check=True)


@pytest.mark.parametrize("page", ["README.md", "docs/port.md"])
def test_the_manual_quotes_the_example(page):
    quoted = re.findall(r"```py\n# (\S+\.py)\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert quoted
    for name, text in quoted:
        lines = {line.strip() for line in (ROOT / name).read_text().splitlines()}
        assert {line.strip() for line in text.splitlines()} <= {*lines, "..."}


@pytest.mark.slow
def test_an_edited_port_is_compared_again(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    words = ["parity", "--steps", 3, "--port", tmp_path / "parity.py", QUICKSTART]
    assert command(*words).stdout.startswith("SAME")
    model = tmp_path / "model.py"
    model.write_text(model.read_text().replace("epsilon=0.001", "epsilon=0.01"))
    assert "forward" in command(*words, status=1).stdout.partition("First difference")[2]


@pytest.mark.slow
def test_it_is_proven_on_replicas(tmp_path):
    done = command(
        "port",
        "--no-flags",
        "--out",
        tmp_path,
        "--steps",
        2,
        "--replicas",
        2,
        QUICKSTART,
        "--use_tpu",
    )
    assert "on 2 replicas" in done.stdout.splitlines()[0] and "script fails" not in done.stdout


@pytest.mark.slow
def test_the_example_trains_resumes_and_exports(tmp_path):
    python(EXAMPLE / "train.py", "--model_dir", tmp_path, "--max_steps", 100, "--eval_steps", 0)
    printed = python(EXAMPLE / "train.py", "--model_dir", tmp_path).stdout
    assert re.findall(r"step (\d+)", printed) == ["200"]
    assert float(re.search(r"accuracy (\S+)", printed)[1]) > 0.8
    assert sorted(step for step, _ in events(tmp_path)["learning_rate"]) == [100, 200]
    loaded = tf.compat.v2.saved_model.load(str(max((tmp_path / "export").iterdir())))
    served = loaded.signatures["serving_default"](points=4 * np.eye(3, 8, dtype="f"))
    assert np.argmax(served["probabilities"], 1).tolist() == [0, 1, 2]


def test_a_folder_with_files_is_left_alone(tmp_path):
    (tmp_path / "model.py").write_text("mine")
    with pytest.raises(InputFileError, match="overwrite=True"):
        tpu_compat.port(task_of(regression()), tmp_path)
    assert "--overwrite" in command("port", "--out", tmp_path, QUICKSTART, status=2).stderr
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("model.py", "mine")]


def test_what_cannot_be_written_is_refused_by_line_and_nothing_is_lost(tmp_path):
    def forward(features, training):
        with tf.get_default_graph().gradient_override_map({"Sign": "Tanh"}):
            return tf.sign(tf.layers.dense(features, 1)[:, 0])

    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.py").write_text("mine")
    with pytest.raises(ConversionError, match=r"test_port.py:\d+: .*gradient"):
        tpu_compat.port(task_of(regression(forward)), tmp_path, overwrite=True)
    assert (tmp_path / "model.py").read_text() == "mine"


@pytest.mark.slow
def test_text_stays_text_and_hooks_are_listed(tmp_path):
    text = "\"\"\"'''{0}\\\n\"]); raise SystemExit('ran') #"

    class Watcher(tf.train.SessionRunHook):
        def after_run(self, context, values):
            pass

    def input_fn(params):
        return rows()(params).map(lambda x, y: ({text: x, "word": tf.fill([8], text)}, y))

    def model_fn(features, labels, mode):
        known = tf.cast(tf.equal(features["word"], text), tf.float32)
        weight = tf.get_variable("import/os.system", initializer=tf.zeros([3]))
        guess = known * tf.linalg.matvec(features[text], weight)
        if mode == "infer":
            return Spec(mode, {text: guess})
        loss = tf.reduce_mean(tf.square(guess - labels))
        if mode == "eval":
            return Spec(mode, loss=loss, eval_metric_ops={text: tf.metrics.mean(guess)})
        return Spec(mode, loss=loss, train_op=descend(loss), training_hooks=[Watcher()])

    (tmp_path / "notes.txt").write_text("mine")
    result = tpu_compat.port(task_of(model_fn, input_fn), tmp_path, steps=2, overwrite=True)
    assert result.ok, result.verdict()
    assert (tmp_path / "notes.txt").read_text() == "mine"
    for name in OWN_FILES[:-1]:
        nodes = list(ast.walk(ast.parse((tmp_path / name).read_text())))
        assert text in [node.value for node in nodes if isinstance(node, ast.Constant)]
        assert "SystemExit" not in [node.id for node in nodes if isinstance(node, ast.Name)]
    assert re.search(r"test_port.py:\d+: the hook Watcher", (tmp_path / "README.md").read_text())
    trained = train_port(tmp_path, str(tmp_path / "run"), 5)["import/os.system"]
    np.testing.assert_allclose(trained, descend_in_numpy(batches(5))[0], 1e-5)


def test_a_wrong_rule_leaves_the_port_unproven(tmp_path, monkeypatch):
    def forward(features, training):
        return tf.tanh(tf.layers.dense(features, 1)[:, 0])

    def wrong(lift, op):
        return invoke("tf.sigmoid", lift.value(op.inputs[0]))

    monkeypatch.setitem(table.FOR_OPS, "Tanh", [wrong])
    result = port(task_of(regression(forward)), tmp_path, steps=2)
    assert not result.ok and "UNPROVEN: it first differs at step" in result.verdict()
    assert "## Not proven" in (tmp_path / "README.md").read_text()
    assert "tf.sigmoid" in (tmp_path / "model.py").read_text()


@pytest.mark.slow
def test_a_difference_is_found_in_a_port_whose_model_takes_the_labels(tmp_path):
    def task(scale):
        def model_fn(features, labels, mode):
            given = features if mode == "infer" else features + scale * labels[:, None]
            guess = tf.layers.dense(tf.tanh(tf.layers.dense(given, 2)), 1)[:, 0]
            loss = None if mode == "infer" else tf.reduce_mean(tf.square(guess - labels))
            return Spec(mode, guess, loss, descend(loss) if mode == "train" else None)

        return task_of(model_fn)

    assert port(task(1.0), tmp_path, steps=1).ok
    first = tpu_compat.compare(task(2.0), load_task(tmp_path, 8), 1).first_difference
    assert (first.step, first.stage) == (0, "forward")


def test_a_crash_of_the_compiler_is_reported_with_its_draft(tmp_path, monkeypatch):
    monkeypatch.setitem(table.FOR_OPS, "Square", [lambda lift, op: {}["planted"]])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(CompilerCrashError, match="KeyError: 'planted'") as raised:
        port(task_of(regression()), tmp_path / "port", steps=1)
    [kept] = tmp_path.glob("tpu-compat-crash-*")
    assert str(kept) in str(raised.value) and "planted" in (kept / "traceback.txt").read_text()
    assert (kept / "draft").is_dir() and not (tmp_path / "port").exists()


@pytest.mark.slow
def test_a_fallback_is_stated_with_its_cost_and_its_reason(tmp_path, monkeypatch):
    def wrong_in_keras(lift, op):
        return invoke("tf.abs" if lift.shared.uses_keras else "tf.square", lift.value(op.inputs[0]))

    monkeypatch.setitem(table.FOR_OPS, "Square", [wrong_in_keras])
    result = port(task_of(regression()), tmp_path, steps=1)
    assert result.ok
    for text in (result.verdict(), (tmp_path / "README.md").read_text()):
        assert re.search("plain version.* fixed batch size, because .* failed its proof", text)


@pytest.mark.slow
def test_a_list_of_layers_is_saved_and_a_straight_through_gradient_is_kept(tmp_path):
    def forward(features, training):
        for _ in range(3):
            features = tf.layers.dense(features, 3, tf.tanh)
        with tf.get_default_graph().gradient_override_map({"Sign": "Identity"}):
            return tf.sign(features[:, 0])

    def train_op(loss):
        return tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, tf.train.get_global_step())

    model_fn, old = regression(forward, train_op), tmp_path / "old"
    estimator(model_fn, old, "legacy").train(rows(), steps=2)
    result = port(task_of(model_fn), tmp_path / "port", checkpoint=old, steps=2)
    assert result.ok and "for layer in" in (result.folder / "model.py").read_text()
    estimator(model_fn, old, "legacy").train(rows(), steps=2).train(rows(), steps=2)
    train_port(result.folder, str(tmp_path / "run"), 4)
    assert_same(train_port(result.folder, str(tmp_path / "run"), 6), variables(old))


@pytest.mark.slow
@pytest.mark.parametrize("resource", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_weights_that_an_rnn_caches_are_read_in_their_turn(tmp_path, resource):
    def forward(features, training):
        tf.get_variable_scope().set_use_resource(resource)
        cell = tf.nn.rnn_cell.BasicRNNCell(2)
        _, state = tf.nn.dynamic_rnn(cell, features[:, :, None], dtype=tf.float32)
        return tf.layers.dense(state, 1)[:, 0]

    def train_op(loss):
        weights, step = tf.trainable_variables(), tf.train.get_global_step()
        early, late = (tf.get_variable(name, initializer=0.0, trainable=False) for name in "ab")
        copy = tf.get_variable("copy", initializer=tf.zeros([3, 2]), trainable=False)
        with tf.control_dependencies([tf.train.AdadeltaOptimizer(9.0).minimize(loss, step)]):
            copied = tf.cond(loss > 0, lambda: tf.group(copy.assign(weights[0])), tf.no_op)
            after = late.assign_add(tf.global_norm(weights))
        return tf.group(copied, after, early.assign_add(tf.global_norm(weights)))

    result = port(task_of(regression(forward, train_op)), tmp_path, steps=2)
    assert result.ok and not result.fallback, result.verdict()


@pytest.mark.slow
def test_a_computation_of_a_session_program(tmp_path):
    def on_device(x, y):
        guess = tf.layers.dense(x, 1, use_bias=False, kernel_initializer=tf.zeros_initializer())
        loss = tf.reduce_mean(tf.square(guess[:, 0] - y))
        optimizer = tf.tpu.CrossShardOptimizer(tf.train.GradientDescentOptimizer(0.1))
        return loss, optimizer.minimize(loss, tf.train.get_or_create_global_step())

    def input_fn(params):
        return tf.data.Dataset.from_tensor_slices((X, Y)).batch(params["batch_size"], True)

    task = Task.from_computation(on_device, input_fn, batch_size=8)
    result = tpu_compat.port(task, tmp_path, steps=3)
    assert result.ok, result.verdict()
    trained = train_port(tmp_path, str(tmp_path / "run"), 6)["dense/kernel"]
    np.testing.assert_allclose(trained[:, 0], descend_in_numpy(batches(6))[0], 1e-5)


@pytest.mark.slow
def test_a_listener_is_listed_and_the_keeping_of_checkpoints_is_written(tmp_path):
    script = write(
        tmp_path / "train.py",
        """
        import tensorflow as tf

        class Uploader(tf.train.CheckpointSaverListener):
            def after_save(self, session, step):
                pass

        def model_fn(features, mode):
            guess = tf.layers.dense(features, 1)
            loss = tf.reduce_mean(tf.square(guess))
            update = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
            return tf.estimator.EstimatorSpec(mode, guess, loss, update)

        config = tf.estimator.RunConfig(keep_checkpoint_every_n_hours=2)
        tf.estimator.Estimator(model_fn, config=config).train(
            lambda: tf.data.Dataset.from_tensors([[1.0, 2.0]]).repeat(), steps=2, saving_listeners=[Uploader()])
        """,
    )
    said = command("port", "--out", tmp_path / "port", "--steps", 1, script).stdout
    assert "train.py:5: the saving listener Uploader is not ported" in said
    assert "keep_checkpoint_every_n_hours=2" in (tmp_path / "port" / "train.py").read_text()


@pytest.mark.slow
def test_the_environment_and_rows_that_were_read_stay_out_of_the_source(tmp_path, monkeypatch):
    monkeypatch.setenv("SITE", str(tmp_path / "private-site"))
    write(tmp_path / "private-site" / "x.txt", "0.8125\n0.4375\n")
    script = """
        import os
        import numpy as np
        import tensorflow as tf

        def input_fn():
            path = os.getenv("SITE") + "/x.txt"
            rows = tf.data.Dataset.from_tensor_slices(np.loadtxt(path, "f"))
            lines = tf.data.TextLineDataset(path).map(tf.strings.to_number)
            return tf.data.Dataset.zip((rows, lines)).repeat().batch(2)

        def model_fn(features, labels, mode):
            guess = features * tf.get_variable("w", initializer=2.0)
            if mode == "infer":
                return tf.estimator.EstimatorSpec(mode, guess)
            loss = tf.reduce_mean(tf.square(guess - labels))
            update = tf.train.ProximalAdagradOptimizer(1.0, 1.0, 1.0).minimize(loss, tf.train.get_global_step())
            return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)

        tf.estimator.Estimator(model_fn).train(input_fn, steps=3)
    """
    words = ["--verbose", "--steps=1", "--out", tmp_path / "port", write(tmp_path / "a.py", script)]
    assert "a.py:17: ResourceApplyProximalAdagrad is a raw op: " in command("port", *words).stdout
    source = "".join((tmp_path / "port" / n).read_text() for n in (*OWN_FILES, "README.md"))
    assert 'os.environ["SITE"]' in source and not re.search("private-site|0.8125", source)


@pytest.mark.slow
def test_written_code_that_fails_is_handed_over_with_its_line_marked(tmp_path, monkeypatch):
    def failing(lift, op):
        return invoke("len", lift.value(op.inputs[0]), lift.value(op.inputs[0]))

    monkeypatch.setitem(table.FOR_OPS, "Sin", [failing])
    result = port(task_of(regression(lambda x, _: tf.sin(tf.layers.dense(x, 1))[:, 0])), tmp_path)
    line = int(
        re.search(r"UNPROVEN: the written code fails at model.py:(\d+)", result.verdict())[1]
    )
    mark, code = (tmp_path / "model.py").read_text().splitlines()[line - 2 : line]
    assert "# FIXME: this fails with TypeError" in mark and "len(" in code
    assert (tmp_path / "train.py").exists() and not result.ok


def test_a_model_that_loses_weights_in_its_keras_file_is_found_out():
    @keras.saving.register_keras_serializable("test")
    class Forgetful(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            return self.dense(x)

        def load_own_variables(self, store):
            self.dense.load_own_variables = lambda store: None

    model = Forgetful()
    model(X)
    assert keras_model.why_not_kept(model) == "model.save and load_model lose 1 of its weights"
    assert not keras_model.why_not_kept(import_port(EXAMPLE, ["model"])[0].build_model())


@pytest.mark.slow
def test_another_keras_json_changes_nothing(tmp_path):
    def forward(features, training):
        images = tf.tile(features[:, :, None, None], [1, 1, 3, 2]) * [1.0, -2.0]
        return tf.layers.max_pooling2d(tf.layers.conv2d(images, 1, 2), 2, 1)[:, 0, 0, 0]

    assert port(task_of(regression(forward)), tmp_path / "port", steps=1).ok
    other = {"backend": "jax", "floatx": "float64", "image_data_format": "channels_first"}
    write(tmp_path / "keras.json", json.dumps(other))
    printed = [
        python(
            tmp_path / "port" / "train.py",
            "--model_dir",
            tmp_path / name,
            "--max_steps",
            2,
            env=env,
        ).stdout
        for name, env in (("a", {}), ("b", {"KERAS_HOME": str(tmp_path)}))
    ]
    assert printed[0] == printed[1] and "step 2" in printed[0]


@pytest.mark.slow
def test_a_gan_with_a_gradient_penalty_and_a_projects_own_optimizer(tmp_path):
    class Signs(tf.train.Optimizer):
        def __init__(self, rate):
            super().__init__(False, "Signs")
            self.rate = rate

        def apply_gradients(self, pairs, global_step=None, name=None):
            updates = []
            for gradient, weight in pairs:
                mean = tf.get_variable(
                    f"{weight.op.name}/mean",
                    weight.shape,
                    None,
                    tf.zeros_initializer(),
                    trainable=False,
                )
                new = 0.5 * mean + gradient
                updates += [weight.assign_sub(self.rate * tf.tanh(new)), mean.assign(new)]
            return tf.group(updates)

    def critic(x):
        with tf.variable_scope("critic", reuse=tf.AUTO_REUSE):
            return tf.layers.dense(tf.layers.dense(x, 4, tf.tanh, name="a"), 1, name="b")

    def model_fn(features, labels, mode):
        fake = tf.layers.dense(features, 1, name="maker")
        if mode == "infer":
            return Spec(mode, fake)
        mixed = (fake + labels[:, None]) / 2
        penalty = tf.reduce_mean((tf.abs(tf.gradients(critic(mixed), mixed)[0]) - 1) ** 2)
        fooled = tf.reduce_mean(critic(fake))
        loss, step = (
            fooled - tf.reduce_mean(critic(labels[:, None])) + penalty,
            tf.train.get_global_step(),
        )
        own, adam = (
            Signs(tf.train.exponential_decay(0.1, step, 2, 0.5)),
            tf.train.AdamOptimizer(0.1),
        )
        pairs = own.compute_gradients(loss, tf.trainable_variables("critic"))
        others = adam.compute_gradients(-fooled, tf.trainable_variables("maker"))
        with tf.control_dependencies([gradient for gradient, _ in pairs + others]):
            train_op = tf.group(own.apply_gradients(pairs), adam.apply_gradients(others, step))
        return Spec(mode, loss=loss, train_op=train_op)

    result = port(task_of(model_fn), tmp_path, steps=3)
    assert result.ok and not result.fallback, result.verdict()
    text = (tmp_path / "train.py").read_text()
    assert "class Signs(WeightwiseOptimizer)" in text and "raw_ops" not in text


def test_autograph_converts_a_lambda_of_an_imported_port(tmp_path):
    (tmp_path / "inputs.py").write_text(
        "import tensorflow as tf\n\n\ndef rows():\n"
        "    return tf.data.Dataset.range(3).map(lambda row: row if row > 1 else -row)\n"
    )
    (inputs,) = tpu_compat.import_port(tmp_path, ["inputs"])
    assert list(inputs.rows().as_numpy_iterator()) == [0, -1, 2]


@pytest.mark.slow
def test_a_penalty_on_the_gradients_of_the_weights(tmp_path):
    def model_fn(features, labels, mode):
        guess = tf.layers.dense(tf.layers.dense(features, 4, tf.tanh), 1)[:, 0]
        if mode == "infer":
            return Spec(mode, guess)
        loss = tf.losses.mean_squared_error(labels, guess)
        if mode == "eval":
            return Spec(mode, loss=loss)
        loss += tf.add_n([tf.nn.l2_loss(g) for g in tf.gradients(loss, tf.trainable_variables())])
        update = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
        return Spec(mode, loss=loss, train_op=update)

    result = port(task_of(model_fn), tmp_path, steps=2)
    assert result.ok and not result.fallback, result.verdict()


def test_a_model_whose_variables_wait_on_disk_is_proven_and_a_fault_in_it_is_not(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(arrays, "ROOM", 1 << 12)

    def wide(x, training):
        return tf.layers.dense(tf.layers.dense(x, 30000, tf.tanh), 1)[:, 0] / 100

    def momentum(loss):
        return tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, tf.train.get_global_step())

    task = task_of(regression(wide, momentum))
    result = port(task, tmp_path, steps=3)
    assert result.ok and max(result.report.drift) < 1e-6
    assert "XLA compiles train.py's step" in result.report.summary()
    script = tmp_path / "train.py"
    script.write_text(script.read_text().replace("momentum=0.9", "momentum=0.89"))
    first = tpu_compat.compare(task, load_task(tmp_path, 8), steps=3, jit=False).first_difference
    assert (first.step, first.stage) == (1, "update")


@pytest.mark.slow
def test_a_step_that_fails_under_xla_is_written_to_run_without_it(tmp_path, monkeypatch):
    loop_file = modules.loop_file

    def with_a_fault(*given):
        return loop_file(*given).replace("step(*batch)", "step(2 * batch[0], batch[1])")

    monkeypatch.setattr(modules, "loop_file", with_a_fault)
    result = port(task_of(regression()), tmp_path, steps=1)
    assert result.ok and "XLA compiles" not in result.report.summary()
    assert all("compiles=False" in (tmp_path / n).read_text() for n in ("train.py", "README.md"))
