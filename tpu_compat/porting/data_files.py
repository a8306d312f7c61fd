"""The files that go into a port's data/: the model's vocabularies, and what the script prepared."""

from __future__ import annotations

import filecmp
import glob
import itertools
import os
import shutil
from pathlib import Path

import tensorflow.compat.v1 as tf
from google.protobuf.message import DecodeError

from tpu_compat.keeping import guard
from tpu_compat.keeping.guard import Guard


class Copies:
    """`prepared` lists the paths that the script made. It may know some from an earlier run."""

    def __init__(self, folder: str, prepared: list[str]) -> None:
        self.folder, self._prepared = Path(folder), prepared
        self.sources: set[str] = set()

    def place(self, path: str, always: bool) -> str | None:
        """Its name in data/, or None if it can stay where it is. Only its last part may be a pattern."""
        found = [path] if os.path.exists(path) else sorted(glob.glob(path))
        is_made = any(
            e in self._prepared or Guard.current and Guard.current.has_made(e) for e in found
        )
        if not found or not (always or is_made) or len({*map(os.path.dirname, found)}) > 1:
            return None
        self._prepared += [each for each in found if is_made and each not in self._prepared]
        self.sources.add(path)
        # A script may write one name several times, and two folders may have files of one name.
        for inner in itertools.chain([""], map(str, itertools.count(2))):
            pairs = [(each, self.folder / inner / os.path.basename(each)) for each in found]
            if all(not copy.exists() or is_same(Path(each), copy) for each, copy in pairs):
                break
        with guard.paused():
            (self.folder / inner).mkdir(parents=True, exist_ok=True)
            for each, copy in (pair for pair in pairs if not pair[1].exists()):
                shutil.copytree(each, copy) if os.path.isdir(each) else shutil.copyfile(each, copy)
        return os.path.join(inner, os.path.basename(path))


def is_same(one: Path, other: Path) -> bool:
    """Of two files, or of two folders with all that they hold."""
    if one.is_dir() and other.is_dir():
        names = {each.name for folder in (one, other) for each in folder.iterdir()}
        return all(is_same(one / name, other / name) for name in names)
    if one.is_file() and other.is_file():
        return filecmp.cmp(one, other, shallow=False) or _hold_same_examples(one, other)
    return not one.exists() and not other.exists()


def is_among(part: Path, whole: Path) -> bool:
    """Whether each file below `part` is the same below `whole`."""
    files = (each for each in part.rglob("*") if each.is_file())
    return all(is_same(each, whole / each.relative_to(part)) for each in files)


def _hold_same_examples(one: Path, other: Path) -> bool:
    """Each process writes the features of a tf.Example in another order."""
    if one.stat().st_size != other.stat().st_size:
        return False
    try:
        pairs = zip(*(tf.io.tf_record_iterator(str(each)) for each in (one, other)))
        return all(
            tf.train.Example.FromString(a) == tf.train.Example.FromString(b) for a, b in pairs
        )
    except (tf.errors.OpError, DecodeError):
        return False
