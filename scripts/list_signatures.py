"""List every public callable of TF 1.15.5, with its parameters and defaults.

Usage, from the repository's root: PYTHONPATH=. .venv-tf1/bin/python scripts/list_signatures.py

tf.contrib and tf.compat are left out. This script runs on Python 3.7.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tpu_compat.tf1.api import signatures

# tf.flags is absl's, and the rest are private trees or other spellings of the same API.
SKIPPED = set(
    "app.flags compat.v1 compat.v2 compiler contrib core examples flags python tools "
    "pywrap_tensorflow".split()
)


def callables(module: types.ModuleType, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name in sorted(dir(module)):
        value = getattr(module, name, None)
        if name.startswith("_") or prefix + name in SKIPPED:
            continue
        if not isinstance(value, types.ModuleType):
            if callable(value):
                yield prefix + name, value
        elif name not in prefix.split(".") and is_public(value, name):
            yield from callables(value, f"{prefix}{name}.")


def is_public(module: types.ModuleType, name: str) -> bool:
    return "api." in module.__name__ or module.__name__.endswith(f"tensorflow.{name}")


def methods(cls: type, public: list[type]) -> Iterator[tuple[str, Any]]:
    """Those that `cls` does not simply inherit from another public class."""
    bases = [base for base in cls.__mro__[1:] if base in public]
    for name in sorted(dir(cls)):
        held = inspect.getattr_static(cls, name, None)
        if name.startswith("_") and name != "__call__":
            continue
        if any(inspect.getattr_static(base, name, None) is held for base in bases):
            continue
        function = getattr(held, "__func__", held)
        if inspect.isfunction(function) and function.__module__.startswith(("tensorflow", "keras")):
            yield name, getattr(cls, name)


def main() -> None:
    if tf.__version__ != "1.15.5":
        sys.exit(f"This is TensorFlow {tf.__version__}. Run the script with .venv-tf1/bin/python.")
    found = dict(callables(tf))
    classes = {name: value for name, value in found.items() if inspect.isclass(value)}
    for name, cls in classes.items():
        found.update({f"{name}.{k}": v for k, v in methods(cls, list(classes.values()))})
    by_signature: dict[signatures.Signature, list[str]] = {}
    for name in sorted(found):
        signature = signatures.of(found[name]) or signatures.Signature(("*args", "**kwargs"))
        if name.startswith("raw_ops."):  # a wrapper refuses positional arguments
            signature = signatures.Signature(("*", *signature.parameters))
        by_signature.setdefault(signature, []).append(name)
    lines = ["\t".join([" ".join(names), *key.parameters]) for key, names in by_signature.items()]
    heading = "# Written by scripts/list_signatures.py."
    signatures.LISTING.write_text("\n".join([heading, *lines, ""]), "utf-8")
    print(f"{len(found)} callables")


if __name__ == "__main__":
    main()
