"""The step that a real TPU would run, traced under a real TPUStrategy with made-up devices."""

import collections
import contextlib
import importlib.util

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from models import port
from support import (
    QUICKSTART,
    WORKLOADS,
    command,
    first_request,
    model_fn_of,
    regression,
    rows,
    variables,
    write,
)

import tpu_compat
from tpu_compat.frontend.task_estimator import as_estimator
from tpu_compat.graph import walk
from tpu_compat.modern.native.run import TaskRun
from tpu_compat.task import keras_parts
from tpu_compat.tpu_check import compiler, tracing, verdict
from tpu_compat.tpu_check.topologies import Topology

needs_compiler = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="needs the tpu-check extra"
)
MODELS = ["bert", "resnet", "rnn", "native"]


def recurrent(features, labels, mode, params):
    cells = tf.nn.rnn_cell.MultiRNNCell([tf.nn.rnn_cell.GRUCell(4), tf.nn.rnn_cell.LSTMCell(4)])
    outputs, _ = tf.nn.dynamic_rnn(cells, features[:, :, None], dtype=tf.float32)
    guess = tf.layers.dense(outputs[:, -1], 1)[:, 0]
    if mode == "infer":
        return tf.estimator.tpu.TPUEstimatorSpec(mode, {"guess": guess})
    loss = tf.reduce_mean(tf.square(guess - labels))
    train_op = summed(loss) if mode == "train" else None
    return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)


def summed(loss):
    optimizer = tf.tpu.CrossShardOptimizer(tf.train.GradientDescentOptimizer(0.1))
    return optimizer.minimize(loss, tf.train.get_global_step())


def tpu_estimator(name, folder, replicas=8):
    """The workload's model_fn, with the CrossShardOptimizer that it would have on a TPU."""
    from tpu_compat.optimizers.tf1_optimizers import summing_gradients

    options = tpu_compat.options.Options("modern", replicas)
    if name == "rnn":
        task = tpu_compat.Task.from_model_fn(recurrent, rows(), batch_size=32)
        return as_estimator(task, options, model_dir=str(folder), tf_random_seed=1), task.input_fn
    request = first_request(WORKLOADS / name / "train.py", "--model_dir", folder)
    scope = model_fn_of(request.estimator).__globals__

    def model_fn(features, labels, mode, params):
        if name == "bert":
            stock = scope["run_classifier"].model_fn_builder(
                scope["net"], 2, None, 5e-3, 8, 0, True, True
            )
            return stock(features, labels, mode, params)
        with summing_gradients():
            return model_fn_of(request.estimator)(features, labels, mode, params)

    task = tpu_compat.Task.from_model_fn(model_fn, request.input_fn, batch_size=32)
    return as_estimator(task, options, model_dir=str(folder), tf_random_seed=1), request.input_fn


@contextlib.contextmanager
def traced(name, mode, folder, cores=8):
    if name != "native":
        with verdict.traced(*tpu_estimator(name, folder), mode, cores) as (run, step):
            yield run, step
        return
    with tracing.noting_variables() as made:
        task = port(batch_size=32)
        run = TaskRun(
            task,
            keras_parts.load_dataset(task, mode),
            mode,
            tracing.made_up_strategy(cores),
            False,
            seed=1,
        )
        yield (
            run,
            tracing.TracedStep(
                run.loop, run.predict_step if mode == "infer" else run.replicated.program.step, made
            ),
        )


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["train", "eval", "infer"])
@pytest.mark.parametrize("name", MODELS)
def test_steps_trace(name, mode, tmp_path):
    with traced(name, mode, tmp_path) as (run, step):
        graph = step.graph if mode == "infer" else run.loop.calls.traced.graph
        nodes = [node for op in graph.get_operations() for node in walk.nodes_of(op)]
        on_cores = collections.Counter(node.op for node in nodes if "_tpu_replicate" in node.attr)
        [metadata] = [node for node in nodes if node.op == "TPUReplicateMetadata"]
        assert metadata.attr["num_replicas"].i == 8
        assert not step.without_kernel()
        assert not on_cores["IteratorGetNext"]
        if mode == "train":
            assert on_cores["CrossReplicaSum"] >= len(run.trainable_values())
            assert bool(on_cores["StatelessRandomUniformV2"]) == (name == "bert")  # its dropout
            assert bool(on_cores["While"] + on_cores["StatelessWhile"]) == (name == "rnn")
        else:
            assert not on_cores["AssignAddVariableOp"]  # the metrics are the host's


