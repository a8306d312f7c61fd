"""What parity builds into a model_fn's graph: keyed draws, and taps on hidden gradients.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from tpu_compat.graph import walk
from tpu_compat.parity.draws.sites import Sites
from tpu_compat.parity.reference.inner_gradients import InnerGradients
from tpu_compat.types import EstimatorSpec

_RESULTS = ("loss", "train_op", "predictions", "eval_metric_ops", "eval_metrics")


class ModelTaps:
    """Of one graph."""

    def __init__(self, mode: str, gradients: bool = True) -> None:
        self.draws, self.gradients = Sites(), InnerGradients()
        self._taps_gradients = gradients and mode == "train"

    def call(
        self, model_fn: Callable[..., EstimatorSpec], *args: Any, **kwargs: Any
    ) -> EstimatorSpec:
        if self.draws.is_building:  # a model_fn that calls another
            return model_fn(*args, **kwargs)
        tapping = self.gradients.building() if self._taps_gradients else contextlib.nullcontext()
        with self.draws.building(), tapping:
            spec = model_fn(*args, **kwargs)
        results = walk.elements([getattr(spec, name, None) for name in _RESULTS])
        self.draws.adopt(walk.ancestors(results))
        return spec
