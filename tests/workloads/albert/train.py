"""A tiny ALBERT with shared layers and its LAMB optimizer. Needs albert-tensorflow==1.1."""
import argparse
import itertools
import json

import numpy as np
import tensorflow as tf
from albert import modeling, optimization

cli = argparse.ArgumentParser()
cli.add_argument("--model_dir", required=True)
cli.add_argument("--steps", type=int, default=8)
args = cli.parse_args()
rng = np.random.RandomState(0)
tokens = rng.randint(0, 20, (16, 6)).astype(np.int32)
net = modeling.AlbertConfig(20, embedding_size=4, hidden_size=8, num_hidden_layers=2,
                            num_attention_heads=2, intermediate_size=8, max_position_embeddings=6)
tpu, KEY = tf.contrib.tpu, "logits"


def model_fn(features, labels, mode, params):
    logits = tf.layers.dense(modeling.AlbertModel(net, False, features).get_pooled_output(), 2)
    if mode == "infer":
        return tpu.TPUEstimatorSpec(mode, predictions={KEY: logits})
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    step = mode == "train" and optimization.create_optimizer(loss, 0.02, 20, 2, False, "lamb")
    return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=step or None)


def input_fn(params):
    rows = tf.data.Dataset.from_tensor_slices((tokens, tokens[:, 0] % 2))
    return rows.repeat().batch(params["batch_size"], True)


est = tpu.TPUEstimator(model_fn, config=tpu.RunConfig(model_dir=args.model_dir), use_tpu=False,
                       train_batch_size=8, eval_batch_size=8, predict_batch_size=8)
est.train(input_fn, max_steps=args.steps)
scores = est.evaluate(input_fn, steps=2)
first = [p[KEY] for p in itertools.islice(est.predict(input_fn), 3)]
print(json.dumps({"eval": {k: float(v) for k, v in sorted(scores.items())},
                  "predictions": [np.ravel(p).astype(float).tolist() for p in first]}))
