"""A ReLU that round-off took across 0 is set as the reference's was, and no other is."""

import numpy as np
import pytest
import tensorflow as tf

from tpu_compat.parity.candidate.switches import Relus
from tpu_compat.parity.reference.probes import nearest_to_zero


def gradient(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.nn.relu(x * 1.0)
    return tape.gradient(y, x)


@pytest.mark.parametrize(("own", "passes"), [(-1e-7, 1), (-1e-3, 0)])
def test_only_a_flip_within_round_off_is_undone(own, passes):
    relus = Relus()
    relus.of_reference = [[*map(np.asarray, nearest_to_zero(tf.constant([1e-7, 1.0, -2.0])))]]
    found = relus.imposing(gradient)(tf.constant([own, 1.0, -2.0]))
    assert found.numpy().tolist() == [passes, 1, 0]
