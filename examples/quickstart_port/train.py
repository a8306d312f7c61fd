"""Trains the model, evaluates it and exports it."""

import argparse
import math
import os
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import ops

import inputs
from model import FEATURES, PREDICTIONS, build_model

HERE = Path(__file__).parent
MAX_STEPS = 200
STEPS_PER_CALL = 100
SECONDS_BETWEEN_CHECKPOINTS = 600.0
SEED = 1
CHECKPOINTS_KEPT = 5


def spec_of(feature):
    kind = tf.SparseTensorSpec if feature.sparse else tf.TensorSpec
    return kind(feature.shape, feature.dtype)


def replicas():
    return tf.distribute.get_strategy().num_replicas_in_sync


def learning_rate(step):
    return 0.01 * 0.5 ** (ops.cast(step, "float32") / 100.0)


def compute_loss(labels, outputs):
    return ops.mean(
        tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=outputs["logits"])
    )


class Trainer:
    """A model with all that its training keeps from one step to the next."""

    def __init__(self, model):
        self.model = model
        weights = model.trainable_weights
        self.global_step = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.optimizer = keras.optimizers.Adam(beta_1=0.9, beta_2=0.999, epsilon=1e-08)
        self.optimizer.build(weights)

    def train_step(self, features, labels):
        """Take one step on this replica's share of a batch, and return its loss."""
        model = self.model
        weights = model.trainable_weights
        with tf.GradientTape() as tape:
            outputs = model(features, training=True)
            loss = compute_loss(labels, outputs)
            # The optimizer adds up the replicas' gradients.
            share = loss / replicas()
        rate = learning_rate(self.global_step)
        gradients = tape.gradient(share, weights)
        self.optimizer.learning_rate = rate
        self.optimizer.apply(gradients, weights)
        self.global_step.assign_add(1)
        return loss

    def checkpoint(self):
        """Variable by variable, since tf.train.Checkpoint misses what Keras keeps in a list."""
        state = {**vars(self), "model": {each.path: each.value for each in self.model.weights}}
        for name, part in state.items():
            if isinstance(part, keras.optimizers.Optimizer):
                state[name] = [each.value for each in part.variables]
        return tf.train.Checkpoint(state=state)


class Evaluator:
    """The metrics of one evaluation."""

    def __init__(self, model):
        self.model = model
        self.loss = keras.metrics.Mean()
        self.accuracy = keras.metrics.Mean()

    def forward(self, features, labels):
        """On a replica: run the model on its share of a batch."""
        return self.model(features, training=False)

    def update(self, features, labels, outputs):
        """On the host: count a whole batch."""
        loss = compute_loss(labels, outputs)
        self.accuracy.update_state(
            ops.cast(ops.equal(ops.argmax(outputs["logits"], axis=1), labels), "float32")
        )
        self.loss.update_state(loss)

    def results(self):
        return {"loss": self.loss.result(), "accuracy": self.accuracy.result()}


