"""A ReLU or max pool that round-off took across its switch is set as the reference's, and no other is."""

import numpy as np
import pytest
import tensorflow as tf

from tpu_compat.parity.candidate.switches import ReferenceSwitches
from tpu_compat.parity.reference import near_switches


def gradient_as_at(function, own, theirs):
    """The gradient at `own`, with the switches of a reference whose input was `theirs`."""
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        function(tf.constant(theirs))
        found = session.run(near_switches.fetches(graph.get_operations()))
    switches = ReferenceSwitches()
    switches.relus, switches.pools = found["relus"], found["pools"]

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x * 1.0)
        return tape.gradient(y, x)

    return switches.imposing(gradient)(tf.constant(own)).numpy()


@pytest.mark.parametrize(
    ("function", "below"),
    [(tf.nn.relu, 0), (tf.nn.relu6, 0), (tf.nn.leaky_relu, 0.2), (tf.abs, -1)],
)
@pytest.mark.parametrize(("own", "is_undone"), [(-1e-7, True), (-1e-3, False)])
def test_only_a_flip_within_round_off_is_undone(function, below, own, is_undone):
    found = gradient_as_at(function, [own, 1.0, -2.0], [1e-7, 1.0, -2.0])
    np.testing.assert_allclose(found, [1 if is_undone else below, 1, below], 1e-6)


@pytest.mark.parametrize("theirs", [1.0, 1 - 2e-7], ids=["a tie", "all but a tie"])
@pytest.mark.parametrize(("own", "expected"), [(1 + 2e-7, [0, 2, 1, 0]), (1.001, [0, 1, 2, 0])])
def test_only_a_pools_near_tie_is_undone(theirs, own, expected):
    def pooled(x):
        return tf.nn.max_pool1d(tf.reshape(x, [1, 4, 1]), 2, 1, "VALID")

    found = gradient_as_at(pooled, [0.5, 1.0, own, 0.2], [0.5, 1.0, theirs, 0.2])
    assert found.tolist() == expected


def test_a_step_that_is_traced_for_each_shape_gives_no_warning(caplog):
    tf.get_logger().addHandler(caplog.handler)
    try:
        step = ReferenceSwitches().imposing(tf.nn.relu)
        for size in range(1, 8):
            step(tf.ones([size]))
        assert "retracing" not in caplog.text
        plain = tf.function(lambda x: x, autograph=False)
        for size in range(1, 8):
            plain(tf.ones([size]))
        assert "retracing" in caplog.text
    finally:
        tf.get_logger().removeHandler(caplog.handler)
