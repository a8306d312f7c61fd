"""What public projects do, each cut down to a few lines.

`python project_habits.py FILE`, on a real TF 1.15, records it.
"""

import json
import sys
import tempfile

import numpy as np
import tensorflow as tf

contrib = tf.contrib
CASES = {}
X = np.random.RandomState(0).rand(4, 2).astype("f")


def case(function):
    CASES[function.__name__] = function
    return function


def rows():
    return tf.data.Dataset.from_tensors(({"x": X, "id": np.arange(4)}, X[:, :1])).repeat()


def with_head(head, folder):
    def model_fn(features, labels, mode):
        logits = tf.matmul(features["x"], tf.get_variable("w", initializer=[[0.5], [-1.0]]))
        return head.create_estimator_spec(
            features, mode, logits, labels, tf.train.GradientDescentOptimizer(0.5)
        )

    return tf.estimator.Estimator(model_fn, folder)


@case
def booleans_in_an_example(folder):
    masks = [[True, False], np.array([False, True]), (each > 0 for each in [1, 0]), [3, True]]
    return [list(tf.train.Int64List(value=mask).value) for mask in masks]


@case
def a_subclass_of_the_async_saver(folder):
    class Saver(contrib.tpu.AsyncCheckpointSaverHook):
        def after_create_session(self, session, coord):
            super().after_create_session(session, coord)
            self.first = session.run(self._global_step_tensor), self._timer._every_steps

    hook = Saver(folder + "/own", save_steps=2)
    with_head(contrib.estimator.regression_head(), folder).train(rows, [hook], steps=3)
    return hook.first, tf.train.load_variable(folder + "/own", "global_step")


@case
def heads_with_a_link_function(folder):
    found = []
    for name in ("poisson_regression_head", "logistic_regression_head"):
        model = with_head(getattr(contrib.estimator, name)(), folder + "/" + name)
        metrics = model.train(rows, steps=2).evaluate(rows, steps=1)
        found += [model.get_variable_value("w"), metrics["loss"], metrics["prediction/mean"]]
    return found


@case
def forwarded_features(folder):
    def with_tags():
        tags = tf.SparseTensor([[0, 1]], [7], [4, 2])
        return rows().map(lambda features, _: dict(features, tags=tags))

    model = with_head(contrib.estimator.regression_head(), folder).train(rows, steps=1)
    forwarding = contrib.estimator.forward_features(model, ["id", "tags"], {"tags": -1})
    receiver = tf.estimator.export.build_raw_serving_input_receiver_fn(
        {"x": tf.placeholder(tf.float32, [None, 2]), "id": tf.placeholder(tf.int64, [None])}
    )
    path = contrib.estimator.export_saved_model_for_mode(
        contrib.estimator.forward_features(model, "id"), folder + "/export", receiver
    )
    served = contrib.predictor.from_saved_model(path, "predict")({"x": X[:1], "id": [9]})
    return next(forwarding.predict(with_tags)), served


@case
def an_estimator_from_an_export(folder):
    model = with_head(contrib.estimator.regression_head(), folder).train(rows, steps=1)
    receiver = contrib.estimator.build_supervised_input_receiver_fn_from_input_fn(rows)
    path = contrib.estimator.export_all_saved_models(model, folder + "/export", {"eval": receiver})
    again = contrib.estimator.SavedModelEstimator(path, folder + "/again")
    return again.evaluate(rows, steps=1)["loss"]


@case
def autograph(folder):
    @contrib.autograph.convert()
    def halve(x):
        while x > 1.0:
            x /= 2.0
        return x

    with tf.Session() as session:
        return session.run(halve(tf.constant(5.0)))


@case
def dataset_options_of_that_time(folder):
    options, untouched = tf.data.Options(), tf.data.Options()
    tuning = options.experimental_optimization
    tuning.map_vectorization.enabled = tuning.hoist_random_uniform = tuning.autotune_buffers = True
    tuning.autotune = options.experimental_distribute.auto_shard = False
    options.experimental_stats.prefix = "input"
    model = with_head(contrib.estimator.regression_head(), folder)
    model.train(lambda: rows().with_options(options).prefetch(1), steps=2)
    return model.get_variable_value("w"), [
        [
            each.experimental_optimization.map_vectorization.enabled,
            each.experimental_optimization.autotune,
            each.experimental_distribute.auto_shard,
            each.experimental_stats.prefix,
        ]
        for each in (options, untouched)
    ]


def result(name):
    with tf.Graph().as_default(), tempfile.TemporaryDirectory() as folder:
        found = CASES[name](folder)
    return json.loads(json.dumps(found, default=lambda array: array.tolist()))


if __name__ == "__main__":
    lines = ["%s:%s" % (json.dumps(n), json.dumps(result(n), separators=",:")) for n in CASES]
    with open(sys.argv[1], "w") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
