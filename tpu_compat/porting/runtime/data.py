"""Loads what lies beside a port's source. A module that needs one of these has its own copy."""

from __future__ import annotations

import functools
import glob
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

# In a port, its own folder.
HERE = Path(__file__).parent


def data_file(name: str) -> str:
    """A vocabulary, or a file that the original prepared."""
    return str(HERE / "data" / name)


def data_pattern(pattern: str) -> str:
    """For files that the original prepared."""
    return os.path.join(glob.escape(str(HERE / "data")), pattern)


def load_array(name: str) -> np.ndarray:
    """One of the arrays that the original held in memory."""
    with np.load(HERE / "arrays.npz") as arrays:
        return arrays[name]


def load_data(name: str) -> Any:
    """One of the lists or dicts that the original held in memory."""
    kinds: dict[str, Any] = {each.__name__: each for each in (tuple, dict, set, frozenset, bytes)}
    kinds.update(text="".join, environ=os.environ.__getitem__)
    arrays = functools.cache(lambda: np.load(HERE / "arrays.npz"))
    kinds["stored"] = lambda name: arrays()[name]
    kinds["array"] = lambda parts: np.array(parts[0], parts[1]).reshape(parts[2])[()]

    def value(stored: Any) -> Any:
        """JSON has few types, so any other is stored as {its name: its content}."""
        if isinstance(stored, dict):
            [(kind, content)] = stored.items()
            return kinds[kind](value(content))
        return [value(each) for each in stored] if isinstance(stored, list) else stored

    return value(json.loads((HERE / "data.json").read_text("utf-8"))[name])
