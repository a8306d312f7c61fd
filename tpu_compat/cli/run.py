"""`tpu-compat run`."""

from __future__ import annotations

import argparse

from tpu_compat import log, scripts
from tpu_compat.cli import script


def main(arguments: argparse.Namespace) -> int:
    try:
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
