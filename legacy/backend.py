"""Serves an estimator's train, evaluate and predict with Google's own methods."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tpu_compat import log, patching
from tpu_compat.capture import tpu_system
from tpu_compat.capture.tpu_use import uses_tpu
from tpu_compat.checkpoints import state
from tpu_compat.errors import UnsupportedError
from tpu_compat.internals import estimator_lib
from tpu_compat.legacy.stand_in import cores, replication
from tpu_compat.options import Options
from tpu_compat.types import Estimator, InputFn, Nest


class GoogleMethods(NamedTuple):
    """Estimator's methods, as they were before the choice of backend took their place."""

    train: Callable[..., Estimator]
    evaluate: Callable[..., dict[str, Nest]]
    predict: Callable[..., Generator[Nest, None, None]]


class LegacyBackend:
    """One call of an estimator: Google's own method, on the stand-in if it asks for a TPU."""

    def __init__(self, estimator: Estimator, options: Options, google: GoogleMethods) -> None:
        refuse_modern_options(options)
        if not uses_tpu(estimator):
            tpu_system.warn_if_replicas_unused(options)
        elif not options.replicas:
            raise UnsupportedError(
                "The legacy backend cannot use a real TPU: TensorFlow 2.16 removed what Estimator "
                "needs for that. Use the modern backend, or --replicas N for the CPU stand-in."
            )
        self._estimator = estimator
        self._replicas = options.replicas
        self._reuse_model = options.reuse_model
        self._google = google

    def train(self, input_fn: InputFn, **arguments: Any) -> None:
        # Estimator takes a checkpoint that it cannot read for step 0, or retries it without end.
        state.global_step(state.latest(self._estimator.model_dir))
        log.once(f"training on {self._describe()}")
        with self._devices():
            self._google.train(self._estimator, input_fn, **arguments)

    def evaluate(self, input_fn: InputFn, **arguments: Any) -> dict[str, Nest]:
        with self._devices():
            return self._google.evaluate(self._estimator, input_fn, **self._located(arguments))

    def predict(self, input_fn: InputFn, **arguments: Any) -> Iterator[Nest]:
        if self._reuse_model:
            log.once("reuse_model has no effect on the legacy backend.", logging.WARNING)
        with contextlib.closing(
            self._google.predict(self._estimator, input_fn, **self._located(arguments))
        ) as predictions:
            with self._devices():  # the graph is built on the way to the first prediction
                first = list(itertools.islice(predictions, 1))
            yield from first
            yield from predictions

    def _describe(self) -> str:
        if uses_tpu(self._estimator):
            return f"{self._replicas} CPU devices, which stand in for TPU cores"
        config = self._estimator.config
        if config.master:
            return f"the devices of {config.master}"
        gpus = tf.config.get_visible_devices("GPU")[: config.session_config.device_count.get("GPU")]
        return f"a Session's {'CPU and GPU' if gpus else 'CPU'} devices"

    def _located(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Estimator takes a `checkpoint` file that it cannot read for none, and uses initial values."""
        given, folder = arguments["checkpoint_path"], self._estimator.model_dir
        found = state.locate(given) if given else state.latest(folder)
        return {**arguments, "checkpoint_path": found}

    @contextlib.contextmanager
    def _devices(self) -> Iterator[None]:
        estimator = self._estimator
        if not uses_tpu(estimator):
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
                    stack.enter_context(patching.scoped(config, name, local))
            tpu_system.describe(estimator, self._replicas)
            stack.enter_context(cores.switched_on(self._replicas))
            check = estimator_lib.tpu_estimator, "_validate_tpu_training_graph"
            stack.enter_context(patching.intercepted(*check, replication.validate_training_graph))
            yield


def refuse_modern_options(options: Options) -> None:
    if options.strategy is not None or options.jit is True:
        raise UnsupportedError(
            "strategy= and jit=True belong to the modern backend. Drop them, or use backend='modern'."
        )
