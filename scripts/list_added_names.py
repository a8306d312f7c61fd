"""Write tpu_compat/tf1/dialect/added_after_tf1.txt: names in tf.compat.v1 that TF 1.15 did not have.

Usage: python scripts/list_added_names.py PYTHON_WITH_TF_1_15
"""

from __future__ import annotations

import os
import subprocess
import sys
import types
from pathlib import Path
from typing import Any

SKIPPED = ("app", "compat", "contrib", "estimator", "flags", "lite", "logging", "raw_ops")


def walk(module: Any, prefix: str = "") -> set[str]:
    found = set()
    for name in dir(module):
        if name.startswith("_") or prefix + name in SKIPPED:
            continue
        found.add(prefix + name)
        value = getattr(module, name, None)
        if isinstance(value, types.ModuleType) and prefix.count(".") < 2:
            found |= walk(value, f"{prefix}{name}.")
    return found


def main() -> None:
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow as tf

    if len(sys.argv) == 1:
        print("\n".join(walk(tf)))
        return
    old = set(subprocess.check_output([sys.argv[1], __file__], text=True).split())
    added = (walk(tf.compat.v1) & walk(tf)) - old
    tops = sorted(name for name in added if name.rpartition(".")[0] not in added)
    target = Path(__file__).parents[1] / "tpu_compat" / "tf1" / "dialect" / "added_after_tf1.txt"
    target.write_text("\n".join(["# Written by scripts/list_added_names.py.", *tops, ""]))


if __name__ == "__main__":
    main()
