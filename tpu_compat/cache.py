"""The user's cache, which holds what `tpu-compat setup` makes.

This module also runs on Python 3.7, for the parity recorder. Its libraries may be missing there,
so they are imported where they are used.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

from tpu_compat.errors import SetupError

VARIABLE = "TPU_COMPAT_CACHE"


def entry(name: str) -> Path:
    """Where `name` is, or would be. An entry that exists is complete."""
    chosen = os.environ.get(VARIABLE)
    if chosen:
        return Path(chosen).expanduser().absolute() / name
    from platformdirs.unix import Unix  # so ~/.cache on macOS too

    return Unix("tpu_compat").user_cache_path / name


@contextlib.contextmanager
def making(name: str) -> Iterator[Path]:
    """Yield a path to make a folder at. It becomes the entry once the block ends without an error.

    The entry is a link to that folder, because a Python environment cannot be moved.
    """
    link = entry(name)
    if link.exists() and not link.is_symlink():
        raise SetupError(f"{link} was not made by `tpu-compat setup`. Move it away and run again.")
    builds = link.with_name(f".{name}-builds")
    with _locked(builds):
        build = builds / uuid.uuid4().hex[:8]
        build.mkdir()
        try:
            yield build / name
            (build / "link").symlink_to((build / name).relative_to(link.parent))
            os.replace(build / "link", link)
        finally:
            # The one that was replaced, this one if it failed, and those of runs that were killed.
            for each in builds.iterdir():
                if each.is_dir() and each.resolve() != link.resolve().parent:
                    shutil.rmtree(each, ignore_errors=True)


def _locked(folder: Path) -> contextlib.AbstractContextManager[object]:
    if sys.platform == "win32":
        raise SetupError("`tpu-compat setup` needs Linux or macOS. On Windows, use WSL.")
    import filelock

    try:
        folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(folder / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise SetupError(
            f"Another `tpu-compat setup` is at work in {folder.parent}. Wait for it to end."
        ) from None
    except OSError as error:
        raise SetupError(
            f"Cannot write to the cache at {folder.parent}: {error.strerror}. Set {VARIABLE} to "
            "another folder."
        ) from None
