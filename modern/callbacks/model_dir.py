"""Writes checkpoints so that a crash, at any moment, leaves the last complete one usable."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator

import tensorflow as tf

from tpu_compat import log
from tpu_compat.checkpoints import state
from tpu_compat.errors import ModelDirBusyError, UnsupportedError

gfile = tf.io.gfile

# A save is written into this folder first. While the folder exists, the save is unfinished.
_STAGING = ".saving"
# What a killed save of TensorFlow's own leaves behind.
_DEBRIS = re.compile(
    r"model\.ckpt-\d+_temp.*|.*\.tempstate\d+|(checkpoint|graph\.pbtxt|.*\.meta)\.tmp[0-9a-f]*"
)


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    """Keep other trainers out of a local folder. The kernel frees the lock when we die."""
    gfile.makedirs(folder)
    if "://" in folder or os.name != "posix":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ModelDirBusyError(
                f"Another process is already training in {folder}, and two trainers would overwrite "
                "each other's checkpoints. Stop it, or choose another model_dir."
            ) from None
        except OSError as error:
            log.logger.warning(f"cannot lock {folder} ({error}); a second trainer goes unnoticed.")
        yield
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may still hold the descriptor
    finally:
        os.close(descriptor)


def recover(folder: str) -> None:
    """Finish or clear away a save that was cut short. Call this while holding the lock."""
    entries = [name.rstrip("/") for name in gfile.listdir(folder)]
    for path in (os.path.join(folder, entry) for entry in entries if _DEBRIS.fullmatch(entry)):
        (gfile.rmtree if gfile.isdir(path) else gfile.remove)(path)
    for entry in entries:
        if entry.endswith(_STAGING):
            _recover_save(folder, os.path.join(folder, entry.removesuffix(_STAGING)))


class CheckpointFolder:
    """Estimator's layout: model.ckpt-N files and a `checkpoint` file with relative names."""

    def __init__(self, folder: str, keep: int | None, keep_every_hours: float) -> None:
        self.folder = folder
        self._keep = keep
        self._interval = keep_every_hours * 3600
        self._next_keeper = time.time() + self._interval

    def prefix(self, step: int) -> str:
        return os.path.join(self.folder, f"model.ckpt-{step}")

    def save(self, step: int, write: Callable[[str], None]) -> None:
        prefix = self.prefix(step)
        staging = prefix + _STAGING
        gfile.makedirs(staging)
        try:
            write(_staged(prefix))
            if not state.exists(_staged(prefix)):
                raise UnsupportedError(
                    "The Saver writes shards in the single-file format, which the modern backend "
                    "only reads. Drop its write_version or its sharded=True."
                )
        except BaseException:
            gfile.rmtree(staging)
            raise
        with gfile.GFile(os.path.join(staging, "complete"), "w") as marker:
            marker.write("")
        _publish(self.folder, prefix)
        self._prune()

    def _prune(self) -> None:
        listed = _listed(self.folder)
        if not self._keep or len(listed) <= self._keep:
            return
        state.write_state(self.folder, listed[-self._keep :])
        for prefix in listed[: -self._keep]:
            if not prefix.startswith(os.path.join(self.folder, "")):
                continue  # listed by hand, from another folder
            if gfile.stat(state.index_of(prefix)).mtime_nsec / 1e9 > self._next_keeper:
                self._next_keeper += self._interval
            else:
                _delete(prefix)


def _staged(prefix: str) -> str:
    return os.path.join(prefix + _STAGING, os.path.basename(prefix))


def _listed(folder: str) -> list[str]:
    listing = state.read_state(folder)
    return [p for p in (listing.all_model_checkpoint_paths if listing else []) if state.exists(p)]


def _publish(folder: str, prefix: str) -> None:
    """Move a complete staged save into place. Running it again after a crash finishes the job."""
    staged = _staged(prefix)
    others = [other for other in _listed(folder) if other not in (prefix, staged)]
    if state.exists(staged):
        # The same step again: readers must have a whole copy while its files are being replaced.
        replacing = state.exists(prefix) or staged in _listed(folder)
        if replacing:
            state.write_state(folder, [*others, staged])
            _delete(prefix)
        for path in sorted(state.files_of(staged), key=lambda path: path.endswith(".index")):
            move = gfile.copy if replacing else gfile.rename
            move(path, os.path.join(folder, os.path.basename(path)), overwrite=True)
    state.write_state(folder, [*others, prefix])
    gfile.remove(os.path.join(prefix + _STAGING, "complete"))
    gfile.rmtree(prefix + _STAGING)


def _recover_save(folder: str, prefix: str) -> None:
    if gfile.exists(os.path.join(prefix + _STAGING, "complete")):
        log.logger.info(f"finishing the interrupted save of {prefix}")
        _publish(folder, prefix)
    else:
        log.logger.info(f"clearing away the broken save of {prefix}")
        gfile.rmtree(prefix + _STAGING)


def _delete(prefix: str) -> None:
    for path in sorted(state.files_of(prefix), key=lambda path: not path.endswith(".index")):
        gfile.remove(path)
