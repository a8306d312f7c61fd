"""`tpu-compat run`."""

from __future__ import annotations

import argparse

from tpu_compat.cli import script


def main(arguments: argparse.Namespace) -> int:
    script.run(arguments)
    return 0