def connect(tpu, cpu_replicas):
    """The strategy to train under."""
    if tpu is not None:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    if cpu_replicas > 1:
        parts = [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
        return tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(cpu_replicas)])
    if len(tf.config.list_physical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def training_loop(strategy, trainer):
    """A function that takes many steps in one call. It returns how many, and the last loss."""

    @tf.function
    def take_steps(batches, count):
        taken, loss = 0, tf.constant(0.0)
        for _ in tf.range(count):
            batch = batches.get_next_as_optional()
            if not batch.has_value():
                break
            losses = strategy.run(trainer.train_step, batch.get_value())
            first = strategy.experimental_local_results(losses)[0]
            taken, loss = taken + 1, tf.cast(tf.reshape(first, []), tf.float32)
        return taken, loss

    return take_steps


def train(strategy, trainer, model_dir, max_steps, from_scratch=False):
    """Go on from the newest checkpoint in `model_dir`, or else from the ported one."""
    checkpoint = trainer.checkpoint()
    manager = tf.train.CheckpointManager(checkpoint, model_dir, max_to_keep=CHECKPOINTS_KEPT)
    if manager.latest_checkpoint:
        checkpoint.restore(manager.latest_checkpoint).assert_existing_objects_matched()
    elif not from_scratch:
        checkpoint.read(str(HERE / "checkpoint" / "training")).assert_existing_objects_matched()
    for variable in trainer.model.variables:
        if variable.name == "seed_generator_state":  # or all replicas would drop the same units
            for i, copy in enumerate(strategy.experimental_local_results(variable.value)):
                copy.assign_add(tf.constant([i, 0], copy.dtype))

    take_steps = training_loop(strategy, trainer)
    batches = iter(strategy.experimental_distribute_dataset(inputs.train_input()))
    writer = tf.summary.create_file_writer(model_dir)
    step = int(trainer.global_step.numpy())
    saved_at = time.monotonic()
    while step < max_steps:
        count = min(STEPS_PER_CALL, max_steps - step)
        taken, loss = take_steps(batches, tf.constant(count))
        if not taken:
            print("The input has ended.")
            break
        step = int(trainer.global_step.numpy())
        if math.isnan(loss):
            raise FloatingPointError(f"The loss is NaN at step {step}.")
        print(f"step {step}: loss {float(loss):.6g}")
        with writer.as_default(step):
            tf.summary.scalar("loss", loss)
            tf.summary.scalar("learning_rate", learning_rate(tf.constant(step, tf.int64)))
        if time.monotonic() > saved_at + SECONDS_BETWEEN_CHECKPOINTS:
            manager.save(step)
            saved_at = time.monotonic()
    manager.save(step)
    writer.close()


def evaluate(strategy, model, steps):
    """The metrics of at most so many batches."""
    evaluator = Evaluator(model)

    def joined(value):
        parts = strategy.experimental_local_results(value)
        return parts[0] if len(parts) == 1 or not np.ndim(parts[0]) else tf.concat(parts, 0)

    @tf.function
    def forward(features, labels):
        return strategy.run(evaluator.forward, (features, labels))

    update = tf.function(evaluator.update, reduce_retracing=True)
    for batch in strategy.experimental_distribute_dataset(inputs.eval_input().take(steps)):
        features, labels = batch
        update(*tf.nest.map_structure(joined, (features, labels, forward(features, labels))))
    return {name: value.numpy() for name, value in evaluator.results().items()}


def export(model, path):
    """Write a SavedModel that takes a batch of features and gives the predictions."""

    @tf.function(input_signature=[keras.tree.map_structure(spec_of, FEATURES)])
    def serve(features):
        outputs = model(features, training=False)
        return {name: outputs[name] for name in PREDICTIONS}

    module = tf.Module()
    module.serve, module.weights = serve, [variable.value for variable in model.variables]
    tf.saved_model.save(module, path, signatures=serve)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_dir", required=True, help="for checkpoints and summaries")
    parser.add_argument(
        "--max_steps", type=int, default=MAX_STEPS, help="the global step to end at"
    )
    parser.add_argument("--eval_steps", type=int, default=100, help="0 leaves the evaluation out")
    parser.add_argument("--tpu", nargs="?", const="local", help="a TPU's name, address, or 'local'")
    parser.add_argument("--cpu_replicas", type=int, default=1, help="to try replicas without a TPU")
    parser.add_argument("--from_scratch", action="store_true", help="skip the ported checkpoint")
    flags = parser.parse_args()

    strategy = connect(flags.tpu, flags.cpu_replicas)
    keras.utils.set_random_seed(SEED)
    with strategy.scope():
        trainer = Trainer(build_model())
    train(strategy, trainer, flags.model_dir, flags.max_steps, flags.from_scratch)
    trainer.model.save_weights(os.path.join(flags.model_dir, "final.weights.h5"))
    if flags.eval_steps:
        scores = evaluate(strategy, trainer.model, flags.eval_steps)
        print(", ".join(f"{name} {value}" for name, value in scores.items()))
        writer = tf.summary.create_file_writer(os.path.join(flags.model_dir, "eval"))
        with writer.as_default(trainer.global_step.numpy()):
            for name, value in scores.items():
                if np.ndim(value) == 0 and not isinstance(value, bytes):
                    tf.summary.scalar(name, value)
        writer.close()
    export(trainer.model, os.path.join(flags.model_dir, "export"))


if __name__ == "__main__":
    main()
