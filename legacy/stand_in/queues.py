"""Infeed and outfeed: for each core, two queues of serialised tensors that the Session holds."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat.capture.tpu_system import cores_in_a_row
from tpu_compat.errors import NO_EMBEDDINGS, UnsupportedError
from tpu_compat.legacy.stand_in.cores import require_cores
from tpu_compat.types import Op, Tensor

TIMEOUT_VARIABLE = "TPU_COMPAT_INFEED_SECONDS"
_DEFAULT_SECONDS = 30.0
# As on a TPU, a full queue holds the sender back. An endless input would otherwise fill the memory.
_CAPACITY = 256


def put(direction: str, core: int, tensors: Sequence[Tensor]) -> Op:
    with tf.device(None):
        packed = tf.stack([tf.io.serialize_tensor(tensor) for tensor in tensors])
        return tf.raw_ops.QueueEnqueueV2(handle=_queue(direction, core), components=[packed])


def take(
    direction: str, core: int, dtypes: Sequence[tf.DType], shapes: Sequence[tf.TensorShape]
) -> list[Tensor]:
    with tf.device(None):
        queue = _queue(direction, core)
        with tf.control_dependencies([_wait(queue, core)] if direction == "infeed" else []):
            [packed] = tf.raw_ops.QueueDequeueV2(handle=queue, component_types=[tf.string])
        return [
            tf.ensure_shape(tf.io.parse_tensor(part, dtype), shape)
            for part, dtype, shape in zip(tf.unstack(packed, len(dtypes)), dtypes, shapes)
        ]


def _queue(direction: str, core: int) -> Tensor:
    return tf.raw_ops.FIFOQueueV2(
        component_types=[tf.string], capacity=_CAPACITY, shared_name=f"stand_in/{direction}/{core}"
    )


def _wait(queue: Tensor, core: int) -> Op:
    """A TPU waits for its infeed without end. This waits for a while, then says what is wrong."""
    limit = float(os.environ.get(TIMEOUT_VARIABLE, _DEFAULT_SECONDS))
    deadline = tf.timestamp() + limit

    def is_empty() -> Tensor:
        return tf.equal(tf.raw_ops.QueueSizeV2(handle=queue), 0)

    def pause(waiting: Tensor) -> Tensor:
        # A dataset sleeps on a thread of its own, so waiting cores cannot crowd out the enqueue.
        kinds = dict(output_types=[tf.int64], output_shapes=[[]])
        once = tf.raw_ops.RangeDataset(start=0, stop=1, step=1, **kinds)
        nap = tf.raw_ops.SleepDataset(input_dataset=once, sleep_microseconds=1000, **kinds)
        with tf.control_dependencies(tf.raw_ops.DatasetToSingleElement(dataset=nap, **kinds)):
            return is_empty() & (tf.timestamp() < deadline)

    waited = tf.while_loop(lambda waiting: waiting, pause, [is_empty()], parallel_iterations=1)
    message = (
        f"The infeed of core {core} is starved: nothing was enqueued for {limit:g} seconds. Run the "
        "enqueue ops as often as the device dequeues, in the same Session.run or another thread. "
        f"For a slow input, raise ${TIMEOUT_VARIABLE}."
    )
    with tf.control_dependencies(tf.nest.flatten(waited)):
        return tf.Assert(~is_empty(), [message])


def _core(ordinal: int) -> int:
    """Without an ordinal, the core is the one that the op is placed on."""
    if ordinal < 0:
        device = tf.DeviceSpec.from_string(tf.no_op().device)
        ordinal = (device.device_index or 0) if device.device_type == "TPU" else 0
    if ordinal >= (cores := require_cores()):
        raise ValueError(
            f"The program addresses core {ordinal}, and there are {cores}. Raise --replicas."
        )
    return ordinal


def _infeed_enqueue_tuple(
    inputs: Sequence[Tensor],
    shapes: object,
    layouts: object = (),
    device_ordinal: int = -1,
    name: str | None = None,
) -> Op:
    return put("infeed", _core(device_ordinal), inputs)


def _infeed_enqueue(
    input: Tensor,
    shape: object = (),
    layout: object = (),
    device_ordinal: int = -1,
    name: str | None = None,
) -> Op:
    return put("infeed", _core(device_ordinal), [input])


def _outfeed_dequeue_tuple(
    dtypes: Sequence[tf.DType],
    shapes: Sequence[tf.TensorShape],
    device_ordinal: int = -1,
    name: str | None = None,
) -> list[Tensor]:
    return take("outfeed", _core(device_ordinal), dtypes, shapes)


def _outfeed_dequeue(
    dtype: tf.DType, shape: tf.TensorShape, device_ordinal: int = -1, name: str | None = None
) -> Tensor:
    return take("outfeed", _core(device_ordinal), [dtype], [shape])[0]


def _configure(embedding_config: str = "", tpu_embedding_config: str = "", **unused: Any) -> Tensor:
    if embedding_config or tpu_embedding_config:
        raise UnsupportedError(NO_EMBEDDINGS)
    return tf.constant(cores_in_a_row(require_cores()).serialized())


def _refuse_embeddings(*args: Any, **kwargs: Any) -> None:
    raise UnsupportedError(NO_EMBEDDINGS)


HOST_OPS: dict[str, Callable[..., Any]] = {
    "infeed_enqueue": _infeed_enqueue,
    "infeed_enqueue_tuple": _infeed_enqueue_tuple,
    "outfeed_dequeue": _outfeed_dequeue,
    "outfeed_dequeue_tuple": _outfeed_dequeue_tuple,
    "configure_distributed_tpu": _configure,
    "configure_tpu_embedding": _refuse_embeddings,
    "shutdown_distributed_tpu": lambda name=None: tf.no_op(name),
}
