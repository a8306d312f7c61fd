"""Who gets TF 1.15's behaviour, and what becomes of it in an Estimator and in a checkpoint."""

import shutil

import keras_layers_model
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import ROOT, assert_same, estimator, rows, variables

import tpu_compat

RELEASED = ROOT / "tests" / "stored" / "keras-layers-5b376d2"
SIGNS = """
def signs():
    same = tf.constant([[3.0, 4.0]])
    with tf.Graph().as_default():
        layer = tf.keras.layers.GRU(1, unroll=True)
        layer(tf.zeros([1, 2, 1]))
    return round(float(tf.keras.losses.CosineSimilarity()(same, same))), layer.weights[0].name
"""
OLD, NEW = (1, "gru/kernel:0"), (-1, "gru/gru_cell/kernel:0")


@pytest.mark.parametrize(
    ("heading", "expected"),
    [
        ("import tensorflow as tf\ntf.placeholder", OLD),
        ("import tpu_compat, tensorflow as tf\ntf.placeholder", OLD),
        ("import tensorflow.compat.v1 as tf", OLD),
        ("import tensorflow.compat.v1 as tf\ntf.data.AUTOTUNE", NEW),
        ("import tensorflow.compat.v1 as tf\nlambda: tf.matmul(1, 1, output_type=None)", NEW),
        ("import tensorflow.compat.v1 as tf, tpu_compat", NEW),
        ("import tensorflow.compat.v2 as tf", NEW),
        ("import tensorflow as tf\ntf.random.set_seed", NEW),
    ],
)
def test_each_module_gets_the_keras_of_its_time(load, heading, expected):
    assert load(heading + SIGNS).signs() == expected


def test_the_nearest_module_decides(load):
    new = load(f"import tensorflow as tf\ntf.random.set_seed{SIGNS}\ncall = lambda f: f()", "new")
    old = load(f"import tensorflow as tf\ntf.placeholder{SIGNS}\ncall = lambda f: f()", "old")
    assert (old.call(new.signs), new.call(old.signs)) == (NEW, OLD)
    assert old.tf.keras.layers.Dense is new.tf.keras.layers.Dense


def test_values_of_1_15_worked_by_hand(load):
    module = load(
        """
        import tensorflow as tf

        def values():
            x = tf.constant([-1.0, 1.0])
            tiny = tf.layers.batch_normalization(tf.reshape(x / 1000, [2, 1, 1, 1]), training=True, epsilon=1e-9)
            volume = tf.keras.layers.BatchNormalization(momentum=0.0)
            volume(tf.reshape(x, [2, 1, 1, 1, 1]), training=True)
            huber = tf.keras.losses.Huber(reduction="sum")([[0.0, 0.0]], [[1.0, 3.0]])
            chosen = tf.cond(x[0] < 0, lambda: [x], lambda: [-x])
            with tf.Session() as session:
                session.run(tf.global_variables_initializer())
                session.run(volume.updates)
                return session.run([tiny[1, 0, 0, 0], volume.moving_variance[0], huber, chosen])
        """
    )
    with tf.Graph().as_default():
        tiny, variance, huber, chosen = module.values()
    assert [tiny, variance, huber] == pytest.approx([1e-3 / (1e-6 + 1.001e-5) ** 0.5, 1, 0.5 + 2.5])
    assert chosen.tolist() == [-1, 1]


def test_layers_in_a_model_fn_follow_their_input_and_draw_anew(load, backend, tmp_path):
    module = load(
        """
        import tensorflow as tf

        def model_fn(features, labels, mode):
            shared = tf.keras.initializers.get("glorot_uniform")
            x = tf.keras.layers.Activation("tanh")(tf.cast(features, tf.bfloat16))
            assert x.dtype == tf.bfloat16
            x = tf.cast(x, tf.float64)
            a, b = (tf.keras.layers.Dense(3, kernel_initializer=shared, name=n)(x) for n in "ab")
            loss = tf.reduce_sum(a * b)
            step = tf.train.GradientDescentOptimizer(1e-4).minimize(loss, tf.train.get_global_step())
            return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)
        """
    )
    estimator(module.model_fn, tmp_path / "run", backend).train(rows(), steps=1)
    found = variables(tmp_path / "run")
    assert found["a/kernel"].dtype == np.float64
    assert abs(found["a/kernel"] - found["b/kernel"]).max() > 0.1


