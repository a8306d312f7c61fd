"""Run TF1 Estimator projects on current TensorFlow, and prove that the training is unchanged.

Importing this package patches nothing and does not import TensorFlow.
"""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "install": "tf1.install",
    "define_flags": "options",
    "Estimator": "estimator.front",
    "TPUEstimator": "estimator.front",
    "Task": "task.definition",
    "Trainer": "task.trainer",
    "TrainRunner": "task.train_runner",
    "to_keras": "adapter.convert",
    "load_model": "adapter.convert",
    "load_tf1_weights": "checkpoints.keras_weights",
    "save_tf1_weights": "checkpoints.keras_weights",
    "to_keras_optimizer": "adapter.optimizers",
    "to_distributed_dataset": "adapter.datasets",
    "to_keras_3_name": "adapter.model",
    "from_keras_3_name": "adapter.model",
    "compare": "parity.api",
    "assert_parity": "parity.api",
    "UnsupportedError": "errors",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tpu_compat' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tpu_compat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
