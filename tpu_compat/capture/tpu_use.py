"""Whether a TPUEstimator builds a mode for the TPU, and how to have it build for the CPU.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tpu_compat import patching
from tpu_compat.types import Estimator


def uses_tpu(estimator: Estimator) -> bool:
    return bool(getattr(getattr(estimator, "_ctx", None), "_use_tpu", False))


def runs_on_tpu(estimator: Estimator, mode: str) -> bool:
    context = getattr(estimator, "_ctx", None)
    return bool(context and context._use_tpu and (mode != "eval" or context._eval_on_tpu))


@contextlib.contextmanager
def on_cpu(estimator: Estimator) -> Iterator[None]:
    """Have a TPUEstimator build as with use_tpu=False, and with a batch size for every mode."""
    with contextlib.ExitStack() as stack:
        context = getattr(estimator, "_ctx", None)
        if context is not None:
            names = [f"_{mode}_batch_size" for mode in ("train", "eval", "predict")]
            size = next(filter(None, (getattr(context, name) for name in names)), None)
            for name in names:
                stack.enter_context(patching.scoped(context, name, getattr(context, name) or size))
            stack.enter_context(patching.scoped(context, "_use_tpu", False))
        yield
