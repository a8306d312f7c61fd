"""Sets each of the user's files aside just before it is deleted, overwritten or renamed.

The script sees its own changes. At the end they are undone, by a second process if this one is killed.

This module also runs on Python 3.7, for the parity recorder.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import stat
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tpu_compat import cache, log
from tpu_compat.errors import ProtectedFileError
from tpu_compat.keeping import vault

# Names the vault, for the processes that the script or the command starts.
VARIABLE = "TPU_COMPAT_VAULT"
# What is copied before a shell command, at most.
MOST_BYTES, MOST_FILES = 2 << 30, 50_000
_SPECIAL = ("/dev/", "/proc/", "/sys/")
_SYSTEM = ("/usr/", "/bin/", "/sbin/", "/lib/", "/lib64/", *_SPECIAL)
_READS_ONLY = re.compile(
    r"(\s*(ls|cat|head|tail|wc|echo|pwd|date|df|du|free|nproc|uname|hostname|which|true|grep|lscpu"
    r"|nvidia-smi|git +(rev-parse|describe|log|diff|status))\b[^;&|<>`$(\n]*([;&|\n]+|$))+"
)


class Guard:
    """Of one command. `current` is the one that is at work."""

    current: Guard | None = None

    def __init__(self, folder: Path) -> None:
        self.vault = vault.Vault(folder)
        self._made: set[str] = set()
        self._patterns: dict[str, set[str]] = {}  # with the files that they matched before
        self._overwritten: set[str] = set()
        # The vault forgets a file that is as it was, though the script may have made it again.
        self._the_users: set[str] = set()
        self._lock = threading.RLock()
        self._paused = threading.local()

    @contextlib.contextmanager
    def paused(self) -> Iterator[bool]:
        """This thread's changes meanwhile are meant. Yields whether it was not paused before."""
        was_paused, self._paused.now = getattr(self._paused, "now", False), True
        try:
            yield not was_paused
        finally:
            self._paused.now = was_paused

    def before_writing(self, path: Any) -> None:
        self._guarded(path, lambda path: self._keep_target(os.path.realpath(path), True))

    def before_removing(self, path: Any) -> None:
        self._guarded(path, lambda path: self._keep_tree(path, False))

    def before_moving(self, source: Any, target: Any) -> None:
        """The file may be changed under its new name."""
        self._guarded(source, lambda path: self._keep_tree(path, True))
        self._guarded(target, lambda path: self._keep_target(path, False))

    def before_making(self, folder: Any) -> None:
        self._guarded(folder, lambda path: None if os.path.lexists(path) else self._made.add(path))

    def before_adding(self, prefix: str, pattern: str) -> None:
        """Compiled code is about to write files whose names are the prefix and then fit the pattern."""

        def note(path: str) -> None:
            whole = glob.escape(path) + pattern
            self._patterns.setdefault(whole, set(glob.glob(whole)))

        self._guarded(prefix, note)

    def before_command(self, command: str, folder: str | None = None) -> None:
        """Nothing tells what it will change, so its folder is copied, and each path that it names."""
        if not _READS_ONLY.fullmatch(command):
            self._guarded(folder or ".", lambda here: self._keep_reach(command, here))

    def has_made(self, path: str) -> bool:
        """Whether the script wrote this file, anew or over one of the user's."""
        real = os.path.realpath(path)
        is_new = not self._made.isdisjoint([real, *map(str, Path(real).parents)])
        return is_new or real in self._overwritten

    def remove_made(self, spared: str) -> None:
        """Delete the files that the script made, and then its folders, where they are empty.

        What lies below `spared` is our own.
        """
        with self.paused(), self._lock:
            for pattern, earlier in self._patterns.items():
                self._made.update(set(glob.glob(pattern)) - earlier)
            self._patterns.clear()
            top = os.path.realpath(spared)
            own = {path for path in self._made if os.path.commonpath([path, top]) == top}
            for path in sorted(self._made - own, reverse=True):
                if not self._was_set_aside(path):
                    with contextlib.suppress(OSError):
                        (os.rmdir if os.path.isdir(path) else os.unlink)(path)
            self._made = own

    def _guarded(self, given: Any, keep: Callable[[str], object]) -> None:
        if isinstance(given, int):
            return
        path = re.sub("^file://", "", os.fsdecode(given))
        with self.paused() as is_unmeant:
            if not is_unmeant or "://" in path or os.path.abspath(path).startswith(_SPECIAL):
                return
            folder, name = os.path.split(os.path.abspath(path))
            try:
                with self._lock:
                    keep(os.path.join(os.path.realpath(folder), name))
            except OSError as error:
                raise ProtectedFileError(
                    f"The script is about to change {path}, and no copy can be kept in "
                    f"{self.vault.folder.parent}: {error}. Make room there, or set {cache.VARIABLE}."
                ) from None

    def _keep_target(self, path: str, will_change: bool) -> None:
        if not os.path.lexists(path):
            self._made.add(path)
        elif self._is_the_users(path):
            self._overwritten.add(path)
            self._set_aside(path, will_change)

    def _set_aside(self, path: str, will_change: bool) -> None:
        self._the_users.add(path)
        self.vault.keep(path, will_change)

    def _was_set_aside(self, path: str) -> bool:
        return path in self._the_users or self.vault.has(path)

    def _keep_tree(self, top: str, will_change: bool) -> None:
        for path in _tree(top):
            if self._is_the_users(path):
                self._set_aside(path, will_change)

    def _keep_reach(self, command: str, here: str) -> None:
        words = re.split(r"""[\s;&|<>()='"`]+""", os.path.expandvars(command))
        patterns = {
            os.path.join(here, os.path.expanduser(word)) for word in words if word.strip("/")
        }
        named = {os.path.realpath(each) for pattern in patterns for each in glob.glob(pattern)}
        paths: dict[str, None] = {}
        size = 0
        for top in [here, *(each for each in named if not each.startswith(_SYSTEM))]:
            for path in filter(self._is_the_users, _tree(top, without_environments=True)):
                if path not in paths:
                    paths[path], size = None, size + os.lstat(path).st_size
                if size > MOST_BYTES or len(paths) > MOST_FILES:
                    raise ProtectedFileError(
                        f"The script runs a command that could change any file in {top}, which is "
                        f"too large to keep a copy of (over {MOST_BYTES >> 30} GiB or {MOST_FILES:,} "
                        "files). Run that command beforehand, and have the script skip it."
                    )
        for path in paths:
            self._set_aside(path, True)

    def _is_the_users(self, path: str) -> bool:
        """Whether it was there before, and is no pipe, device or output of this process."""
        parents = (str(each) for each in Path(path).parents)
        is_new = path in self._made or not self._made.isdisjoint(parents)
        if is_new and not self._was_set_aside(path) or "__pycache__" in path:
            return False
        status = os.lstat(path)
        kinds = (stat.S_ISREG, stat.S_ISDIR, stat.S_ISLNK)
        return any(kind(status.st_mode) for kind in kinds) and not _is_our_output(status)


