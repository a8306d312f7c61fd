"""Recordings, the old interpreter, reports, and the comparison's own rules."""

import io
import json
import types

import numpy as np
import pytest
import tensorflow.compat.v2 as tf
import tf_keras
from models import input_fn, keras_adam, keras_model, original, port
from support import QUICKSTART, ROOT, command, first_request, model_fn_of, tf1_python, write

import tpu_compat
from tpu_compat.errors import ComparisonError, InputFileError
from tpu_compat.parity import progress
from tpu_compat.parity.reference import curves, recording
from tpu_compat.parity.report import Difference, Report
from tpu_compat.parity.tolerance import measure

STORED = ROOT / "tests" / "stored" / "quickstart-tf1.15-format1.recording"
LATEST = ROOT / "tests" / "stored" / "quickstart-tf1.15-format2.recording"


def test_a_stored_tf_1_15_recording_matches_and_catches_a_change(tmp_path):
    request = first_request(QUICKSTART)
    task = tpu_compat.Task.from_model_fn(
        model_fn_of(request.estimator), request.input_fn, batch_size=32, params={"rate": 0.01}
    )
    report = tpu_compat.compare(STORED, task)
    assert "1.15.5" in report.reference and not report.first_difference and not report.ok
    assert [*report.left_out] == ["inputs", "start", "late steps"] and report.stages[
        "loss"
    ].compared
    assert "Record again" in command("parity", "--against", STORED, QUICKSTART, status=2).stdout
    # This recording does not say whether its model clips.
    assert [item.partition(":")[0] for item in report.not_compared] == ["clipping"]
    changed = write(
        tmp_path / "changed.py", QUICKSTART.read_text().replace("step, 100, 0.5", "step, 100, 0.6")
    )
    outputs = ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    assert command("parity", "--against", STORED, *outputs, changed, status=1).stdout.startswith(
        "DIFFERENT"
    )
    first = json.loads((tmp_path / "r.json").read_text())["first_difference"]
    assert (first["step"], first["stage"]) == (1, "update") and "learning rate" in first["cause"]
    assert (tmp_path / "r.html").read_text().count("<polyline") == 5


def test_a_stored_recording_of_version_2_proves_a_port_that_an_earlier_release_wrote():
    port = ROOT / "tests" / "stored" / "port-0c89808" / "parity.py"
    assert command("parity", "--against", LATEST, "--port", port, QUICKSTART).stdout[:4] == "SAME"


@pytest.mark.skipif(not tf1_python(), reason="no TF 1.15 interpreter; see docs/development.md")
def test_the_reference_runs_in_a_real_tf_1_15():
    done = command("parity", "--steps", 3, "--legacy-python", tf1_python(), QUICKSTART)
    assert (
        done.stdout.startswith("SAME: legacy (TF 1.15")
        and "not compared" not in done.stdout.lower()
    )


def test_reading_a_rate_that_waits_for_update_ops_takes_no_batch(tmp_path):
    script = """
        import numpy as np
        import tensorflow as tf

        def model_fn(features, mode):
            loss = tf.reduce_mean(tf.layers.batch_normalization(features, training=True) ** 4)
            with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
                step = tf.train.get_global_step()
                rate = tf.train.piecewise_constant(step, [5000], [0.01, 0.001])
                update = tf.train.GradientDescentOptimizer(rate).minimize(loss, step)
            return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)

        rows = np.random.RandomState(0).randn(28, 2).astype("f")
        tf.estimator.Estimator(model_fn).train(lambda: tf.data.Dataset.from_tensor_slices(rows).batch(4))
    """
    words = ["--steps", 2, "--json", tmp_path / "r.json"]
    words += ["--legacy-python", tf1_python()] if tf1_python() else []
    command("parity", *words, write(tmp_path / "train.py", script))
    rates = json.loads((tmp_path / "r.json").read_text())["rates"]["reference"]
    assert [rates[0][1], rates[-1][1]] == pytest.approx([0.01, 0.001])


