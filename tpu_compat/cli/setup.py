"""`tpu-compat setup`."""

from __future__ import annotations

import argparse

from tpu_compat.errors import SetupError
from tpu_compat.parity import real_tf1


def main(arguments: argparse.Namespace) -> int:
    if not arguments.tf1:
        raise SetupError("Say what to set up: --tf1.")
    was_ready = real_tf1.is_ready()
    if not was_ready:
        real_tf1.make()
    state = "was already set up" if was_ready else "is set up"
    print(f"TensorFlow {real_tf1.VERSION} {state}. `tpu-compat parity --tf1 SCRIPT` uses it.")
    print(real_tf1.how_to_add_packages())
    return 0
