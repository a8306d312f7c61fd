"""Time of `tpu-compat check` on one folder of 100 files and of 1,000, with TensorFlow loaded: medians of nine.

Usage: python benchmarks/check_scaling.py
"""

from __future__ import annotations

import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path

from tpu_compat.cli.main import main


def seconds(count: int) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        for index in range(count):
            text = f"import tensorflow as tf\nimport m{index // 2}\nx = tf.nn.relu({index})\n"
            Path(folder, f"m{index}.py").write_text(text)
        began = time.process_time()
        main(["check", folder])
        return time.process_time() - began


if __name__ == "__main__":
    seconds(10)
    # One sample of so short a time can be off by half.
    pairs = [(seconds(100), seconds(1000)) for _ in range(9)]
    small, large = map(statistics.median, zip(*pairs))
    print(
        f"100 files: {small:.2f} s; 1,000 files: {large:.2f} s; {large / small:.1f} times as long"
    )
