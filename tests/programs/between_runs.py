"""A Session that restores late, and clears its metrics and Adam's state in each epoch."""
import os
import sys

import numpy as np
import tensorflow as tf

start, end = (os.path.join(sys.argv[1], name) for name in ("start", "end"))
ROWS = np.random.RandomState(0).randn(40, 3).astype("float32")
iterator = tf.data.Dataset.from_tensor_slices(ROWS).batch(8).make_initializable_iterator()
w = tf.get_variable("w", initializer=[1.0, 2.0, 3.0])
loss = tf.reduce_mean(tf.square(iterator.get_next() * w - 1))
mean, note = tf.metrics.mean(loss)
adam = tf.train.AdamOptimizer(0.1)
train_op = adam.minimize(loss)
forget = tf.variables_initializer(adam.variables())
saver = tf.train.Saver([w])
with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    sess.run(tf.local_variables_initializer())
    saver.restore(sess, start)
    for epoch in range(3):
        sess.run([iterator.initializer, tf.local_variables_initializer()])
        for _ in range(5):
            sess.run([train_op, note])
        print(sess.run(mean))
        sess.run(forget)
    saver.save(sess, end)
