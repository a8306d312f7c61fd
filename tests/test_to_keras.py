"""A model_fn as a real Keras model."""

import importlib
import json
import zipfile

import numpy as np
import pytest
import tensorflow.compat.v1 as tf1
import tensorflow.compat.v2 as tf
import tf_keras
from models import LABELS, POINTS, input_fn, keras_model, model_fn_builder
from support import (
    QUICKSTART,
    ROOT,
    WORKLOADS,
    Spec,
    command,
    first_request,
    python,
    recorded_result,
    run_script,
    two_cpus,
    write,
)

import tpu_compat
from tpu_compat.checkpoints.keras_weights import named_weights
from tpu_compat.errors import CheckpointError, ConversionError, InputFileError


@pytest.fixture(params=[2, 3])
def version(request):
    return request.param


def keras_of(version):
    return importlib.import_module("tf_keras" if version == 2 else "keras")


def convert(version=2, choices=None, **options):
    return tpu_compat.to_keras(
        model_fn_builder(**(choices or {})),
        input_fn,
        batch_size=8,
        keras_version=version,
        **options,
    )


def twin_of(model, **choices):
    twin = keras_model(**choices)
    twin(POINTS)
    by_name = {name: weight.numpy() for name, weight in named_weights(model).items()}
    names = ["hidden/kernel", "hidden/bias", "norm/gamma", "norm/beta", "norm/moving_mean"]
    twin.set_weights(
        [by_name[name] for name in [*names, "norm/moving_variance", "out/kernel", "out/bias"]]
    )
    return twin


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "key", "version"),
    [
        ("bert", "probabilities", 2),
        ("resnet", "p", 2),
        ("projection", "p", 2),
        ("projection", "p", 3),
    ],
)
def test_workloads_convert_fine_tune_save_and_reload(workload, key, version, tmp_path):
    request = first_request(WORKLOADS / workload / "train.py", "--model_dir", tmp_path)
    checkpoint = WORKLOADS / workload / "tf1" / "model.ckpt-8"
    model = tpu_compat.to_keras(
        request.estimator, request.input_fn, checkpoint=checkpoint, keras_version=version
    )
    data = request.input_fn({"batch_size": 3})
    batch = next(iter(data))
    features = batch[0] if isinstance(batch, tuple) else batch
    np.testing.assert_allclose(
        model(features)[key], recorded_result(workload)["predictions"], atol=1e-5
    )
    assert not [w for w in model.weights if "adam" in w.name.lower() or "global_step" in w.name]
    model.compile(keras_of(version).optimizers.SGD(0.02))
    losses = model.fit(request.input_fn({"batch_size": 8}).take(4), epochs=3, verbose=0).history[
        "loss"
    ]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        tpu_compat.load_model(tmp_path / "model.keras")(features)[key], model(features)[key]
    )


def test_it_is_the_same_function_as_a_hand_written_twin(version):
    model = convert(version)
    twin = twin_of(model)
    for count in (1, 5, 48):
        np.testing.assert_allclose(
            model(POINTS[:count])["p"], tf.nn.softmax(twin(POINTS[:count])), 1e-5
        )
    points = tf.constant(POINTS)
    found = []
    for call, owner in (
        (lambda: model(points, training=True)["p"], model),
        (lambda: tf.nn.softmax(twin(points, training=True)), twin),
    ):
        with tf.GradientTape() as tape:
            tape.watch(points)
            loss = tf.reduce_sum(call()[:, 0]) + sum(owner.losses)
        found.append(
            [
                loss,
                *tape.gradient(loss, [points, *owner.trainable_weights]),
                *owner.non_trainable_weights,
            ]
        )
    assert len(found[0]) == 10 and np.any(found[0][-2])
    for ours, theirs in zip(*found):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)


def test_names_and_dropout(version):
    model = convert(version, dict(dropout=0.5, norm=False))
    names = [
        w.name.removesuffix(":0") if version == 2 else tpu_compat.from_keras_3_name(w.name)
        for w in model.weights
    ]
    assert names == ["hidden/kernel", "hidden/bias", "out/kernel", "out/bias"]
    assert not np.array_equal(*(model(POINTS, training=True)["p"] for _ in range(2)))
    np.testing.assert_array_equal(*(model(POINTS)["p"] for _ in range(2)))
    for name in ("a/b.c>d", "a./>-b", "./."):
        assert "/" not in tpu_compat.to_keras_3_name(name)
        assert tpu_compat.from_keras_3_name(tpu_compat.to_keras_3_name(name)) == name


