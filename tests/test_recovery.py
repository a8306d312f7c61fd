"""Lost workers and transient errors: a call goes on to the right result, or raises."""

import itertools
import json
from unittest import mock

import pytest
import tensorflow.compat.v1 as tf
from support import ROOT, command, estimator, regression, rows

import tpu_compat
from tpu_compat.errors import InterruptedRunError
from tpu_compat.modern import connection
from tpu_compat.tpu_check import tracing


class Failing(tf.train.SessionRunHook):
    def __init__(self, *runs):
        self.failing, self.runs = runs, 0

    def before_run(self, context):
        self.runs += 1
        if self.runs in self.failing or not self.failing:
            raise tf.errors.UnavailableError(None, None, "planted")


@pytest.mark.slow
def test_a_real_worker_dies_during_train_evaluate_and_predict():
    done = command("run", ROOT / "tests" / "programs" / "lost_worker.py")
    found = json.loads(done.stdout)
    assert found["losses"] == 5 and len(found["calm"]["predict"]) == 24
    (calm, calm_step), (rough, rough_step) = (found[run].pop("train") for run in ("calm", "rough"))
    assert sum(rough, []) == pytest.approx(sum(calm, [])) and calm_step == rough_step == 8
    for call, result in found["calm"].items():
        assert found["rough"][call] == pytest.approx(result, rel=1e-5), call
    assert found["own"] == "InvalidArgumentError"  # the model's own error is not retried
    assert "did not come back" in found["gone"] and found["retried"] == 20
    assert "Exception ignored" not in done.stderr


def test_evaluation_starts_again_as_googles_does(tmp_path):
    estimator(regression(), tmp_path, "legacy").train(rows(), steps=1)
    legacy, modern = (
        estimator(regression(), tmp_path, backend).evaluate(rows(), 4, [Failing(3)])
        for backend in ("legacy", "modern")
    )
    assert modern == pytest.approx(legacy)


def test_prediction_never_repeats_or_drops_an_example(tmp_path):
    model = estimator(regression(), tmp_path, "modern").train(rows(), steps=1)
    source = rows(repeat=False)
    assert list(model.predict(source, hooks=[Failing(3, 8)])) == list(model.predict(source))

    stream = ([float(each)] * 3 for each in itertools.count())

    def once_only(params):
        return tf.data.Dataset.from_generator(lambda: (x for x in stream), tf.float32, [3]).batch(2)

    with pytest.raises(InterruptedRunError, match="first 2 batches came out differently"):
        list(model.predict(once_only, hooks=[Failing(3)]))


def tpu_estimator(folder, backend):
    config = tf.estimator.tpu.RunConfig(model_dir=str(folder))
    return tpu_compat.TPUEstimator(
        regression(), config=config, use_tpu=False, train_batch_size=8, backend=backend
    )


def calls_of(model, hook):
    def source(params):
        return rows()({})

    yield lambda: model.train(source, [hook], steps=2)
    yield lambda: model.evaluate(source, 2, [hook])
    yield lambda: next(model.predict(source, hooks=[hook]))


def test_the_tries_are_bounded(tmp_path):
    hook = Failing()
    for call in calls_of(tpu_estimator(tmp_path, "modern"), hook):
        hook.runs = 0
        with pytest.raises(InterruptedRunError, match="planted"), mock.patch("time.sleep"):
            call()
        assert hook.runs == 6


def test_tpu_estimator_swallows_no_transient_error(tmp_path, backend):
    class AtTheStart(tf.train.SessionRunHook):
        def begin(self):
            raise tf.errors.AbortedError(None, None, "planted")

    for call in calls_of(tpu_estimator(tmp_path, backend), AtTheStart()):
        with pytest.raises(InterruptedRunError, match="planted"):
            call()


def test_a_tpu_is_initialised_again():
    with mock.patch.object(connection.tf.tpu.experimental, "initialize_tpu_system") as initialize:
        connection.reconnect(strategy := tracing.made_up_strategy(2))
    initialize.assert_called_once_with(strategy.cluster_resolver)
