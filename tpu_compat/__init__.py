"""Run TF1 Estimator projects on current TensorFlow, and prove that the training is unchanged.

Importing this package does not import TensorFlow, and changes nothing in it.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tpu_compat import checkout
from tpu_compat import errors as errors

__version__ = "0.3.0"

_HOMES = {
    "install": "frontend.install",
    "define_flags": "options",
    "Estimator": "frontend.estimators",
    "TPUEstimator": "frontend.estimators",
    "Task": "task.definition",
    "Trainer": "frontend.trainer",
    "TrainRunner": "frontend.train_runner",
    "to_keras": "adapter.convert",
    "load_model": "adapter.convert",
    "load_tf1_weights": "adapter.resuming.loading",
    "resume": "adapter.resuming.loading",
    "save_tf1_weights": "checkpoints.transfer",
    "to_keras_optimizer": "adapter.resuming.optimizer",
    "to_distributed_dataset": "adapter.datasets",
    "to_keras_3_name": "adapter.model",
    "from_keras_3_name": "adapter.model",
    "compare": "parity.api",
    "assert_parity": "parity.api",
    "port": "porting.api",
    "import_port": "porting.importing",
    "CustomLoop": "task.definition",
    "JaxPort": "parity.on_jax.remote",
    "UnsupportedError": "errors",
}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from tpu_compat.adapter.convert import load_model as load_model
    from tpu_compat.adapter.convert import to_keras as to_keras
    from tpu_compat.adapter.datasets import to_distributed_dataset as to_distributed_dataset
    from tpu_compat.adapter.model import from_keras_3_name as from_keras_3_name
    from tpu_compat.adapter.model import to_keras_3_name as to_keras_3_name
    from tpu_compat.adapter.resuming.loading import load_tf1_weights as load_tf1_weights
    from tpu_compat.adapter.resuming.loading import resume as resume
    from tpu_compat.adapter.resuming.optimizer import to_keras_optimizer as to_keras_optimizer
    from tpu_compat.checkpoints.transfer import save_tf1_weights as save_tf1_weights
    from tpu_compat.errors import UnsupportedError as UnsupportedError
    from tpu_compat.frontend.estimators import Estimator as Estimator
    from tpu_compat.frontend.estimators import TPUEstimator as TPUEstimator
    from tpu_compat.frontend.install import install as install
    from tpu_compat.frontend.train_runner import TrainRunner as TrainRunner
    from tpu_compat.frontend.trainer import Trainer as Trainer
    from tpu_compat.options import define_flags as define_flags
    from tpu_compat.parity.api import assert_parity as assert_parity
    from tpu_compat.parity.api import compare as compare
    from tpu_compat.parity.on_jax.remote import JaxPort as JaxPort
    from tpu_compat.porting.api import port as port
    from tpu_compat.porting.importing import import_port as import_port
    from tpu_compat.task.definition import CustomLoop as CustomLoop
    from tpu_compat.task.definition import Task as Task
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tpu_compat' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tpu_compat.{_HOMES[name]}"), name)


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%load_ext tpu_compat`."""
    from tpu_compat.frontend import in_ipython

    in_ipython.load(shell)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


checkout.serve_backends()
