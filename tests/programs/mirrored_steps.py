"""Estimator's arithmetic under MirroredStrategy, on two replicas. Plain TF1.

Run on TF 1.15, it writes what each gives to the file that it is told:
stored/mirrored_steps-tf1.15.json.
"""

import json
import sys
import tempfile

import numpy as np
import tensorflow.compat.v1 as tf

X = np.random.RandomState(0).randn(16, 3).astype("float32") + 1
STEPS = {}


def step(function):
    STEPS[function.__name__] = function
    return function


def regression(x, reduction="weighted_sum_by_nonzero_weights"):
    w = tf.get_variable("w", initializer=[0.1, 0.7, -0.2])
    return w, tf.losses.mean_squared_error(x[:, 0], tf.reduce_sum(x * w, 1), reduction=reduction)


def counter(name, aggregation, **keywords):
    aggregation = getattr(tf.VariableAggregation, aggregation)
    return tf.get_variable(name, (), None, tf.zeros_initializer(), trainable=False, aggregation=aggregation, **keywords)


@step
def minimize(x, optimizer):
    _, loss = regression(x)
    return loss, optimizer.minimize(loss)


@step
def summed_loss(x, optimizer):
    _, loss = regression(x, "weighted_sum")
    return loss, optimizer.minimize(loss)


@step
def own_gradients(x, optimizer):
    w, loss = regression(x)
    return loss, optimizer.apply_gradients([(tf.gradients(loss, w)[0], w)])


@step
def clipped_before_the_sum(x, optimizer):
    w, loss = regression(x)
    [(gradient, _)] = optimizer.compute_gradients(loss)
    return loss, optimizer.apply_gradients([(tf.clip_by_norm(gradient, 0.3), w)])


@step
def scaled_by_hand(x, optimizer):
    w, loss = regression(x)
    loss /= tf.distribute.get_strategy().num_replicas_in_sync
    return loss, optimizer.apply_gradients([(tf.gradients(loss, w)[0], w)])


@step
def sparse_rows(x, optimizer):
    table = tf.get_variable("table", initializer=X[:4])
    loss = tf.reduce_mean(tf.square(tf.gather(table, tf.argmax(x, 1)) - x))
    return loss, optimizer.minimize(loss)


@step
def keras_optimizer(x, optimizer):
    w, loss = regression(x)
    classes = getattr(tf.keras.optimizers, "legacy", tf.keras.optimizers)
    sgd = classes.SGD(0.05)
    sgd.iterations = tf.train.get_global_step()
    return loss, tf.group(sgd.get_updates(loss, [w]))


@step
def statistics_and_counters(x, optimizer):
    _, loss = regression(tf.layers.batch_normalization(x, momentum=0.5, training=True))
    own = counter("own", "SUM", synchronization=tf.VariableSynchronization.ON_READ)
    shared = [counter(kind, kind) for kind in ("SUM", "MEAN", "ONLY_FIRST_REPLICA")]
    counts = [each.assign_add(loss) for each in (own, *shared)]
    updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    return loss, tf.group(optimizer.minimize(loss), updates, counts)




def result(name):
    def model_fn(features, mode):
        loss, update = STEPS[name](features, tf.train.MomentumOptimizer(0.05, 0.5))
        if name != "keras_optimizer":
            with tf.control_dependencies([update]):
                update = tf.group(tf.train.get_global_step().assign_add(1))
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)

    def input_fn():
        return tf.data.Dataset.from_tensor_slices(X).batch(4, True).repeat()

    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"], tf.distribute.ReductionToOneDevice())
    session = tf.ConfigProto(device_count={"CPU": 2})
    config = tf.estimator.RunConfig(train_distribute=strategy, session_config=session, save_summary_steps=1)
    with tempfile.TemporaryDirectory() as folder:
        estimator = tf.estimator.Estimator(model_fn, folder, config)
        for _ in range(2):
            estimator.train(input_fn, steps=2)
        found = {n: estimator.get_variable_value(n).tolist() for n in estimator.get_variable_names()}
        tf.summary.FileWriterCache.clear()
        [path] = tf.io.gfile.glob(folder + "/events.*")
        values = (value for event in tf.train.summary_iterator(path) for value in event.summary.value)
        return dict(found, loss=[value.simple_value for value in values if value.tag == "loss"])


if __name__ == "__main__":
    with open(sys.argv[1], "w") as file:
        json.dump({name: result(name) for name in STEPS}, file, sort_keys=True)
