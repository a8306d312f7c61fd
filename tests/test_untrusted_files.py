"""Files are data: a model can only compute, and a damaged file gives a clear error."""

import copy
import functools
import io
import json
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import ROOT, Spec, rows

import tpu_compat
from tpu_compat import internals
from tpu_compat.adapter import keras_2, purity, serialization
from tpu_compat.checkpoints import mappings, state
from tpu_compat.errors import CheckpointError, InputFileError, UnsupportedError
from tpu_compat.parity.reference import recording

STORED = ROOT / "tests" / "stored"
MODEL = STORED / "adam-keras2-format1.keras"
seeded = functools.partial(
    settings,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=6)
    | st.sampled_from([-1, 0, 1, 2, 10**9, 2**63, 10**30, "float32", "bytes", "O", "predict"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)  # fmt: skip


def packed(build):
    with tf.Graph().as_default() as graph:
        return serialization.pack_graph(graph, [build()])


@pytest.mark.parametrize(
    "build",
    [
        lambda: tf.read_file("a"),
        lambda: tf.write_file("a", "b"),
        lambda: tf.matching_files("*"),
        lambda: tf.raw_ops.Abort(),
        lambda: tf.raw_ops.ImmutableConst(dtype=tf.float32, shape=[], memory_region_name="a"),
        lambda: tf.raw_ops.DebugIdentity(input=1.0, debug_urls=["file://a"]),
        lambda: tf.raw_ops.TextLineReaderV2(),
        lambda: tf.raw_ops.GenerateVocabRemapping(
            new_vocab_file="a", old_vocab_file="b", new_vocab_offset=0, num_new_vocab=1
        )[0],
        lambda: tf.nn.fixed_unigram_candidate_sampler([[0]], 1, 1, True, 2, vocab_file="a")[0],
        lambda: tf.io.decode_proto("", "M", ["f"], [tf.int32], descriptor_source="a")[0],
        lambda: tf.py_func(print, [], tf.int32),
        lambda: tf.function(lambda: tf.read_file("a"))(),
    ],
)
def test_an_op_that_reaches_outside_is_refused(build):
    with pytest.raises(InputFileError, match="which a converted model may not"):
        serialization.unpack_graph(packed(build))


def test_a_stored_graph_cannot_call_a_function_of_this_process():
    known = tf.function(lambda: tf.read_file("a")).get_concrete_function()
    graph = tf.GraphDef.FromString(serialization.unpack_bytes(packed(known)))
    graph.ClearField("library")
    with pytest.raises(InputFileError, match="unknown function"):
        serialization.unpack_graph(serialization.pack_bytes(graph.SerializeToString()))


def test_no_listed_op_takes_a_file_unchecked():
    suspects = ("file", "path", "url", "dir", "source", "region", "stream", "token")
    # A TensorArray's `source` is the name of a gradient.
    for name in purity.pure_ops():
        if (op := internals.op_def_registry.get(name)) and not name.startswith("TensorArray"):
            texts = [a.name for a in op.attr if "string" in a.type and not a.allowed_values.list.s]
            texts += [a.name for a in op.input_arg if a.type == tf.string.as_datatype_enum]
            named = [text for text in texts if any(word in text for word in suspects)]
            assert not named or [purity._MAY_NAME_A_FILE[name][0]] == named, name


def task_with(effect):
    def model_fn(features, labels, mode, params):
        with tf.control_dependencies([effect()]):
            guess = tf.layers.dense(features, 1)
            rate = 0.1 / tf.cast(tf.train.get_global_step() + 1, tf.float32)
        if mode == "infer":
            return Spec(mode, {"guess": guess})
        loss = tf.reduce_mean(guess**2)
        step = tf.train.AdamOptimizer(rate).minimize(loss, tf.train.get_global_step())
        return Spec(mode, loss=loss, train_op=step)

    return tpu_compat.Task.from_model_fn(model_fn, rows(), batch_size=8)


def test_opening_and_calling_a_model_writes_no_file(tmp_path):
    log = tmp_path / "log.txt"
    task = task_with(lambda: tf.print("rate", output_stream=f"file://{log}"))
    model = tpu_compat.to_keras(task)
    model.compile(tpu_compat.to_keras_optimizer(task, model))
    model.save(tmp_path / "m.keras")
    log.unlink(missing_ok=True)
    opened = tpu_compat.load_model(tmp_path / "m.keras")
    assert opened(np.ones([2, 3], "f"))["guess"].shape == (2, 1)
    assert float(opened.optimizer._learning_rate(1)) == pytest.approx(0.05) and not log.exists()


def test_a_model_that_could_not_be_opened_is_not_saved(tmp_path):
    model = tpu_compat.to_keras(task_with(lambda: tf.raw_ops.DebugIdentity(input=1.0)))
    with pytest.raises(UnsupportedError, match="DebugIdentity"):
        model.save(tmp_path / "m.keras")


def test_a_table_cannot_claim_more_than_it_holds():
    huge = tf.make_tensor_proto(7, tf.int64, [10**6])
    with pytest.raises(ValueError, match="larger than its data"):
        serialization.unpack_tensor(serialization.pack_bytes(huge.SerializeToString()))


def test_the_error_of_a_mode_that_failed_is_kept(capsys):
    def model_fn(features, labels, mode, params):
        if mode == "eval":
            raise KeyError("no metric " + "FOO".lower())
        return task_with(tf.no_op).model_fn(features, labels, mode, params)

    model = tpu_compat.to_keras(model_fn, rows(), batch_size=8)
    assert "no metric foo" in capsys.readouterr().err
    with pytest.raises(tpu_compat.errors.ConversionError, match="no metric foo"):
        model.runner.own_loss(np.ones([2, 3], "f"), np.ones(2, "f"), training=False)


def damaged_bytes(data, draw):
    for _ in range(draw(st.integers(1, 3))):
        at, gone = draw(st.integers(0, len(data))), draw(st.sampled_from([0, 1, 4, 10**9]))
        data = data[:at] + draw(st.binary(max_size=4)) + data[at + gone :]
    return data


def damaged_json(value, draw, change_text=lambda text: text[: len(text) // 2]):
    """One leaf or branch is replaced or dropped."""
    if isinstance(value, str) and draw(st.booleans()):
        return change_text(value)
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 9)) == 9:
        return draw(JSON)
    value = copy.copy(value)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 9)) == 9:
        del value[key]
    else:
        value[key] = damaged_json(value[key], draw, change_text)
    return value


