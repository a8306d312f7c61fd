"""Weights, optimizers and datasets, carried across by hand."""

import json

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf1
import tensorflow.compat.v2 as tf
import tf_keras
from models import POINTS, cross_entropy, decay, input_fn, keras_model, original
from support import Spec, two_cpus, variables

import tpu_compat
from tpu_compat import Task, Trainer
from tpu_compat.checkpoints import state
from tpu_compat.errors import CheckpointError, ConversionError

train = tf1.train


def built(model, width=5):
    model(np.zeros((1, width), np.float32))
    return model


def stack(*names, width=2):
    return built(
        tf_keras.Sequential([tf_keras.layers.Dense(2, use_bias=False, name=n) for n in names]),
        width,
    )


def checkpoint_of(folder, *names):
    state.write(str(folder / "c"), {n: np.full((2, 2), i, np.float32) for i, n in enumerate(names)})
    return folder / "c"


@pytest.mark.parametrize("flavour", [tf_keras, keras])
def test_weights_go_into_a_hand_written_model_and_back(tmp_path, flavour):
    trainer = Trainer(original(), "legacy", tmp_path / "tf1").train(steps=3)
    expected = next(trainer.predict())["p"]
    model = built(keras_model(flavour))
    report = tpu_compat.load_tf1_weights(model, tmp_path / "tf1")
    np.testing.assert_allclose(tf.nn.softmax(model(POINTS))[0], expected, 1e-5)
    assert len(report.loaded) == 8 and "hidden/kernel/Adam" in report.skipped and not report.missing
    tpu_compat.save_tf1_weights(model, tmp_path / "back" / "model.ckpt", mapping=report.loaded)
    np.testing.assert_array_equal(
        next(Trainer(original(), "legacy", tmp_path / "back").predict())["p"], expected
    )


def test_matching_rules(tmp_path):
    def load(model, *names, **options):
        tpu_compat.load_tf1_weights(model, checkpoint_of(tmp_path, *names), **options)
        return [int(weight[0, 0]) for weight in model.weights]

    assert load(stack("key", "query"), "net/query/weights", "net/key/weights") == [1, 0]
    numbered = ("dense/kernel", "dense_10/kernel", "dense_2/kernel")
    assert load(stack("a", "b", "c"), *numbered, allow_ambiguous=True) == [0, 2, 1]
    with pytest.raises(CheckpointError, match="ambiguous.*mapping="):
        load(stack("a", "b"), "query/kernel", "key/kernel")
    assert load(stack("a", "b"), "query/kernel", "key/kernel", allow_ambiguous=True) == [1, 0]
    assert load(
        stack("a", "b"), "query/kernel", "key/kernel", mapping={"query/kernel": "a/kernel"}
    ) == [0, 1]
    (tmp_path / "map.json").write_text(json.dumps({"a/kernel": "key/kernel"}), "utf-8-sig")
    assert load(stack("a", "b"), "query/kernel", "key/kernel", mapping=tmp_path / "map.json") == [
        1,
        0,
    ]
    with pytest.raises(CheckpointError, match="'typo/kernel'"):
        load(stack("a"), "a/kernel", mapping={"typo/kernel": "a/kernel"})


def test_a_failed_load_changes_nothing(tmp_path):
    model = stack("a", "b")
    before = model.get_weights()
    with pytest.raises(CheckpointError, match="lacks: .*b/kernel.*allow_partial"):
        tpu_compat.load_tf1_weights(model, checkpoint_of(tmp_path, "a/kernel"))
    np.testing.assert_array_equal(model.get_weights(), before)
    report = tpu_compat.load_tf1_weights(model, tmp_path / "c", allow_partial=True)
    assert [name[-8:] for name in report.missing] == ["b/kernel"]
    with pytest.raises(CheckpointError, match=r"shape \[2, 2\].*shape \[3, 2\]"):
        tpu_compat.load_tf1_weights(stack("a", width=3), tmp_path / "c")
    with pytest.raises(CheckpointError, match="Call it on a batch"):
        tpu_compat.load_tf1_weights(keras_model(), tmp_path / "c")


def continue_run(task, model, start, steps=5):
    optimizer = tpu_compat.to_keras_optimizer(task, model, checkpoint=start)
    for features, labels in task.input_fn({"batch_size": 8}).take(steps):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(cross_entropy(labels, model(features, training=True))) + sum(
                model.losses
            )
        optimizer.apply_gradients(
            zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        )
    return optimizer


