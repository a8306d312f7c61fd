"""A TF1 run goes on under a Keras optimizer, judged by Google's Estimator going on with it."""

import pkgutil

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras
from bert import optimization
from models import LABELS, POINTS, cross_entropy, decay, original
from support import Spec, assert_same, variables

import tpu_compat
from tpu_compat import Task, Trainer
from tpu_compat.errors import CheckpointError, ConversionError

train, IDS = tf.train, (3 * abs(POINTS[:, :2])).astype(np.int32)


def contrib(name, *args, **kwargs):
    return lambda: pkgutil.resolve_name(f"tensorflow.contrib.opt.{name}")(*args, **kwargs)


def batches(params):
    return tf.data.Dataset.from_tensor_slices((IDS, LABELS)).repeat().batch(8, True)


def task_of(optimizer, averages=None, waits=True, **dense):
    """A sparse embedding and a dense layer."""

    def model_fn(features, labels, mode):
        vectors = tf.gather(tf.get_variable("embeddings", [20, 4]), features)
        logits = tf.layers.dense(tf.reshape(vectors, [-1, 8]), 3, name="out", **dense)
        average = averages and averages()
        loss = None if mode == "infer" else tf.reduce_mean(cross_entropy(labels, logits))
        if mode != "train":
            saver = average and train.Saver(average.variables_to_restore())
            return Spec(mode, logits, loss, scaffold=train.Scaffold(saver=saver))
        weights = tf.trainable_variables()
        gradients = tf.gradients(loss, weights)
        with tf.control_dependencies(gradients[1:] + [gradients[0].values] if waits else []):
            update = optimizer().apply_gradients(list(zip(gradients, weights)))
        with tf.control_dependencies([update]):
            update = train.get_global_step().assign_add(1)
        with tf.control_dependencies([update]):
            return Spec(mode, loss=loss, train_op=average.apply(weights) if average else update)

    return Task.from_model_fn(model_fn, batches, batch_size=8)


def port(k=keras):
    layers = [
        k.Input([2]),
        k.layers.Embedding(20, 4),
        k.layers.Flatten(),
        k.layers.Dense(3, name="out"),
    ]
    model = k.Sequential(layers)
    model(IDS)
    return model


def go_on(model, optimizer, steps=4):
    for ids, labels in batches({}).take(steps):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(cross_entropy(labels, model(ids, training=True)))
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))


def assert_ends_at(model, folder, suffix=""):
    found = variables(folder)
    for name, value in zip(["embeddings", "out/kernel", "out/bias"], model.get_weights()):
        np.testing.assert_allclose(value, found[name + suffix], 1e-4, 2e-6, err_msg=name)


class Renamed(optimization.AdamWeightDecayOptimizer):
    pass


RULES = {
    "bert": lambda: Renamed(decay(), 0.1, 0.8, 0.99, 1e-4, exclude_from_weight_decay=["bias"]),
    "adamw": lambda: contrib("AdamWOptimizer", 0.2 * decay(), 0.05)(),
    "lars": contrib("LARSOptimizer", 2.0, weight_decay=0.1, eeta=0.1, skip_list=["bias"]),
    "adam": lambda: train.AdamOptimizer(0.05),
    "adagrad": lambda: train.AdagradOptimizer(0.1),
    "lazy adam": contrib("LazyAdamOptimizer", 0.05),
    "momentum": lambda: train.MomentumOptimizer(decay(), 0.9, use_nesterov=True),
}


@pytest.mark.parametrize("rule", RULES)
def test_the_exact_optimizers_go_on_as_tf1_does(tmp_path, rule):
    task = task_of(RULES[rule])
    Trainer(task, "legacy", tmp_path, seed=0).train(steps=2).train(steps=4)
    for flavour in (keras, tf_keras):
        model = port(flavour)
        optimizer = tpu_compat.resume(task, model, tmp_path / "model.ckpt-2")
        go_on(model, optimizer)
        assert_ends_at(model, tmp_path)
        copy = type(optimizer).from_config(optimizer.get_config())
        assert copy.get_config() == optimizer.get_config()


def test_adamws_race_is_named(capsys):
    tpu_compat.to_keras_optimizer(task_of(RULES["adamw"]), port())
    assert "nothing orders" not in capsys.readouterr().err
    tpu_compat.to_keras_optimizer(task_of(RULES["adamw"], waits=False), port())
    assert "nothing orders the model_fn's weight decay" in capsys.readouterr().err


def test_parity_names_keras_3s_way_with_repeated_rows():
    task = task_of(RULES["adagrad"])
    stock = lambda: keras.optimizers.Adagrad(0.1, epsilon=1e-30)  # noqa: E731
    native = task.replace(model=port, loss=cross_entropy, optimizer=stock)
    assert "each use of a row" in tpu_compat.compare(task, native, 1).first_difference.cause


def test_a_copy_of_berts_optimizer_that_was_changed_is_refused():
    class Scaled(train.Optimizer):
        def __init__(self):
            super().__init__(False, "scaled")
            self.learning_rate = 0.1

        def apply_gradients(self, pairs):
            updates = []
            for gradient, w in pairs:
                m, v = (tf.get_variable(f"{w.op.name}/{n}", w.shape, trainable=False) for n in "mv")
                gradient = tf.convert_to_tensor(gradient)
                mean, square = 0.9 * m + 0.1 * gradient, 0.99 * v + 0.01 * gradient**2
                change = tf.norm(w) * mean / (tf.sqrt(square) + 1e-6)
                updates += [w.assign(w - 0.1 * change), m.assign(mean), v.assign(square)]
            return tf.group(updates)

    with pytest.raises(ConversionError, match="a rule of its own"):
        tpu_compat.to_keras_optimizer(task_of(Scaled), port())


