"""Where `tpu-compat setup --contrib` has put the Python of Google's TF 1.15.5 wheel."""

from __future__ import annotations

import functools
from pathlib import Path

from tpu_compat import cache

ENTRY = "contrib"
# The wheel's own name for the package `tensorflow`.
PACKAGE = "tensorflow_core"
HOW_TO_FETCH = (
    "Run `tpu-compat setup --contrib` once: it fetches tf.contrib from Google's TF 1.15.5 wheel."
)


@functools.cache
def root() -> Path | None:
    """The wheel's folder, or None. A process keeps its first answer, so that it has one tf.contrib."""
    folder = cache.entry(ENTRY) / PACKAGE
    return folder.resolve() if folder.is_dir() else None


def source_of(module: str) -> Path | None:
    """The file of a module such as `tensorflow.contrib.rnn`, or the folder of one that has none."""
    if (folder := root()) is None:
        return None
    path = folder.joinpath(*module.split(".")[1:])
    found = (path / "__init__.py", path.with_name(f"{path.name}.py"), path)
    return next((each for each in found if each.exists()), None)
