"""Message passing with Sonnet 1 modules, in an Estimator. Needs graph-nets==1.1.0."""
import argparse
import itertools
import json

import numpy as np
import sonnet as snt
import tensorflow as tf
from graph_nets import graphs, modules

cli = argparse.ArgumentParser()
cli.add_argument("--model_dir", required=True)
cli.add_argument("--steps", type=int, default=8)
args = cli.parse_args()
rng = np.random.RandomState(0)
nodes, KEY = rng.randn(12, 4, 2).astype(np.float32), "nodes"


def model_fn(features, mode):
    ring = tf.range(4)
    graph = graphs.GraphsTuple(nodes=features, edges=tf.ones([4, 1]), globals=tf.zeros([1, 1]),
                               senders=ring, receivers=(ring + 1) % 4,
                               n_node=tf.constant([4]), n_edge=tf.constant([4]))
    network = modules.GraphNetwork(
        lambda: snt.nets.MLP([3, 1]),
        lambda: snt.Sequential([snt.Linear(3), snt.LayerNorm(), snt.Linear(2)]),
        lambda: snt.Linear(1))
    found = network(network(graph)).nodes
    loss = tf.losses.mean_squared_error(tf.gather(features, (ring + 3) % 4), found)
    step = tf.train.RMSPropOptimizer(0.02).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, {KEY: found}, loss, step)


def input_fn():
    return tf.data.Dataset.from_tensor_slices(nodes).repeat()


est = tf.estimator.Estimator(model_fn, args.model_dir)
est.train(input_fn, max_steps=args.steps)
scores = est.evaluate(input_fn, steps=2)
first = [p[KEY] for p in itertools.islice(est.predict(input_fn), 3)]
print(json.dumps({"eval": {k: float(v) for k, v in sorted(scores.items())},
                  "predictions": [np.ravel(p).astype(float).tolist() for p in first]}))
