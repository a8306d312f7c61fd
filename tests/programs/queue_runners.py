"""Queue runners over a CSV file, under a Supervisor, or else under slim.learning.train."""
import os
import sys

import numpy as np
import tensorflow as tf
import tensorflow.contrib.slim as slim

os.makedirs(sys.argv[1], exist_ok=True)
path = os.path.join(sys.argv[1], "rows.csv")
np.savetxt(path, np.random.RandomState(0).randn(20, 4), delimiter=",", header="a,b,c,y")
_, line = tf.TextLineReader(skip_header_lines=1).read(tf.train.string_input_producer([path], num_epochs=2))
*columns, target = tf.decode_csv(line, [[0.0]] * 4)
row = tf.stack(columns) * tf.random_uniform([], 0.9, 1.1)
rows, targets = tf.train.shuffle_batch([row, target], 4, capacity=16, min_after_dequeue=8, num_threads=2)
guess = slim.fully_connected(slim.fully_connected(rows, 5), 1, activation_fn=None)
loss = tf.losses.mean_squared_error(targets, guess[:, 0])
optimizer = tf.train.AdagradOptimizer(0.1)
if sys.argv[2] == "slim":
    train_op = slim.learning.create_train_op(loss, optimizer, clip_gradient_norm=50.0)
    slim.learning.train(train_op, sys.argv[1], number_of_steps=7)
else:
    train_op = optimizer.minimize(loss, tf.train.get_or_create_global_step())
    supervisor = tf.train.Supervisor(logdir=sys.argv[1])
    with supervisor.managed_session() as sess:
        while not supervisor.should_stop():
            print(sess.run([train_op, loss])[1])
