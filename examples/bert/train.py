"""The original: a tiny BERT classifier, on Google's own code. Needs bert-tensorflow==1.0.1."""

from __future__ import annotations

import argparse

import numpy as np
import tensorflow as tf
from bert import modeling, run_classifier

cli = argparse.ArgumentParser()
cli.add_argument("--model_dir", required=True)
cli.add_argument("--steps", type=int, default=40)
args = cli.parse_args()

rng = np.random.RandomState(0)
ids = rng.randint(4, 30, (32, 8)).astype(np.int32)
mask = (np.arange(8) < rng.randint(4, 9, (32, 1))).astype(np.int32)
rows = {"input_ids": ids, "input_mask": mask, "segment_ids": 0 * mask, "label_ids": ids[:, 1] % 2}
config = modeling.BertConfig(
    30,
    hidden_size=8,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=16,
    max_position_embeddings=12,
    type_vocab_size=3,
    initializer_range=0.2,
)


def input_fn(params: dict[str, int]) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(rows).repeat().batch(params["batch_size"], True)


estimator = tf.contrib.tpu.TPUEstimator(
    run_classifier.model_fn_builder(config, 2, None, 5e-3, 100, 10, False, False),
    config=tf.contrib.tpu.RunConfig(model_dir=args.model_dir, tf_random_seed=1),
    use_tpu=False,
    train_batch_size=8,
)
estimator.train(input_fn, max_steps=args.steps)
