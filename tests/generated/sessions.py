"""Generated programs with a Session of their own: feeds, fetches beside updates, names and savers.

Each prints what it fetched. None has a race, so TF 1.15 gives one answer. None draws in a way that
docs/running.md lists as different.
"""

import sys
import tempfile

from . import compare
from .draws import Draws, under
from .judge import Judge, RunFailed, Verdict, Worker

HEAD = """
    import json, os, sys
    import numpy as np
    import tensorflow as tf

    results = {}
    rows = np.random.RandomState(SEED).randn(6, 4, 3).astype("f")

    def note(name, value):
        for at, each in enumerate(tf.nest.flatten(value)):
            results["{} {} {}".format(len(results), name, at)] = np.asarray(each, float).tolist()
"""
START = """
    tf.set_random_seed(SEED)
    x = tf.placeholder(tf.float32, [<<4|None>>, 3], "x")
    training = tf.placeholder_with_default(False, [])
    step = <<tf.train.get_or_create_global_step()|tf.Variable(0, False, name="global_step")>>
    rate = tf.Variable(0.05, trainable=False, name="rate")
"""
WEIGHTS = {
    "constant": 'w = tf.get_variable("w", initializer=rows[0, :3])',
    "drawn": 'w = tf.Variable(tf.<<random_normal|truncated_normal|random_uniform>>([3, 3], -0.5, 1.0), name="w")',
    "default": 'w = tf.get_variable("w", [3, 3]<<|, use_resource=False>>)',
    "derived": 'w = tf.Variable(tf.Variable(rows[1, :3], False).initialized_value() / 2, name="w")',
}
BODIES = {
    "plain": "h = tf.tanh(h)",
    "dense": "h = tf.layers.dense(h, 3, tf.tanh, kernel_initializer=tf.constant_initializer(rows[2, :3]))",
    "cond": "h = tf.cond(training, lambda: tf.tanh(tf.matmul(h, w)), lambda: h * 0.5)",
    "loop": "h = tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, tf.tanh(tf.matmul(h, w))), [0, h])[1]",
    "scan": "h = tf.scan(lambda a, row: tf.tanh(a * w[0] + row), h)",
    "gather": "h = h * tf.reduce_mean(tf.nn.embedding_lookup(w, [0, 2, 2]), 0)",
    "rnn": """
        with tf.variable_scope("reader", initializer=tf.random_normal_initializer(0, 0.4, SEED)):
            cell = tf.nn.rnn_cell.<<BasicRNNCell|GRUCell|LSTMCell>>(3)
            h = tf.nn.dynamic_rnn(cell, tf.stack([h, -h], 1), dtype=tf.float32)[0][:, -1]
    """,
    "norm": "h = tf.layers.batch_normalization(h, momentum=0.5, training=training)",
}
LOSS = """
    loss = tf.reduce_mean(tf.square(h - x[:, ::-1]))
    <<|sess = tf.Session(); sess.run(tf.global_variables_initializer()); note("early", sess.run(loss, {x: rows[0]}))>>
    rule = tf.train.<<GradientDescentOptimizer(rate)|MomentumOptimizer(rate, 0.9)|AdagradOptimizer(rate)|RMSPropOptimizer(rate)|AdamOptimizer(rate, epsilon=1e-3)>>
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        gradients = rule.compute_gradients(loss)
    with tf.control_dependencies([tf.convert_to_tensor(g) for g, _ in gradients] + [loss]):
        train = rule.apply_gradients(gradients, step)
"""
SESSION = """
    sess = <<globals().get("sess") or tf.Session()|tf.Session()>>
    sess.run(tf.global_variables_initializer())
    feed = {x: rows[1], training: True}
"""
RUNS = {
    "beside": "for row in rows[:3]:\n    note('beside', sess.run([train, loss, step, w], {**feed, x: row})[1:])",
    "fed rate": "sess.run(train, {**feed, rate: <<0.2|0.01>>})",
    "fed weight": "note('fed', sess.run([loss, tf.convert_to_tensor(gradients[0][0])], {**feed, w: rows[3, :3]}))",
    "by name": "note('named', sess.run([v.name for v in tf.trainable_variables()]))",
    "assign by name": "named = sess.graph.get_tensor_by_name('w:0')\nnote('assigned', sess.run(tf.assign(named, named * 0.5)))",
    "assign": "note('rate', sess.run(<<tf.assign(rate, rate * 0.5)|rate.assign_add(0.01)|tf.assign_sub(rate, 0.01)>>))",
    "load": "w.load(rows[4, :3], sess)",
    "scatter": "note('row', sess.run(tf.scatter_update(w, [1], rows[5, :1])))",
    "slice": "sess.run(w[0].assign(rows[5, 1]))",
    "read after": "with tf.control_dependencies([train]):\n    after = <<tf.identity(w)|w * 1>>\nnote('after', sess.run(after, feed))",
    "second op": "sess.run(tf.train.GradientDescentOptimizer(0.1).minimize(-loss, var_list=[w]), feed)",
    "chained": """
        with tf.control_dependencies([train]):
            chained = tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(w * w), var_list=[w])
        sess.run(chained, feed)
    """,
    "saver": """
        saver = tf.train.Saver()
        path = saver.save(sess, os.path.join(sys.argv[1], "model.ckpt"), step)
        sess.run(train, feed)
        saver.restore(sess, path)
    """,
    "meta graph": """
        path = tf.train.Saver().save(sess, os.path.join(sys.argv[1], "model.ckpt"), step)
        with tf.Graph().as_default(), tf.Session() as other:
            tf.train.import_meta_graph(path + ".meta").restore(other, path)
            note("imported", other.run(["w:0", loss.name], {"x:0": rows[2]}))
    """,
    "counter": """
        count = tf.Variable(0)
        sess.run(count.initializer)
        bump = tf.cond(training, lambda: tf.assign_add(count, 2), lambda: tf.identity(count))
        note("count", [sess.run(bump, feed), sess.run(bump)])
    """,
}
TAIL = """
    note("end", sess.run([loss] + tf.global_variables(), {x: rows[0]}))
    print(json.dumps(results))
"""


