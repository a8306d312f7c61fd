"""Stand-ins for the private TensorFlow modules that Estimator 2.15 imports and TF has dropped.

Each member either does its work or refuses by name.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import os
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow as tf

from tpu_compat import patching
from tpu_compat.errors import NO_EMBEDDINGS, UnsupportedError
from tpu_compat.types import RunConfig

COORDINATOR = (
    "Estimator's distribute coordinator left TensorFlow with tf.estimator. Drop "
    "experimental_distribute, and run one process for each task of TF_CONFIG on the modern backend."
)
_HEARTBEAT = (
    "TPU worker heartbeats (TF_TPU_GRACEFUL_SHUTDOWN_MODE, TF_TPU_WATCHDOG_TIMEOUT) left "
    "TensorFlow with tf.estimator. Unset the variable."
)
_EMBEDDING_OPTIMIZERS = (
    "Adagrad Adam Ftrl Momentum ProximalAdagrad RMSProp StochasticGradientDescent".split()
)


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(message)

    return refuse


class _NoWorkersToWatch(tf.compat.v1.train.SessionRunHook):
    """An idle hook in place of the one that polled TPU workers: legacy runs on local devices only."""

    def __init__(self, **unused: Any) -> None:
        if os.environ.get("TF_TPU_GRACEFUL_SHUTDOWN_MODE"):
            raise UnsupportedError(_HEARTBEAT)


def _init_run_config(config: RunConfig, tf_config: dict[str, Any]) -> None:
    """Read TF_CONFIG for a RunConfig that names a strategy. The engine acts on the strategy."""
    if config._experimental_distribute:
        raise UnsupportedError(COORDINATOR)
    config._distribute_coordinator_mode = None
    config._init_distributed_setting_from_environment_var(tf_config)


def register() -> None:
    _add(
        "distribute.estimator_training",
        COORDINATOR,
        init_run_config=_init_run_config,
        should_run_distribute_coordinator=lambda config: False,
    )
    _add(
        "tpu.tpu_embedding",
        NO_EMBEDDINGS,
        **{
            f"{name}Parameters": type(
                f"{name}Parameters", (), {"__init__": _refusal(NO_EMBEDDINGS)}
            )
            for name in _EMBEDDING_OPTIMIZERS
        },
    )
    _add("tpu.tpu_embedding_gradient", NO_EMBEDDINGS)
    _add(
        "tpu.session_support",
        _HEARTBEAT,
        ResetComputation=object,
        GracefulShutdownHook=_NoWorkersToWatch,
    )


def _add(path: str, refusal: str, **members: Any) -> None:
    path = f"tensorflow.python.{path}"
    parent, _, name = path.rpartition(".")
    if importlib.machinery.PathFinder.find_spec(path, importlib.import_module(parent).__path__):
        return

    def missing(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _refusal(refusal)

    module = types.ModuleType(path)
    patching.permanent_item(sys.modules, path, module)
    vars(module).update(members, __getattr__=missing)
    patching.permanent(importlib.import_module(parent), name, module)
