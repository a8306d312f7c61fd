"""Tells the guard of each call that changes a file: Python's, TensorFlow's and a shell's.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import glob
import inspect
import io
import os
import pathlib
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Callable, Iterator
from typing import Any

from tpu_compat import checkout, internals, patching
from tpu_compat.errors import ProtectedFileError
from tpu_compat.keeping.guard import Guard, guarding

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_APPEND
# Their own commands only ask about the machine. A notebook's shell tells the guard itself.
_TRUSTED = re.compile(r"[/\\](tensorflow\w*|numpy|scipy|h5py|pandas|matplotlib|IPython|absl)[/\\]")


@contextlib.contextmanager
def protected() -> Iterator[None]:
    """Afterwards, each file that existed is as it was. TensorFlow must be loaded."""
    with guarding(), contextlib.ExitStack() as stack:
        for owner, name, notice in [*_libraries(), *_without_audit_hook()]:
            stack.enter_context(
                patching.scoped(owner, name, _noticing(getattr(owner, name), notice))
            )
        if hasattr(sys, "addaudithook"):
            _add_audit_hook()
        yield


def _noticing(function: Callable[..., Any], notice: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def noticed(*args: Any, **kwargs: Any) -> Any:
        if Guard.current:
            notice(Guard.current, *args, **kwargs)
        return function(*args, **kwargs)

    return noticed


def _opening(guard: Guard, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> None:
    writes = mode & _WRITING if isinstance(mode, int) else {*"wax+"} & {*os.fsdecode(mode or "r")}
    if writes and isinstance(file, (str, bytes, os.PathLike)):
        _refuse_in_bucket(file)
        guard.before_writing(file)


def _removing(guard: Guard, path: Any, *args: Any, **kwargs: Any) -> None:
    _refuse_in_bucket(path)
    guard.before_removing(path)


def _unlinking(guard: Guard, path: Any, folder_descriptor: int) -> None:
    if folder_descriptor == -1:  # otherwise it is rmtree, which has kept its whole tree
        _removing(guard, path)


def _moving(guard: Guard, source: Any, target: Any, *args: Any, **kwargs: Any) -> None:
    _refuse_in_bucket(source)
    _refuse_in_bucket(target)
    guard.before_moving(source, target)


def _making(guard: Guard, path: Any, *args: Any, **kwargs: Any) -> None:
    guard.before_making(path)


def _saving(guard: Guard, prefix: Any) -> None:
    prefix = os.fsdecode(prefix)
    _refuse_in_bucket(f"{prefix}.index")
    for path in glob.glob(glob.escape(prefix) + "*"):
        guard.before_removing(path)  # a save writes new files, and renames them
    for pattern in ("*.index", "*.data-?????-of-?????"):
        guard.before_adding(prefix, pattern)


def _logging_events(guard: Guard, writer: object, logdir: Any, *args: Any, **kwargs: Any) -> None:
    guard.before_adding(os.path.join(str(logdir), "events.out.tfevents"), ".*")


def _running(guard: Guard, command: Any, folder: Any = None) -> None:
    frame = inspect.currentframe()
    plain = (sysconfig.get_path("stdlib"), os.path.dirname(__file__), "<frozen")
    while frame and frame.f_code.co_filename.startswith(plain):
        if "-packages" in os.path.dirname(frame.f_code.co_filename).replace(plain[1], ""):
            break
        frame = frame.f_back
    caller = frame.f_code.co_filename if frame else ""
    if _TRUSTED.search(caller) or caller.startswith(tuple(f + os.sep for f in checkout.FOLDERS)):
        return
    words = [command] if isinstance(command, (str, bytes, os.PathLike)) else command
    text = re.sub(r"^\S*sh -c ", "", " ".join(map(os.fsdecode, words)))
    guard.before_command(text, folder)


def _refuse_in_bucket(path: Any) -> None:
    text = "" if isinstance(path, int) else os.fsdecode(path)
    if "://" in text and not text.startswith(("file://", "ram://")) and Guard.current:
        import tensorflow.compat.v1 as tf

        with Guard.current.paused() as is_unmeant:
            if is_unmeant and tf.io.gfile.exists(text):
                raise ProtectedFileError(
                    f"The script is about to change {text}. This command only reads, and cannot keep "
                    "a copy of a file in a bucket. Point the script at another place, or skip that line."
                )


def _libraries() -> list[tuple[object, str, Callable[..., None]]]:
    """What writes without Python's own calls."""
    import tensorflow.compat.v1 as tf

    files, writer = internals.graphs.file_functions()
    found: list[tuple[object, str, Callable[..., None]]] = [
        (files, writer, _opening),
        (files, "DeleteFile", _removing),
        (files, "DeleteRecursively", _removing),
        (files, "RenameFile", _moving),
        (files, "CopyFile", lambda guard, _, target, *more: _opening(guard, target, "w")),
        (files, "CreateDir", _making),
        (files, "RecursivelyCreateDir", _making),
        (tf.io.TFRecordWriter, "__init__", lambda g, _, path, *a, **k: _opening(g, path, "w")),
        (tf.train.Saver, "save", lambda g, _, sess, save_path, *a, **k: _saving(g, save_path)),
        (tf.summary.FileWriter, "__init__", _logging_events),
        (tf.train.Checkpoint, "save", lambda g, _, file_prefix, *a, **k: _saving(g, file_prefix)),
    ]
    with contextlib.suppress(ImportError):
        import h5py

        found.append(
            (h5py.File, "__init__", lambda g, _, name, *a, **k: _opening(g, name, *a, **k))
        )
    return found


def _without_audit_hook() -> list[tuple[object, str, Callable[..., None]]]:
    """Python 3.7's own calls, also under the names that modules have taken for them."""
    if hasattr(sys, "addaudithook"):
        return []
    return [
        *((owner, "open", _opening) for owner in (builtins, io)),
        (tarfile, "bltn_open", _opening),
        (os, "open", lambda guard, path, flags, *a, **k: _opening(guard, path, flags)),
        (os, "truncate", lambda guard, path, length: _opening(guard, path, "w")),
        (os, "mkdir", _making),
        (shutil, "rmtree", _removing),
        *((o, n, _removing) for o in (os, pathlib.Path) for n in ("unlink", "rmdir")),
        (os, "remove", _removing),
        *((o, n, _moving) for o in (os, pathlib.Path) for n in ("rename", "replace")),
        (pathlib.Path, "open", _opening),
        (os, "system", _running),
        (subprocess.Popen, "__init__", lambda g, _, args, *a, **k: _running(g, args, k.get("cwd"))),
    ]


_EVENTS: dict[str, Callable[..., None]] = {
    "open": lambda guard, path, mode, flags: _opening(guard, path, flags),
    "os.truncate": lambda guard, path, length: _opening(guard, path, "w"),
    "sqlite3.connect": lambda guard, path: _opening(guard, path, "w"),
    "os.mkdir": _making,
    "shutil.rmtree": _removing,
    "os.remove": _unlinking,
    "os.rmdir": _unlinking,
    "os.rename": _moving,
    "os.system": _running,
    "os.exec": lambda guard, path, words, environment: _running(guard, words),
    "os.posix_spawn": lambda guard, path, words, environment: _running(guard, words),
    "subprocess.Popen": lambda guard, path, words, folder, env: _running(guard, words, folder),
}


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _add_audit_hook() -> None:
    """Watch Python's file operations. The hook cannot be removed, and is idle without a guard."""
    events, guards = _EVENTS, Guard  # the hook outlives this module's globals as Python exits

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in events and guards.current:
            events[event](guards.current, *arguments)

    sys.addaudithook(hook)
