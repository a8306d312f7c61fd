"""Imports a port's modules, whose names the original project may have too."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from tpu_compat import patching, scopes
from tpu_compat.errors import InputFileError
from tpu_compat.tf1.dialect import import_hook
from tpu_compat.types import StrPath

MODULES = ("model", "inputs", "train")
_ALL = (*MODULES, "loop", "serving", "layers", "helpers", "extra_ops", "vocabularies")
# AutoGraph converts a lambda only if sys.modules has a module of the name that its globals give.
_HOME = ModuleType("port_of_tpu_compat")


def import_port(folder: StrPath, names: Sequence[str] = MODULES) -> list[ModuleType]:
    """Fresh copies of these modules of a folder that `port` wrote, as TensorFlow 2 code.

    They do not stay in sys.modules, and whatever was there under their names is back afterwards.
    """
    folder = Path(folder).resolve()
    for file in (folder / f"{name}.py" for name in {*names, *_ALL}):
        if not file.is_file() and file.stem in names:
            raise InputFileError(
                f"There is no {file}. Give the folder that `tpu-compat port` wrote."
            )
        import_hook.expect_port(file, is_certain=True)
    hidden = {name: sys.modules.pop(name) for name in _ALL if name in sys.modules}
    importlib.invalidate_caches()
    try:
        with (
            patching.scoped(sys, "path", [str(folder), *sys.path]),
            patching.scoped(sys, "dont_write_bytecode", True),
            scopes.eager(),
            scopes.tf2_behavior(),
        ):
            return [importlib.import_module(name) for name in names]
    finally:
        for name in _ALL:
            if module := sys.modules.pop(name, None):
                module.__name__ = _HOME.__name__
        sys.modules.setdefault(_HOME.__name__, _HOME)
        sys.modules.update(hidden)
