"""One Task on both backends, and a port one part at a time."""

import shutil

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf1
import tensorflow.compat.v2 as tf
import tf_keras
from models import (
    LABELS,
    POINTS,
    cross_entropy,
    decay,
    input_fn,
    keras_adam,
    keras_model,
    one_epoch,
    original,
    port,
)
from support import assert_same, batches, descend_in_numpy, python, rows, variables

import tpu_compat
from tpu_compat import Task, Trainer

OPTIMIZERS = {
    "adam": lambda: keras_adam(global_clipnorm=0.5),
    "legacy rmsprop": lambda: tf_keras.optimizers.legacy.RMSprop(0.01, momentum=0.5, clipvalue=0.1),
    "nadam": lambda: tf_keras.optimizers.Nadam(0.01),
    "v1 momentum": lambda: tf1.train.MomentumOptimizer(decay(), 0.9),
    "v1 adam, rate from plain ops": lambda: tf1.train.AdamOptimizer(
        0.01 * tf.cast(tf1.train.get_or_create_global_step() + 1, tf.float32)
    ),
}


def test_against_numpy(backend, tmp_path):
    task = Task(
        model=lambda: tf_keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros"),
        input_fn=rows(),
        loss=lambda labels, outputs: (outputs[:, 0] - labels) ** 2,
        optimizer=lambda: tf_keras.optimizers.SGD(0.1),
        batch_size=8,
    )
    trainer = Trainer(task, backend=backend, model_dir=tmp_path).train(steps=3).train(max_steps=5)
    expected, _ = descend_in_numpy(batches(3) + batches(2))
    np.testing.assert_allclose(trainer.get_variable_value("dense/kernel")[:, 0], expected, 1e-5)
    assert trainer.get_variable_names() == ["dense/kernel", "global_step"]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_backends_agree_and_share_a_model_dir(tmp_path, optimizer):
    task = port(optimizer=OPTIMIZERS[optimizer])
    for name, order in (("a", ("legacy", "modern")), ("b", ("modern", "legacy"))):
        for backend in order:
            Trainer(task, backend=backend, model_dir=tmp_path / name, seed=3).train(steps=4)
    for step in (0, 4, 8):
        assert_same(
            *(variables(tmp_path / name / f"model.ckpt-{step}") for name in "ab"), 1e-4, 1e-6
        )
    assert np.any(variables(tmp_path / "a")["batch_normalization/moving_mean"])


def test_evaluate_and_predict(tmp_path):
    metrics = {
        "accuracy": tf_keras.metrics.SparseCategoricalAccuracy,
        "top": lambda labels, logits: tf.reduce_max(logits, 1),
    }
    task = port(metrics=metrics, input_fn=one_epoch)
    Trainer(task, model_dir=tmp_path).train()
    model = keras_model()
    model(POINTS)
    tpu_compat.load_tf1_weights(model, tmp_path)
    logits = model(POINTS[:21]).numpy()
    each = cross_entropy(LABELS[:21], logits).numpy()
    expected = {
        "loss": np.mean([part.mean() for part in np.split(each, [8, 16])]) + sum(model.losses),
        "accuracy": np.mean(logits.argmax(1) == LABELS[:21]),
        "top": logits.max(1).mean(),
        "global_step": 3,
    }
    for backend in ("legacy", "modern"):
        trainer = Trainer(task, backend=backend, model_dir=tmp_path)
        assert_same(trainer.evaluate(), expected)
        np.testing.assert_allclose(list(trainer.predict()), logits, 1e-5, 1e-6)


