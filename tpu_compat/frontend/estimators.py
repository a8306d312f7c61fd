"""tpu_compat.Estimator and TPUEstimator: Google's classes with five more keywords."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING

from tpu_compat.capture.notes import EstimatorNotes
from tpu_compat.frontend.install import ensure_installed
from tpu_compat.internals import estimator_lib
from tpu_compat.options import Options
from tpu_compat.types import Jit, ModelFn, Nest, Params, RunConfig, Strategy, StrPath

if TYPE_CHECKING:  # so that an editor knows the methods that they inherit
    from tensorflow_estimator.python.estimator import estimator
    from tensorflow_estimator.python.estimator.tpu import tpu_estimator
else:
    ensure_installed()
    estimator, tpu_estimator = estimator_lib.estimator, estimator_lib.tpu_estimator

_FIRST_EXPORT_API = tpu_estimator.ExportSavedModelApiVersion.V1


def _remember(owner: estimator.Estimator, options: Options) -> None:
    from tpu_compat import devices  # it imports TensorFlow, which ensure_installed() must do first

    EstimatorNotes.update(owner, options=options)
    if (replicas := options.resolved().replicas or 1) > 1:
        devices.reserve(replicas)


class Estimator(estimator.Estimator):
    """tf.estimator.Estimator, on either backend.

    Args:
      backend: "legacy" or "modern". Default: the flag, then $TPU_COMPAT_BACKEND, then "modern".
      replicas: the number of local devices that stand in for TPU cores.
      strategy: a tf.distribute strategy of your own, for the modern backend.
      jit: what modern compiles with XLA: the whole step (True), nothing (False), or by default
        ("auto") what gains by it.
      reuse_model: on modern, a repeated predict does not call model_fn again while the checkpoint
        and the shape of the input stay. It then misses a changed flag or vocabulary.
    """

    def __init__(
        self,
        model_fn: ModelFn,
        model_dir: StrPath | None = None,
        config: RunConfig | None = None,
        params: Params = None,
        warm_start_from: str | estimator.WarmStartSettings | None = None,
        *,
        backend: str | None = None,
        replicas: int | None = None,
        strategy: Strategy | None = None,
        jit: Jit | None = None,
        reuse_model: bool | None = None,
    ) -> None:
        _remember(self, Options(backend, replicas, strategy, jit, reuse_model))
        super().__init__(model_fn, model_dir, config, params, warm_start_from)


class TPUEstimator(tpu_estimator.TPUEstimator):
    """tf.estimator.tpu.TPUEstimator, on either backend. The keywords are those of Estimator."""

    def __init__(
        self,
        model_fn: ModelFn | None = None,
        model_dir: StrPath | None = None,
        config: RunConfig | None = None,
        params: Params = None,
        use_tpu: bool = True,
        train_batch_size: int | None = None,
        eval_batch_size: int | None = None,
        predict_batch_size: int | None = None,
        batch_axis: Nest = None,
        eval_on_tpu: bool = True,
        export_to_tpu: bool = True,
        export_to_cpu: bool = True,
        warm_start_from: str | estimator.WarmStartSettings | None = None,
        embedding_config_spec: object = None,
        export_saved_model_api_version: enum.Enum | int = _FIRST_EXPORT_API,
        *,
        backend: str | None = None,
        replicas: int | None = None,
        strategy: Strategy | None = None,
        jit: Jit | None = None,
        reuse_model: bool | None = None,
    ) -> None:
        _remember(self, Options(backend, replicas, strategy, jit, reuse_model))
        super().__init__(
            model_fn,
            model_dir,
            config,
            params,
            use_tpu,
            train_batch_size,
            eval_batch_size,
            predict_batch_size,
            batch_axis,
            eval_on_tpu,
            export_to_tpu,
            export_to_cpu,
            warm_start_from,
            embedding_config_spec,
            export_saved_model_api_version,
        )
