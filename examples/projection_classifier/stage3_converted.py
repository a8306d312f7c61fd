"""Stage 3: the converted model, with a Keras optimizer, under fit."""

from __future__ import annotations

from typing import Any

import keras_runner
import runner
import tf1_model
import tf_keras as keras
from absl import app

import tpu_compat


def main(unused_argv: list[str]) -> None:
    config, checkpoint = runner.load_config(), runner.FLAGS.tf1_checkpoint
    task = tpu_compat.Task.from_model_fn(
        tf1_model.model_fn_builder(config),
        runner.input_fn_builder(config),
        batch_size=config["batch_size"],
    )
    model = tpu_compat.to_keras(task, checkpoint=checkpoint, outputs="logits")
    optimizer = tpu_compat.to_keras_optimizer(task, model, checkpoint=checkpoint)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def train(batches: Any) -> None:
        model.fit(batches.map(lambda batch: (batch, batch["label"])), verbose=2)

    keras_runner.run(config, model, optimizer, train)


if __name__ == "__main__":
    tpu_compat.install()
    app.run(main)
