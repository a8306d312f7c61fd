"""The input pipelines."""

from pathlib import Path

import numpy as np
import tensorflow as tf

HERE = Path(__file__).parent
BATCH_SIZE = 32


def load_array(name):
    """One of the arrays that the original held in memory."""
    with np.load(HERE / "arrays.npz") as arrays:
        return arrays[name]


def train_input():
    """From quickstart.py: input_fn, as it builds for training."""
    rows = tf.data.Dataset.from_tensor_slices((load_array("tensors"), load_array("tensors_2")))
    return rows.shuffle(512, seed=1).repeat().batch(BATCH_SIZE, drop_remainder=True).prefetch(2)


def eval_input():
    """From quickstart.py: held_out, as it builds for evaluation."""
    rows = tf.data.Dataset.from_tensor_slices((load_array("tensors_3"), load_array("tensors_4")))
    return rows.batch(BATCH_SIZE, drop_remainder=True).prefetch(2)


def predict_input():
    """From quickstart.py: held_out, as it builds for prediction."""
    return eval_input()
