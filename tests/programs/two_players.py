"""A Session program with two train ops, a fed mode, a target network and a rate that it assigns.

FAULT, in the environment, changes one thing of its training.
"""
import os

import numpy as np
import tensorflow as tf

FAULT = os.environ.get("FAULT")
rng = np.random.RandomState(0)


def critic(points, training, scope="critic"):
    with tf.variable_scope(scope, reuse=tf.AUTO_REUSE):
        hidden = tf.layers.dense(points, 4, name="hidden", use_bias=False, trainable=scope == "critic")
        if scope == "critic":
            hidden = tf.layers.batch_normalization(hidden, momentum=0.8, training=training, name="norm")
        return tf.layers.dense(tf.tanh(hidden), 1, name="score", trainable=scope == "critic")


real, training = tf.placeholder(tf.float32, [None, 2]), tf.placeholder(tf.bool, [])
step, rate = tf.Variable(0, trainable=False), tf.Variable(0.0, trainable=False)
spread = 0.9 if FAULT == "initialiser" else 0.5
shift = tf.get_variable("shift", [2], initializer=tf.random_normal_initializer(0.0, spread))
noise = tf.random_uniform if FAULT == "draw" else tf.random_normal
fake = noise(tf.shape(real)) * 0.3 + shift
score = critic(real - fake, training)
target = critic(real, training, "target")
loss = tf.reduce_mean(tf.square(score - target))
loss *= tf.where(step < 300, 1.0, 0.25 if FAULT == "late" else 0.5)
weights = tf.trainable_variables("critic")
with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, weights), 200.0 if FAULT == "clipping" else 100.0)
    train_critic = tf.train.AdamOptimizer(rate).apply_gradients(zip(gradients, weights), step)
slope = tf.gradients(fake, [shift], grad_ys=real - fake)
train_shift = tf.train.MomentumOptimizer(-0.01, 0.5).apply_gradients(zip(slope, [shift]))
kept = tf.global_variables("target/score")[0]
share = 0.2 if FAULT == "target" else 0.1
follow = tf.assign(kept, (1 - share) * kept + share * tf.global_variables("critic/score")[0])

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for epoch in range(3):
        sess.run(tf.assign(rate, 0.01 / (1 + epoch)))
        for _ in range(2):
            _, count, value = sess.run([train_critic, step, loss], {real: rng.randn(6, 2), training: True})
        sess.run(train_shift, {real: rng.randn(6, 2)})
        sess.run(follow)
        print(count, value, sess.run(score, {real: np.ones([2, 2]), fake: np.eye(2), training: False}))
