"""What a bucket needs and a disk does not: a file system for its scheme, and a second try."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import tensorflow as tf

from tpu_compat import log
from tpu_compat.errors import UnsupportedError, brief, no_file_system

_Result = TypeVar("_Result")

# The errors after which Estimator's session starts again.
TRANSIENT = (tf.errors.AbortedError, tf.errors.UnavailableError)
# Seconds before each further try. Together they outlast the 5 for which GCS remembers a file's size.
PAUSES = (0.1, 0.5, 2.0, 4.0)


def is_remote(path: str) -> bool:
    return "://" in path


def require_file_system(path: str) -> None:
    scheme = re.match(r"([a-zA-Z][a-zA-Z0-9.]*)://", path)
    if scheme and scheme[1] not in tf.io.gfile.get_registered_schemes():
        raise UnsupportedError(f"Cannot reach {path}. {no_file_system(scheme[1])}")


def retrying(
    operation: Callable[[], _Result],
    errors: tuple[type[Exception], ...] = (*TRANSIENT, tf.errors.DeadlineExceededError),
) -> _Result:
    """For an operation that may be repeated. The last try's error is raised as it is."""
    for pause in PAUSES:
        try:
            return operation()
        except errors as error:
            log.logger.warning(f"{brief(error)}; trying again in {pause:g} s.")
            time.sleep(pause)
    return operation()


@contextlib.contextmanager
def advising_on_schemes() -> Iterator[None]:
    """Add the next step to TensorFlow's own error for a path such as s3://."""
    try:
        yield
    except tf.errors.UnimplementedError as error:
        scheme = re.search(r"File system scheme '(\w+)' not implemented", error.message)
        if not scheme or no_file_system(scheme[1]) in error.message:
            raise
        message = f"{error.message}\n{no_file_system(scheme[1])}"
        raise type(error)(None, None, message).with_traceback(error.__traceback__) from None
