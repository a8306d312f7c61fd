"""What a call starts ends with it: threads, iterators, files, locks and signal handlers."""

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
import time
from unittest import mock

import models
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from models import port
from support import Spec, X, Y, command, estimator, python, regression, rows, variables, write
from tensorflow.python.ops import gen_dataset_ops

import tpu_compat

INPUTS = {
    "dataset": lambda params: rows()({}).map(lambda x, y: (x, y), -1).prefetch(-1),
    "generator": lambda params: (
        tf.data.Dataset.from_generator(lambda: zip(X, Y), ("float32",) * 2, ([3], []))
        .batch(2)
        .prefetch(2)
    ),
    "one shot": lambda params: tf.data.make_one_shot_iterator(rows()({}).prefetch(2)).get_next(),
    "queue": tf.estimator.inputs.numpy_input_fn(X, Y, 8, None, shuffle=True),
}


def held():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), handlers


@contextlib.contextmanager
def leaving_nothing():
    gc.collect()
    gc.disable()
    try:
        before = held()
        yield
        # The kernel lists a thread for a moment after it was joined.
        deadline = time.monotonic() + 10
        while (after := held())[0] > before[0] and time.monotonic() < deadline:
            time.sleep(0.01)
        assert after[0] <= before[0] and after[1] <= before[1] and after[2] == before[2]
    finally:
        gc.enable()


class Broken(tf.train.SessionRunHook):
    def after_run(self, context, values):
        raise KeyError("planted")


@pytest.mark.parametrize("kind", INPUTS)
def test_a_call_leaves_no_thread_file_or_handler(tmp_path, kind):
    def calls(folder):
        model, source = estimator(regression(), folder, "modern"), INPUTS[kind]
        model.train(source, steps=2).evaluate(source, 2)
        with contextlib.closing(model.predict(source)) as predictions:
            next(predictions)
        with contextlib.suppress(KeyError):
            model.train(source, [Broken()], steps=2)

    calls(tmp_path / "first")  # TensorFlow starts its own pools once
    with leaving_nothing():
        calls(tmp_path / "second")
    assert variables(tmp_path / "second")["global_step"] == 2


def test_a_native_task_leaves_none_either(tmp_path):
    tpu_compat.Trainer(port()).train(steps=2).evaluate(2)
    with leaving_nothing():
        tpu_compat.Trainer(port(), model_dir=tmp_path).train(steps=2).evaluate(2)


def test_the_checker_sees_a_thread_that_is_left():
    stop = threading.Event()
    with pytest.raises(AssertionError), pytest.MonkeyPatch.context() as patch:
        clock = iter(range(0, 1000, 6))
        patch.setattr(time, "monotonic", lambda: next(clock))
        with leaving_nothing():
            threading.Thread(target=stop.wait).start()
    stop.set()


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_autotune_runs_in_parallel_with_no_tuning_thread(tmp_path, backend):
    meeting, options = threading.Barrier(2), []

    def meet(index):
        if index < 2:
            meeting.wait(60)  # breaks unless two calls are under way at once
        return X[0]

    def input_fn(params):
        def row(index):
            return tf.reshape(tf.py_func(meet, [index], tf.float32), [3]), 1.0

        return tf.data.Dataset.range(4).map(row, tf.data.AUTOTUNE).batch(2)

    class Look(tf.train.SessionRunHook):
        def begin(self):
            [start] = [
                op for op in tf.get_default_graph().get_operations() if op.type == "MakeIterator"
            ]
            self.options = tf.raw_ops.GetOptions(input_dataset=start.inputs[0])

        def end(self, session):
            options.append(session.run(self.options))

    estimator(regression(), tmp_path, backend).train(input_fn, [Look()], steps=2)
    chosen = tf.data.Options()._to_proto().FromString(options[0]).autotune_options
    assert chosen.HasField("enabled") and not chosen.enabled


@pytest.mark.parametrize("replicas", [None, 2])
@pytest.mark.parametrize("make", [models.original, models.port])
def test_no_iterator_of_a_call_has_a_tuning_thread(tmp_path, make, replicas):
    start, tuned = gen_dataset_ops.make_iterator, []

    def noting(dataset, *args, **kwargs):
        if tf.executing_eagerly():
            stored = tf.raw_ops.GetOptions(input_dataset=dataset).numpy()
            chosen = tf.data.Options()._to_proto().FromString(stored).autotune_options
            tuned.append(chosen.enabled or not chosen.HasField("enabled"))
        return start(dataset, *args, **kwargs)

    trainer = tpu_compat.Trainer(make(), "modern", tmp_path, replicas=replicas)
    with mock.patch.object(gen_dataset_ops, "make_iterator", noting):
        trainer.train(steps=1).evaluate(steps=1)
        next(trainer.predict())
    assert tuned and not any(tuned)


