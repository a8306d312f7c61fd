"""Stage 1: the original TPUEstimator program. Start it with `tpu-compat run`."""

from __future__ import annotations

from typing import Any

import runner
import tensorflow.compat.v1 as tf
import tf1_model
from absl import app


def run(estimator_class: Any) -> None:
    config = runner.load_config()
    estimator = estimator_class(
        tf1_model.model_fn_builder(config),
        config=tf.estimator.tpu.RunConfig(
            model_dir=runner.FLAGS.output_dir,
            tf_random_seed=1,
            save_checkpoints_steps=config["save_checkpoints_steps"],
            tpu_config=tf.estimator.tpu.TPUConfig(config["iterations_per_loop"]),
        ),
        use_tpu=False,
        train_batch_size=config["batch_size"],
        eval_batch_size=config["batch_size"],
    )
    input_fn = runner.input_fn_builder(config)
    if runner.FLAGS.runner_mode == "train":
        estimator.train(input_fn, max_steps=config["train_steps"])
    else:
        runner.follow_checkpoints(
            config, lambda path: estimator.evaluate(input_fn, config["eval_steps"], None, path)
        )


if __name__ == "__main__":
    app.run(lambda _: run(tf.estimator.tpu.TPUEstimator))
