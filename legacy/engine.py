"""Serves an estimator's train, evaluate and predict with Google's own methods."""

from __future__ import annotations

from typing import Any

from tpu_compat.errors import UnsupportedError
from tpu_compat.estimator.switch import originals
from tpu_compat.options import Options


class Engine:
    def __init__(self, estimator: Any, options: Options) -> None:
        if options.strategy is not None or options.jit is True:
            raise UnsupportedError(
                "strategy= and jit=True belong to the modern backend. Drop them, or use "
                "backend='modern'."
            )
        if getattr(getattr(estimator, "_ctx", None), "_use_tpu", False):
            raise UnsupportedError("use_tpu=True is not supported yet. Pass use_tpu=False.")
        self._estimator = estimator

    def train(self, input_fn: Any, **arguments: Any) -> None:
        originals["train"](self._estimator, input_fn, **arguments)

    def evaluate(self, input_fn: Any, **arguments: Any) -> Any:
        return originals["evaluate"](self._estimator, input_fn, **arguments)

    def predict(self, input_fn: Any, **arguments: Any) -> Any:
        return originals["predict"](self._estimator, input_fn, **arguments)
