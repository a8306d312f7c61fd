"""TF1 variables that Keras lays out otherwise, and how weights find their variables."""

import contextlib
import json

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras
from support import Spec, assert_same, variables

import tpu_compat
from tpu_compat import Task, Trainer
from tpu_compat.errors import CheckpointError, InputFileError

X = np.random.RandomState(0).randn(4, 3, 4).astype(np.float32)
cells = tf.nn.rnn_cell


def checkpoint(folder, build, meta=True):
    """Writes random values for the variables of `build`, and returns what it gives for X."""
    rng = np.random.RandomState(1)
    with tf.Graph().as_default(), tf.Session() as session:
        result = build(tf.constant(X))
        for variable in tf.global_variables():
            variable.load(0.5 * rng.randn(*variable.shape), session)
        tf.train.Saver().save(session, str(folder / "model.ckpt"), write_meta_graph=meta)
        return session.run(result)


def rnn(cell):
    return lambda x: tf.nn.dynamic_rnn(cell(), x, dtype=tf.float32)[0]


def both_ways(x):
    pair = cells.LSTMCell(2, forget_bias=0.3), cells.LSTMCell(2, forget_bias=2.0)
    return tf.concat(tf.nn.bidirectional_dynamic_rnn(*pair, x, dtype=tf.float32)[0], -1)


def attention(x):
    q, k, v = (
        tf.reshape(tf.layers.dense(x, 4, name=name), [4, 3, 2, 2])
        for name in ("query", "key", "value")
    )
    shares = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k) / 2**0.5)
    mixed = tf.reshape(tf.einsum("bhqk,bkhd->bqhd", shares, v), [4, 3, 4])
    return tf.layers.dense(mixed, 4, name="output/dense")


def partitioned(x):
    with tf.variable_scope("net", partitioner=tf.fixed_size_partitioner(2)):
        return tf.layers.dense(x, 6)


ALL = dict(return_sequences=True)
LAYERS = {
    "lstm": (rnn(lambda: cells.LSTMCell(2)), lambda k, x: k.LSTM(2, **ALL)(x)),
    "no forget_bias": (rnn(lambda: cells.BasicLSTMCell(2, 0.0)), lambda k, x: k.LSTM(2, **ALL)(x)),
    "gru": (rnn(lambda: cells.GRUCell(2)), lambda k, x: k.GRU(2, reset_after=False, **ALL)(x)),
    "rnn": (rnn(lambda: cells.BasicRNNCell(2)), lambda k, x: k.SimpleRNN(2, **ALL)(x)),
    "bidirectional": (both_ways, lambda k, x: k.Bidirectional(k.LSTM(2, **ALL))(x)),
    "attention": (attention, lambda k, x: k.MultiHeadAttention(2, 2)(x, x)),
    "einsum": (
        lambda x: tf.layers.dense(x, 6),
        lambda k, x: k.Reshape([3, 6])(
            k.EinsumDense("abc,dce->abde", (3, 2, 3), bias_axes="de")(x)
        ),
    ),
    "partitioned": (partitioned, lambda k, x: k.Dense(6)(x)),
    "transposed": (
        lambda x: tf.einsum("abc,dc->abd", x, tf.get_variable("output_weights", [5, 4])),
        lambda k, x: k.Dense(5, use_bias=False)(x),
    ),
}


def keras_model(name, flavour=keras):
    x = flavour.Input([3, 4])
    return flavour.Model(x, LAYERS[name][1](flavour.layers, x))


@pytest.mark.parametrize("name", LAYERS)
def test_a_keras_layer_gives_tf1s_output_and_saves_back(name, tmp_path, capsys):
    expected = checkpoint(tmp_path, LAYERS[name][0])
    for flavour in (keras, tf_keras):
        model = keras_model(name, flavour)
        report = tpu_compat.load_tf1_weights(model, tmp_path)
        np.testing.assert_allclose(model(X), expected, atol=1e-5)
        report.mapping.save(tmp_path / "mapping.json")
        for mapping in (report.loaded, tmp_path / "mapping.json"):
            back = variables(tpu_compat.save_tf1_weights(model, tmp_path / "back/m", mapping))
            assert_same(back, {**variables(tmp_path), "global_step": 0})
    assert "warning" not in capsys.readouterr().err