def test_the_step_does_not_grow_with_the_number_of_cores(tmp_path):
    sizes = {}
    for cores in (2, 32):
        trainer, input_fn = tpu_estimator("rnn", tmp_path, cores)
        with verdict.traced(trainer, input_fn, "train", cores) as (run, step):
            graph = run.loop.calls.traced.graph
            nodes = [node for op in graph.get_operations() for node in walk.nodes_of(op)]
            sizes[cores] = collections.Counter("_tpu_replicate" in node.attr for node in nodes)
    assert sizes[32][True] == sizes[2][True] > 100
    # What is left for each core fetches its batch, and names its variables and its loss.
    assert (sizes[32][False] - sizes[2][False]) / 30 < 10


def by_text(x):
    return tf.strings.to_number(tf.as_string(x))


def outside(x, training):
    halves = tf.tpu.outside_compilation(by_text, x[:, 0] / 2)
    return halves * tf.get_variable("w", initializer=1.0)


def test_outside_compilation_stays_on_the_host(tmp_path):
    task = tpu_compat.Task.from_model_fn(regression(outside, summed), rows(), batch_size=8)
    trainer = as_estimator(task, tpu_compat.options.Options(replicas=4), model_dir=str(tmp_path))
    with verdict.traced(trainer, task.input_fn, "train", 4) as (run, step):
        assert [op.type for op in step.on_host] == ["AsString", "StringToNumber"]
        assert not step.without_kernel() and step.lower().hlo
    tpu_compat.assert_parity(task, steps=2, replicas=2)


@needs_compiler
def test_a_step_with_outside_compilation_compiles(tmp_path):
    task = tpu_compat.Task.from_model_fn(regression(outside, summed), rows(), batch_size=8)
    trainer = as_estimator(task, tpu_compat.options.Options(replicas=4), model_dir=str(tmp_path))
    with verdict.traced(trainer, task.input_fn, "train", 4) as (run, step):
        assert verdict.judge(step, Topology.parse("v5e:2x2")).ok


def test_ops_that_cannot_compile_are_named_with_their_line(tmp_path):
    def forward(x, training):
        return tf.strings.to_number(tf.as_string(x[:, 0])) * tf.get_variable("w", [])

    task = tpu_compat.Task.from_model_fn(regression(forward), rows(), batch_size=8)
    trainer = as_estimator(task, tpu_compat.options.Options(replicas=4), model_dir=str(tmp_path))
    with verdict.traced(trainer, task.input_fn, "train", 4) as (run, step):
        found = verdict.judge(step, Topology.parse("v5e:2x2"), run.captured.graph)
    line = forward.__code__.co_firstlineno + 1
    assert not found.ok and f"test_tpu_strategy.py:{line}: AsString" in found.ops[0]


@needs_compiler
@pytest.mark.parametrize("name", MODELS)
def test_compiles_for_tpus_and_computes_what_replicas_do(name, tmp_path):
    with traced(name, "train", tmp_path / "unused") as (run, step):
        for topology in ("v4:2x2x1", "v5e:2x4", "v6e:2x4"):
            found = verdict.judge(step, Topology.parse(topology))
            assert found.ok, found.summary
            print(name, found.summary)
        lowered = step.lower()
        (tmp_path / "run").mkdir()
        run.write_checkpoint(str(tmp_path / "run" / "model.ckpt-0"), False)
    write(tmp_path / "run" / "checkpoint", 'model_checkpoint_path: "model.ckpt-0"')
    if name == "native":
        tpu_compat.Trainer(port(batch_size=32), model_dir=tmp_path / "run", replicas=8).train(
            steps=1
        )
    else:
        trainer, input_fn = tpu_estimator(name, tmp_path / "run")
        trainer.train(input_fn, steps=1)
    outputs, expected = compiler.submit(lowered, "cpu", 8)["outputs"], variables(tmp_path / "run")
    first = len(lowered.arguments) - len(lowered.variables)
    updated = {
        lowered.variables[argument - first]: outputs[output]
        for output, argument in lowered.updates.items()
    }
    gaps = [
        np.abs(value - expected[key]).max() for key, value in updated.items() if key in expected
    ]
    print(name, f"{len(gaps)} variables, largest difference {max(gaps):.1e}")
    assert len(gaps) >= 8 and max(gaps) < 1e-5


@needs_compiler
def test_check_command_and_an_oversized_batch(tmp_path):
    assert "fits" in command("check", "--tpu", "v5e:2x4", QUICKSTART, "--use_tpu").stdout
    huge = (
        QUICKSTART.read_text()
        .replace("(features, 32,", "(features, 2**20,")
        .replace("train_batch_size=32", "train_batch_size=2**17")
    )
    assert (
        "Does not fit"
        in command(
            "check", "--tpu", "v5e:2x4", write(tmp_path / "huge.py", huge), "--use_tpu", status=1
        ).stdout
    )
