"""Trains the model, evaluates it, predicts with it and exports it."""

import argparse
import os

os.environ["KERAS_BACKEND"] = "tensorflow"  # whatever keras.json says

import keras
import tensorflow as tf
from keras import ops

import inputs
import loop
import serving
from helpers import mean_loss, replicas
from loop import training_loop
from model import PREDICTIONS, build_model

FLAGS = argparse.Namespace(steps=200, learning_rate=0.01)


def learning_rate(step):
    return FLAGS.learning_rate * 0.5 ** (ops.cast(step, "float32") / 100.0)


def compute_loss(labels, outputs):
    return mean_loss(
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
        return tf.train.Checkpoint(state=loop.state_of(self))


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


def plan(run):
    """The Estimator calls of quickstart.py."""
    run.train(inputs.train_input, max_steps=FLAGS.steps)
    run.evaluate(inputs.eval_input, steps=4)
    run.predict(inputs.predict_input)
    run.export(serving.signatures)


def main():
    loop.parse_flags(FLAGS, __doc__, fixed=["use_tpu", "rate"])
    strategy = loop.connect(FLAGS.tpu, FLAGS.cpu_replicas)
    loop.set_seed(1)
    with strategy.scope():
        trainer = Trainer(build_model())
    config = loop.RunConfig(save_checkpoints_secs=600, keep_checkpoint_max=5)
    take_steps = training_loop(strategy, trainer, compiles=not FLAGS.no_jit)
    run = loop.Run(
        strategy,
        trainer,
        take_steps,
        FLAGS,
        config,
        evaluator=Evaluator,
        predictions=PREDICTIONS,
        learning_rate=learning_rate,
        uneven="copy",
        trains_once=True,
    )
    plan(run)
    run.finish()


if __name__ == "__main__":
    main()
