"""tf.contrib.summary. Unlike tf.summary in TF2, it records nothing until it is told to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, scopes

__all__ = [
    "all_summary_ops",
    "always_record_summaries",
    "audio",
    "create_file_writer",
    "flush",
    "generic",
    "histogram",
    "image",
    "never_record_summaries",
    "record_summaries_every_n_global_steps",
    "scalar",
    "should_record_summaries",
]

_ops = internals.summary_ops_v2
_conditions: list[Any] = []
create_file_writer = _ops.create_file_writer


def always_record_summaries() -> Any:
    return scopes.pushed(_conditions, True)


def never_record_summaries() -> Any:
    return scopes.pushed(_conditions, False)


def record_summaries_every_n_global_steps(n: int, global_step: Any = None) -> Any:
    step = tf.train.get_or_create_global_step() if global_step is None else global_step
    return scopes.pushed(_conditions, lambda: tf.equal(step % n, 0))


def should_record_summaries() -> Any:
    condition = _conditions[-1] if _conditions else False
    return condition() if callable(condition) else condition


def all_summary_ops() -> Any:
    return tf.summary.all_v2_summary_ops()


def flush(writer: Any = None, name: str | None = None) -> Any:
    writer = writer or internals.eager.default_summary_writer()
    return tf.no_op() if writer is None else _ops.legacy_raw_flush(writer, name)


def _when_recording(write: Callable[..., Any]) -> Callable[..., Any]:
    def summary(*args: Any, **kwargs: Any) -> Any:
        with _ops.record_if(should_record_summaries()):
            return write(*args, **kwargs)

    return summary


audio, generic, histogram, image, scalar = (
    _when_recording(getattr(_ops, name))
    for name in ("audio", "generic", "histogram", "image", "scalar")
)
