"""Serves an estimator's train, evaluate and predict with Google's own methods."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from tpu_compat import scopes
from tpu_compat.checkpoints import state
from tpu_compat.errors import UnsupportedError
from tpu_compat.estimator import cores
from tpu_compat.estimator.switch import originals
from tpu_compat.legacy import stand_in
from tpu_compat.options import Options


class Engine:
    def __init__(self, estimator: Any, options: Options) -> None:
        refuse_modern_options(options)
        if not cores.uses_tpu(estimator):
            cores.warn_if_replicas_unused(options)
        elif not options.replicas:
            raise UnsupportedError(
                "The legacy backend cannot use a real TPU: TensorFlow 2.16 removed what Estimator "
                "needs for that. Use the modern backend, or --replicas N for the CPU stand-in."
            )
        self._estimator = estimator
        self._replicas = options.replicas

    def train(self, input_fn: Any, **arguments: Any) -> None:
        # Estimator takes a checkpoint that it cannot read for step 0, or retries it without end.
        state.global_step(state.latest(self._estimator.model_dir))
        with self._devices():
            originals["train"](self._estimator, input_fn, **arguments)

    def evaluate(self, input_fn: Any, **arguments: Any) -> Any:
        with self._devices():
            return originals["evaluate"](self._estimator, input_fn, **_located(arguments))

    def predict(self, input_fn: Any, **arguments: Any) -> Iterator[Any]:
        with contextlib.closing(
            originals["predict"](self._estimator, input_fn, **_located(arguments))
        ) as found:
            with self._devices():  # the graph is built on the way to the first prediction
                first = list(itertools.islice(found, 1))
            yield from first
            yield from found

    @contextlib.contextmanager
    def _devices(self) -> Iterator[None]:
        estimator = self._estimator
        if not cores.uses_tpu(estimator):
            yield
            return
        assert self._replicas
        with contextlib.ExitStack() as stack:
            for config in {id(c): c for c in (estimator._config, estimator._ctx._config)}.values():
                for name, local in (
                    ("_master", ""),
                    ("_evaluation_master", ""),
                    ("_cluster", None),
                ):
                    stack.enter_context(scopes.replaced(config, name, local))
            cores.describe(estimator, self._replicas)
            stack.enter_context(stand_in.switched_on(self._replicas))
            yield


def refuse_modern_options(options: Options) -> None:
    if options.strategy is not None or options.jit is True:
        raise UnsupportedError(
            "strategy= and jit=True belong to the modern backend. Drop them, or use backend='modern'."
        )


def _located(arguments: dict[str, Any]) -> dict[str, Any]:
    given = arguments["checkpoint_path"]
    return {**arguments, "checkpoint_path": given and state.locate(given)}
