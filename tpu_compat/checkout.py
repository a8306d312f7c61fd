"""In a checkout, legacy/ and modern/ lie beside this package. Installing moves them inside it.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

from tpu_compat import patching

_PACKAGE = os.path.dirname(os.path.abspath(__file__))
_ROOT = os.path.dirname(_PACKAGE)
_BESIDE = {
    f"tpu_compat.{name}": os.path.join(_ROOT, name)
    for name in ("legacy", "modern")
    if not os.path.isdir(os.path.join(_PACKAGE, name)) and os.path.isdir(os.path.join(_ROOT, name))
}
# Every folder that holds our own source.
FOLDERS = (_PACKAGE, *_BESIDE.values())


class _BackendFinder:
    """Imports the two backends from beside the package."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_ROOT]) if name in _BESIDE else None


def serve_backends() -> None:
    """From a checkout's root, Python imports this folder in place of the installed package."""
    if _BESIDE:
        patching.prepend(sys.meta_path, _BackendFinder())
