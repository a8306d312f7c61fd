"""DeepFM: feature columns, a head, FTRL and Adagrad together. Needs deepctr==0.9.3.

That package asks PyPI for its newest version when it is imported, so run this without a network.
"""
import argparse
import itertools
import json

import numpy as np
import tensorflow as tf
from deepctr.estimator import DeepFMEstimator

cli = argparse.ArgumentParser()
cli.add_argument("--model_dir", required=True)
cli.add_argument("--steps", type=int, default=8)
args = cli.parse_args()
rng = np.random.RandomState(0)
table = {"shop": rng.randint(0, 5, 32), "item": rng.randint(0, 7, 32),
         "price": rng.rand(32).astype(np.float32)}
clicks = ((table["shop"] + table["item"]) % 2).astype(np.float32)
columns, KEY = tf.feature_column, "pred"
ids = [columns.categorical_column_with_identity(name, 7) for name in ("shop", "item")]
price = columns.numeric_column("price")


def input_fn():
    return tf.data.Dataset.from_tensor_slices((table, clicks)).repeat().batch(8)


est = DeepFMEstimator(ids + [price], [columns.embedding_column(c, 3) for c in ids] + [price],
                      dnn_hidden_units=(4,), model_dir=args.model_dir,
                      config=tf.estimator.RunConfig(tf_random_seed=1))
tf.logging.set_verbosity(tf.logging.WARN)
est.train(input_fn, max_steps=args.steps)
scores = est.evaluate(input_fn, steps=2)
first = [p[KEY] for p in itertools.islice(est.predict(input_fn), 3)]
print(json.dumps({"eval": {k: float(v) for k, v in sorted(scores.items())},
                  "predictions": [np.ravel(p).astype(float).tolist() for p in first]}))