@pytest.mark.slow
def test_fit_evaluate_predict_and_summary_under_a_strategy(version, capsys):
    with two_cpus().scope():
        model = convert(version)
        model.compile(
            keras_of(version).optimizers.Adam(0.05),
            "sparse_categorical_crossentropy",
            metrics=["accuracy"],
        )
    model.fit(POINTS, LABELS, batch_size=8, epochs=8, verbose=0)
    assert model.evaluate(POINTS, LABELS, verbose=0)[1] > 0.8
    assert model.predict(POINTS, verbose=0)["p"].shape == (48, 3)
    model.summary()
    assert "Trainable params: 69" in capsys.readouterr().out


def test_own_loss_is_the_model_fns(version):
    model = convert(version)
    twin = twin_of(model)
    keras = keras_of(version)
    model.compile(keras.optimizers.SGD(0.1))
    twin.compile(tf_keras.optimizers.SGD(0.1), tf_keras.losses.SparseCategoricalCrossentropy(True))
    found = [
        [
            *each.fit(POINTS, LABELS, 8, 2, 0, shuffle=False).history["loss"],
            each.evaluate(POINTS, LABELS, 8, 0),
        ]
        for each in (model, twin)
    ]
    np.testing.assert_allclose(*found, 1e-4)


def test_as_a_layer_of_a_larger_model(version, tmp_path):
    keras, inner = keras_of(version), convert(version, outputs="out/BiasAdd")
    inputs = keras.Input([5])
    model = keras.Model(inputs, keras.layers.Dense(3)(inner(keras.layers.Dense(5)(inputs))))
    before = [weight.numpy() for weight in model.weights]
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(POINTS, LABELS, batch_size=16, verbose=0)
    assert all(np.any(old != new.numpy()) for old, new in zip(before, model.weights))
    assert len(model.losses) == 1
    model.save(tmp_path / "outer.keras")
    np.testing.assert_allclose(
        tpu_compat.load_model(tmp_path / "outer.keras")(POINTS), model(POINTS), 1e-6
    )


@pytest.mark.slow
def test_swish_fine_tunes_in_a_new_process_and_exports_need_only_tensorflow(tmp_path):
    np.savez(tmp_path / "data", x=POINTS, y=LABELS)
    expected = []
    for version in (2, 3):
        model = convert(version, dict(activation=tf.nn.swish))
        model.save(tmp_path / f"{version}.keras")
        model.export(str(tmp_path / f"export{version}"))
        twin = twin_of(model, activation="swish")
        twin.compile("sgd", tf_keras.losses.SparseCategoricalCrossentropy(True))
        expected.append(
            [
                float(model(POINTS)["p"][0, 0]),
                *twin.fit(POINTS, LABELS, 8, 3, 0, shuffle=False).history["loss"],
            ]
        )
    program = """
import json, sys, numpy, tensorflow as tf
data = numpy.load("data.npz")
exports = [tf.saved_model.load(f"export{v}") for v in (2, 3)]
served = [float(each.serve(data["x"])["p"][0, 0]) for each in exports]
assert "tpu_compat" not in sys.modules
import tpu_compat
for version, first in zip((2, 3), served):
    model = tpu_compat.load_model(f"{version}.keras")
    model.compile("sgd", "sparse_categorical_crossentropy")
    print(json.dumps([first, *model.fit(data["x"], data["y"], 8, 3, 0, shuffle=False).history["loss"]]))
assert "tensorflow_estimator" not in sys.modules
"""
    printed = python("-c", program, cwd=tmp_path).stdout.splitlines()
    np.testing.assert_allclose([json.loads(line) for line in printed], expected, 1e-4)


def test_tables_loops_and_sparse_gradients(tmp_path):
    vocabulary = write(tmp_path / "words.txt", "cat\ndog\n")

    def model_fn(features, labels, mode):
        table = tf1.lookup.StaticVocabularyTable(
            tf1.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1), 1
        )
        vectors = tf1.nn.embedding_lookup(
            tf1.get_variable("embedding", [3, 4]), table.lookup(features["words"])
        )
        out = tf1.nn.dynamic_rnn(tf1.nn.rnn_cell.GRUCell(2), vectors, dtype=tf.float32)[1]
        if mode == "infer":
            return Spec(mode, out)
        loss = tf.reduce_sum(out)
        return Spec(mode, loss=loss, train_op=tf1.train.AdamOptimizer().minimize(loss))

    batch = {"words": [["cat", "yak"], ["dog", "dog"]]}
    words = lambda: tf.data.Dataset.from_tensors(batch)  # noqa: E731
    tpu_compat.save_tf1_weights(tpu_compat.to_keras(model_fn, words), tmp_path / "ckpt")
    trainer = tpu_compat.Estimator(model_fn, str(tmp_path), backend="legacy")
    expected = list(trainer.predict(words))
    tpu_compat.to_keras(trainer, words).save(tmp_path / "rnn.keras")
    vocabulary.unlink()
    model = tpu_compat.load_model(tmp_path / "rnn.keras")
    with tf.GradientTape() as tape:
        found = model({"words": tf.constant(batch["words"])})
    np.testing.assert_allclose(found, expected, 1e-5)
    assert isinstance(tape.gradient(found, model.weights[0]), tf.IndexedSlices)