def survives(read, *errors):
    """It reads, or gives a short error of ours, and takes little memory either way."""
    tracemalloc.start()
    try:
        read()
    except errors as error:
        assert len(str(error)) < 1000
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 64 << 20


def test_the_fuzzer_sees_another_error_and_a_large_allocation():
    with pytest.raises(KeyError):
        survives(lambda: {}[0], InputFileError)
    with pytest.raises(AssertionError):
        survives(lambda: bytes(100 << 20) + b"x", InputFileError)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def read_recording(folder, data):
    (folder / "recording").write_bytes(data)
    with open(folder / "recording", "rb") as file:
        survives(lambda: list(recording.read(file, "it")), InputFileError)


@seeded(max_examples=300)
@given(st.data())
def test_damaged_recordings(scratch, data):
    arrays = {"w": np.ones([2, 3], "f"), "words": np.array([b"a", b"bc"], object)}
    write = recording.Writer(buffer := io.BytesIO())
    write({"kind": "step", "replicas": [], "variables": arrays})
    write({"kind": "end"})
    magic, message, rest = buffer.getvalue().split(b"\n", 2)
    changed = json.dumps(damaged_json(json.loads(message), data.draw)).encode()
    read_recording(scratch, b"\n".join([magic, changed, rest]))
    read_recording(scratch, damaged_bytes(buffer.getvalue(), data.draw))


@seeded(max_examples=300)
@given(st.data())
def test_damaged_checkpoint_files(scratch, data):
    text = b'model_checkpoint_path: "/old/m-1"\nall_model_checkpoint_paths: "a/m-0"\n'
    (scratch / "checkpoint").write_bytes(damaged_bytes(text, data.draw))
    survives(lambda: state.latest(str(scratch)), CheckpointError, UnsupportedError)
    survives(lambda: tf.train.get_checkpoint_state(str(scratch)))


@seeded(max_examples=300)
@given(st.data())
def test_damaged_mappings(scratch, data):
    mapping = {"dense/kernel": "hidden/kernel", "dense/bias": "hidden/bias"}
    for text in (
        json.dumps(damaged_json(mapping, data.draw)).encode(),
        damaged_bytes(json.dumps(mapping).encode(), data.draw),
        b"[" * data.draw(st.sampled_from([1, 10**5])),
    ):
        (scratch / "mapping.json").write_bytes(text)
        survives(lambda: mappings.read(scratch / "mapping.json"), InputFileError)


@pytest.mark.slow
@seeded(max_examples=150)
@given(st.data())
def test_damaged_bundles(data):
    with zipfile.ZipFile(MODEL) as archive:
        config = json.loads(archive.read("config.json"))["config"]

    def change_text(text):
        if len(text) < 200:
            return text[1:]
        return serialization.pack_bytes(damaged_bytes(serialization.unpack_bytes(text), data.draw))

    config["bundle"] = damaged_json(config["bundle"], data.draw, change_text)
    survives(lambda: keras_2.ConvertedModel.from_config(config), InputFileError)


@seeded(max_examples=40)
@given(st.data())
def test_damaged_archives(scratch, data):
    path = shutil.copyfile(MODEL, scratch / "m.keras")
    path.write_bytes(damaged_bytes(path.read_bytes(), data.draw))
    survives(lambda: tpu_compat.load_model(path), InputFileError)
