"""Stage 4: native Keras and a hand-written tape loop. tpu_compat only brings the old run over."""

from __future__ import annotations

from typing import Any

import keras_runner
import native_model
import runner
import tensorflow.compat.v2 as tf
from absl import app


def continue_tf1_run(config: dict[str, Any], model: Any, checkpoint: str) -> Any:
    """Load the weights into `model`, and return an optimizer with Adam's state."""
    import tf1_model

    import tpu_compat

    task = tpu_compat.Task.from_model_fn(
        tf1_model.model_fn_builder(config),
        runner.input_fn_builder(config),
        batch_size=config["batch_size"],
    )
    tpu_compat.load_tf1_weights(model, checkpoint)
    return tpu_compat.to_keras_optimizer(task, model, checkpoint=checkpoint)


def main(unused_argv: list[str]) -> None:
    config = runner.load_config()
    model = native_model.Classifier(config["model_config"])
    model(next(iter(runner.input_fn_builder(config)(config))))
    if runner.FLAGS.tf1_checkpoint:
        optimizer = continue_tf1_run(config, model, runner.FLAGS.tf1_checkpoint)
    else:
        optimizer = native_model.optimizer(config)
        optimizer.build(model.trainable_weights)

    @tf.function
    def train_step(batch: dict[str, Any]) -> None:
        with tf.GradientTape() as tape:
            logits = model(batch, training=True)
            loss = tf.reduce_mean(native_model.loss(batch["label"], logits)) + sum(model.losses)
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    def train(batches: Any) -> None:
        for batch in batches:
            train_step(batch)

    keras_runner.run(config, model, optimizer, train)


if __name__ == "__main__":
    app.run(main)
