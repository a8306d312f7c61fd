"""A CPU stand-in for a TPU, for programs that run their own Session, and for TPUEstimator.

It models replicas, their variables, infeed, outfeed and cross-replica sums. It does not model TPU
rounding, speed or memory, TPU embeddings or model parallelism.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, log
from tpu_compat.errors import NO_TPU_ADVICE, DeviceError
from tpu_compat.options import Options

_switched_on: list[int] = []


def core_count() -> int | None:
    """None while the stand-in is off."""
    return _switched_on[-1] if _switched_on else Options().resolved().replicas


def require_cores() -> int:
    if not (cores := core_count()):
        raise DeviceError(f"This program drives a TPU from a Session. {NO_TPU_ADVICE}")
    log.once(f"a CPU stand-in with {cores} cores takes the place of the TPU")
    return cores


@contextlib.contextmanager
def switched_on(cores: int) -> Iterator[None]:
    attach()
    _switched_on.append(cores)
    try:
        yield
    finally:
        _switched_on.pop()


@functools.cache
def attach() -> None:
    """Route TensorFlow's TPU functions here. They behave as before while the stand-in is off."""
    from tpu_compat.legacy.stand_in import queues, replication

    ops = (internals.tpu_ops, internals.gen_tpu_ops)
    for name, ours in queues.HOST_OPS.items():
        for module in ops:
            # tpu_ops wraps some of the generated functions, and re-exports the rest.
            if getattr(module, name).__module__ == internals.gen_tpu_ops.__name__:
                _route(module, name, ours)
    _route(internals.tpu, "split_compile_and_replicate", replication.replicate)
    _route(internals.tpu, "_tpu_system_device_name", lambda job: "/device:CPU:0")
    loop = internals.training_loop.while_loop
    _route(internals.training_loop, "while_loop", functools.partial(replication.while_loop, loop))


def _route(module: Any, name: str, ours: Any) -> None:
    theirs = getattr(module, name)

    def routed(*args: Any, **kwargs: Any) -> Any:
        # An export for TPU serving, and a real TPUStrategy, get the real ops.
        real = (
            internals.tpu.under_tpu_inference_context() or tf.executing_eagerly_outside_functions()
        )
        if real or not core_count():
            return theirs(*args, **kwargs)
        require_cores()
        return ours(*args, **kwargs)

    setattr(module, name, routed)
