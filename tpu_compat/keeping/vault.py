"""A folder that holds files as they were, and the process that puts them back after a kill.

    python vault.py FOLDER    waits until its input is closed, and then restores

This module also runs on Python 3.7, and imports nothing of the package.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path


class Vault:
    """Each path has a note, and unless it is a folder a copy. The first one made stays."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def keep(self, path: str, will_change: bool = True) -> None:
        """Unless its content `will_change`, a hard link serves, and takes no room or time."""
        note = self._note(path)
        copy = note.with_suffix(".data")
        status = os.lstat(path)
        is_folder = stat.S_ISDIR(status.st_mode)
        if note.exists():
            if will_change and _is_one_file(path, copy):
                _duplicate(path, copy, link=False)
            return
        if not is_folder:
            _duplicate(path, copy, link=not will_change)
        draft = self.folder / uuid.uuid4().hex
        draft.write_text(json.dumps([path, stat.S_IMODE(status.st_mode) if is_folder else None]))
        os.replace(draft, note)

    def has(self, path: str) -> bool:
        return self._note(path).exists()

    def forget_unchanged(self) -> None:
        """What someone else does to them later is then not undone."""
        for path, mode, copy in self._entries():
            if os.path.isdir(path) if mode is not None else _is_alike(path, copy):
                copy.with_suffix(".json").unlink()

    def restore_missing(self, folder: str) -> None:
        """Put back the deleted files below `folder`. They also stay in the vault."""
        for path, mode, copy in self._entries():
            if os.path.join(path, "").startswith(os.path.join(folder, "")):
                if not os.path.lexists(path):
                    _restore(path, mode, copy)

    def restore(self) -> int:
        """Put everything back, and empty the vault. Returns how many files had changed."""
        count, failures = 0, []
        for path, mode, copy in self._entries():
            try:
                count += _restore(path, mode, copy)
                copy.with_suffix(".json").unlink()
            except OSError as error:
                failures.append(f"{path} could not be put back ({error}). It is kept as {copy}.")
        if failures:
            raise OSError("\n".join(failures))
        for each in self.folder.glob("*"):
            each.unlink()
        return count

    def _note(self, path: str) -> Path:
        return self.folder / f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}.json"

    def _entries(self) -> Iterator[tuple[str, int | None, Path]]:
        """Each folder comes before what it holds."""
        notes = {note: json.loads(note.read_text()) for note in self.folder.glob("*.json")}
        for note in sorted(notes, key=lambda note: notes[note][0]):
            yield notes[note][0], notes[note][1], note.with_suffix(".data")


def _restore(path: str, mode: int | None, copy: Path) -> bool:
    is_folder = os.path.isdir(path) and not os.path.islink(path)
    if is_folder if mode is not None else _is_alike(path, copy):
        return False
    if is_folder:
        shutil.rmtree(path)  # the script made it, in place of the file
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if mode is None:
        _duplicate(str(copy), Path(path), link=True)
        return True
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    os.mkdir(path)
    os.chmod(path, mode | stat.S_IRWXU)
    return False


def _duplicate(source: str, target: Path, link: bool) -> None:
    draft = target.with_name(f".{uuid.uuid4().hex}")
    try:
        if not link or os.path.islink(source):
            raise OSError
        os.link(source, draft)
    except OSError:  # as between two file systems
        shutil.copy2(source, draft, follow_symlinks=False)
    os.replace(draft, target)


def _is_one_file(path: str, copy: Path) -> bool:
    return os.path.lexists(copy) and os.path.samestat(os.lstat(path), os.lstat(copy))


def _is_alike(path: str, copy: Path) -> bool:
    if not os.path.lexists(path):
        return False
    now, then = os.lstat(path), os.lstat(copy)
    marks = [(each.st_mode, each.st_size, each.st_mtime_ns) for each in (now, then)]
    return marks[0] == marks[1]


if __name__ == "__main__":
    sys.stdin.buffer.read()
    if os.path.isdir(sys.argv[1]):
        Vault(Path(sys.argv[1])).restore()
        os.rmdir(sys.argv[1])