def warming():
    return train.ExponentialMovingAverage(0.9, train.get_global_step())


def test_moving_averages_go_on_and_are_served(tmp_path, capsys):
    task = task_of(lambda: train.AdamOptimizer(0.05), warming)
    trainer = Trainer(task, "legacy", tmp_path, seed=0).train(steps=2).train(steps=4)
    model = port()
    optimizer = tpu_compat.resume(task, model, tmp_path / "model.ckpt-2")
    go_on(model, optimizer)
    assert_ends_at(model, tmp_path)
    with optimizer.averaged_weights():
        assert_ends_at(model, tmp_path, "/ExponentialMovingAverage")
    assert_ends_at(model, tmp_path)
    assert len(tpu_compat.load_tf1_weights(model, tmp_path, original=task).averaged) == 3
    np.testing.assert_allclose(model(IDS)[0], next(trainer.predict()), 1e-5)
    assert "moving averages, such as" not in capsys.readouterr().err
    tpu_compat.load_tf1_weights(model, tmp_path, averaged=False)
    assert_ends_at(model, tmp_path)
    tpu_compat.load_tf1_weights(model, tmp_path)
    assert_ends_at(model, tmp_path, "/ExponentialMovingAverage")
    for graph in tmp_path.glob("*.meta"):
        graph.unlink()
    with pytest.raises(CheckpointError, match="nothing shows whether"):
        tpu_compat.load_tf1_weights(model, tmp_path)
    with pytest.raises(ConversionError, match="moving averages"):
        tpu_compat.resume(task, port(tf_keras), tmp_path)


def test_a_native_task_saves_its_averages_and_evaluates_with_them(tmp_path):
    task = task_of(
        lambda: train.GradientDescentOptimizer(0.5), lambda: train.ExponentialMovingAverage(0.9)
    )
    native = task.replace(
        model=port,
        loss=cross_entropy,
        optimizer=lambda: keras.optimizers.SGD(0.5, use_ema=True, ema_momentum=0.9),
    )
    losses = []
    for folder, second in (("old", task), ("new", native)):
        Trainer(task, "legacy", tmp_path / folder, seed=0).train(steps=2)
        trainer = Trainer(second, model_dir=tmp_path / folder).train(steps=3)
        losses.append(trainer.evaluate(2)["loss"])
    assert_same(variables(tmp_path / "new"), variables(tmp_path / "old"), 1e-4)
    assert losses[0] == pytest.approx(losses[1], 1e-5)
    with pytest.raises(CheckpointError, match="averaged=True.*averaged=False"):
        plain = native.replace(optimizer=keras.optimizers.SGD)
        Trainer(plain, model_dir=tmp_path / "old").evaluate(1)
    raw = native.replace(averaged=False)
    first = tpu_compat.compare(task, raw, 1, checkpoint=tmp_path / "old").first_difference
    assert first.stage == "metrics" and "averaged=True" in first.cause


@pytest.mark.parametrize("converted", [False, True])
def test_a_constraint_is_kept(tmp_path, converted):
    limit = lambda w: tf.clip_by_value(w, -0.1, 0.1)  # noqa: E731
    task = task_of(lambda: train.GradientDescentOptimizer(1.0), kernel_constraint=limit)
    Trainer(task, "legacy", tmp_path, seed=0).train(steps=2).train(steps=4)
    model = port()
    if converted:
        tpu_compat.to_keras(task, keras_version=3).save(tmp_path / "m.keras")
        model = tpu_compat.load_model(tmp_path / "m.keras")
    go_on(model, tpu_compat.resume(task, model, tmp_path / "model.ckpt-2"))
    assert_ends_at(model, tmp_path)


def test_order_alone_does_not_decide_which_weight_keeps_a_constraint():
    def model_fn(features, labels, mode):
        limited = tf.layers.dense(tf.cast(features, tf.float32), 2, kernel_constraint=tf.abs)
        loss = tf.reduce_mean(tf.layers.dense(limited, 2))
        update = train.GradientDescentOptimizer(0.1).minimize(loss, train.get_global_step())
        return Spec(mode, loss=loss, train_op=update)

    model = keras.Sequential([keras.Input([2]), *(keras.layers.Dense(2, name=n) for n in "ab")])
    with pytest.raises(CheckpointError, match="only their order"):
        tpu_compat.to_keras_optimizer(Task.from_model_fn(model_fn, batches, batch_size=8), model)


def test_a_schedule_that_was_built_under_update_ops():
    task = original(optimizer=lambda: train.AdamOptimizer(decay()))
    optimizer = tpu_compat.to_keras_optimizer(task, tpu_compat.to_keras(task, keras_version=3))
    optimizer.iterations.assign(3)
    assert float(optimizer.learning_rate) == pytest.approx(0.025)


def test_keras_3_clips_after_the_sum():
    task = Task(
        model=port,
        input_fn=batches,
        loss=cross_entropy,
        optimizer=lambda: keras.optimizers.SGD(1.0, global_clipnorm=0.01),
        batch_size=8,
    )
    one, two = (Trainer(task, replicas=n, seed=0).train(steps=2).model_dir for n in (1, 2))
    assert_same(variables(two), variables(one))