def _is_our_output(status: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        return any(os.path.samestat(status, os.fstat(descriptor)) for descriptor in (1, 2))
    return False


def _tree(top: str, without_environments: bool = False) -> Iterator[str]:
    if os.path.lexists(top):
        yield top
    for folder, inner, files in () if os.path.islink(top) else os.walk(top):
        if without_environments and ("pyvenv.cfg" in files or folder == os.environ.get(VARIABLE)):
            inner.clear()
        else:
            yield from (os.path.join(folder, name) for name in (*inner, *files))


@contextlib.contextmanager
def guarding() -> Iterator[Guard]:
    """A process that another has started under its guard joins that one, which also restores."""
    with contextlib.ExitStack() as stack:
        shared = os.environ.get(VARIABLE)
        Guard.current = Guard(Path(shared) if shared else stack.enter_context(_own_vault()))
        try:
            yield Guard.current
        finally:
            Guard.current = None


def paused() -> contextlib.AbstractContextManager[object]:
    return Guard.current.paused() if Guard.current else contextlib.nullcontext()


def put_back() -> None:
    """Undo the script's changes so far. Call it before writing an output, which they may cover."""
    if Guard.current:
        with Guard.current.paused():
            _restore(Guard.current.vault)


def leave_no_trace(spared: str) -> None:
    """As put_back, and remove what the script made: its results come of a run that was cut short."""
    if Guard.current:
        Guard.current.remove_made(spared)
    put_back()


def script_has_stopped(model_dir: Any) -> None:
    """Put back what the script cleared from `model_dir`: the command is about those weights."""
    if Guard.current:
        with Guard.current.paused():
            Guard.current.vault.forget_unchanged()
            Guard.current.vault.restore_missing(os.path.realpath(model_dir))


def _restore(kept: vault.Vault) -> None:
    count = kept.restore()
    if count:
        log.logger.info(f"the script changed {count} existing files, which are now as they were")


@contextlib.contextmanager
def _own_vault() -> Iterator[Path]:
    try:
        home = cache.entry("kept")
        home.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=home))
    except (OSError, ImportError):  # a read-only cache, or an old Python without platformdirs
        folder = Path(tempfile.mkdtemp(prefix="tpu-compat-kept-"))
    # In a session of its own, it outlives a kill of the whole group.
    command = [sys.executable, "-I", "-S", vault.__file__, str(folder)]
    keeper = subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=log.terminal, start_new_session=True
    )
    os.environ[VARIABLE] = str(folder)
    try:
        yield folder
    finally:
        os.environ.pop(VARIABLE, None)
        _restore(vault.Vault(folder))
        folder.rmdir()
        keeper.kill()
        keeper.communicate()