def test_a_keras_estimator_keeps_its_makers_dialect(load, backend, tmp_path):
    module = load(
        """
        import tensorflow as tf

        def make(folder):
            model = tf.keras.Sequential([tf.keras.layers.Dense(2, kernel_initializer="ones", input_shape=[2])])
            model.compile(tf.train.GradientDescentOptimizer(0.0), "cosine_similarity", ["accuracy"])
            return tf.keras.estimator.model_to_estimator(model, model_dir=folder)

        def input_fn():
            return tf.data.Dataset.from_tensors((tf.ones([1, 2]), tf.ones([1, 2])))
        """
    )
    tpu_compat.options.process_defaults["backend"] = backend
    with tf.Graph().as_default():
        made = module.make(str(tmp_path / "run"))
    found = made.train(module.input_fn).evaluate(module.input_fn)
    assert found == pytest.approx({"acc": 1, "loss": 1, "global_step": 1})


def test_a_native_task_keeps_todays_keras_even_in_a_tf1_module(load, backend, tmp_path):
    module = load(
        """
        import tensorflow as tf, tpu_compat
        tf.placeholder

        class Model(tf.keras.Model):
            def __init__(self):
                super().__init__()
                self.rnn = tf.keras.layers.SimpleRNN(2, kernel_initializer="ones", unroll=True)

            def call(self, x):
                return self.rnn(x)

        def train(**options):
            task = tpu_compat.Task(
                model=Model,
                input_fn=lambda: tf.data.Dataset.from_tensors((tf.ones([1, 1, 2]), tf.ones([1, 2]))),
                loss=lambda y, guess: tf.reduce_mean(tf.keras.losses.cosine_similarity(y, guess)),
                optimizer=lambda: tf.keras.optimizers.SGD(0.0),
                batch_size=1,
            )
            trainer = tpu_compat.Trainer(task, **options)
            trainer.train(steps=1)
            return trainer.evaluate()["loss"]
        """
    )
    assert module.train(model_dir=str(tmp_path / "run"), backend=backend) == pytest.approx(-1)
    assert any("simple_rnn_cell/kernel" in name for name in variables(tmp_path / "run"))


def test_a_converted_model_is_trained_and_saved_alike_from_a_tf1_module(load, tmp_path):
    old = load(
        """
        import tensorflow as tf
        tf.placeholder

        def reloaded(model, path):
            optimizer = model.optimizer
            model.compile(optimizer, "mse")
            assert model.optimizer is optimizer
            model.save(path)
            return tf.keras.models.load_model(path, safe_mode=False)
        """
    )
    model = tpu_compat.load_model(RELEASED.parent / "adam-keras2-format1.keras")
    again = old.reloaded(model, str(tmp_path / "again.keras"))
    assert_same(dict(enumerate(again.get_weights())), dict(enumerate(model.get_weights())))


def by_values(checkpoint):
    return sorted(np.float32(value).ravel().tolist() for value in variables(checkpoint).values())


@pytest.mark.slow
def test_a_released_checkpoint_resumes_whole_under_1_15s_names(backend, tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "run", ignore=shutil.ignore_patterns("*-3.*"))
    estimator(keras_layers_model.model_fn, folder, backend).train(
        keras_layers_model.input_fn, steps=1
    )
    assert {"lstm/kernel/Momentum", "rnn/kernel_1", "conv_lst_m2d/bias"} < set(variables(folder))
    expected = by_values(RELEASED / "model.ckpt-3")
    for found, value in zip(by_values(folder), expected, strict=True):
        np.testing.assert_allclose(found, value, 1e-4, 1e-6)


@pytest.mark.parametrize("convert", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_released_checkpoint_serves_a_warm_start_and_a_conversion(convert):
    stored = variables(RELEASED)
    with tf.Graph().as_default():
        features = keras_layers_model.input_fn().make_one_shot_iterator().get_next()
        guess = keras_layers_model.model_fn(features, "infer").predictions
        wanted = {variable.op.name: variable for variable in tf.global_variables()}
        assert set(wanted) < dict(tf.train.list_variables(str(RELEASED))).keys()
        tf.train.warm_start(str(RELEASED))
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            kernel, inputs, expected = session.run([wanted["lstm/kernel"], features, guess])
    np.testing.assert_array_equal(kernel, stored["lstm/lstm_cell/kernel"])
    if convert:
        model = tpu_compat.to_keras(
            keras_layers_model.model_fn, keras_layers_model.input_fn, checkpoint=RELEASED
        )
        np.testing.assert_allclose(model(inputs), expected, 1e-5)
