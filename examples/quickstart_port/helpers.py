"""What the training needs of TF1's library: losses, metrics, optimizers and the like."""

import tensorflow as tf
from keras import ops


def mean_loss(losses):
    """Their mean, or 0 if there are none."""
    return ops.divide_no_nan(ops.sum(losses), ops.cast(ops.size(losses), losses.dtype))


def replicas():
    return tf.distribute.get_strategy().num_replicas_in_sync
