"""`tpu-compat run`."""

from __future__ import annotations

import argparse
import contextlib
import os

from tpu_compat import log, scripts
from tpu_compat.cli import script
from tpu_compat.keeping import guard


def main(arguments: argparse.Namespace) -> int:
    try:
        # A notebook's `!python train.py` comes here, also under a command that only reads.
        with script.protected() if guard.VARIABLE in os.environ else contextlib.nullcontext():
            script.run(arguments)
    except SystemExit as stop:
        if not stop.code:
            _note_unused_backend(arguments)
        raise
    _note_unused_backend(arguments)
    return 0


def _note_unused_backend(arguments: argparse.Namespace) -> None:
    if arguments.backend == "modern" and not scripts.watch.used_a_backend:
        log.logger.warning(
            "--backend modern had no effect, because the script used no Estimator. To bring a "
            "program with its own Session loop to the modern backend, use Task.from_computation."
        )