def source(seed):
    draws = Draws(seed)
    parts = [draws.text(START), draws.part(WEIGHTS), "h = tf.matmul(x, w)"]
    first = draws.part(BODIES)
    parts += [first, draws.part(BODIES, [name for name in BODIES if name != draws.parts[-1]])]
    parts += [draws.text(LOSS), draws.text(SESSION), *(draws.part(RUNS) for _ in range(5))]
    body = "\n".join([*parts, draws.text(TAIL)])
    own, default = under("with tf.Graph().as_default():", body), f"tf.reset_default_graph()\n{body}"
    return f"{draws.text(HEAD)}\n{draws.one_of([own, default])}\n"


class SessionJudge(Judge):
    """The backend plays no part in such a program."""

    def __init__(self, tf1_python):
        super().__init__(tf1_python, ["modern"])
        self.workers["tf1"] = Worker(tf1_python, "plain")

    def verdict(self, source, ours=None):
        try:
            reference = self.reference(source)
        except RunFailed as error:
            if "does not have value" in str(error):  # its executor leaves a fetch dead
                return Verdict("failing on TF 1.15")
            return Verdict(faults=[f"tf1: not a valid program:\n{error}"])
        try:
            gaps = compare.gaps_of_results(reference, self.outcome("modern", ours or source))
        except RunFailed as error:
            return Verdict(faults=[f"failed:\n{error}"])
        widest = max(gap.excess for gap in gaps)
        return Verdict(faults=[f"ours: {gap}" for gap in gaps if gap.excess > 1], widest=widest)


class SessionPortJudge(SessionJudge):
    """`port --tf1` must prove each program, or refuse its second graph by name."""

    def __init__(self, tf1_python):
        super().__init__(tf1_python)
        self.workers["proof"] = Worker(sys.executable, "proof")

    def verdict(self, source, ours=None):
        try:
            with tempfile.TemporaryDirectory() as out:
                words = ["port", "--tf1", "--at", "run", "--steps", "4", "--out", out]
                outcome = self.outcome("proof", source, words=words)["port"]
        except RunFailed as error:
            return Verdict(faults=[f"failed:\n{error}"])
        said = str(outcome["said"])
        if not outcome["status"]:
            return Verdict()
        if "import_meta_graph" in source and "The reference failed" in said:
            return Verdict("refused for its second graph")
        reason = "The reference failed" in said and super().verdict(source).discarded
        if reason:
            return Verdict(reason)
        if "the reference's train op changes no weight" in " ".join(said.split()):
            return Verdict("its train op is dead on TF 1.15")
        return Verdict(faults=[f"port: {said[-1500:]}"])
