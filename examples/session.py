"""A TF1 program with its own Session: it feeds each batch, and checks the accuracy once an epoch."""

import numpy as np
import tensorflow as tf

rng = np.random.RandomState(0)
points = rng.randn(96, 4)
classes = (points[:, 0] * points[:, 1] > 0).astype(int)

x = tf.placeholder(tf.float32, [None, 4])
y = tf.placeholder(tf.int64, [None])
keep_prob = tf.placeholder(tf.float32)
hidden = tf.nn.dropout(tf.layers.dense(x, 16, tf.nn.relu, name="hidden"), keep_prob)
logits = tf.layers.dense(hidden, 2, name="head")
loss = tf.losses.sparse_softmax_cross_entropy(y, logits)
accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), y), tf.float32))
train_op = tf.train.AdamOptimizer(0.02).minimize(loss)

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for epoch in range(10):
        for rows in np.split(np.arange(64), 4):
            feed = {x: points[rows], y: classes[rows], keep_prob: 0.9}
            _, value = sess.run([train_op, loss], feed)
        print(epoch, value, sess.run(accuracy, {x: points[64:], y: classes[64:], keep_prob: 1.0}))
