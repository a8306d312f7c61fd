"""Programs with their own Session loop, and their way to the modern backend."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import ROOT, command, run_script, variables

import tpu_compat
from tpu_compat import Task, Trainer, options, scopes
from tpu_compat.tf1.names import lookup

CORES = {"rewrite_session": 1, "infeed_loop": 2, "sonnet_strategy": 2}
tpu = lookup.load("tensorflow.contrib.tpu")


def run_program(name):
    with scopes.building(tf.Graph()):
        scope, printed = run_script(
            ROOT / "tests" / "programs" / f"{name}.py", replicas=CORES[name]
        )
    assert "matches NumPy" in printed
    return scope


def batches_of(*arrays):
    return lambda params: tf.data.Dataset.from_tensor_slices(
        arrays if arrays[1:] else arrays[0]
    ).batch(params["batch_size"], True)


def test_rewrite_session_and_its_modern_counterpart(tmp_path):
    old = run_program("rewrite_session")
    task = Task.from_computation(old["on_device"], batches_of(old["X"], old["Y"]), batch_size=8)
    Trainer(task, "modern", tmp_path).train()
    np.testing.assert_allclose(variables(tmp_path)["dense/kernel"], old["w"], 1e-4)
    model = tpu_compat.to_keras(task, checkpoint=tmp_path)
    np.testing.assert_allclose(model(old["X"])["output"], old["X"] @ old["w"], 1e-4)
    tpu_compat.assert_parity(task, steps=3)


def test_infeed_loop_and_its_modern_counterpart(tmp_path):
    old = run_program("infeed_loop")
    task = Task.from_computation(old["device_step"], batches_of(old["X"].ravel()), batch_size=8)
    Trainer(task, "modern", tmp_path, replicas=2).train(steps=6)
    np.testing.assert_allclose(variables(tmp_path)["w"], old["w"], 1e-4)


@pytest.mark.slow
def test_sonnet_strategy_and_its_modern_counterpart():
    old = run_program("sonnet_strategy")
    task = Task.from_computation(
        lambda rows: old["Scorer"]()(rows), batches_of(old["X"]), batch_size=4
    )
    np.testing.assert_allclose(
        Trainer(task, "modern", replicas=2).evaluate(2)["loss"], np.mean(old["found"], 0)[0]
    )
    np.testing.assert_allclose(
        tpu_compat.to_keras(task)(old["X"])["output"][:, 0], 0.5 * old["X"].sum(1)
    )


@pytest.fixture
def session():
    options.process_defaults["replicas"] = 2
    with scopes.building(tf.Graph()), tf.Session() as opened:
        yield opened


def test_each_replica_has_its_own_variables_and_the_first_is_kept(session):
    def step(x):
        total = tf.get_variable("total", initializer=10.0).assign_add(x[0])
        return tpu.outside_compilation(tf.reshape, total, [1])

    [totals] = tpu.shard(step, [tf.constant([1.0, 5.0])], num_shards=2)
    session.run(tf.global_variables_initializer())
    assert [session.run(totals).tolist() for _ in range(2)] == [[11, 15], [12, 16]]


def test_infeed_queue_and_outfeed(session):
    queue = tpu.InfeedQueue(number_of_tuple_elements=1)
    enqueue = queue.generate_enqueue_ops(
        [[tf.constant([1])], [tf.constant([2])]], lambda shard: shard
    )
    work = tpu.replicate(
        lambda x: tpu.outfeed_enqueue(tpu.cross_replica_sum(x) * x), [[], []], queue
    )
    session.run([enqueue, work[0]])
    assert session.run([tpu.outfeed_dequeue(tf.int32, [1], core) for core in (0, 1)]) == [[3], [6]]


def test_a_strategy_step_sums_its_gradients(session):
    def step(x):
        return tf.train.GradientDescentOptimizer(1.0).minimize(
            tf.get_variable("w", initializer=0.0) * x[0]
        )

    strategy = lookup.load("tensorflow.contrib.distribute.TPUStrategy")()
    rows = strategy.make_dataset_iterator(tf.data.Dataset.from_tensors([1.0, 2.0]))
    work = strategy.unwrap(strategy.experimental_run(step, rows))
    session.run([rows.initialize(), tf.global_variables_initializer()])
    session.run(work)
    assert session.run(tf.global_variables()) == [-3]


def test_a_starved_infeed_says_so(session, monkeypatch):
    monkeypatch.setenv("TPU_COMPAT_INFEED_SECONDS", "0.2")
    with pytest.raises(tf.errors.InvalidArgumentError, match="infeed of core 0 is starved"):
        session.run(tpu.rewrite(lambda: tpu.infeed_dequeue(tf.float32, [1])))
    with pytest.raises(RuntimeError, match="--replicas 3"):
        tpu.replicate(lambda: 1, [[], [], []])


def test_backend_modern_on_a_session_program_says_it_had_no_effect():
    done = command(
        "run", "--backend", "modern", "--replicas", 2, ROOT / "tests/programs/infeed_loop.py"
    )
    assert "matches NumPy" in done.stdout and "Task.from_computation" in done.stderr
    assert done.stderr.count("CPU stand-in") == 1
