"""TPUEstimator's arithmetic on several replicas: modern, and Google's own code on the stand-in."""

import socket
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras
from models import keras_adam, keras_model, one_epoch, original, port
from support import (
    ROOT,
    X,
    Y,
    assert_same,
    descend,
    estimator,
    events,
    regression,
    rows,
    run_script,
    saved_steps,
    two_cpus,
    variables,
)

import tpu_compat
from tpu_compat import Trainer
from tpu_compat.errors import DeviceError

tpu, Feed = tf.estimator.tpu, tf.estimator.tpu.InputPipelineConfig


def on_cores(model_fn, folder, backend, replicas=2, batch=8, run=None, **tpu_config):
    config = tpu.RunConfig(
        tpu.TPUConfig(**tpu_config), model_dir=str(folder), tf_random_seed=1, **(run or {})
    )
    sizes = dict(train_batch_size=batch, eval_batch_size=batch, predict_batch_size=batch)
    return tpu_compat.TPUEstimator(
        model_fn, config=config, backend=backend, replicas=replicas, **sizes
    )


def summed(loss):
    optimizer = tf.tpu.CrossShardOptimizer(tf.train.GradientDescentOptimizer(0.1))
    return optimizer.minimize(loss, tf.train.get_global_step())


@pytest.mark.slow
def test_sharded_estimator_matches_numpy(backend):
    assert (
        "matches NumPy"
        in run_script(ROOT / "tests/programs/sharded_estimator.py", backend=backend, replicas=4)[1]
    )


def _per_core(params):
    index = params["context"].current_input_fn_deployment()[1]
    return (
        tf.data.Dataset.range(100 * index, 1000)
        .batch(params["batch_size"], True)
        .make_one_shot_iterator()
        .get_next()
    )


