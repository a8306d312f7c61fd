"""Gives `tensorflow.python` back the modules and names that it had in 1.15.

scripts/list_private_names.py writes the listing. Its row for a module may say where the module is
`now` (null: nowhere), which names are `gone`, and under any other key, which come from there.
"""

from __future__ import annotations

import functools
import json
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tpu_compat import patching
from tpu_compat.tf1.names.table import RESTORED

_STALE_KERAS = "tensorflow.python.keras."


@functools.cache
def listing() -> dict[str, dict[str, str | None]]:
    return json.loads(Path(__file__).with_name("private_1_15.json").read_text())


@functools.cache
def sources(module: str) -> dict[str, str]:
    """Where each of a module's lost names is now."""
    found = {}
    for source, names in listing().get(module, {}).items():
        for entry in (names or "").split() if source not in ("now", "gone") else ():
            old, _, new = entry.partition("=")
            found[old] = f"{source}.{new or old}"
    for path, source in RESTORED.items():
        owner, _, name = path.rpartition(".")
        if owner == module:
            found[name] = source
    return found


@functools.cache
def changed_modules() -> frozenset[str]:
    return frozenset([*listing(), *(path.rpartition(".")[0] for path in RESTORED)])


def has_left(module: str) -> bool:
    return "now" in listing().get(module, {})


def successor(module: str) -> str | None:
    return listing().get(module, {}).get("now")


def is_gone(module: str, name: str) -> bool:
    gone = listing().get(module, {}).get("gone") or ""
    return name in gone.split() and name not in sources(module)


def restore(path: str, module: types.ModuleType, load: Callable[[str], Any]) -> None:
    """Let `module` answer for the lost names of the module that 1.15 had at `path`."""
    lost = sources(path)
    for name in lost.keys() & vars(module).keys():
        # Layers and cells of the stale Keras do not mix with those of the public names.
        if str(getattr(vars(module)[name], "__module__", "")).startswith(_STALE_KERAS):
            patching.permanent(module, name, load(lost[name]))
    earlier = vars(module).get("__getattr__")

    def find(name: str) -> Any:
        if name in lost:
            return load(lost[name])
        if earlier:
            return earlier(name)
        since = ": it has gone since TF 1.15, with no successor" if is_gone(path, name) else ""
        raise AttributeError(f"module {path!r} has no attribute {name!r}{since}")

    patching.permanent(module, "__getattr__", find)


def restore_loaded(load: Callable[[str], Any]) -> None:
    for path in sorted(changed_modules() & sys.modules.keys()):
        restore(path, sys.modules[path], load)
