"""What tf.contrib gives in a Session, or with none.

`python contrib_values.py FILE`, on a real TF 1.15, records it.
"""

import gzip
import json
import os
import struct
import sys
import tempfile

import numpy as np
import tensorflow as tf

contrib = tf.contrib
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def draws(*shape):
    return np.random.RandomState(sum(shape)).rand(*shape).astype("f")


def run(fetches, times=1):
    with tf.Session() as session:
        session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
        session.run(tf.tables_initializer())
        return [session.run(fetches) for _ in range(times)]


@case
def gather_tree():
    ids, parents = (np.int32(draws(6, 4, 3) ** power * top) for power, top in ((1, 7), (0.7, 3)))
    unknown = tf.placeholder_with_default(ids, [None, None, 3])
    return run([contrib.seq2seq.gather_tree(each, parents, [6, 0, 3, 9], 1) for each in (ids, unknown)])


@case
def bipartite_match():
    match = contrib.image.bipartite_match
    return run([match(draws(4, 6), -1.0), match(draws(5, 3), 4.0), match(draws(4, 4), 3.0, 2)])


@case
def images():
    from tensorflow.contrib.image.python.ops import distort_image_ops

    regions = np.int32(draws(2, 7, 6) * 3)
    return run(
        [
            contrib.image.connected_components(regions),
            contrib.image.connected_components(regions[0, :1] > 0),
            distort_image_ops.adjust_hsv_in_yiq(draws(2, 2, 3), 0.8, 1.3, 0.6),
            contrib.image.translate(draws(3, 3), [1, -0.5], "BILINEAR"),
            contrib.resampler.resampler(draws(1, 2, 3, 1), np.float32([[[-1, 0], [2, 1], [2.5, -0.5]]])),
        ]
    )


@case
def crosses():
    from tensorflow.contrib.layers.python.ops import sparse_feature_cross_op

    words = tf.SparseTensor([[0, 0], [0, 1], [2, 0]], ["a", "bb", "c"], [3, 2])
    parts = [words, tf.constant([[7], [-8], [9]], tf.int64), tf.constant([["x", "y"]] * 3)]
    cross = sparse_feature_cross_op.sparse_feature_cross
    made = run([cross(parts), cross(parts, True), cross(parts, True, 100), cross(parts, True, 100, hash_key=5)])
    return [[each.indices, [str(value) for value in each.values]] for each in made[0]]


@case
def metrics():
    guess, truth, m = tf.constant(draws(8)), tf.constant(draws(9)[:8]), contrib.metrics
    pairs = [
        m.streaming_pearson_correlation(guess, truth),
        m.streaming_auc(guess, truth > 0.5),
        m.f1_score(tf.to_float(truth > 0.5), guess),
        m.streaming_concat(guess),
        m.cohen_kappa(tf.to_int32(truth * 3), tf.to_int32(guess * 3), 3),
    ]
    with tf.Session() as session:
        session.run(tf.local_variables_initializer())
        for _ in range(2):
            session.run([update for _, update in pairs])
        return session.run([value for value, _ in pairs])


@case
def lookup():
    tables = contrib.lookup
    fixed = tables.HashTable(tables.KeyValueTensorInitializer(["a"], [4]), -1, shared_name="s")
    dense = tables.MutableDenseHashTable(tf.int64, tf.float32, 0.5, -1, -2)
    with tf.control_dependencies([dense.insert(np.int64([3]), [2.0])]):
        found = dense.lookup(np.int64([3, 4]))
    words = tf.constant(["a", "z"])
    return run([found, fixed.lookup(words), tables.index_table_from_tensor(["z"], 2).lookup(words)])


@case
def hparams():
    made = contrib.training.HParams(sizes=[1, 2], rate=0.5, name="a").parse("sizes=[3,7],rate=2")
    again = contrib.training.HParams(hparam_def=made.to_proto())
    odd = contrib.training.HParams(change=lambda x: x)
    odd.set_hparam("change", lambda x: -x)
    return [again.to_json(sort_keys=True), odd.change(2)]


@case
def fused_cells_in_one_scope():
    for reuse in (None, tf.AUTO_REUSE):
        with tf.variable_scope("shared" if reuse else "own", reuse=reuse):
            for given in ({}, {}, {"scope": "named"}):
                contrib.rnn.LSTMBlockFusedCell(2)(tf.ones([2, 1, 3]), dtype=tf.float32, **given)
    return sorted(variable.op.name for variable in tf.global_variables())


@case
def optimizers_on_both_kinds_of_variable():
    opt, ends = contrib.opt, []
    makers = (lambda: opt.AdamWOptimizer(0.3), opt.NadamOptimizer, opt.LazyAdamOptimizer)
    for make in makers:
        for kind in (False, True):
            with tf.Graph().as_default(), tf.Session() as session:
                table = tf.Variable([[1.0], [3.0]], use_resource=kind)
                row = tf.placeholder(tf.int32, [1])
                step = make().minimize(tf.reduce_sum(tf.gather(table, row)))
                session.run(tf.global_variables_initializer())
                for index in (0, 1, 1):
                    session.run(step, {row: [index]})
                ends.append(session.run(table))
    return ends


