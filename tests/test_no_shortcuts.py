"""Nothing is read ahead, or kept from an earlier call, where a script could tell."""

import itertools
import json
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras
from support import ROOT, Spec, assert_same, command, estimator, judged_by_tf1, write
from tensorflow.contrib import lookup

from tpu_compat import Task, Trainer, options
from tpu_compat.modern import GraphRun

READER = """
import itertools, json, tempfile, time
import tensorflow.compat.v1 as tf

def model_fn(features, mode):
    step = tf.train.get_global_step()
    seen = tf.get_variable("seen", initializer=tf.zeros([6], tf.int64), trainable=False)
    pause = tf.py_func(lambda _: time.sleep(0.02), [features], [])
    with tf.control_dependencies([tf.scatter_update(seen, step, features[0]), pause]):
        return tf.estimator.EstimatorSpec(mode, loss=tf.zeros([]), train_op=step.assign_add(1))

def stream(numbers):
    return tf.data.Dataset.from_generator(lambda: (n for n in numbers), tf.int64, [])

def by_step():
    step = tf.train.get_global_step()
    return tf.data.Dataset.range(99).map(lambda _: step + 0).batch(1)

counts = [itertools.count() for _ in range(2)]
found = []
for input_fn in (
    by_step,
    lambda: stream(counts[0]).map(lambda n: n + 0).batch(1),
    lambda: tf.data.make_one_shot_iterator(stream(counts[1]).batch(1)).get_next(),
):
    trainer = tf.estimator.Estimator(model_fn, tempfile.mkdtemp())
    trainer.train(input_fn, steps=3).train(input_fn, steps=3)
    found.append(trainer.get_variable_value("seen").tolist())
print(json.dumps(found))
"""


def test_a_pipeline_with_effects_or_state_is_not_read_ahead(backend, tmp_path):
    done = command("run", "--backend", backend, write(tmp_path / "reader.py", READER))
    assert json.loads(done.stdout) == [[0, 1, 2, 3, 4, 5]] * 3


def test_no_shortcut_changes_what_tf_1_15_gives(backend, tmp_path):
    """At the default jit, with XLA from the first step, as in a training that is resumed."""
    text = (ROOT / "tests" / "programs" / "shortcuts.py").read_text()
    program = write(
        tmp_path / "shortcuts.py",
        f"import tpu_compat.modern.loop as loop; loop.PLAIN_STEPS = 0\n{text}",
    )
    done = command("run", "--backend", backend, program, tmp_path / "found")
    assert backend == "legacy" or "XLA compiles" in done.stderr
    assert_same(json.loads((tmp_path / "found").read_text()), judged_by_tf1("shortcuts")[1])


class Translator:
    """An estimator whose predictions depend on a setting and on a vocabulary file."""

    def __init__(self, folder, backend="modern", **options):
        self.scale, self.calls, self.vocabulary = 1, 0, write(folder / "words", "a\nb\n")
        self.estimator = estimator(self.model_fn, folder, backend, **options)
        self.estimator.train(self.input_fn, steps=1)

    def model_fn(self, features, mode):
        if mode == "train":
            return Spec(mode, loss=tf.zeros([]), train_op=tf.train.get_global_step().assign_add(1))
        self.calls += 1
        table = lookup.index_table_from_file(str(self.vocabulary), num_oov_buckets=1)
        ids = table.lookup(features)
        return Spec(mode, tf.cond(tf.size(ids) > 0, lambda: ids * self.scale, lambda: ids))

    def input_fn(self, words="ab"):
        return tf.data.Dataset.from_tensor_slices([*words]).batch(2)

    def __call__(self, words="ab"):
        """The predictions, and whether the model had to be loaded."""
        with mock.patch.object(GraphRun, "open", autospec=True, side_effect=GraphRun.open) as loads:
            return [*self.estimator.predict(lambda: self.input_fn(words))], loads.called


