"""tf.device, a ConfigProto's GPU options and the choice of a TPU, as far as CPUs can show them.

The tests marked `gpu` need the hardware; `make test-gpu` runs them.
"""

import contextlib
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from models import original, port
from support import (
    assert_same,
    command,
    descend,
    estimator,
    regression,
    rows,
    two_cpus,
    variables,
    write,
)

import tpu_compat
from tpu_compat import devices, modern
from tpu_compat.errors import DeviceError, UnsupportedError

tf2 = tf.compat.v2


def towers(*names, table="/cpu:0"):
    def forward(x, training):
        with tf.device(table):
            embedding = tf.get_variable("embedding", initializer=tf.eye(3))
            x = x + tf.gather(embedding, tf.argmax(x, 1))
        w, parts = tf.get_variable("w", initializer=[0.1, 0.2, 0.3]), []
        for name, part in zip(names, tf.split(x, len(names))):
            with tf.device(name):
                parts.append(tf.linalg.matvec(part, w, name="tower"))
        return tf.concat(parts, 0)

    def train_op(loss):
        return tf.group(
            descend(loss),
            tf.get_variable("counter", initializer=np.int32(0), trainable=False).assign_add(1),
        )

    return regression(forward, train_op)


@contextlib.contextmanager
def placed():
    """The devices of the step's variables, and of its towers."""
    found, advance = {}, modern.GraphRun.advance

    def look(run, call):
        advance(run, call)
        for op, variable in run.state.runtime.variables.items():
            found[op.name] = variable.device.partition("device:")[2]
        step = tf.function(run.step, autograph=False).get_concrete_function(run.input.spec)
        products = [op for op in step.graph.get_operations() if op.type == "MatMul"]
        found["towers"] = {op.device.partition("device:")[2] for op in products} - {""}

    with mock.patch.object(modern.GraphRun, "advance", look):
        yield found


def trained(model_fn, folder, backend="modern", config=None, **keywords):
    estimator(model_fn, folder, backend, config, **keywords).train(rows(), steps=4)
    return variables(folder)


@pytest.mark.xla
def test_towers_and_embeddings_stay_on_their_devices(tmp_path, capsys):
    with placed() as found:
        values = trained(towers("/cpu:1", "/cpu:2", table="/cpu:3"), tmp_path / "modern")
    assert (found["embedding"], found["w"], found["towers"]) == (
        "CPU:3",
        "CPU:0",
        {"CPU:1", "CPU:2"},
    )
    assert "tf.device" not in capsys.readouterr().err
    assert_same(values, trained(towers("", ""), tmp_path / "legacy", "legacy"))


def test_an_embedding_on_the_cpu_stays_there_beside_another_device(tmp_path):
    with placed() as found:
        trained(towers(""), tmp_path, strategy=tf2.distribute.OneDeviceStrategy("/cpu:1"))
    assert (found["embedding"], found["w"]) == ("CPU:0", "CPU:1")


@pytest.mark.parametrize(
    ("names", "options", "said"),
    [
        (
            ("/gpu:6", "/gpu:7"),
            dict,
            "names GPU:6, GPU:7, but those ops and variables are on CPU:0",
        ),
        (("/cpu:1", "/cpu:2"), lambda: {"strategy": two_cpus()}, "are on 2 CPU devices"),
    ],
)
def test_a_device_that_is_not_used_gets_a_warning(tmp_path, capsys, names, options, said):
    assert trained(towers(*names), tmp_path, **options())["counter"] == 4
    assert said in capsys.readouterr().err


def test_soft_placement_is_on_whatever_the_session_config_says(tmp_path):
    tf.config.set_soft_device_placement(False)
    trained(towers(""), tmp_path, config={"session_config": tf.ConfigProto()})
    assert tf.config.get_soft_device_placement()


@contextlib.contextmanager
def with_gpus(count):
    """TensorFlow's configuration calls, on a made-up machine that has not started yet."""
    gpus = [f"gpu{index}" for index in range(count)]
    with mock.patch.object(devices, "tf") as fake:
        fake.config.list_physical_devices.return_value = gpus
        fake.config.get_visible_devices.return_value = gpus
        yield fake.config


def test_gpu_options_and_device_count_are_handed_to_tensorflow(capsys):
    def config(count=None, **options):
        return tf.ConfigProto(device_count=count, gpu_options=tf.GPUOptions(**options))

    with with_gpus(4) as asked:
        devices.configure(config(visible_device_list="3, 1", allow_growth=True))
        asked.set_visible_devices.assert_called_with(["gpu3", "gpu1"], "GPU")
        assert asked.experimental.set_memory_growth.call_count == 2
        devices.configure(config({"GPU": 0}))
        asked.set_visible_devices.assert_called_with([], "GPU")
        with pytest.raises(DeviceError, match="has GPUs 0 to 3"):
            devices.configure(config(visible_device_list="4"))
        assert not capsys.readouterr().err
        devices.configure(config(per_process_gpu_memory_fraction=0.5))  # TensorFlow has started
        assert "already taken its GPUs" in capsys.readouterr().err


