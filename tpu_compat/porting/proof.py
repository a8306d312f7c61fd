"""Holds a port against its original, and runs it as its owner will."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tpu_compat.options import Options
from tpu_compat.parity import wiring
from tpu_compat.parity.api import comparison_with
from tpu_compat.parity.elsewhere import Elsewhere
from tpu_compat.parity.reference.plan import Plan
from tpu_compat.parity.report import Report
from tpu_compat.porting.reading import Original
from tpu_compat.task.definition import Task

# Runs a script where nothing of TF1's, and nothing of ours, can be imported.
_ALONE = """\
import os, runpy, sys
sys.modules.update(dict.fromkeys(["tpu_compat", "tf_keras", "tensorflow_estimator", "tf_slim"]))
del sys.argv[0]
sys.path += sys.argv.pop(0).split(os.pathsep)
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def compare(
    original: Original, task: Task, steps: int, options: Options, elsewhere: Elsewhere | None
) -> Report:
    source, limits = original.source, (original.max_steps, original.added_steps)
    plan = Plan("train", steps, original.checkpoint, None, *limits, original.hooks, for_port=True)
    comparison = comparison_with(task, options, None, False, True, {})
    with contextlib.closing(comparison):
        if elsewhere:
            with elsewhere.recording(steps=steps, checkpoint=original.checkpoint) as pipe:
                wiring.play(pipe, comparison)
        else:
            wiring.record_on_legacy(source.estimator, source.input_fn, plan, options, comparison)
    report = comparison.report()
    report.checkpoint = original.checkpoint or ""
    return report


def run_alone(folder: Path, last_step: int, evaluates: bool, replicas: int) -> str | None:
    """Have train.py train, evaluate and export in a process of its own. Returns its error."""
    environment = {
        k: v for k, v in os.environ.items() if k not in ("TF_USE_LEGACY_KERAS", "TF_CONFIG")
    }
    environment["KERAS_BACKEND"] = "tensorflow"
    # A port may import the project's own Python for its input. That comes last, to hide nothing.
    start = [
        sys.executable,
        "-B",
        "-c",
        _ALONE,
        os.pathsep.join(sys.path),
        str(folder / "train.py"),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        flags = [f"--model_dir={scratch}", f"--max_steps={last_step}", f"--cpu_replicas={replicas}"]
        done = subprocess.run(
            [*start, *flags, *["--eval_steps=1"] * evaluates],
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
        )
    if not done.returncode:
        return None
    lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
    return next((line.strip() for line in reversed(lines) if "Error" in line), lines[-1])[:300]
