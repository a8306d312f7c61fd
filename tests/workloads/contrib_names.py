"""Uses each tf.contrib name that tpu_compat writes itself. Prints the results as JSON.

tests/stored/contrib_names.json is its output on real TF 1.15.5.
"""
import json
import zlib

import numpy as np
import tensorflow as tf

contrib = tf.contrib
rng = np.random.RandomState(0)
SEQUENCES, IMAGE = rng.randn(2, 3, 2).astype(np.float32), rng.rand(4, 5, 1).astype(np.float32)


def run(build, steps=0):
    """Build a graph, set each variable from its name, and report the result and the variables."""
    with tf.Graph().as_default(), tf.variable_scope("", use_resource=True), tf.Session() as session:
        result = build()
        session.run([tf.global_variables_initializer(), tf.tables_initializer()])
        for variable in tf.trainable_variables():
            seed = zlib.crc32(variable.op.name.encode())
            variable.load(np.random.RandomState(seed).uniform(-1, 1, variable.shape.as_list()), session)
        for _ in range(steps):
            session.run(result)
        found = {v.op.name: session.run(v) for v in tf.global_variables()}
        found.update({} if steps else {"result %d" % i: x for i, x in enumerate(tf.nest.flatten(session.run(result)))})
        return {name: np.asarray(value, float).tolist() for name, value in found.items()}


def unrolled(make):
    return run(lambda: tf.nn.dynamic_rnn(make(), tf.constant(SEQUENCES), [3, 2], dtype=tf.float32))


def optimized(make, sparse=True):
    def build():
        table, w = tf.get_variable("table", [4, 2]), tf.get_variable("w", [2])
        step = tf.train.get_or_create_global_step()
        rows = tf.gather(table, [step % 4, 1, 1]) if sparse else table
        optimizer = make()
        pairs = optimizer.compute_gradients(tf.reduce_sum(tf.square(rows * w - 1)))
        # TF 1.15's decoupled weight decay races with the forward pass unless it is made to wait.
        with tf.control_dependencies([getattr(gradient, "values", gradient) for gradient, _ in pairs]):
            return optimizer.apply_gradients(pairs, step)
    return run(build, steps=3)


def hparams():
    values = contrib.training.HParams(rate=0.1, sizes=[1, 2], name="a", on=False, count=1)
    values.parse("rate=3,sizes=[4, 5,6],name=b c,on=true").parse_json('{"count": 7}').add_hparam("more", 2.5)
    refused = []
    for text in ("count=1.5", "unknown=1", "rate=1,rate=2", "sizes=3", "on=maybe"):
        try:
            values.parse(text)
        except ValueError:
            refused.append(text)
    return [values.to_json(sort_keys=True), refused, values.get("absent", 4), "rate" in values]


rnn, opt = contrib.rnn, contrib.opt
print(json.dumps({"hparams": hparams(), "graphs": {
    "block": unrolled(lambda: rnn.LSTMBlockCell(2)),
    "layer norm": unrolled(lambda: rnn.LayerNormBasicLSTMCell(3)),
    "no layer norm": unrolled(lambda: rnn.LayerNormBasicLSTMCell(2, layer_norm=False)),
    "gru": unrolled(lambda: rnn.MultiRNNCell([rnn.GRUCell(2), rnn.BasicLSTMCell(2)])),
    "fused": run(lambda: rnn.LSTMBlockFusedCell(2)(tf.constant(SEQUENCES), dtype=tf.float32, sequence_length=[2, 1, 2])),
    "stack": run(lambda: rnn.stack_bidirectional_dynamic_rnn(
        [rnn.GRUCell(2), rnn.GRUCell(1)], [rnn.GRUCell(2), rnn.GRUCell(1)], tf.constant(SEQUENCES), dtype=tf.float32)),
    "adamw": optimized(lambda: opt.AdamWOptimizer(0.1, 0.05)),
    "momentumw": optimized(lambda: opt.MomentumWOptimizer(0.1, 0.05, 0.9)),
    "extended": optimized(lambda: opt.extend_with_decoupled_weight_decay(tf.train.AdagradOptimizer)(0.1, learning_rate=0.1)),
    "lazy": optimized(lambda: opt.LazyAdamOptimizer(0.05)),
    "nadam": optimized(lambda: opt.NadamOptimizer(0.05), sparse=False),
    "lars": optimized(lambda: opt.LARSOptimizer(0.5, eeta=0.1, skip_list=["w:"]), sparse=False),
    "clipped": optimized(lambda: contrib.estimator.clip_gradients_by_norm(tf.train.AdamOptimizer(0.1), 0.5)),
    "images": run(lambda: [contrib.image.rotate(IMAGE, 0.4, "BILINEAR"), contrib.image.translate(IMAGE[..., 0], [1, -1]),
                           contrib.image.transform(IMAGE[None], [1, 0.3, 0, 0.1, 1, 0, 0, 0])]),
    "embed": run(lambda: contrib.layers.embed_sequence([[0, 2]], 3, 2)),
    "layers": run(lambda: contrib.layers.batch_norm(contrib.layers.layer_norm(contrib.layers.fully_connected(SEQUENCES, 3)))),
    "lookup": run(lambda: [contrib.lookup.index_table_from_tensor(mapping=["a", "b"], num_oov_buckets=3).lookup(tf.constant(["b", "z"])),
                           contrib.lookup.string_to_index(tf.constant(["z", "a"]), ["a"])]),
}}, sort_keys=True))