def test_label_key_and_input_keys(backend):
    class Pair(tf_keras.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight("w", [], initializer="ones")

        def call(self, a, b):
            return self.w * a - b

    task = Task(
        model=Pair,
        input_fn=lambda params: tf.data.Dataset.from_tensors(
            {"b": [1.0], "a": [params["a"]], "y": [0.0]}
        ),
        loss=tf_keras.losses.MeanSquaredError(),
        batch_size=1,
        params={"a": 4.0},
        label_key="y",
        input_keys=["a", "b"],
    )
    assert Trainer(task, backend=backend).evaluate()["loss"] == 9


def test_tensor_equality_is_element_wise_on_both(backend):
    task = port(
        model=lambda: tf_keras.layers.Lambda(lambda x: tf.cast(x[:, :1] != 0, tf.float32)),
        loss=lambda labels, ones: ones[:, 0] * tf.cast(labels == 1, tf.float32),
    )
    assert Trainer(task, backend).evaluate(1)["loss"] == np.mean(LABELS[:8] == 1) > 0


def test_keras_3_on_modern_only(tmp_path):
    task = port(model=lambda: keras_model(keras), optimizer=lambda: keras_adam(keras))
    Trainer(port(), model_dir=tmp_path / "two").train(steps=2)
    shutil.copytree(tmp_path / "two", tmp_path / "three")
    Trainer(port(), model_dir=tmp_path / "two").train(steps=4)
    Trainer(task, model_dir=tmp_path / "three").train(steps=4)
    assert_same(variables(tmp_path / "three"), variables(tmp_path / "two"), 1e-4, 1e-5)
    with pytest.raises(tpu_compat.UnsupportedError, match="Keras 3"):
        Trainer(task, backend="legacy").train(steps=1)


def test_a_native_task_never_imports_estimator():
    program = """
import sys, keras, tensorflow as tf, tpu_compat
task = tpu_compat.Task(
    model=lambda: tf.keras.layers.Dense(1), optimizer=keras.optimizers.Adam, batch_size=1,
    input_fn=lambda params: tf.data.Dataset.from_tensors(([[1.0]], [[2.0]])), loss=keras.losses.Huber())
trainer = tpu_compat.Trainer(task).train()
print(trainer.evaluate()["global_step"], len(list(trainer.predict())), "tensorflow_estimator" in sys.modules)
"""
    assert python("-c", program).stdout.split() == ["1", "1", "False"]


SWAPS = {
    "model": dict(model=keras_model),
    "keras 3 model": dict(model=lambda: keras_model(keras)),
    "loss": dict(loss=cross_entropy),
    "optimizer": dict(optimizer=keras_adam),
    "keras 3 optimizer": dict(optimizer=lambda: keras_adam(keras)),
    "v1 optimizer": dict(optimizer=lambda: tf1.train.AdamOptimizer(decay())),
    "input": dict(input_fn=lambda params: input_fn(params).prefetch(1)),
    "model and optimizer": dict(model=keras_model, optimizer=keras_adam),
    "all": dict(model=keras_model, optimizer=keras_adam, loss=cross_entropy),
}


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    """A run begun on legacy, and where the original goes from there."""
    folder = tmp_path_factory.mktemp("begun")
    Trainer(original(), "legacy", folder / "start", seed=0).train(steps=2)
    shutil.copytree(folder / "start", folder / "end")
    trainer = Trainer(original(), "legacy", folder / "end").train(steps=4)
    return folder / "start", variables(folder / "end"), trainer.evaluate(2), next(trainer.predict())


@pytest.mark.parametrize(
    ("swap", "backend"),
    [*((swap, "modern") for swap in SWAPS), ("model and optimizer", "legacy"), ("all", "legacy")],
)
def test_a_swapped_part_continues_the_same_run(begun, tmp_path, swap, backend):
    start, weights, scores, first = begun
    shutil.copytree(start, tmp_path / "run")
    trainer = Trainer(original().replace(**SWAPS[swap]), backend, tmp_path / "run").train(steps=4)
    found = variables(tmp_path / "run")
    assert weights.keys() - found.keys() <= {"beta1_power", "beta2_power"}
    assert_same(found, {name: weights[name] for name in found}, 1e-4, 1e-5)
    np.testing.assert_allclose(trainer.evaluate(2)["loss"], scores["loss"], 1e-4)
    if swap != "all":
        assert_same(next(trainer.predict()), first, 1e-4)


@pytest.mark.parametrize(
    "swap",
    [
        dict(model=lambda: keras_model(l2=0)),
        dict(model=lambda: keras_model(activation="relu")),
        dict(loss=lambda labels, logits: 2 * cross_entropy(labels, logits)),
        dict(optimizer=lambda: keras_adam(learning_rate=0.001)),
    ],
)
def test_a_swapped_part_is_what_runs(begun, tmp_path, swap):
    shutil.copytree(begun[0], tmp_path / "run")
    Trainer(original().replace(**swap), model_dir=tmp_path / "run").train(steps=4)
    assert (
        np.abs(variables(tmp_path / "run")["hidden/kernel"] - begun[1]["hidden/kernel"]).max()
        > 1e-3
    )


def test_mistakes_name_their_cause(begun):
    with pytest.raises(TypeError, match="model=lambda"):
        port(model=keras_model())
    with pytest.raises(ValueError, match="label_key names the feature 'y'"):
        Trainer(port(label_key="y")).train(steps=1)
    with pytest.raises(ValueError, match="repeats forever"):
        Trainer(port()).evaluate()
    with pytest.raises(ValueError, match="norm/gamma.*missing variable"):
        Trainer(original().replace(model=lambda: keras_model(norm=False))).train(steps=1)
    with pytest.raises(ValueError, match="not written with this optimizer"):
        Trainer(port(optimizer=tf_keras.optimizers.Adagrad), model_dir=begun[0]).train(steps=1)