def test_a_repeated_predict_loads_anew_exactly_when_something_has_changed(tmp_path):
    translate = Translator(tmp_path)
    assert translate() == ([0, 1], True)
    assert translate("bab") == ([1, 0, 1], False)
    translate.scale = 10
    assert translate() == ([0, 10], True)
    translate.vocabulary.write_text("b\na\n")
    assert translate() == ([10, 0], True)
    assert [translate() for _ in range(8)] == [([10, 0], False)] * 8
    translate.estimator.train(translate.input_fn, steps=1)
    assert translate() == ([10, 0], True)
    assert translate.calls == 13


def test_reuse_model_skips_the_model_fn(tmp_path, capsys):
    translate = Translator(tmp_path / "modern", reuse_model=True)
    assert [translate(), translate("ba"), translate.calls] == [([0, 1], True), ([1, 0], False), 1]
    Translator(tmp_path / "legacy", "legacy", reuse_model=True)()
    assert "reuse_model has no effect on the legacy backend" in capsys.readouterr().err


def test_a_trainer_reuses_its_model_until_the_checkpoint_changes(tmp_path, capsys):
    modes = []

    def model_fn(features, mode):
        modes.append(mode)
        step = tf.train.get_global_step()
        if mode == "train":
            return Spec(mode, loss=tf.zeros([]), train_op=step.assign_add(1))
        return Spec(mode, features * step)

    def arrays():
        return tf.data.Dataset.from_tensor_slices(np.int64([1, 2])).batch(2)

    def needs_the_step():
        assert tf.train.get_global_step() is not None
        return tf.data.Dataset.range(5, 7).batch(2)

    task = Task.from_model_fn(model_fn, arrays, batch_size=2)
    trainer = Trainer(task, "modern", tmp_path, reuse_model=True).train(steps=1)
    found = [[*trainer.predict(input_fn=each)] for each in (None, arrays, needs_the_step)]
    assert (found, modes.count("infer")) == ([[1, 2], [1, 2], [5, 6]], 1)
    assert [*trainer.train(steps=1).predict()] == [2, 4]
    assert "no effect" not in capsys.readouterr().err


def test_a_native_task_says_that_the_flag_to_reuse_has_no_effect(backend, capsys):
    options.process_defaults["reuse_model"] = True
    task = Task(
        model=lambda: tf_keras.layers.Dense(1, kernel_initializer="ones"),
        input_fn=lambda: tf.data.Dataset.from_tensors([[1.0, 2.0]]),
        batch_size=1,
    )
    trainer = Trainer(task, backend)
    assert [next(trainer.predict()) for _ in range(2)] == [3, 3]
    assert capsys.readouterr().err.count("reuse_model has no effect") == 1


@pytest.mark.parametrize("kind", ["py_func", "saver", "local"])
def test_a_repeated_predict_sees_a_change_outside_the_ops_that_it_runs(kind, tmp_path):
    numbers = itertools.count(1)

    def model_fn(features, mode):
        a, b = (tf.get_variable(name, initializer=float(at)) for at, name in enumerate("ab", 1))
        if mode == "train":
            return Spec(mode, loss=a + b, train_op=tf.train.get_global_step().assign_add(1))
        number, saver = next(numbers), None
        if kind == "saver":
            stored = dict(zip("ab" if number == 1 else "ba", (a, b)))
            saver = tf.train.Saver({**stored, "global_step": tf.train.get_global_step()})
        elif kind == "local":
            a = tf.Variable(
                float(number), trainable=False, collections=[tf.GraphKeys.LOCAL_VARIABLES]
            )
        else:
            a = tf.py_func(lambda: np.float32(number), [], tf.float32, stateful=False)
        return Spec(mode, features * 0 + a, scaffold=tf.train.Scaffold(saver=saver))

    def input_fn():
        return tf.data.Dataset.from_tensors([0.0])

    trainer = estimator(model_fn, tmp_path, "modern").train(input_fn, steps=1)
    assert [next(trainer.predict(input_fn)) for _ in range(2)] == [1, 2]
