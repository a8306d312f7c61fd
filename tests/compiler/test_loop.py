"""A port's loop.py, on a model of one weight whose steps can be counted by hand."""

import argparse
import json
import os
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

from tpu_compat.porting.runtime.loop import calls, checkpoints, devices, exporting, run, stopping


class Trainer:
    """Its weight is the sum of the batches that it has seen."""

    def __init__(self, stride=1):
        self.model = keras.Sequential(
            [keras.Input([1]), keras.layers.Dense(1, None, False, "zeros", name="d")], name="m"
        )
        self.global_step, self.stride = (
            tf.Variable(0, dtype=tf.int64),
            tf.Variable(stride, dtype=tf.int64),
        )

    def train_step(self, features, labels):
        self.model.weights[0].assign_add(features)
        self.global_step.assign_add(self.stride)
        return tf.constant(0.0)

    def checkpoint(self):
        return tf.train.Checkpoint(state=checkpoints.state_of(self))


class Evaluator:
    def __init__(self, model):
        self.model = model

    def forward(self, features, labels):
        return self.model(features)

    def update(self, features, labels, outputs):
        pass

    def results(self):
        return {"loss": abs(self.model.weights[0][0, 0] - 4)}


def ones(count=-1):
    return lambda: tf.data.Dataset.from_tensors([[1.0]]).repeat(count)


@pytest.fixture
def started(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "HERE", tmp_path)
    (tmp_path / "checkpoint").mkdir()
    names = {
        "variables": {"model/m/d/kernel": {"name": "w"}, "global_step": {"name": "global_step"}},
        "loaded": [],
    }
    (tmp_path / "checkpoint" / "tf1_names.json").write_text(json.dumps(names))
    Trainer().checkpoint().write(str(tmp_path / "checkpoint" / "training"))

    def start(stride=1, every=None, **given):
        flags = (
            dict(
                mode=None, last_step=None, most_batches=None, tf1_checkpoint=None, from_scratch=True
            )
            | given
        )
        trainer, strategy = Trainer(stride), tf.distribute.get_strategy()
        flags = argparse.Namespace(model_dir=str(tmp_path / "run"), **flags)
        return run.Run(
            strategy,
            trainer,
            run.training_loop(strategy, trainer),
            flags,
            calls.RunConfig(every),
            evaluator=Evaluator,
        )

    return start


def weight(made):
    return made.trainer.model.weights[0].numpy().item()


def test_a_training_ends_at_its_step_or_with_its_input_and_is_resumed(started):
    made = started()
    made.train(ones(), steps=3)
    made.train(ones(), max_steps=2)
    made.train(ones(2))
    made.train(ones(), hooks=[stopping.StopAtStep(num_steps=4)])
    assert (made.step, weight(made), started().step, weight(started())) == (9, 9, 9, 9)


def test_a_training_that_goes_on_counts_from_its_first_step(started):
    """As a JAX run's does. Once it has had its steps, it takes no more."""
    made = started()
    made.train(ones(), steps=3)
    made.first_step = lambda: 1
    for _ in range(2):
        made.train(ones(), hooks=[stopping.StopAtStep(num_steps=4)])
        assert made.step == 5


def test_a_shared_hook_that_has_stopped_leaves_each_later_training_one_step(started):
    made, stop = started(), stopping.StopAtStep(num_steps=4)
    for step in (4, 5, 6):  # as on TF 1.15
        made.train(ones(), hooks=[stop])
        assert made.step == step


def test_a_step_that_counts_twice_does_not_overshoot(started):
    made = started(stride=2)
    made.train(ones(), max_steps=300)
    assert (made.step, weight(made)) == (300, 150)


def test_no_nan_is_saved(started):
    made = started(every=2)
    with pytest.raises(FloatingPointError, match="kernel is NaN at step 4"):
        made.train(lambda: tf.data.Dataset.from_tensor_slices([[[1.0]]] * 2 + [[[np.nan]]] * 9))
    assert (started().step, weight(started())) == (2, 2)


def test_sigterm_saves(started):
    made = started(every=5)
    with pytest.raises(SystemExit) as stop:
        made.train(ones(), after_save=lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert stop.value.code == 143 and 5 < started().step == weight(started()) == made.step


def test_early_stopping_and_the_exporters_follow_the_evaluations(started, tmp_path):
    def serving():
        return argparse.Namespace(save=lambda model, path: os.mkdir(path))

    exporters = [
        kind(name, serving)
        for kind, name in ((exporting.BestExporter, "b"), (exporting.FinalExporter, "f"))
    ]
    exporters.append(exporting.LatestExporter("l", serving, keep=3))
    made, patience = (
        started(every=2),
        stopping.EarlyStopping("loss", False, patience_steps=4, every_steps=1),
    )
    made.train_and_evaluate(ones(), ones(1), 50, [patience], throttle_secs=0, exporters=exporters)
    assert [each["global_step"] for each in made.history("eval")] == [2, 4, 6, 8, 9]
    assert {
        each.name: len([*each.iterdir()]) for each in (tmp_path / "run" / "export").iterdir()
    } == {"b": 2, "l": 3}


def test_a_mode_makes_only_its_calls_and_each_once(started):
    made, rows = started(mode="eval"), ones(1)
    for _ in range(3):
        made.train(ones(), steps=1)
        made.evaluate(rows)
    assert (made.step, len(made.history("eval"))) == (0, 1)
    with pytest.raises(SystemExit, match="makes no predict call"):
        started(mode="predict").finish()


def test_a_newer_tf1_checkpoint_comes_in_and_one_that_does_not_fit_is_refused(started, tmp_path):
    def saved(name, value):
        tensors = [tf.constant(value), tf.constant(7, tf.int64)]
        tf.raw_ops.SaveV2(
            prefix=str(tmp_path / name),
            tensor_names=["w", "global_step"],
            shape_and_slices=["", ""],
            tensors=tensors,
        )
        return str(tmp_path / name)

    with pytest.raises(SystemExit, match="has no w of shape"):
        started(tf1_checkpoint=saved("wide", [[1.0, 2.0]]))
    made = started(tf1_checkpoint=saved("new", [[5.0]]))
    made.train(ones(), steps=1)
    assert (made.step, weight(made), started(tf1_checkpoint=str(tmp_path / "new")).step) == (
        8,
        6,
        8,
    )


@pytest.mark.parametrize(("uneven", "last"), [("cut", [[], [4]]), ("copy", [[4], [4]])])
def test_a_short_last_batch_is_cut_or_copied(uneven, last):
    strategy = argparse.Namespace(
        num_replicas_in_sync=2,
        distribute_datasets_from_function=lambda make: make(tf.distribute.InputContext(1, 0, 2)),
    )
    shares = devices.distributed(strategy, lambda: tf.data.Dataset.range(5).batch(4), uneven)
    assert [each.numpy().tolist() for each in shares] == [[0, 1], [2, 3], *last]
