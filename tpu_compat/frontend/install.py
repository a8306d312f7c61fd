"""install(), which makes the lasting changes to the process.

Whatever needs Estimator, such as tpu_compat.Estimator itself, makes them by ensure_installed().
"""

from __future__ import annotations

import importlib
import os
import sys

from tpu_compat import internals, options, patching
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
    from tpu_compat.tf1.dialect import import_hook

    if backend is not None:
        options.process_defaults["backend"] = backend
    caller = sys._getframe(1).f_globals
    import_hook.adopt(caller, api)
    import_hook.choose_execution_mode(caller, owns_process=False)


def ensure_installed() -> None:
    """Make tf.estimator and tf.contrib importable, and leave every module's dialect alone."""
    global _installed
    if _installed:
        return
    _bind_tf_keras()
    from tpu_compat.capture.as_tf1 import (
        branch_summaries,
        op_seeds,
        reference_updates,
        session_graphs,
        variable_kinds,
    )
    from tpu_compat.graph import grappler, pipelines
    from tpu_compat.legacy.stand_in import routing
    from tpu_compat.tf1 import patches
    from tpu_compat.tf1.names import importer
    from tpu_compat.tf1.wheel import loader

    importer.register(on_estimator_loaded=_attach_backends)
    loader.register()
    patches.apply()
    routing.attach()
    grappler.attach()
    pipelines.attach()
    variable_kinds.attach()
    session_graphs.attach()
    branch_summaries.attach()
    op_seeds.attach()
    reference_updates.attach()
    _installed = True


def _attach_backends() -> None:
    from tpu_compat.frontend import dispatch, pandas_inputs

    dispatch.attach()
    pandas_inputs.attach()


def _bind_tf_keras() -> None:
    """Make tf.keras mean tf-keras: tf.layers, slim and Estimator do not work on Keras 3."""
    tf = sys.modules.get("tensorflow")
    if tf is not None and internals.exports.is_bound_to_keras_3():
        raise InstallError(
            "tpu_compat.install() came too late: tf.keras is already Keras 3, on which TF1 layers "
            "and Estimator do not work. Call install() before the first use of tf.keras, set "
            "TF_USE_LEGACY_KERAS=1, or start the script with `tpu-compat run`."
        )
    patching.permanent_item(os.environ, "TF_USE_LEGACY_KERAS", "1")
    if tf is None:
        importlib.import_module("tensorflow")
    else:
        internals.exports.search_tf_keras_first()
