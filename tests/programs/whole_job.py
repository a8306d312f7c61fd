"""A TF1 script with most of what scripts do around their model. It runs from the folder of its data."""

import argparse
import os

import numpy as np
import tensorflow as tf

cli = argparse.ArgumentParser()
cli.add_argument("--output_dir", default="old")
cli.add_argument("--data-dir", default="rows")
cli.add_argument("--learning_rate", type=float, default=0.25)
cli.add_argument("--examples", type=int, default=44)
cli.add_argument("--batch_size", type=int, default=4)
cli.add_argument("--style", default="plain")
args = cli.parse_args()
SPEC = {"size": tf.FixedLenFeature([2], tf.float32), "word": tf.FixedLenFeature([], tf.string)}


def parse(line):
    one, other, word, label = tf.decode_csv(line, [[0.0], [0.0], [""], [0]])
    return {"size": tf.stack([one, other]), "word": word}, label


def rows(pattern, epochs=1):
    files = tf.data.Dataset.list_files(os.path.join(args.data_dir, pattern), shuffle=False)
    return files.flat_map(tf.data.TextLineDataset).map(parse).repeat(epochs).batch(args.batch_size)


def model_fn(features, labels, mode, params):
    ids = tf.contrib.lookup.index_table_from_file("words.txt", 1).lookup(features["word"])
    table = tf.get_variable("table", [4, 2])
    tf.train.init_from_checkpoint("pretrained", {"table": "table"})
    hidden = tf.concat([features["size"], tf.gather(table, ids)], 1)
    for width in (params["width"], 2 * params["width"]):
        start = tf.constant_initializer(0.125)
        hidden = tf.layers.dense(hidden, width, tf.tanh, kernel_initializer=start)
    logits = tf.layers.dense(hidden, 2, kernel_initializer=tf.zeros_initializer())
    if mode == "infer":
        names = tf.tile([["no", "yes"]], [tf.shape(logits)[0], 1])
        outputs = {
            "serving_default": tf.estimator.export.ClassificationOutput(tf.nn.softmax(logits), names),
            "raw": tf.estimator.export.PredictOutput({"Logits": logits}),
        }
        return tf.estimator.EstimatorSpec(mode, {"logits": logits}, export_outputs=outputs)
    weights = tf.to_float(ids + 1)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits, weights * tf.to_float(ids > 0))
    tf.summary.scalar("spread", tf.reduce_max(logits))
    tf.summary.histogram("hidden", hidden)
    tf.summary.image("sizes", features["size"][:, None, :, None])
    tf.identity(tf.reduce_mean(weights), "weight")
    update = tf.train.MomentumOptimizer(args.learning_rate, 0.5).minimize(loss, tf.train.get_global_step())
    metrics = {"accuracy": tf.metrics.accuracy(labels, tf.argmax(logits, 1))}
    return tf.estimator.EstimatorSpec(mode, None, loss, update, metrics)


def is_better(best_eval_result, current_eval_result):
    return current_eval_result["accuracy"] >= best_eval_result["accuracy"]


config = tf.estimator.RunConfig(args.output_dir, save_checkpoints_steps=4, save_summary_steps=5, keep_checkpoint_max=2)
estimator = tf.estimator.Estimator(model_fn, config=config, params={"width": 3})
receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(SPEC)
exporters = [
    tf.estimator.LatestExporter("latest", receiver, exports_to_keep=2),
    tf.estimator.BestExporter("best", receiver, "eval_held/*.tfevents.*", is_better),
]
hooks = [tf.train.LoggingTensorHook(["weight"], every_n_iter=5)]
steps = int(args.examples / args.batch_size)
tf.estimator.train_and_evaluate(
    estimator,
    tf.estimator.TrainSpec(lambda: rows("train-*.csv", 9), steps, hooks),
    tf.estimator.EvalSpec(lambda: rows("held.csv"), None, "held", None, exporters, 0, 0),
)
with open(os.path.join(args.output_dir, "asked.csv"), "w") as file:
    file.write("0.5,1.5,red,0\n-1,0.25,yak,0\n2,2,blue,0\n")
asked = lambda: tf.data.TextLineDataset(file.name).map(parse).repeat().batch(2)  # noqa: E731
first = [each["logits"] for _, each in zip(range(5), estimator.predict(asked))]
np.savetxt(os.path.join(args.output_dir, "logits.txt"), first)
