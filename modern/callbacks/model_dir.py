"""Writes checkpoints so that a crash, at any moment, leaves the last complete one usable.

A save goes into the folder model.ckpt-N.saving first. The file `complete` there says that it is
whole, and names the checkpoint that it pushes out, if any. Nothing else is ever deleted.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Sequence

import tensorflow as tf

from tpu_compat import log, storage
from tpu_compat.checkpoints import state
from tpu_compat.errors import CheckpointError, UnsupportedError

gfile = tf.io.gfile

_STAGING, _COMPLETE = ".saving", "complete"
_OWN_NAME = re.compile(r"model\.ckpt-\d+")
# What a Saver and this module write into a staging folder, drafts included.
_STAGED_FILE = re.compile(
    r"model\.ckpt-\d+(_temp(_[0-9a-f]{32})?|-\d{5}-of-\d{5}|\.(index|meta|data-\d+-of-\d+))?"
    r"(\.tempstate\d+|\.tmp[0-9a-f]{32})?|complete(\.tmp)?|(complete|checkpoint)\.tmp[0-9a-f]{32}"
)
# Without a lock, a younger save may be another trainer's, and still going on.
_ABANDONED_SECONDS = 3600


def recover(folder: str, alone: bool = True) -> None:
    """Finish or clear away a save that was cut short. `alone`: no other trainer can be here."""
    for entry in sorted(name.rstrip("/") for name in gfile.listdir(folder)):
        name = entry.removesuffix(_STAGING)
        prefix = os.path.join(folder, name)
        if name == entry or not _OWN_NAME.fullmatch(name) or not gfile.isdir(prefix + _STAGING):
            continue
        if gfile.exists(_marker(prefix)):
            log.logger.info(f"finishing the interrupted save of {prefix}")
            with gfile.GFile(_marker(prefix), "rb") as marker:
                named = marker.read(256).decode(errors="replace")
            old = os.path.join(folder, named) if _OWN_NAME.fullmatch(named) else None
            others = [p for p in state.listed(folder) if p not in (prefix, _staged(prefix), old)]
            _publish(prefix, folder, others, old)
        elif alone or _is_abandoned(prefix):
            log.logger.info(f"clearing away the broken save of {prefix}")
            _clear(prefix)


class CheckpointFolder:
    """Estimator's layout: model.ckpt-N files and a `checkpoint` file with relative names.

    Like a Saver, it reads that file once, and each save then drops one checkpoint at most. With no
    limit, it lists only the newest, so that a later run with a limit leaves the others alone.
    """

    def __init__(self, folder: str, keep: int | None, keep_every_hours: float) -> None:
        self.folder = folder
        self._keep = keep
        self._interval = keep_every_hours * 3600
        self._next_keeper = time.time() + self._interval
        self._listed: list[str] | None = None
        self._saved_at: dict[str, float] = {}

    def prefix(self, step: int) -> str:
        return os.path.join(self.folder, f"model.ckpt-{step}")

    def save(self, step: int, write: Callable[[str], None]) -> None:
        prefix = self.prefix(step)
        if self._listed is None:
            self._listed = storage.retrying(lambda: state.listed(self.folder))
        others = [other for other in self._listed if other != prefix]
        old = None
        if self._keep and len(others) >= self._keep:
            old = storage.retrying(functools.partial(self._unless_kept, others.pop(0)))
        storage.retrying(lambda: _stage(prefix, write, old))
        storage.retrying(lambda: _publish(prefix, self.folder, others, old))
        if self._keep:
            self._listed, self._saved_at[prefix] = [*others, prefix], time.time()

    def touch(self, step: int) -> None:
        """Estimator writes the restored step again, which makes it young for keep_every_hours."""
        self._saved_at[self.prefix(step)] = time.time()

    def _unless_kept(self, prefix: str) -> str | None:
        """One that somebody listed by hand, under another name or in another folder, is kept."""
        if not _OWN_NAME.fullmatch(prefix.removeprefix(os.path.join(self.folder, ""))):
            return None
        with contextlib.suppress(tf.errors.NotFoundError):
            saved_at = self._saved_at.pop(prefix, None)
            if (
                saved_at or gfile.stat(state.index_of(prefix)).mtime_nsec / 1e9
            ) > self._next_keeper:
                self._next_keeper += self._interval
                return None
        return prefix


def _staged(prefix: str) -> str:
    return os.path.join(prefix + _STAGING, os.path.basename(prefix))


def _marker(prefix: str) -> str:
    return os.path.join(prefix + _STAGING, _COMPLETE)


def _stage(prefix: str, write: Callable[[str], None], old: str | None) -> None:
    gfile.makedirs(prefix + _STAGING)
    with storage.replacing(_marker(prefix)) as draft:
        try:
            write(_staged(prefix))
            _require_visible(prefix)
            with gfile.GFile(draft, "w") as marker:
                marker.write(os.path.basename(old or ""))
        except BaseException:
            with contextlib.suppress(tf.errors.OpError):  # which would hide the cause
                _clear(prefix)
            raise


def _require_visible(prefix: str) -> None:
    if state.exists(_staged(prefix)):
        return
    if any(re.search(r"-\d{5}-of-\d{5}$", name) for name in gfile.listdir(prefix + _STAGING)):
        raise UnsupportedError(
            "The Saver writes shards in the single-file format, which the modern backend "
            "only reads. Drop its write_version or its sharded=True."
        )
    raise CheckpointError(
        f"The save of {prefix} left no file that this machine can see. A remote worker writes "
        "to its own disk, so choose a model_dir that both reach, such as a gs:// folder."
    )


def _publish(prefix: str, folder: str, others: Sequence[str], old: str | None) -> None:
    """Move a complete staged save into place. Running it again after a crash finishes the job."""
    staged, staging = _staged(prefix), prefix + _STAGING
    if gfile.exists(_marker(prefix)):
        if state.exists(staged):
            # The same step again: readers must have a whole copy while its files are being replaced.
            replacing = state.exists(prefix) or _is_newest(staged, folder)
            if replacing:
                state.write_state(folder, [*others, staged], staging)
                _delete(prefix)
            for path in sorted(state.files_of(staged), key=lambda path: path.endswith(".index")):
                move = gfile.copy if replacing else gfile.rename
                move(path, os.path.join(folder, os.path.basename(path)), overwrite=True)
        state.write_state(folder, [*others, prefix], staging)
        if old:
            _delete(old)
        gfile.remove(_marker(prefix))
    _clear(prefix)


def _is_newest(prefix: str, folder: str) -> bool:
    listing = state.poll_state(folder)
    return bool(listing) and listing.model_checkpoint_path == prefix


def _clear(prefix: str) -> None:
    """Remove a staging folder, unless somebody else has put something there."""
    staging = prefix + _STAGING
    if not gfile.isdir(staging):
        return
    entries = [name.rstrip("/") for name in gfile.listdir(staging)]
    own = [entry for entry in entries if _STAGED_FILE.fullmatch(entry)]
    if own == entries:
        return gfile.rmtree(staging)
    for path in (os.path.join(staging, entry) for entry in own):
        (gfile.rmtree if gfile.isdir(path) else gfile.remove)(path)


def _is_abandoned(prefix: str) -> bool:
    found = gfile.walk(prefix + _STAGING)
    times = [
        gfile.stat(os.path.join(at, name)).mtime_nsec for at, _, names in found for name in names
    ]
    return bool(times) and max(times) / 1e9 < time.time() - _ABANDONED_SECONDS


def _delete(prefix: str) -> None:
    for path in sorted(state.files_of(prefix), key=lambda path: not path.endswith(".index")):
        gfile.remove(path)