def test_damaged_recordings_are_refused():
    whole = STORED.read_bytes()
    huge = (
        b'tpu-compat recording 1\n{"kind": "start", "x": {"$array": ["float32", [99999999999]]}}\n'
    )
    cases = {
        "ends early": whole[:-200],
        "not a recording": b"\x80\x04pickle",
        "version 3": whole.replace(b"recording 1", b"recording 3", 1),
        "checksum": LATEST.read_bytes().replace(b'"calls": 1', b'"calls": 2', 1),
        "line ends": whole.replace(b"\n", b"\r\n"),
        "exceeds the limit": huge,
        "type object": huge.replace(b"float32", b"object"),
    }
    for why, data in cases.items():
        with pytest.raises(InputFileError, match=why):
            list(recording.read(io.BytesIO(data), "file"))


def test_a_late_start_finds_a_late_difference_in_the_update():
    def late(boundary):
        schedule = tf_keras.optimizers.schedules.PiecewiseConstantDecay([boundary], [0.05, 0.01])
        return port(optimizer=lambda: keras_adam(learning_rate=schedule))

    first = tpu_compat.compare(late(501), late(900), steps=3, start_step=500).first_difference
    assert (first.step, first.global_step, first.stage) == (2, 502, "update")


def test_dropout_of_another_shape_is_a_difference():
    def model():
        built = keras_model(dropout=0.3)
        built.layers[2].noise_shape = (1, 6)
        return built

    first = tpu_compat.compare(original(dropout=0.3), port(model=model), steps=1).first_difference
    assert first.stage == "forward" and "[8, 6]" in first.cause and "[1, 6]" in first.cause


def test_an_empty_comparison_never_passes():
    with pytest.raises(ComparisonError, match="no batch"):
        tpu_compat.compare(original().replace(input_fn=lambda params: input_fn(params).take(0)))
    assert not Report().ok


def test_tolerance():
    ones = np.ones(4, np.float32)
    assert measure(ones, ones + 1e-6).ok and not measure(ones, ones + 1e-3).ok
    assert not measure(ones, ones + 1e-5, start=ones - 1e-3).ok  # 1% of the update
    assert not measure(ones * np.nan, ones * np.nan).ok and not measure(ones, ones[:3]).ok
    assert not measure(np.arange(3), np.array([0, 1, 3])).ok
    half = tf.bfloat16.as_numpy_dtype
    assert measure(ones.astype(half), (ones * 1.01).astype(half)).ok


@pytest.mark.parametrize("scale", [1e-42, 1e-30, 1e-10, 1, 1e20, 1e37])
def test_single_precision_measures_as_double_precision_does(scale):
    rng = np.random.RandomState(0)
    start = np.float32(scale * rng.randn(70000))
    end = np.float32(start + 0.01 * scale * rng.randn(70000))
    found = np.float32(end + 1e-6 * scale * rng.randn(70000))
    change = np.abs(end.astype(float) - start)
    allowed = 1e-4 * (change + 0.1 * change.max()) + 4 * 1.2e-7 * np.abs(end.astype(float))
    expected = (np.abs(found.astype(float) - end) / allowed).max()
    assert measure(end, found, start).excess == pytest.approx(expected, 1e-5)


def test_progress_gives_the_time_that_the_other_steps_will_take(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    sink = progress.Progress(lambda message: None, steps=20)
    sink({"kind": "phase", "mode": "train"})
    for now[0] in (60, 66, 72):
        sink({"kind": "step"})
    assert capsys.readouterr().err.splitlines()[1:] == [
        "tpu_compat: compared 1 of 20 steps of training",
        "tpu_compat: compared 3 of 20 steps of training; the others will take about 2 min",
    ]


def test_progress_of_a_recording_does_not_speak_of_comparing(capsys):
    progress.Progress(lambda message: None, compares=False)({"kind": "phase", "mode": "eval"})
    assert capsys.readouterr().err == "tpu_compat: recording evaluation\n"


def test_curves_part_at_the_exact_step():
    curve = curves.sample(lambda step: 0.1 if step < 42_000 else 0.01, 0, 10**6)
    assert curves.first_parting(curve, lambda step: 0.1 if step < 42_001 else 0.01)[0] == 42_000
    assert curves.first_parting(curve, lambda step: 0.1 if step < 42_000 else 0.01) is None


def test_names_stay_text_in_reports():
    name = "<script>[bold]x"
    report = Report(
        first_difference=Difference(0, "update", name, "1 against 2"), errors={name: [np.inf]}
    )
    assert "<script>" not in report.to_html() and name in report.summary()
    assert json.loads(report.to_json())["errors"] == {name: [None]}
