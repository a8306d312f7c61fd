"""`convert` on models without PREDICT, with a TPU's input layout, or without their source."""

import subprocess

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import ROOT, Spec, command, python, tf1_python, write

import tpu_compat
from tpu_compat.errors import ConversionError
from tpu_compat.task.stored_graphs import StoredGraph

SCRIPT = """
    import sys
    import numpy as np
    import tensorflow.compat.v1 as tf

    def model_fn(features, labels, mode):
        if mode != "infer":
            features = tf.transpose(tf.reshape(features, [3, -1]))
        elif "never" in sys.argv:
            raise ValueError("this model never predicts")
        rows = features["feature"] if isinstance(features, dict) else features
        rows += tf.random.uniform([3]) * ("never" in sys.argv)
        logits = tf.identity(tf.layers.dense(rows, 2, kernel_initializer=tf.ones_initializer()), "logits")
        loss = tf.reduce_mean(tf.square(logits))
        step = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, logits if mode == "infer" else None, loss, step)

    estimator = tf.estimator.Estimator(model_fn, sys.argv[1])
    estimator.train(lambda: tf.data.Dataset.from_tensors(tf.range(12.0)).repeat(), steps=10**9)
    if "predict" in sys.argv:
        list(estimator.predict(lambda: tf.data.Dataset.from_tensors(tf.ones([4, 3]))))
    if "export" in sys.argv:
        rows = lambda: tf.placeholder(tf.float32, [None, 3])
        estimator.export_saved_model("x", lambda: tf.estimator.export.ServingInputReceiver(*[rows()] * 2))
"""


def convert(tmp_path, *options, then=(), status=0):
    script = [write(tmp_path / "train.py", SCRIPT), tmp_path / "run", *then]
    out = ["--out", tmp_path / "m.keras", "--keras-version", 3]
    return command("convert", *out, *options, *script, status=status)


@pytest.mark.parametrize("later", ["predict", "export", "train"])
def test_a_transposed_training_input_converts_to_predicts_layout(tmp_path, later):
    assert f"input of the {later} call" in convert(tmp_path, then=[later]).stderr
    model, rows = tpu_compat.load_model(tmp_path / "m.keras"), np.eye(4, 3, dtype="f")
    for training in (False, True):
        np.testing.assert_array_equal(model(rows, training=training)[:, 0], [1, 1, 1, 0])


def test_a_model_without_predict_converts_from_eval(tmp_path):
    said = convert(tmp_path, then=["never"], status=2).stderr
    assert "never predicts" in said and "with --outputs, such as" in said
    assert "logits [None, 2]" in said
    assert "matches the Estimator's" in convert(tmp_path, "--outputs=logits", then=["never"]).stdout


ROUNDED = """
    import sys
    import numpy as np
    import tensorflow.compat.v1 as tf

    def model_fn(features, mode):
        kernel = tf.get_variable("w", [3, 64], initializer=tf.random_normal_initializer(1, 0.01, 1))
        rows = tf.cast(features, tf.bfloat16) / tf.constant([5.9, 5.7, 5.3], tf.bfloat16)
        scores = tf.cast(tf.matmul(rows, tf.cast(kernel, tf.bfloat16)), tf.float32)
        if "noisy" in sys.argv:  # less than bfloat16's tolerance
            scores = tf.map_fn(lambda row: row * tf.random.uniform([], 1, 1.01), scores)
        return tf.estimator.EstimatorSpec(mode, {"scores": scores, "best": tf.argmax(scores, 1)})

    session = tf.ConfigProto()
    session.graph_options.rewrite_options.disable_meta_optimizer = True
    estimator = tf.estimator.Estimator(model_fn, config=tf.estimator.RunConfig(session_config=session))
    rows = np.random.RandomState(0).uniform(1, 9, (256, 3)).astype("f")
    list(estimator.predict(lambda: tf.data.Dataset.from_tensors(rows)))
"""


def test_grapplers_rounding_of_bfloat16_is_told_apart_from_a_small_fault(tmp_path):
    words = ["convert", "--inference-only", "--out", tmp_path / "m.keras"]
    words.append(write(tmp_path / "rounded.py", ROUNDED))
    assert "differs from the Estimator's" in command(*words, "noisy", status=2).stderr
    assert not (tmp_path / "m.keras").exists()
    done = command(*words)
    assert "changes how bfloat16 is rounded" in done.stderr
    assert "largest difference 0)" in done.stdout


def test_an_output_that_needs_the_labels_is_refused():
    def model_fn(features, labels, mode):
        gap = tf.identity(tf.layers.dense(features, 1) - labels, "gap")
        return Spec(mode, loss=tf.reduce_sum(gap))

    rows = lambda: tf.data.Dataset.from_tensors(([[1.0]], [[1.0]]))  # noqa: E731
    with pytest.raises(ConversionError, match="gap is computed from the labels"):
        tpu_compat.to_keras(model_fn, rows, outputs="gap")


