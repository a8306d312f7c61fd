"""What a hand-written port may hold, and what parity sees in it beyond its few steps."""

import re

import keras
import pytest
import tensorflow.compat.v1 as tf
import tf_keras
from bert import optimization
from models import cross_entropy, keras_model, original, port
from support import ROOT, Spec, command, python, write

import tpu_compat
from tpu_compat import Task, Trainer
from tpu_compat.errors import AmbiguousDialectError, InputFileError
from tpu_compat.graph.hooks import hooks_with_effects
from tpu_compat.tf1.dialect import import_hook

WORDS = {"words": [["a", "b", ""], ["b", "", ""]]}


def tagger():
    def model_fn(features, labels, mode):
        table = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), 0
        )
        ids = table.lookup(features["words"])
        logits = tf.layers.dense(tf.gather(tf.get_variable("embeddings", [3, 4]), ids), 2)
        if mode == "infer":
            return Spec(mode, {"logits": logits, "tags": tf.argmax(logits, -1)})
        loss = tf.losses.sparse_softmax_cross_entropy(labels, logits, tf.sign(ids))
        step = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
        return Spec(mode, loss=loss, train_op=step)

    rows = lambda: tf.data.Dataset.from_tensors((WORDS, [[0, 1, 0], [1, 1, 0]])).repeat()  # noqa: E731
    return Task.from_model_fn(model_fn, rows, batch_size=2)


def keras_tagger(k):
    class Tagger(k.Model):
        def __init__(self):
            super().__init__()
            self.ids = k.layers.StringLookup(vocabulary=["a", "b"])
            self.embed, self.out = k.layers.Embedding(3, 4, "glorot_uniform"), k.layers.Dense(2)

        def call(self, features):
            ids = self.ids(features["words"])
            return {"logits": self.out(self.embed(ids)), "mask": tf.cast(ids > 0, tf.float32)}

    return Tagger


def masked_loss(labels, out, features):
    mask = tf.cast(tf.not_equal(features["words"], ""), tf.float32)
    return tf.reduce_sum(mask * cross_entropy(labels, out["logits"])) / tf.reduce_sum(mask)


@pytest.mark.parametrize("flavour", [keras, tf_keras])
def test_a_swapped_model_may_look_words_up_and_its_loss_may_take_features(flavour):
    task = tagger()
    tpu_compat.assert_parity(task, task.replace(model=keras_tagger(flavour), loss=masked_loss), 1)


@pytest.mark.slow
def test_a_mask_among_the_outputs_is_no_alarm_and_hides_none(tmp_path):
    task = tagger()
    parts = dict(loss=masked_loss, optimizer=lambda: keras.optimizers.SGD(0.1))
    native = task.replace(model=keras_tagger(keras), **parts)
    assert "output mask" in str(tpu_compat.assert_parity(task, native, 1).not_compared)

    class Scaled(keras_tagger(keras)):
        def call(self, features):
            return tf.nest.map_structure(lambda value: 2 * value, super().call(features))

    assert (
        tpu_compat.compare(task, native.replace(model=Scaled), 1).first_difference.stage
        == "forward"
    )
    words = lambda y, out, features: tf.strings.length(features["words"])  # noqa: E731
    scores = Trainer(native.replace(metrics={"length": words})).train(1).evaluate(1)
    assert scores["length"] == 0.5


def first_difference(reference, candidate, steps=2):
    return tpu_compat.compare(reference, candidate, steps).first_difference


def descending(**options):
    return original(optimizer=lambda: tf.train.GradientDescentOptimizer(0.1), norm=False, **options)


def sgd_port(activation="tanh", **options):
    return port(
        model=lambda: keras_model(norm=False, activation=activation),
        optimizer=lambda: tf_keras.optimizers.SGD(0.1, **options),
    )


@pytest.mark.slow
def test_clipping_that_never_acts_in_the_compared_steps_is_tried():
    clipping = descending(clip=lambda gradients: tf.clip_by_global_norm(gradients, 50.0)[0])
    assert "clips to 50" in first_difference(clipping, sgd_port()).cause
    assert "does not clip" in first_difference(descending(), sgd_port(clipnorm=50.0)).cause
    report = tpu_compat.assert_parity(clipping, sgd_port(global_clipnorm=50.0), 2)
    assert "also agree for a gradient norm" in str(report)


@pytest.mark.slow
def test_clipping_that_cannot_be_tried_is_listed():
    report = tpu_compat.compare(descending(), sgd_port(clipnorm=50.0), 1, replicas=2)
    assert any(item.startswith("clipping") for item in report.not_compared)


def test_gelus_form_is_told_although_the_inputs_are_narrow():
    def narrow(approximate):
        return lambda x: tf.compat.v2.nn.gelu(x / 100, approximate)

    found = first_difference(descending(activation=narrow(True)), sgd_port(narrow(False)))
    assert found.name == "GELU" and "approximate=True" in found.cause


def test_bias_correction_is_named():
    class Stepping(optimization.AdamWeightDecayOptimizer):
        def apply_gradients(self, pairs, global_step, name=None):
            with tf.control_dependencies([super().apply_gradients(pairs)]):
                return global_step.assign_add(1)

    adam = lambda: tf_keras.optimizers.Adam(0.01, epsilon=1e-6)  # noqa: E731
    found = first_difference(original(optimizer=lambda: Stepping(0.01)), port(optimizer=adam))
    assert "bias correction: only the candidate" in found.cause


