"""A MonitoredTrainingSession over a dataset, with hooks, a schedule, dropout and moving averages."""
import sys

import numpy as np
import tensorflow as tf

rng = np.random.RandomState(0)
ROWS, CLASSES = rng.randn(40, 5).astype("float32"), rng.randint(0, 3, 40)
dataset = tf.data.Dataset.from_tensor_slices((ROWS, CLASSES)).shuffle(40).repeat()
dataset = dataset.map(lambda x, y: (x + tf.random.normal([5], stddev=0.1), y)).batch(8)
rows, classes = dataset.make_one_shot_iterator().get_next()
step = tf.train.get_or_create_global_step()
hidden = tf.nn.dropout(tf.layers.dense(rows, 6, tf.tanh), rate=0.2)
loss = tf.losses.sparse_softmax_cross_entropy(classes, tf.layers.dense(hidden, 3))
tf.summary.scalar("loss", loss)
rate = tf.train.piecewise_constant(step, [500], [0.1, 0.01])
update = tf.train.MomentumOptimizer(rate, 0.9).minimize(loss, step)
with tf.control_dependencies([update]):
    train_op = tf.train.ExponentialMovingAverage(0.9).apply(tf.trainable_variables())
hooks = [tf.train.StopAtStepHook(last_step=int(sys.argv[2])), tf.train.NanTensorHook(loss)]
with tf.train.MonitoredTrainingSession(checkpoint_dir=sys.argv[1], hooks=hooks) as sess:
    while not sess.should_stop():
        sess.run(train_op)
