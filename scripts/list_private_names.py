"""Write tpu_compat/tf1/names/private_1_15.json: what became of 1.15's `tensorflow.python`.

    python scripts/list_private_names.py .venv-tf1/bin/python

That interpreter runs this file too, to list its own names, so the file runs on Python 3.7.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = "tensorflow.python"
V1 = "tensorflow.compat.v1"
TABLE = Path(__file__).parents[1] / "tpu_compat" / "tf1" / "names" / "private_1_15.json"
# The import hook serves Keras, and Google's wheel Estimator. Nobody builds models of the others.
SKIPPED = re.compile(r"estimator|keras|.*(kernel_tests|examples|converters|pyct|_test$|_internal$)")


def modules() -> Iterator[tuple[str, ModuleType]]:
    """Every module that can be imported, by its name."""
    home = Path(importlib.import_module(ROOT + ".ops").__file__).parents[1]
    for file in sorted(home.rglob("*.py")):
        parts = [part for part in file.relative_to(home).with_suffix("").parts if part[:2] != "__"]
        inner = ".".join(parts)
        if not SKIPPED.match(inner):
            name = ".".join([ROOT, *parts])
            with contextlib.suppress(Exception):
                yield name, importlib.import_module(name)


def is_defined_in(value: object, module: str) -> bool:
    return callable(value) and getattr(value, "__module__", None) == module


def parameters(value: Any) -> list[str]:
    with contextlib.suppress(TypeError, ValueError):
        return list(inspect.signature(value).parameters)
    return []


def listing() -> dict[str, dict[str, Any]]:
    """On 1.15: {module: {name: [where it was public, its parameters]}}."""
    from tensorflow.python.util import tf_decorator, tf_export

    found = {}
    for path, module in modules():
        found[path] = names = {}
        for name, value in vars(module).items():
            if name.startswith("__") or inspect.ismodule(value):
                if path == ROOT and getattr(value, "__name__", "").startswith(ROOT + "."):
                    names[name] = [value.__name__, []]
                continue
            if name == "FLAGS":
                continue  # looking at it parses the command line
            public = (
                tf_export.get_v1_names(tf_decorator.unwrap(value)[1]) if callable(value) else []
            )
            public = sorted(public, key=len) or [name] * (public_value(f"{V1}.{name}") is value)
            home = str(getattr(value, "__module__", "")) if callable(value) else ""
            is_plain = (home.startswith(ROOT) or name.isupper()) and "pywrap" not in path + home
            if public or (is_plain and (path != ROOT or home)):
                names[name] = [public and f"{V1}.{public[0]}", parameters(value)]
    return found


def public_value(path: str) -> object:
    if not path.startswith(V1):
        return sys.modules.get(path)
    value = importlib.import_module(V1)
    for part in path.split(".")[3:]:
        value = getattr(value, part, None)
    return value


def is_stale_keras(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith(ROOT + ".keras")


def successor(path: str, names: dict[str, Any], now: dict[str, ModuleType]) -> str | None:
    """The module with the same last name that has most of these names."""
    last = path.rpartition(".")[2]
    own = [name for name in names if name[0] != "_"]
    shares = [
        (sum(name in vars(module) for name in own), other)
        for other, module in now.items()
        if other.rpartition(".")[2] == last
    ]
    count, best = max(shares, default=(0, None))
    return best if 2 * count > len(own) > 0 else None


def table(then: dict[str, dict[str, Any]]) -> dict[str, dict[str, str | None]]:
    now = dict(modules())
    homes = collections.defaultdict(list)
    in_keras = {
        path: module
        for path, module in sys.modules.items()
        if path.startswith("tf_keras.src.") and ("legacy" in path or "feature_column" in path)
    }
    for path, module in {**now, **in_keras}.items():
        for name, value in vars(module).items():
            if is_defined_in(value, path):
                homes[name].append((path, value))
    rows = {}
    for path, names in then.items():
        row = collections.defaultdict(list)
        if path not in now:
            row["now"] = successor(path, names, now)
        present = vars(now[row.get("now") or path]) if path in now or row["now"] else {}
        for name, (public, old_parameters) in sorted(names.items()):
            if name in present and not is_stale_keras(present[name]):
                continue
            near = candidates(homes, path, name, old_parameters)
            if public and public_value(public) is not None:
                source, _, new = public.rpartition(".")
                row[source].append(name if new == name else f"{name}={new}")
            elif len(near) == 1:
                row[near[0]].append(name)
            elif name not in present and name[0] != "_":
                row["gone"].append(name)
        if row:
            rows[path] = {k: " ".join(v) if isinstance(v, list) else v for k, v in row.items()}
    return rows


def candidates(
    homes: dict[str, list[Any]], path: str, name: str, old_parameters: list[str]
) -> list[str]:
    """A name alone does not show that two things are one. They must take the same arguments."""
    was_keras = path.startswith((f"{ROOT}.layers.", f"{ROOT}.feature_column.", f"{ROOT}.ops.rnn_"))
    found = []
    for home, value in homes[name]:
        same = parameters(value)[: len(old_parameters)] == old_parameters
        if was_keras if home.startswith("tf_keras.") else same and "_v2" not in home:
            found.append(home)
    return found


def main(tf1_python: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        listed = Path(folder, "names.json")
        environment = {k: v for k, v in os.environ.items() if k != "TF2_BEHAVIOR"}
        subprocess.run([tf1_python, __file__, "--list", listed], check=True, env=environment)
        then = json.loads(listed.read_text())
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    importlib.import_module("tf_keras")
    lines = [f"{json.dumps(path)}: {json.dumps(row)}" for path, row in table(then).items()]
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if sys.argv[1] == "--list":
        Path(sys.argv[2]).write_text(json.dumps(listing()))
    else:
        main(sys.argv[1])