@pytest.mark.skipif(not tf1_python(), reason="needs a real TF 1.15")
def test_what_tf_1_15_stored_converts_without_its_source(tmp_path):
    program = ROOT / "tests" / "programs" / "stored_models.py"
    subprocess.run([tf1_python(), program, tmp_path], check=True, capture_output=True, env={})
    words, expected = np.array([["b", "a", "z"]], object), np.load(tmp_path / "expected.npy")
    assert (
        "Choose with --outputs"
        in command(
            "convert", "--out", tmp_path / "m.keras", tmp_path / "model.ckpt.meta", status=2
        ).stderr
    )
    for source, options in (("export", []), ("model.ckpt.meta", ["--outputs", "dense/BiasAdd"])):
        command(
            "convert", "--overwrite", "--out", tmp_path / "m.keras", *options, tmp_path / source
        )
        found = tpu_compat.load_model(tmp_path / "m.keras")({"words": tf.constant(words)})
        np.testing.assert_allclose(tf.nest.flatten(found)[0], expected, 1e-5)


FEATURES = {"ids": np.ones([2, 3], "f"), "mask": np.ones([2, 3], "f")}


def converted():
    return tpu_compat.to_keras(
        lambda features, mode: Spec(mode, tf.layers.dense(features["ids"] * features["mask"], 1)),
        lambda: tf.data.Dataset.from_tensors(FEATURES),
        keras_version=3,
        inference_only=True,
    )


def test_an_export_keeps_the_features_names(tmp_path):
    converted().export(tmp_path, verbose=False)
    signature = tf.saved_model.load_v2(tmp_path).signatures["serving_default"]
    assert sorted(signature.structured_input_signature[1]) == ["ids", "mask"]


def test_a_converted_model_claims_no_policy_that_it_ignores():
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    try:
        with pytest.warns(UserWarning, match="not under the mixed_bfloat16 policy"):
            assert converted().compute_dtype == "float32"
    finally:
        keras.mixed_precision.set_global_policy("float32")


@pytest.mark.slow
def test_keras_opens_it_after_one_import(tmp_path):
    converted().save(tmp_path / "m.keras")
    program = "import sys, keras, tpu_compat.adapter.keras_3; keras.saving.load_model(sys.argv[1]).summary()"
    assert "Total params: 4" in python("-c", program, tmp_path / "m.keras").stdout


def test_an_export_that_parses_examples_and_knows_few_words_converts(tmp_path):
    def model_fn(features, mode):
        table = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(["x", "y"], [0, 1]), -1
        )
        scales = tf.gather(
            tf.get_variable("w", initializer=[2.0, 3.0]), table.lookup(features["word"])
        )
        guess = scales * tf.reduce_sum(features["pair"], 1)
        return Spec(mode, guess, tf.reduce_sum(guess), tf.train.get_global_step().assign_add(1))

    model = tpu_compat.Estimator(model_fn, str(tmp_path / "run"))
    model.train(lambda: tf.data.Dataset.from_tensors({"word": ["x"], "pair": [[1.0, 1.0]]}))
    layout = {
        "word": tf.FixedLenFeature([], tf.string),
        "pair": tf.FixedLenFeature([2], tf.float32),
    }
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(layout)
    export = model.export_saved_model(str(tmp_path / "export"), receiver).decode()
    command("convert", "--out", tmp_path / "m.keras", export)
    example = tf.train.Example()
    example.features.feature["word"].bytes_list.value.append(b"y")
    example.features.feature["pair"].float_list.value.extend([1, 4])
    given = {"examples": tf.constant([example.SerializeToString()])}
    assert tf.nest.flatten(tpu_compat.load_model(tmp_path / "m.keras")(given))[0] == [15]


def test_a_scripts_export_call_gets_words_of_its_vocabulary(tmp_path):
    script = f"""
        import tensorflow as tf

        def model_fn(features, mode):
            words = tf.lookup.TextFileInitializer({str(write(tmp_path / "words", "x"))!r}, tf.string, -2, tf.int64, -1)
            ids = tf.lookup.StaticHashTable(words, -1).lookup(features["word"])
            return tf.estimator.EstimatorSpec(mode, tf.gather(tf.get_variable("w", [1]), ids))

        def receiver():
            given = dict(word=tf.placeholder(tf.string, [None]))
            return tf.estimator.export.ServingInputReceiver(given, given)

        tf.estimator.Estimator(model_fn).export_saved_model("unused", receiver)
    """
    done = command("convert", "--out", tmp_path / "m.keras", write(tmp_path / "a.py", script))
    assert "matches the Estimator's predictions on made-up input" in done.stdout


@pytest.mark.parametrize(("output", "cause"), [("dropped", "always on"), ("alone", "no input")])
def test_a_meta_file_that_cannot_predict_is_refused(tmp_path, output, cause):
    with tf.Graph().as_default():
        weight = tf.get_variable("w", [3])
        tf.identity(weight * 2, "alone")
        dropped = tf.nn.dropout(tf.placeholder(tf.float32, [None, 3]) * weight, rate=0.5)
        tf.identity(dropped, "dropped")
        tf.train.export_meta_graph(str(tmp_path / "m.meta"))
    with pytest.raises(ConversionError, match=cause):
        StoredGraph.read(str(tmp_path / "m.meta"), [output])


def test_a_saved_model_that_serves_with_dropout_is_named(tmp_path, caplog):
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder(tf.float32, [None, 3])
        tf.saved_model.simple_save(
            session, str(tmp_path / "m"), {"x": x}, {"y": tf.nn.dropout(x, rate=0.5)}
        )
    StoredGraph.read(str(tmp_path / "m"), [])
    assert "always on, as in training" in caplog.text