def test_too_few_gpus_is_said(capsys):
    with with_gpus(1) as asked, mock.patch.object(devices, "reserve"):
        logical = {"GPU": [mock.Mock()], "CPU": tf.config.list_logical_devices("CPU")}
        asked.list_logical_devices.side_effect = logical.get
        assert "CPU" in devices.local_devices(1, most_gpus=0)[0] and not capsys.readouterr().err
        assert "CPU" in devices.local_devices(2)[0]
    assert "runs on the CPU: it needs 2 GPUs" in capsys.readouterr().err


def test_parity_runs_without_tf32():
    seen = set()

    def activation(x):
        seen.add(tf.config.experimental.tensor_float_32_execution_enabled())
        return tf.tanh(x)

    assert tpu_compat.compare(original(activation=activation, norm=False), steps=1).ok
    assert seen == {False} and tf.config.experimental.tensor_float_32_execution_enabled()


def runner(folder, **options):
    driver = tpu_compat.TrainRunner(2, 2, model_dir=folder, **options)
    driver.initialize(rows(), regression(), {"batch_size": 8})
    driver.train()


DRIVERS = {
    "TrainRunner": runner,
    "captured": lambda at, **options: tpu_compat.Trainer(original(), None, at, **options).train(2),
    "native": lambda at, **options: tpu_compat.Trainer(port(), None, at, **options).train(2),
}


@pytest.mark.parametrize("driver", DRIVERS)
def test_trainers_take_a_tpu_and_say_where_they_train(tmp_path, capsys, driver):
    train, physical = DRIVERS[driver], tf.config.list_physical_devices
    train(tmp_path / "plain")
    assert "training on CPU:0" in capsys.readouterr().err
    # Two CPUs stand in for what connecting to a TPU gives.
    with mock.patch.object(modern.tpu, "connect", return_value=two_cpus()) as connect:
        train(tmp_path / "named", tpu="grpc://127.0.0.1:1")
        connect.assert_called_with(None, "grpc://127.0.0.1:1")
        assert "training on 2 CPU devices" in capsys.readouterr().err
        with mock.patch.object(
            devices.tf.config,
            "list_physical_devices",
            lambda kind: physical(kind.replace("TPU", "CPU")),
        ):
            train(tmp_path / "local")
        connect.assert_called_with(None, "local")
    with pytest.raises(UnsupportedError, match="tpu= needs the modern backend"):
        train(tmp_path / "both", tpu="local", replicas=2)


@pytest.mark.gpu
def test_a_gpu_trains_as_a_cpu_does(tmp_path, capsys):
    with placed() as found, devices.full_float32():
        values = trained(towers("/gpu:0"), tmp_path / "gpu")
    assert "training on GPU:0" in capsys.readouterr().err
    assert (found["embedding"], found["w"]) == ("CPU:0", "GPU:0")
    cpu = {"session_config": tf.ConfigProto(device_count={"GPU": 0})}
    assert_same(values, trained(towers(""), tmp_path / "cpu", "legacy", cpu), 1e-4)


@pytest.mark.gpu
def test_parity_and_a_native_task_on_a_gpu(tmp_path):
    tpu_compat.assert_parity(original(dropout=0.2), steps=3)
    trainer = tpu_compat.Trainer(port(), model_dir=tmp_path).train(steps=3)
    assert np.isfinite(trainer.evaluate(2)["loss"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "device", "visible"),
    [
        ("device_count={'GPU': 0}", "CPU:0", 0),
        ("gpu_options=tf.GPUOptions(visible_device_list='0', allow_growth=True)", "GPU:0", 1),
        ("gpu_options=tf.GPUOptions(visible_device_list='0', per_process_gpu_memory_fraction=.1)", "GPU:0", 1),
    ],
)  # fmt: skip
def test_a_session_config_on_a_gpu(tmp_path, config, device, visible):
    text = f"""
        import tensorflow as tf
        def model_fn(features, mode):
            step = tf.group(tf.assign_add(tf.train.get_global_step(), 1), tf.Variable(0).assign_add(1))
            return tf.estimator.EstimatorSpec(mode, loss=features, train_op=step)
        config = tf.estimator.RunConfig(session_config=tf.ConfigProto({config}))
        tf.estimator.Estimator(model_fn, config=config).train(
            lambda: tf.data.Dataset.from_tensors(1.0), steps=1)
        print(len(tf.config.experimental.list_logical_devices("GPU")))
    """
    done = command("run", write(tmp_path / "train.py", text))
    assert f"training on {device}" in done.stderr and "already taken" not in done.stderr
    assert int(done.stdout) == visible