RECIPES = {
    "sgd": (
        lambda: train.GradientDescentOptimizer(0.1),
        lambda g: [tf.clip_by_value(x, -0.05, 0.05) for x in g],
    ),
    "momentum": (
        lambda: train.MomentumOptimizer(decay(), 0.9, use_nesterov=True),
        lambda g: tf.clip_by_global_norm(g, 0.3)[0],
    ),
    "adam": (lambda: train.AdamOptimizer(decay()), lambda g: [tf.clip_by_norm(x, 0.1) for x in g]),
    "adagrad": (lambda: train.AdagradOptimizer(0.1), None),
    "adadelta": (lambda: train.AdadeltaOptimizer(1.0), None),
    "rmsprop": (lambda: train.RMSPropOptimizer(0.05), None),
    "centred rmsprop": (lambda: train.RMSPropOptimizer(decay(), momentum=0.5, centered=True), None),
    "ftrl": (
        lambda: train.FtrlOptimizer(
            0.1, l1_regularization_strength=0.01, l2_regularization_strength=0.1
        ),
        None,
    ),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_keras_optimizer_continues_the_run(tmp_path, recipe):
    optimizer, clip = RECIPES[recipe]
    task = original(optimizer=optimizer, clip=clip, norm=False)
    Trainer(task, "legacy", tmp_path, seed=0).train(steps=2).train(steps=5)
    for flavour in (tf_keras, keras):
        model = built(keras_model(flavour, norm=False))
        report = tpu_compat.load_tf1_weights(model, tmp_path / "model.ckpt-2")
        assert int(continue_run(task, model, tmp_path / "model.ckpt-2").iterations.numpy()) == 7
        for weight, name in zip(model.weights, report.loaded.values()):
            np.testing.assert_allclose(
                weight.numpy(), variables(tmp_path)[name], 1e-4, 1e-5, err_msg=name
            )


def test_clipping_that_waits_for_batch_norm_updates_is_recognised():
    task = original(clip=lambda gradients: tf.clip_by_global_norm(gradients, 0.3)[0])
    assert tpu_compat.to_keras_optimizer(task, built(keras_model())).global_clipnorm == 0.3


def test_a_saved_model_keeps_the_state_of_a_legacy_optimizer(tmp_path):
    task = original(optimizer=lambda: train.MomentumOptimizer(decay(), 0.9))
    Trainer(task, "legacy", tmp_path, seed=0).train(steps=2).train(steps=4)
    model = tpu_compat.to_keras(task, checkpoint=tmp_path / "model.ckpt-2")
    model.compile(tpu_compat.to_keras_optimizer(task, model, tmp_path / "model.ckpt-2"))
    model.save(tmp_path / "model.keras")
    model = tpu_compat.load_model(tmp_path / "model.keras")
    model.fit(input_fn({"batch_size": 8}).take(4), verbose=0)
    np.testing.assert_allclose(model.weights[0], variables(tmp_path)["hidden/kernel"], 1e-4, 1e-6)


def test_sparse_gradients_get_tf1s_row_wise_rule(tmp_path):
    def model_fn(features, labels, mode):
        logits = tf.gather(tf1.get_variable("embeddings", [20, 3]), features)
        loss = tf.reduce_mean(cross_entropy(labels, logits))
        return Spec(
            mode,
            loss=loss,
            train_op=train.RMSPropOptimizer(0.1).minimize(loss, train.get_global_step()),
        )

    ids = lambda params: input_fn(params).map(lambda x, y: (tf.cast(3 * abs(x[:, 0]), tf.int32), y))  # noqa: E731
    task = Task.from_model_fn(model_fn, ids, batch_size=8)
    Trainer(task, "legacy", tmp_path).train(steps=5)
    model = built(tf_keras.layers.Embedding(20, 3))
    tpu_compat.load_tf1_weights(model, tmp_path / "model.ckpt-0")
    continue_run(task, model, None)
    np.testing.assert_allclose(model.weights[0], variables(tmp_path)["embeddings"], 1e-4, 1e-6)
    with pytest.raises(ConversionError, match="no Keras 3 optimizer"):
        tpu_compat.to_keras_optimizer(task, built(keras.layers.Embedding(20, 3)))


def test_optimizers_without_a_counterpart_say_why():
    model = built(keras_model())
    cases = [
        (
            dict(optimizer=lambda: train.AdagradDAOptimizer(0.1, train.get_global_step())),
            "AdagradDA",
        ),
        (dict(clip=lambda found: [tf.sign(each) for each in found]), "not plain clipping"),
    ]
    for choices, why in cases:
        with pytest.raises(ConversionError, match=f"{why}.*task.replace"):
            tpu_compat.to_keras_optimizer(original(**choices), model)


def test_to_distributed_dataset():
    strategy = two_cpus()
    features, _ = next(iter(tpu_compat.to_distributed_dataset(input_fn, strategy, batch_size=8)))
    np.testing.assert_array_equal(
        strategy.experimental_local_results(features), POINTS[:8].reshape(2, 4, 5)
    )
    with pytest.raises(ValueError, match="not divisible"):
        tpu_compat.to_distributed_dataset(input_fn, strategy, batch_size=7)
