"""install(): the one entry point that changes the process."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from tpu_compat import options
from tpu_compat.errors import InstallError

APIS = ("auto", "tf1", "tf2")
_installed = False


def install(backend: str | None = None, api: str = "auto") -> None:
    """Put tf.estimator, tf.contrib and TF1 names back in this process.

    Args:
      backend: "legacy" or "modern", for estimators that do not name one themselves.
      api: what plain `import tensorflow` means in your project: "tf1", "tf2", or "auto" to decide
        for each module from its source.

    Raises:
      InstallError: if tf.keras is already bound to Keras 3.
    """
    options.check_backend(backend)
    if api not in APIS:
        raise ValueError(f"api must be 'auto', 'tf1' or 'tf2', got {api!r}.")
    ensure_installed()
    from tpu_compat.tf1 import dialects

    if backend is not None:
        options.process_defaults["backend"] = backend
    caller = sys._getframe(1).f_globals
    dialects.adopt(caller, api)
    dialects.choose_execution_mode(caller, owns_process=False)


def ensure_installed() -> None:
    """Make tf.estimator and tf.contrib importable, and leave every module's dialect alone."""
    global _installed
    if _installed:
        return
    _bind_tf_keras()
    from tpu_compat.tf1 import importer, patches

    importer.register()
    patches.apply()
    _installed = True


def _bind_tf_keras() -> None:
    """Make tf.keras mean tf-keras: tf.layers, slim and Estimator do not work on Keras 3."""
    tf = sys.modules.get("tensorflow")
    if tf is not None and _bound_to_keras_3(tf):
        raise InstallError(
            "tpu_compat.install() came too late: tf.keras is already Keras 3, on which TF1 layers "
            "and Estimator do not work. Call install() before the first use of tf.keras, set "
            "TF_USE_LEGACY_KERAS=1, or start the script with `tpu-compat run`."
        )
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    if tf is None:
        importlib.import_module("tensorflow")
        return
    # `import tensorflow.keras` is served from a search path that was set for Keras 3.
    keras_api = os.path.join(importlib.import_module("tf_keras").__path__[0], "api")
    for module, version in ((tf, "_v2"), (tf.compat.v2, "_v2"), (tf.compat.v1, "_v1")):
        module.__path__.insert(0, os.path.join(keras_api, version))


def _bound_to_keras_3(tf: Any) -> bool:
    for module in (tf, tf.compat.v1, tf.compat.v2):
        state = vars(vars(module)["keras"])
        if state.get("_tfll_keras_version") == "keras_3" or "_tf_keras" in state.get(
            "__file__", ""
        ):
            return True
    return vars(vars(tf.compat.v1)["layers"]).get("_tfll_keras_version") == "keras_3"