def test_a_users_own_autotune_options_stay():
    own = tf.data.Options()
    own.autotune.enabled = True
    with tf.Graph().as_default():
        iterator = tf.data.make_initializable_iterator(rows()({}).with_options(own).take(9))
        read = tf.raw_ops.GetOptions(input_dataset=iterator.initializer.inputs[0])
        assert own._to_proto().FromString(tf.Session().run(read)).autotune_options.enabled


def test_a_forked_child_holds_neither_the_lock_nor_the_handlers(tmp_path):
    children, ended = [], []

    def report(pipe):
        folders = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        pipe.send(str(tmp_path.resolve()) in folders)
        time.sleep(60)

    class Fork(tf.train.CheckpointSaverListener):
        def after_save(self, session, step):
            context = multiprocessing.get_context("fork")
            ours, theirs = context.Pipe()
            children.append(context.Process(target=report, args=(theirs,)))
            children[-1].start()
            holds_the_lock = ours.recv()
            children[-1].terminate()
            children[-1].join(30)
            ended.append((holds_the_lock, children[-1].exitcode))

    try:
        estimator(regression(), tmp_path, "modern").train(
            rows(), steps=1, saving_listeners=[Fork()]
        )
    finally:
        for child in children:
            child.kill()
    assert ended == [(False, -signal.SIGTERM)] * 2


def test_the_folder_is_free_after_an_error(tmp_path):
    model = estimator(regression(), tmp_path, "modern")
    with pytest.raises(KeyError) as kept:  # its traceback keeps every frame alive
        model.train(rows(), [Broken()], steps=2)
    assert model.train(rows(), steps=2).get_variable_value("global_step") == 2 and kept.value


SCRIPT = """
import os, signal, sys, time, numpy as np, tensorflow as tf
def model_fn(features, mode):
    step = tf.assign_add(tf.train.get_global_step(), 1)
    return tf.estimator.EstimatorSpec(mode, features, tf.reduce_sum(features), step)
model = tf.estimator.Estimator(model_fn, sys.argv[1])
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_second_signal_ends_a_call_that_waits_for_its_input(tmp_path, number):
    stalled = f"""
signal.signal(signal.SIGINT, signal.default_int_handler)
def batches():
    yield from [1.0] * 3
    for _ in range(2):
        os.kill(os.getpid(), {int(number)})
        time.sleep(0.1)
    time.sleep(300)
model.train(lambda: tf.data.Dataset.from_generator(batches, tf.float32, []), steps=9)
"""
    script = write(tmp_path / "train.py", SCRIPT + stalled)
    done = command("run", script, tmp_path / "run", status=128 + number)
    assert "second signal" in done.stderr and variables(tmp_path / "run")["global_step"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("reading", ["list", "next"])
def test_a_script_exits_cleanly_after_a_queue(tmp_path, reading):
    last_act = f"""
rows = model.predict(tf.estimator.inputs.numpy_input_fn(np.ones(4000, "f"), shuffle=False))
print(len([{reading}(rows)]))
"""
    script = write(tmp_path / "predict.py", SCRIPT + last_act)
    done = python("-m", "tpu_compat", "run", script, tmp_path / "run")
    assert done.stdout == "1\n" and "Exception ignored" not in done.stderr


def test_a_py_funcs_exception_is_in_the_error(tmp_path, backend):
    def score(value):
        raise KeyError("the scorer has no entry " + "FOO".lower())

    def model_fn(features, labels, mode):
        loss = tf.reduce_sum(features)
        return Spec(mode, loss=loss + tf.reshape(tf.py_func(score, [loss], np.float32), []))

    with pytest.raises(tf.errors.OpError, match="no entry foo") as raised:
        estimator(model_fn, tmp_path, backend).evaluate(rows(), 1)
    assert "test_clean_ends.py" in raised.value.message
    assert backend == "legacy" or "replay.py" not in raised.value.message
