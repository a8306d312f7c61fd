"""`tpu-compat setup`."""

from __future__ import annotations

import argparse
from pathlib import Path

from tpu_compat import cache
from tpu_compat.errors import SetupError
from tpu_compat.parity import real_tf1
from tpu_compat.tf1.wheel import fetch


def main(arguments: argparse.Namespace) -> int:
    if arguments.wheel is not None and not arguments.contrib:
        raise SetupError("--wheel goes with --contrib. Add that, or leave --wheel out.")
    if not (arguments.contrib or arguments.tf1):
        raise SetupError("Say what to set up: --contrib, --tf1 or both.")
    if arguments.contrib:
        _contrib(None if arguments.wheel is None else Path(arguments.wheel))
    if arguments.tf1:
        _tf1()
    return 0


def _contrib(wheel: Path | None) -> None:
    was_ready = wheel is None and fetch.is_ready()
    if not was_ready:
        fetch.install(wheel)
    print(f"tf.contrib {_state(was_ready)} in {cache.entry(fetch.ENTRY)}.")


def _tf1() -> None:
    was_ready = real_tf1.is_ready()
    if not was_ready:
        real_tf1.make()
    state = _state(was_ready)
    print(f"TensorFlow {real_tf1.VERSION} {state}. `tpu-compat parity --tf1 SCRIPT` uses it.")
    print(real_tf1.how_to_add_packages())


def _state(was_ready: bool) -> str:
    return "was already set up" if was_ready else "is set up"
