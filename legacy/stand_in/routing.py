"""Routes TensorFlow's TPU functions to the stand-in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching
from tpu_compat.legacy.stand_in import queues, replication
from tpu_compat.legacy.stand_in.cores import core_count, require_cores
from tpu_compat.types import Nest


def attach() -> None:
    """Route TensorFlow's TPU functions to the stand-in. While it is off, they behave as before."""
    ops = (internals.tpu_ops, internals.gen_tpu_ops)
    for name, stand_in in queues.HOST_OPS.items():
        for module in ops:
            # tpu_ops wraps some of the generated functions, and re-exports the rest.
            if getattr(module, name).__module__ == internals.gen_tpu_ops.__name__:
                _route(module, name, stand_in)
    _route(internals.tpu, "split_compile_and_replicate", replication.replicate)
    _route(internals.tpu, internals.strategies.TPU_SYSTEM_DEVICE, lambda job: "/device:CPU:0")
    loop = internals.training_loop.while_loop
    _route(internals.training_loop, "while_loop", functools.partial(replication.while_loop, loop))


def _route(module: ModuleType, name: str, stand_in: Callable[..., Nest]) -> None:
    original = getattr(module, name)

    def routed(*args: Any, **kwargs: Any) -> Any:
        # An export for TPU serving, and a real TPUStrategy, get the real ops.
        real = (
            internals.tpu.under_tpu_inference_context() or tf.executing_eagerly_outside_functions()
        )
        if real or not core_count():
            return original(*args, **kwargs)
        require_cores()
        return stand_in(*args, **kwargs)

    patching.permanent(module, name, routed)
