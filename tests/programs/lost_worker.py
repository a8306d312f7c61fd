"""A worker on loopback dies in the middle of each kind of call, and comes back, as a TPU does.

Prints JSON: for each call, its result without a loss and with one. Run it under `tpu-compat run`.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile

import numpy as np
import tensorflow.compat.v1 as tf
import tf_keras

import tpu_compat
from tpu_compat.errors import InterruptedRunError

# Imports TensorFlow once, and forks a fresh server for each line that it reads.
SERVERS = """
import os, sys, tensorflow as tf
for address in sys.stdin:
    if not (child := os.fork()):
        server = tf.distribute.Server({"worker": [address.strip()]})
        print(os.getpid(), flush=True)
        server.join()
    os.waitpid(child, 0)
"""
X = np.random.RandomState(0).rand(24, 2).astype("f")


class Worker:
    def __init__(self):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.address = "127.0.0.1:%d" % free.getsockname()[1]
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.parent = subprocess.Popen([sys.executable, "-c", SERVERS], **pipes)
        self.pid, self.losses = None, 0
        self.start()

    def start(self):
        print(self.address, file=self.parent.stdin, flush=True)
        self.pid = int(self.parent.stdout.readline())

    def kill(self):
        if self.pid:
            os.kill(self.pid, 9)
        self.pid = None

    def preempt(self):
        self.losses += 1
        self.kill()
        self.start()


class At(tf.train.SessionRunHook):
    def __init__(self, run, act):
        self.left, self.act = run, act

    def after_run(self, context, values):
        self.left -= 1
        if not self.left:
            self.act()


def rows(params):
    return tf.data.Dataset.from_tensor_slices(X).batch(4, True)


def same_batch(params):
    return tf.data.Dataset.from_tensors((X[:4], X[:4, :1])).repeat()


def model_fn(features, labels, mode, params):
    guess = tf.matmul(features, tf.get_variable("w", initializer=[[1.0], [2.0]]))
    loss = tf.reduce_mean(guess**2)
    step = tf.train.MomentumOptimizer(0.05, 0.9).minimize(loss, tf.train.get_global_step())
    return tf.estimator.tpu.TPUEstimatorSpec(mode, {"guess": guess[:, 0]}, loss, step)


def calls(strategy, hooks):
    config = tf.estimator.tpu.RunConfig(model_dir=tempfile.mkdtemp(), save_checkpoints_steps=2)
    model = tpu_compat.TPUEstimator(
        model_fn, config=config, use_tpu=False, train_batch_size=4, strategy=strategy
    )
    model.train(same_batch, hooks(), max_steps=8)
    return model, {
        "train": [model.get_variable_value(name).tolist() for name in ("w", "global_step")],
        "evaluate": float(model.evaluate(rows, steps=5, hooks=hooks())["loss"]),
        "predict": [float(row["guess"]) for row in model.predict(rows, hooks=hooks())],
    }


def native(strategy, between):
    def build():
        return tf_keras.Sequential([tf_keras.layers.Dense(1, kernel_initializer="ones")])

    task = tpu_compat.Task(
        model=build,
        input_fn=same_batch,
        loss=lambda labels, guess: (labels - guess) ** 2,
        optimizer=lambda: tf_keras.optimizers.legacy.SGD(0.1, 0.9),
        batch_size=4,
    )
    trainer = tpu_compat.Trainer(task, strategy=strategy, save_checkpoints_steps=2)
    write = tpu_compat.modern.TaskRun.write_checkpoint

    def write_then_lose(run, prefix, with_graph):
        write(run, prefix, with_graph)
        if prefix.endswith("-4"):
            between()

    tpu_compat.modern.TaskRun.write_checkpoint = write_then_lose
    trainer.train(max_steps=8)
    tpu_compat.modern.TaskRun.write_checkpoint = write
    between()
    return float(trainer.evaluate(steps=1)["loss"])


def main(worker):
    tf.config.experimental_connect_to_host(worker.address, "worker")
    strategy = tf.compat.v2.distribute.OneDeviceStrategy("/job:worker/replica:0/task:0/device:CPU:0")
    _, calm = calls(None, list)
    model, rough = calls(strategy, lambda: [At(3, worker.preempt)])
    calm["native"], rough["native"] = native(None, list), native(strategy, worker.preempt)
    try:
        model.evaluate(lambda params: rows(params).map(lambda x: tf.check_numerics(x / 0, 'bad')), 1)
    except Exception as error:
        own = type(error).__name__
    os.environ["TPU_COMPAT_RECONNECT_SECONDS"] = "1"
    try:
        model.train(same_batch, [At(3, worker.kill)], max_steps=20)
        gone = "train() returned"
    except InterruptedRunError as error:
        gone = str(error)
    worker.start()
    retried = int(model.train(same_batch, max_steps=20).get_variable_value("global_step"))
    found = dict(calm=calm, rough=rough, own=own, gone=gone, retried=retried)
    print(json.dumps({**found, "losses": worker.losses}))


if __name__ == "__main__":
    worker = Worker()
    try:
        main(worker)
    finally:
        worker.parent.kill()
        worker.kill()