SCRIPT = """
    import sys
    import tensorflow as tf

    def model_fn(features, mode, params):
        w = tf.get_variable("w", initializer=params["start"])
        loss = tf.reduce_mean(w * features) + len(params)
        return tf.estimator.EstimatorSpec(mode, w * features, loss, tf.train.get_global_step().assign_add(1))

    estimator = tf.estimator.Estimator(model_fn, sys.argv[1], params={"start": 2.0})
    estimator.train(lambda: tf.data.Dataset.from_tensors([1.0, 1.0]).repeat(), steps=10**9)
    print(estimator.evaluate(lambda: tf.data.Dataset.from_tensors([3.0]))["loss"])
"""


@pytest.fixture
def own_project(monkeypatch):
    """A script's dialect holds for the rest of the process."""
    monkeypatch.setattr(import_hook._project, "around_script", None)


def test_a_port_and_its_helpers_do_not_take_the_scripts_dialect(tmp_path, load, own_project):
    drop = "import tensorflow as tf\ndrop = lambda: tf.nn.dropout(tf.ones([2]), 0.0)\n"
    write(tmp_path / "noise.py", drop)
    argv = [str(write(tmp_path / "old" / "train.py", SCRIPT)), str(tmp_path / "run")]
    ported = load(
        f"import keras, tpu_compat\ntpu_compat.Task.from_script({argv})\nimport noise\n{drop}"
    )
    assert ported.drop().numpy().tolist() == [1, 1]
    with pytest.raises(AmbiguousDialectError):
        ported.noise.drop()


def test_a_task_comes_from_any_call_of_an_unedited_script(tmp_path, own_project):
    argv = [write(tmp_path / "train.py", SCRIPT), tmp_path / "run"]
    task = Task.from_script(argv, at="evaluate", params={"start": 5.0})
    assert (task.batch_size, Trainer(task).evaluate()["loss"]) == (1, 5 * 3 + 1)
    assert Task.from_script(argv).batch_size == 2
    assert tf.executing_eagerly() and not (tmp_path / "run").exists()
    with pytest.raises(InputFileError, match="without calling export, after its train, evaluate"):
        Task.from_script(argv, at="export")


def test_a_task_keeps_the_hooks_of_its_call_that_change_numbers(tmp_path, own_project):
    hook = """
    class Load(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            tf.trainable_variables()[0].load(7.0, session)

    estimator = """
    source = SCRIPT.replace("\n    estimator = ", hook).replace(
        "[3.0]))", "[3.0]), hooks=[Load()])"
    )
    task = Task.from_script([write(tmp_path / "train.py", source), tmp_path / "run"], "evaluate")
    assert (
        Trainer(task, "legacy").evaluate()["loss"] == Trainer(task).evaluate()["loss"] == 7 * 3 + 1
    )


class Halving(tf.train.LoggingTensorHook):
    def after_run(self, context, values):
        weight = tf.trainable_variables()[0]
        weight.load(context.session.run(weight) / 2, context.session)


class EveryStep(tf.train.LoggingTensorHook):
    def __init__(self):
        super().__init__([], every_n_iter=1)


def test_a_hook_is_judged_by_whose_code_it_runs_and_not_by_its_name(tmp_path):
    named = type("StopAtNothing", (tf.train.SessionRunHook,), {"end": lambda self, session: None})()
    halving, patched = Halving([], every_n_iter=1), tf.train.StopAtStepHook(1)
    patched.after_run = halving.after_run
    stock = [EveryStep(), tf.train.StopAtStepHook(1), tf.train.CheckpointSaverHook("run", 1)]
    assert hooks_with_effects([*stock, named, halving, patched]) == [named, halving, patched]


def test_a_subclass_of_the_saver_runs_in_a_proof_but_saves_nothing(tmp_path):
    class Saver(tf.train.CheckpointSaverHook):
        def before_run(self, context):
            steps.append(1)
            return super().before_run(context)

    steps = []
    with tf.Graph().as_default():
        step = tf.assign_add(tf.train.create_global_step(), 1)
        hooks = hooks_with_effects([Saver(str(tmp_path), save_steps=1, saver=tf.train.Saver())])
        with tf.train.MonitoredSession(hooks=hooks) as session:
            session.run(step)
    assert steps == [1] and tf.train.latest_checkpoint(str(tmp_path)) is None


def test_a_task_names_the_hooks_that_it_leaves_out(tmp_path, own_project, caplog):
    source = SCRIPT.replace("steps=10**9", "hooks=[tf.train.StopAtStepHook(3)]")
    Task.from_script([write(tmp_path / "train.py", source), tmp_path / "run"])
    assert "leaves out the script's StopAtStepHook" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("example", [pytest.param("bert", marks=pytest.mark.thorough), "tagger"])
def test_an_example_passes_parity_with_dropout_and_resumes(example, tmp_path):
    home = ROOT / "examples" / example
    options = ["--port", home / "port.py", "--steps", 3, "--html", tmp_path / "report.html"]
    done = command("parity", *options, home / "train.py", "--model_dir", home / "tf1")
    assert "SAME: the original" in done.stdout and "from global step 40" in done.stdout
    assert not re.search(
        r"(forward|gradients|update) +not compared|ambiguous|be refused", done.stdout + done.stderr
    )
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("train.py", "model.ckpt-40", ">40<"))
    assert "step 44: loss" in python("port.py", cwd=home).stdout
    assert sum("tpu_compat" in line for line in (home / "port.py").read_text().splitlines()) <= 10
