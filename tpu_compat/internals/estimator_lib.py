"""The modules of Google's Estimator, imported on first use. Modern must not import this file.

The wheel is pinned at its last release, so its private names need no accessors.
"""

from __future__ import annotations

import importlib
from typing import Any

_MODULES = {
    "estimator": "estimator",
    "exporter": "exporter",
    "feeding_functions": "inputs.queues.feeding_functions",
    "model_fn": "model_fn",
    "run_config": "run_config",
    "tpu_config": "tpu.tpu_config",
    "tpu_context": "tpu.tpu_context",
    "tpu_estimator": "tpu.tpu_estimator",
    "training": "training",
    "util": "util",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    path = f"tensorflow_estimator.python.estimator.{_MODULES[name]}"
    module = globals()[name] = importlib.import_module(path)
    return module
