"""Run the probes of tests/sweep on TF 1.15.5, and store what they saw.

Usage, from the repository's root: PYTHONPATH=.:tests .venv-tf1/bin/python scripts/record_behaviour.py

Words after it choose the probes whose names hold one; the others keep their record. Runs on Python 3.7.
"""

from __future__ import annotations

import json
import sys

import sweep
import tensorflow as tf


def main(words: list[str]) -> None:
    if tf.__version__ != "1.15.5":
        sys.exit(f"This is TensorFlow {tf.__version__}. Run the script with .venv-tf1/bin/python.")
    tf.logging.set_verbosity(tf.logging.ERROR)
    earlier = sweep.recorded() if words else {}
    lines = []
    for name, probe in sweep.probes().items():
        seen = earlier.get(name)
        if seen is None or any(word in name for word in words):
            seen = probe()
            if "fails" in seen:
                print(f"{name}: {seen['fails']}")
                seen = {"fails": True}
        lines.append(json.dumps([name, seen], separators=(",", ":")))
    sweep.RECORDED.write_text("\n".join([*lines, ""]))
    print(f"{len(lines)} probes")


if __name__ == "__main__":
    main(sys.argv[1:])