def task_of(build):
    def model_fn(features, labels, mode):
        out = build(features)
        if mode == "infer":
            return Spec(mode, out)
        loss = tf.reduce_mean(tf.square(out - labels))
        step = tf.train.AdamOptimizer(0.05).minimize(loss, tf.train.get_global_step())
        return Spec(mode, loss=loss, train_op=step)

    rows = lambda: tf.data.Dataset.from_tensors((X, X[..., :1])).repeat()  # noqa: E731
    return Task.from_model_fn(model_fn, rows, batch_size=4)


def native(original, name, flavour=keras):
    return original.replace(
        model=lambda: keras_model(name, flavour),
        loss=lambda y, out: tf.square(out - y),
        optimizer=lambda: flavour.optimizers.Adam(0.05, epsilon=1e-8),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gru", "partitioned"])
def test_parity_compares_gradients_and_slots_through_a_layout(name):
    original = task_of(LAYERS[name][0])
    report = tpu_compat.compare(original, native(original, name), 2)
    # The fans of Glorot's initialiser depend on how a weight is cut up.
    assert [key for key, stage in report.stages.items() if stage.different] == ["start"]
    assert (
        not report.left_out
        and report.stages["gradients"].compared >= 4
        and report.stages["update"].compared >= 12
    )


@pytest.mark.parametrize(
    ("backend", "flavour", "whole"),
    [
        ("modern", keras, True),
        ("legacy", tf_keras, True),
        ("modern", keras, False),
        ("modern", tf_keras, False),
    ],
)
def test_a_port_goes_on_in_tf1s_model_dir_and_layout(tmp_path, backend, flavour, whole):
    original = task_of(LAYERS["no forget_bias"][0])
    port = native(original, "lstm", flavour)
    port = port if whole else original.replace(model=port.model)
    for folder in "ab":
        Trainer(original, "legacy", tmp_path / folder, seed=0).train(steps=2)
    Trainer(original, "legacy", tmp_path / "a").train(steps=4)
    Trainer(port, backend, tmp_path / "b").train(steps=2).train(steps=2)
    expected, found = ({k: v for k, v in variables(tmp_path / f).items() if "/" in k} for f in "ab")
    assert_same(found, expected, 1e-4, 1e-5)


def test_what_no_layout_can_give_names_the_argument(tmp_path):
    checkpoint(tmp_path, LAYERS["gru"][0])
    model = keras.Sequential([keras.Input([3, 4]), keras.layers.GRU(2)])
    with pytest.raises(CheckpointError, match="reset_after=False"):
        tpu_compat.load_tf1_weights(model, tmp_path)


def test_without_a_graph_the_forget_bias_is_assumed_only_on_request(tmp_path):
    expected, model = checkpoint(tmp_path, LAYERS["lstm"][0], meta=False), keras_model("lstm")
    with pytest.raises(CheckpointError, match="forget_bias"):
        tpu_compat.load_tf1_weights(model, tmp_path)
    tpu_compat.load_tf1_weights(model, tmp_path, allow_ambiguous=True)
    np.testing.assert_allclose(model(X), expected, atol=1e-5)


class Three(keras.Model):
    """Declares its layers in `order`, and gives them in that of query, key, value."""

    def __init__(self, order, named):
        super().__init__()
        for name in order:
            setattr(self, name, keras.layers.Dense(4, name=named and f"encoder.{name}" or None))
        self.wanted = tuple(sorted(order, key="query key value a b c".split().index))
        self(X)

    def call(self, x):
        return keras.ops.concatenate([getattr(self, name)(x) for name in self.wanted], -1)


def three(x):
    with tf.variable_scope("encoder/attention/self"):
        return tf.concat([tf.layers.dense(x, 4, name=n) for n in ("query", "key", "value")], -1)


@pytest.mark.parametrize("named", [True, False])
def test_names_and_attributes_go_before_any_order(tmp_path, named):
    expected, model = checkpoint(tmp_path, three), Three(["key", "value", "query"], named)
    report = tpu_compat.load_tf1_weights(model, tmp_path)
    np.testing.assert_allclose(model(X), expected, atol=1e-5)
    assert not report.ambiguous and "encoder/attention/self/key/bias" in report.table()


def test_an_order_is_confirmed_by_running_both_or_else_refused(tmp_path):
    checkpoint(tmp_path, three)
    original, swapped = task_of(three), Three("bac", False)
    with pytest.raises(CheckpointError, match="only their order.*original="):
        tpu_compat.load_tf1_weights(swapped, tmp_path)
    report = tpu_compat.load_tf1_weights(Three("abc", False), tmp_path, allow_ambiguous=True)
    assert len(report.ambiguous) == 6
    report = tpu_compat.load_tf1_weights(Three("abc", False), tmp_path, original=original)
    assert not report.ambiguous and "confirmed by running both" in report.table()
    before = swapped.get_weights()
    with pytest.raises(CheckpointError, match="ambiguous.*outputs are not the original's"):
        tpu_compat.load_tf1_weights(swapped, tmp_path, original=original)
    assert all(map(np.array_equal, before, swapped.get_weights()))


def test_a_task_and_an_optimizer_take_no_order_that_nothing_confirms(tmp_path):
    original = task_of(three)
    Trainer(original, "legacy", tmp_path).train(steps=1)
    swapped = original.replace(model=lambda: Three("bac", False))
    native = swapped.replace(loss=lambda y, out: out, optimizer=keras.optimizers.SGD)
    for task in (swapped, native):
        with pytest.raises(CheckpointError, match="only their order.*mapping="):
            Trainer(task, model_dir=tmp_path).train(steps=1)
    Three("abc", False)  # which leaves the next model's layers other numbers than a Task's have
    model = Three("abc", False)
    with pytest.raises(CheckpointError, match="only their order"):
        tpu_compat.to_keras_optimizer(original, model, tmp_path)
    mapping = tpu_compat.load_tf1_weights(model, tmp_path, original=original).mapping
    assert int(tpu_compat.to_keras_optimizer(original, model, tmp_path).iterations) == 1
    Trainer(
        native.replace(model=lambda: Three("abc", False), mapping=mapping), model_dir=tmp_path
    ).train(steps=1)


def test_another_optimizers_checkpoint_is_refused(tmp_path, monkeypatch):
    original, model = task_of(three), Three(["query", "key", "value"], True)
    Trainer(original, "legacy", tmp_path).train(steps=1)
    monkeypatch.setattr(tf.train, "AdamOptimizer", tf.train.GradientDescentOptimizer)
    with pytest.raises(CheckpointError, match="trained with Adam"):
        tpu_compat.to_keras_optimizer(original, model, tmp_path)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_swapped_model_must_apply_equal_layers_in_the_originals_order(tmp_path, order):
    def model():
        layers = [tf_keras.layers.Dense(4) for _ in order]
        for layer in layers:
            layer.build([4])
        whole = tf_keras.layers.Layer()
        whole.stack, whole.call = layers, lambda x, **_: layers[order[1]](layers[order[0]](x))
        return whole

    task = task_of(lambda x: tf.layers.dense(tf.layers.dense(x, 4), 4)).replace(model=model)
    with pytest.raises(CheckpointError, match="order") if order[0] else contextlib.nullcontext():
        Trainer(task, model_dir=tmp_path).train(steps=1)


def test_a_person_can_write_a_layout(tmp_path):
    expected = checkpoint(tmp_path, lambda x: tf.layers.dense(x, 12, name="qkv"))
    model, weights = Three(["query", "key", "value"], True), {}
    for at, name in enumerate(["query", "key", "value"]):
        for axis, kind in enumerate(["bias", "kernel"]):
            cut = [axis, 4 * at, 4 * at + 4]
            weights[f"encoder.{name}/{kind}"] = {"from": f"qkv/{kind}", "slice": cut}

    def load(**changed):
        content = {"format_version": 2, "weights": {**weights, **changed}}
        (tmp_path / "m.json").write_text(json.dumps(content))
        tpu_compat.load_tf1_weights(model, tmp_path, tmp_path / "m.json")

    load()
    np.testing.assert_allclose(model(X), expected, atol=1e-5)
    for entry, kind, said in [
        ({"slice": [0, 0, 4]}, CheckpointError, "'qkv/bias' twice"),
        ({"slice": [0, 4, 9]}, CheckpointError, r"shape \[5\]"),
        ({"slice": [3, 4, 8]}, CheckpointError, "slice .* does not fit"),
        ({"cut": [0, 4, 8]}, InputFileError, "'cut', which is none of"),
        ({"slice": [0, "4", 8]}, InputFileError, "whole numbers"),
    ]:
        with pytest.raises(kind, match=said):
            load(**{"encoder.key/bias": {"from": "qkv/bias", **entry}})
