"""tpu_compat.Estimator and TPUEstimator: Google's classes with four more keywords."""

from __future__ import annotations

from typing import Any

from tpu_compat import internals
from tpu_compat.options import Options
from tpu_compat.tf1.install import ensure_installed

ensure_installed()


def _remember(estimator: Any, options: Options) -> None:
    from tpu_compat import devices

    estimator._tpu_compat_options = options
    if (replicas := options.resolved().replicas or 1) > 1:
        devices.reserve(replicas)


class Estimator(internals.estimator.Estimator):  # type: ignore[name-defined]
    """tf.estimator.Estimator, on either backend.

    Args:
      backend: "legacy" or "modern". Default: the flag, then $TPU_COMPAT_BACKEND, then "modern".
      replicas: the number of local devices that stand in for TPU cores.
      strategy: a tf.distribute strategy of your own, for the modern backend.
      jit: what modern compiles with XLA: the whole step (True), nothing (False), or by default
        ("auto") what gains by it.
    """

    def __init__(
        self,
        *args: Any,
        backend: str | None = None,
        replicas: int | None = None,
        strategy: Any = None,
        jit: bool | str | None = None,
        **kwargs: Any,
    ) -> None:
        _remember(self, Options(backend, replicas, strategy, jit))
        super().__init__(*args, **kwargs)


class TPUEstimator(internals.tpu_estimator.TPUEstimator):  # type: ignore[name-defined]
    """tf.estimator.tpu.TPUEstimator, on either backend. The keywords are those of Estimator."""

    def __init__(
        self,
        *args: Any,
        backend: str | None = None,
        replicas: int | None = None,
        strategy: Any = None,
        jit: bool | str | None = None,
        **kwargs: Any,
    ) -> None:
        _remember(self, Options(backend, replicas, strategy, jit))
        super().__init__(*args, **kwargs)