@case
def training():
    w = contrib.framework.model_variable("w", initializer=[1.0, -2.0])
    loss = tf.reduce_sum(w**4)
    tf.train.create_global_step()
    step = contrib.layers.optimize_loss(loss, None, 0.1, "Momentum", clip_gradients=2.0)
    with tempfile.TemporaryDirectory() as folder:
        contrib.training.train(step, folder, hooks=[tf.train.StopAtStepHook(last_step=3)])
        tf.summary.FileWriterCache.clear()
        return [
            contrib.framework.list_variables(checkpoint_dir=folder),
            contrib.framework.load_variable(folder, "w"),
        ]


def _model_fn(features, labels, mode):
    logits = tf.layers.dense(features["x"], 3, kernel_initializer=tf.constant_initializer(0.1))
    head = contrib.estimator.multi_class_head(3)
    return head.create_estimator_spec(features, mode, logits, labels, tf.train.AdagradOptimizer(0.5))


def _rows():
    return tf.data.Dataset.from_tensors(({"x": draws(4, 2)}, [0, 2, 1, 2])).repeat()


@case
def experiment_and_predictor():
    with tempfile.TemporaryDirectory() as folder:
        config = contrib.learn.RunConfig(model_dir=folder)
        model_fn = contrib.estimator.replicate_model_fn(_model_fn)
        estimator = tf.estimator.Estimator(model_fn, config=config)
        experiment = contrib.learn.Experiment(estimator, _rows, _rows, train_steps=3, eval_steps=1)
        scores, _ = contrib.learn.learn_runner.run(
            lambda *_: experiment, schedule="train_and_evaluate", run_config=config
        )

        def receiver():
            inputs = {"x": tf.placeholder(tf.float32, [None, 2])}
            return tf.estimator.export.ServingInputReceiver(inputs, inputs)

        exported = estimator.export_saved_model(folder, receiver)
        predictors = [
            contrib.predictor.from_estimator(estimator, receiver, "predict"),
            contrib.predictor.from_saved_model(exported, "predict"),
        ]
        tf.summary.FileWriterCache.clear()
        return [scores["loss"], [each({"x": draws(1, 2)})["logits"] for each in predictors]]


@case
def learn():
    learn = contrib.learn
    words = list(learn.preprocessing.VocabularyProcessor(3).fit_transform(["a b", "b c d a"]))
    with tempfile.TemporaryDirectory() as folder:
        model = learn.LinearClassifier([contrib.layers.real_valued_column("x", 2)], folder, 3)
        model.fit(input_fn=lambda: ({"x": tf.constant(draws(4, 2))}, tf.constant([0, 2, 1, 2])), steps=3)
        tf.summary.FileWriterCache.clear()
        return [words, model.get_variable_value("linear/x/weight")]


@case
def projector():
    from tensorflow.contrib.tensorboard.plugins import projector

    config = projector.ProjectorConfig()
    config.embeddings.add(tensor_name="words")
    with tempfile.TemporaryDirectory() as folder, tf.summary.FileWriter(folder) as writer:
        projector.visualize_embeddings(writer, config)
        with open(os.path.join(folder, "projector_config.pbtxt")) as file:
            return file.read()


@case
def mnist():
    from tensorflow.examples.tutorials.mnist import input_data

    contents = {
        "images-idx3": struct.pack(">4I", 2051, 3, 1, 2) + bytes([0, 51, 102, 153, 204, 255]),
        "labels-idx1": struct.pack(">2I", 2049, 3) + bytes([7, 0, 9]),
    }
    with tempfile.TemporaryDirectory() as folder:
        for split in ("train", "t10k"):
            for kind, content in contents.items():
                with gzip.open("%s/%s-%s-ubyte.gz" % (folder, split, kind), "wb") as file:
                    file.write(content)
        digits = input_data.read_data_sets(folder, validation_size=1, source_url="file://" + folder)
    return digits.train.next_batch(2, shuffle=False)


@case
def data():
    rows = tf.data.Dataset.range(7).apply(contrib.data.sliding_window_batch(3, window_shift=2))
    pairs = rows.apply(contrib.data.map_and_batch(tf.reduce_sum, 2))
    return run(pairs.make_one_shot_iterator().get_next(), 2)


@case
def copied_graph():
    other = tf.Graph()
    copy = contrib.copy_graph.copy_op_to_graph(tf.constant(2.0) * 3, other, [])
    with tf.Session(graph=other) as session:
        return session.run(copy)


@case
def star_imports():
    names = []
    for package in ("layers", "rnn", "seq2seq", "slim"):
        scope = {"__name__": "importer"}
        exec("from tensorflow.contrib.%s import *" % package, scope)
        names.append([name in scope for name in ("xavier_initializer", "GRUCell", "Helper", "python")])
    return names


def result(name):
    with tf.Graph().as_default():
        found = CASES[name]()
    return json.loads(json.dumps(found, default=lambda array: array.tolist()))


if __name__ == "__main__":
    lines = ["%s:%s" % (json.dumps(n), json.dumps(result(n), separators=",:")) for n in CASES]
    with open(sys.argv[1], "w") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
