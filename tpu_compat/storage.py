"""Files on a disk or in a bucket: a file system for the scheme, second tries, and atomic writes."""

from __future__ import annotations

import contextlib
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from typing import TypeVar

import tensorflow as tf

from tpu_compat import log
from tpu_compat.errors import UnsupportedError, brief, no_file_system
from tpu_compat.types import StrPath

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
def replacing(path: StrPath, scratch: str | None = None) -> Iterator[str]:
    """Yield a draft's path. The draft becomes `path` in one step, if the block ends without an error.

    It lies beside `path`, or in the folder `scratch` of the same file system.
    """
    path = os.fsdecode(path)
    if path.startswith("/dev/") and not path.startswith("/dev/shm/"):
        yield path  # a device can be written to, and must not be replaced
        return
    folder, name = os.path.split(path)
    draft = os.path.join(scratch or folder, f"{name}.tmp{uuid.uuid4().hex}")
    try:
        yield draft
        tf.io.gfile.rename(draft, path, overwrite=True)
    except BaseException:
        with contextlib.suppress(tf.errors.OpError):  # which would hide the cause
            tf.io.gfile.remove(draft)
        raise


def write_text(path: StrPath, text: str, scratch: str | None = None) -> None:
    """Readers see the old file or the new one, and never a part."""
    with replacing(path, scratch) as draft, tf.io.gfile.GFile(draft, "w") as file:
        file.write(text)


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