@pytest.mark.parametrize(
    ("feed", "input_size", "expected"),
    [
        (Feed.PER_HOST_V1, 4, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (Feed.PER_HOST_V2, 2, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (Feed.PER_SHARD_V1, 2, [[0, 1, 100, 101], [2, 3, 102, 103]]),
        (Feed.BROADCAST, 4, [[0, 1, 2, 3], [4, 5, 6, 7]]),
    ],
)
def test_feeding_and_host_call(backend, tmp_path, feed, input_size, expected):
    seen = []

    def input_fn(params):
        assert params["batch_size"] == input_size and params["context"].num_replicas == 2
        return (
            _per_core(params)
            if feed == Feed.PER_SHARD_V1
            else tf.data.Dataset.range(1000).batch(input_size, True)
        )

    def model_fn(features, mode, params):
        assert params["batch_size"] == features.shape[0] == (4 if feed == Feed.BROADCAST else 2)
        loss = tf.get_variable("w", []) * tf.cast(features[0], tf.float32)
        note = lambda ids: tf.py_func(lambda x: seen.append(x.tolist()), [ids], [])  # noqa: E731
        return tpu.TPUEstimatorSpec(
            mode, loss=loss, train_op=summed(loss), host_call=(note, [features])
        )

    on_cores(model_fn, tmp_path, backend, batch=4, per_host_input_for_training=feed).train(
        input_fn, steps=2
    )
    assert seen == expected


def test_forward_sums_statistics_dropout_sparse_rows_and_cadence(tmp_path):
    def forward(x, training):
        x -= tf.tpu.cross_replica_sum(tf.reduce_mean(x, 0), [[0, 1], [2, 3]]) / 2
        with tf.tpu.bfloat16_scope():
            x = tf.cast(
                tf.cast(x, tf.bfloat16) * tf.get_variable("scale", [3], tf.bfloat16), tf.float32
            )
        x = tf.nn.dropout(tf.layers.batch_normalization(x, momentum=0.5, training=True), rate=0.25)
        tf.add_to_collection(
            "forgotten", tf.get_variable("never", initializer=0.0, trainable=False).assign_add(1)
        )
        return tf.reduce_sum(x, 1) + tf.gather(
            tf.get_variable("table", [20]), tf.cast(abs(x[:, 0]), tf.int32)
        )

    def train_op(loss):
        optimizer = tf.tpu.CrossShardOptimizer(tf.train.MomentumOptimizer(0.01, 0.9))
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            return optimizer.minimize(loss, tf.train.get_global_step())

    for backend in ("legacy", "modern"):
        run = dict(save_checkpoints_steps=10, save_summary_steps=4)
        on_cores(
            regression(forward, train_op),
            tmp_path / backend,
            backend,
            4,
            16,
            run,
            iterations_per_loop=4,
        ).train(rows(), steps=30)
        assert saved_steps(tmp_path / backend) == [0, 12, 24, 30]
    assert_same(variables(tmp_path / "modern"), variables(tmp_path / "legacy"), 1e-3, 1e-4)
    assert variables(tmp_path / "legacy")["never"] == 0
    assert events(tmp_path / "modern")["loss"][0][0] == 4


def test_without_a_gradient_sum_only_replica_0_counts(backend, tmp_path, capsys):
    on_cores(regression(train_op=descend), tmp_path, backend).train(rows(), steps=1)
    np.testing.assert_allclose(variables(tmp_path)["w"], 0.2 * X[:4].T @ Y[:4] / 4, 1e-5)
    assert backend == "legacy" or "no gradient sum" in capsys.readouterr().err


def test_end_of_input_is_an_error_and_the_work_is_kept(tmp_path):
    with pytest.raises(tf.errors.OutOfRangeError, match="Repeat the dataset"):
        on_cores(regression(train_op=summed), tmp_path, "modern").train(
            lambda params: rows()(params).take(3), steps=9
        )
    assert saved_steps(tmp_path) == [0, 3]


def test_refusals(tmp_path, backend):
    model_fn = regression(train_op=summed)
    with pytest.raises(ValueError, match="divisible"):
        on_cores(model_fn, tmp_path, backend, 3).train(rows(), steps=1)
    with pytest.raises(ValueError, match="--replicas 8"):
        on_cores(model_fn, tmp_path, backend, num_shards=8).train(rows(), steps=1)
    with pytest.raises(tpu_compat.UnsupportedError, match="Model parallelism"):
        on_cores(model_fn, tmp_path, backend, num_cores_per_replica=2).train(rows(), steps=1)
    with mock.patch.object(
        socket.socket, "connect", side_effect=AssertionError("used the network")
    ):
        with pytest.raises((DeviceError, tpu_compat.UnsupportedError), match="--replicas"):
            on_cores(model_fn, tmp_path, backend, None).train(rows(), steps=1)
        tpu_compat.options.process_defaults["replicas"] = 2
        assert (
            tf.distribute.cluster_resolver.TPUClusterResolver(
                "any-name", zone="z", project="p"
            ).master()
            == ""
        )


def test_a_named_tpu_that_does_not_answer(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = dict(master=f"grpc://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(DeviceError, match="Nothing answers.*--replicas"):
            on_cores(regression(), tmp_path, "modern", None, run=run).train(rows(), steps=1)


def test_a_plain_estimator_under_a_strategy_averages_consecutive_batches(tmp_path):
    strategy = two_cpus()
    estimator(regression(), tmp_path / "two", "modern", strategy=strategy).train(
        rows(batch=4), steps=3
    )
    estimator(regression(), tmp_path / "one", "legacy").train(rows(batch=8), steps=3)
    assert_same(variables(tmp_path / "two"), variables(tmp_path / "one"))


OPTIMIZERS = {
    "keras": lambda: keras_adam(global_clipnorm=0.5),
    "tf1": lambda: tf.train.MomentumOptimizer(0.1, 0.9),
}
PLACES = [
    pytest.param("modern", 1, id="one device"),
    pytest.param("modern", 4, id="mirrored"),
    pytest.param("legacy", 4, id="stand-in"),
    pytest.param("modern", None, id="TPU", marks=pytest.mark.tpu),
]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("backend", "replicas"), PLACES)
def test_a_native_task_takes_the_same_steps_everywhere(tmp_path, backend, replicas, optimizer):
    from tpu_compat.modern.distribute import tpu as real

    task = port(
        model=lambda: keras_model(norm=False),
        optimizer=OPTIMIZERS[optimizer],
        metrics=[tf_keras.metrics.SparseCategoricalAccuracy],
    )
    where = dict(replicas=replicas) if replicas else dict(strategy=real.connect(None, None))
    plain = Trainer(task, "legacy", tmp_path / "plain", seed=0).train(steps=4)
    trainer = Trainer(task, backend, tmp_path / "found", seed=0, **where).train(steps=4)
    slack = 1e-5 if replicas else 2e-2  # a TPU multiplies in bfloat16
    assert_same(variables(tmp_path / "found"), variables(tmp_path / "plain"), slack, slack)
    assert_same(trainer.evaluate(2), plain.evaluate(2), slack, slack)


def test_a_native_task_weighs_an_uneven_last_batch(tmp_path):
    import keras

    task = port(
        model=lambda: keras_model(keras, norm=False),
        input_fn=one_epoch,
        loss=keras.losses.SparseCategoricalCrossentropy(True),
    )
    found = [Trainer(task, replicas=n, model_dir=tmp_path / str(n), seed=0).train() for n in (1, 4)]
    assert_same(variables(tmp_path / "4"), variables(tmp_path / "1"))
    np.testing.assert_allclose(list(found[1].predict()), list(found[0].predict()), 1e-4, 1e-5)


@pytest.mark.slow
def test_parity_on_replicas_and_a_port_that_clips_after_the_sum():
    clipping = original(dropout=0.2, clip=lambda found: tf.clip_by_global_norm(found, 0.1)[0])
    report = tpu_compat.assert_parity(clipping, steps=3, replicas=4)
    assert (
        report.replicas == 4
        and not report.not_compared[1:]
        and report.stages["predictions"].compared
    )
    wrong = port(
        model=lambda: keras_model(dropout=0.2), optimizer=lambda: keras_adam(global_clipnorm=0.1)
    )
    first = tpu_compat.compare(clipping, wrong, steps=2, replicas=4).first_difference
    assert "replica count" in first.cause and "candidate clips after the sum" in first.cause
    report = tpu_compat.assert_parity(original(), port(), steps=3, replicas=2)
    assert report.stages["metrics"].compared == 1  # the loss, as a mean over the replicas
