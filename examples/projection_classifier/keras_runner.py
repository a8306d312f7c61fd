"""What stages 3 and 4 share: TF2 checkpoints, and evaluation of a Keras model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import runner
import tensorflow.compat.v2 as tf


def run(config: dict[str, Any], model: Any, optimizer: Any, train: Callable[[Any], None]) -> None:
    """`train(batches)` takes one step for each batch. `model(features)` gives the logits."""
    dataset = runner.input_fn_builder(config)(config)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)

    def evaluate(path: str) -> dict[str, Any]:
        checkpoint.restore(path)
        batches = dataset.take(config["eval_steps"])
        hits = [np.argmax(model(batch), 1) == batch["label"].numpy() for batch in batches]
        return {"global_step": int(optimizer.iterations), "accuracy": np.mean(hits)}

    if runner.FLAGS.runner_mode == "eval":
        runner.follow_checkpoints(config, evaluate)
        return
    manager = tf.train.CheckpointManager(checkpoint, runner.FLAGS.output_dir, max_to_keep=5)
    manager.restore_or_initialize()
    first = int(optimizer.iterations)
    for step in range(first, config["train_steps"], config["save_checkpoints_steps"]):
        count = min(config["save_checkpoints_steps"], config["train_steps"] - step)
        train(dataset.skip(step - first).take(count))
        manager.save(step + count)
