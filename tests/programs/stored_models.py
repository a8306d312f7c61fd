"""On TF 1.15: stores a model with a table and a loop, as a SavedModel and as a .meta file."""

import os
import sys

import numpy as np
import tensorflow as tf

folder = sys.argv[1]
tf.set_random_seed(0)
with open(os.path.join(folder, "words.txt"), "w") as file:
    file.write("a\nb\n")
words = tf.placeholder(tf.string, [None, 3], "words")
ids = tf.contrib.lookup.index_table_from_file(file.name, 1).lookup(words)
vectors = tf.gather(tf.get_variable("embedding", [3, 4]), ids)
_, state = tf.nn.dynamic_rnn(tf.nn.rnn_cell.GRUCell(3), vectors, dtype=tf.float32)
logits = tf.layers.dense(state, 2)
tf.train.AdamOptimizer().minimize(tf.reduce_sum(logits), tf.train.get_or_create_global_step())
with tf.Session() as session:
    session.run([tf.global_variables_initializer(), tf.tables_initializer()])
    np.save(os.path.join(folder, "expected"), session.run(logits, {words: [["b", "a", "z"]]}))
    tf.train.Saver().save(session, os.path.join(folder, "model.ckpt"))
    export = os.path.join(folder, "export")
    tf.saved_model.simple_save(session, export, {"words": words}, {"logits": logits})