def test_a_stored_model_of_format_1_still_opens():
    for version in (2, 3):
        model = tpu_compat.load_model(
            ROOT / "tests" / "stored" / f"projection-keras{version}-format1.keras"
        )
        request = first_request(WORKLOADS / "projection" / "train.py", "--model_dir", "unused")
        found = model(next(iter(request.input_fn({"batch_size": 3}))))["p"]
        np.testing.assert_allclose(found, recorded_result("projection")["predictions"], atol=1e-5)


def test_mistakes_name_the_cause_and_the_next_step(tmp_path):
    def train_only(features, labels, mode):
        loss = tf1.losses.sparse_softmax_cross_entropy(labels, tf1.layers.dense(features, 3))
        return Spec(mode, loss=loss, train_op=tf.no_op())

    def two_heads(features, labels, mode):
        x = tf1.layers.dense(features, 3)
        w = tf1.get_variable("w", [3, 3])
        if mode == "infer":
            return Spec(mode, x @ w)
        return Spec(
            mode,
            loss=tf.reduce_sum(tf.einsum("ab,bc", tf.nn.dropout(x, 0.5), w)),
            train_op=tf.no_op(),
        )

    with pytest.raises(ConversionError, match="PREDICT mode.*outputs=, such as dense/BiasAdd"):
        tpu_compat.to_keras(train_only, input_fn, batch_size=8)
    with pytest.raises(ConversionError, match="ambiguous.*outputs="):
        tpu_compat.to_keras(two_heads, input_fn, batch_size=8)
    with pytest.raises(ConversionError, match="inference only"):
        tpu_compat.to_keras(two_heads, input_fn, batch_size=8, inference_only=True)(
            POINTS, training=True
        )
    with pytest.raises(ConversionError, match="pass batch_size="):
        tpu_compat.to_keras(model_fn_builder(), input_fn)
    with pytest.raises(CheckpointError, match="lacks 8 of the model's 8.*Pass the checkpoint"):
        convert(checkpoint=WORKLOADS / "projection" / "tf1" / "model.ckpt-8")
    run_script(QUICKSTART, "--model_dir", tmp_path, "--steps", 1)
    wide = lambda features, mode: Spec(mode, tf1.layers.dense(features, 3, name="logits"))  # noqa: E731
    with pytest.raises(
        CheckpointError, match=r"logits/kernel has shape \[5, 3\] in the model and \[32, 3\]"
    ):
        tpu_compat.to_keras(wide, input_fn, batch_size=8, checkpoint=tmp_path)
    with pytest.raises(ValueError, match=r"features must have shape \(None, 5\)"):
        convert()(POINTS[:, :4])


def test_a_model_that_calls_python_runs_but_is_not_saved_or_loaded(tmp_path):
    def model_fn(features, mode):
        return Spec(mode, tf1.py_func(np.sqrt, [features**2], tf.float32))

    model = tpu_compat.to_keras(model_fn, input_fn, batch_size=8, inference_only=True)
    np.testing.assert_allclose(model(POINTS), np.abs(POINTS), 1e-6)
    with pytest.raises(tpu_compat.UnsupportedError, match="PyFunc"):
        model.save(tmp_path / "model.keras")
    with (
        zipfile.ZipFile(tmp_path / "empty.keras", "w"),
        pytest.raises(InputFileError, match="no model at"),
    ):
        tpu_compat.load_model(tmp_path / "absent.keras")
    with pytest.raises(InputFileError, match="not a whole .keras file"):
        tpu_compat.load_model(tmp_path / "empty.keras")


def test_convert_command(tmp_path):
    run_script(QUICKSTART, "--model_dir", tmp_path / "run", "--steps", 30)
    done = command(
        "convert",
        "--out",
        tmp_path / "out" / "m.keras",
        QUICKSTART,
        "--model_dir",
        tmp_path / "run",
    )
    assert "model.ckpt-30" in done.stdout and "matches the Estimator" in done.stdout
    assert tpu_compat.load_model(tmp_path / "out" / "m.keras")(3 * np.eye(3, 8))[
        "probabilities"
    ].numpy().argmax(1).tolist() == [0, 1, 2]
    draws = "    hidden = tf.map_fn(lambda row: row + tf.random_normal([]), hidden)\n"
    noisy = QUICKSTART.read_text().replace("    if training:\n", f"{draws}    if training:\n")
    done = command(
        "convert",
        "--out",
        tmp_path / "n.keras",
        write(tmp_path / "noisy.py", noisy.replace("tf_random_seed=1,", "")),
        status=2,
    )
    assert "differs from the Estimator's" in done.stderr and not (tmp_path / "n.keras").exists()
