"""The tf.while_loop that takes several steps in one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tpu_compat.types import Tensor

NEVER = 2**62
INDEX = tf.TensorSpec([], tf.int64)


class Outcome(NamedTuple):
    """What came of one call."""

    steps: int
    loss: float  # of the last step, on replica 0


class StepResult(NamedTuple):
    """What the loop needs of one step."""

    loss: Tensor
    fault: Tensor | None = None  # two integers, which report a fault unless the first is 0


class LoopState(NamedTuple):
    """The loop's variables."""

    steps: Tensor
    loss: Tensor
    more: Tensor  # whether further steps may follow
    fault: Tensor


def repeat(
    one_step: Callable[[Tensor], StepResult],
    count: Tensor,
    stop_at: Tensor,
    global_step: Callable[[], Tensor] | None,
) -> LoopState:
    """Call `one_step(index)` up to `count` times."""

    def body(index: Tensor, loss: Tensor, more: Tensor, fault: Tensor) -> tuple[Tensor, ...]:
        result = one_step(index)
        loss = tf.reshape(tf.cast(result.loss, tf.float64), [])
        if global_step:
            # A tf.function's own ordering does not wait for the inside of a TF1 graph's cond.
            with tf.control_dependencies([loss]):
                reached = tf.cast(global_step(), tf.int64)
            more = (reached < stop_at) & ~tf.math.is_nan(loss)
        if result.fault is not None:
            more, fault = more & tf.equal(result.fault[0], 0), result.fault
        return index + 1, loss, more, fault

    start = (tf.zeros([], tf.int64), tf.zeros([], tf.float64), True, tf.zeros([2], tf.int64))
    # With overlapping iterations, the end of input would cancel a step in mid-flight.
    end = tf.while_loop(
        lambda index, loss, more, fault: more & (index < count), body, start, parallel_iterations=1
    )
    return LoopState(*end)
