"""What `port` has done in JAX's process before the comparison: the checkpoint, and the choice of padding."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpu_compat.parity.on_jax import padding, server
from tpu_compat.parity.on_jax.loaded import LoadedPort
from tpu_compat.porting import port_state
from tpu_compat.porting.folders import CHECKPOINT
from tpu_compat.porting.for_jax.target import NONE_PADDED


def main() -> None:
    server.main(_begin)


def _begin(port: LoadedPort, message: Any) -> dict[str, Any]:
    """Gives the TF1 name of each path, and the modes whose lengths vary and cannot be padded."""
    values = {
        name: each for name, each in message["values"].items() if name in port.built.variables
    }
    weights = port.folder / CHECKPOINT / "model.weights.h5"
    weights.parent.mkdir()
    with port.holding(list(port.first)):
        port.load(values)
        port.model.save_weights(weights)
        port.loop.write_ported(port.trainer)
    for read, variables, what in (
        (lambda: port.model.load_weights(weights), port.built.weights, weights.name),
        (lambda: port.loop.read_ported(port.trainer), port.built.variables, "checkpoint"),
    ):
        port.load({name: np.full(each.shape, 77, each.dtype) for name, each in variables.items()})
        read()
        port_state.require_equal(variables, values, what)
    varying = [mode for mode in message["modes"] if padding.has_lengths(port, mode)]
    changes = {mode: padding.what_it_changes(port, mode) for mode in varying}
    port.padded = [mode for mode in varying if not changes[mode]]
    file = port.folder / "train.py"
    listed = ", ".join(f'"{each}"' for each in port.padded)
    file.write_text(file.read_text("utf-8").replace(NONE_PADDED, f"padded=[{listed}]"), "utf-8")
    paths = port_state.tf1_paths(port.built, port.loop.variables_of(port.trainer))
    return {"paths": paths, "unpadded": {mode: why for mode, why in changes.items() if why}}
