"""Times the train.py that `tpu-compat port` writes, in a process that has none of tpu_compat."""

from __future__ import annotations

import contextlib
import importlib
import sys
import tempfile
from typing import Any
from unittest import mock

import turns


class _Enough(Exception):
    pass


def train(folder: str, *words: str) -> dict[str, float]:
    sys.path.insert(0, folder)
    script = importlib.import_module("train")
    report, stopwatch = script.loop.Run.report, turns.Stopwatch()

    def watched(run: Any, *arguments: object) -> None:
        report(run, *arguments)
        if stopwatch.is_done_at(run.step):
            raise _Enough

    with (
        mock.patch.object(sys, "argv", ["train.py", f"--model_dir={tempfile.mkdtemp()}", *words]),
        mock.patch.object(script.loop.Run, "report", watched),
        contextlib.suppress(_Enough),
    ):
        script.main()
    return stopwatch.figures()
