"""Keeps a second trainer out of a model_dir."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import tensorflow as tf

from tpu_compat import log, storage
from tpu_compat.errors import ModelDirBusyError

_held: set[int] = set()


@contextlib.contextmanager
def locked(folder: str) -> Iterator[bool]:
    """Yields whether there is a lock, as there is on a local folder. It dies with the process."""
    storage.require_file_system(folder)
    storage.retrying(lambda: tf.io.gfile.makedirs(folder))
    if storage.is_remote(folder) or os.name != "posix":
        yield False
        return
    descriptor = os.open(folder, os.O_RDONLY)
    _held.add(descriptor)
    try:
        yield _lock(descriptor, folder)
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            _unlock(descriptor)


def _lock(descriptor: int, folder: str) -> bool:
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ModelDirBusyError(
            f"Another process is already training in {folder}, and two trainers would overwrite "
            "each other's checkpoints. Stop it, or choose another model_dir."
        ) from None
    except OSError as error:
        log.logger.warning(f"cannot lock {folder} ({error}); a second trainer goes unnoticed.")
        return False
    return True


def _unlock(descriptor: int) -> None:
    import fcntl

    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that C code forked has the descriptor too
    os.close(descriptor)


def _let_go() -> None:
    """A forked loader that outlives a killed trainer would keep the folder locked."""
    while _held:
        os.close(_held.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
