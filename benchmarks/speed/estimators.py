"""Times a TPUEstimator: on either backend, or on real TF 1.15 and Python 3.7."""

from __future__ import annotations

import itertools
import shutil
import sys
import tempfile
from types import SimpleNamespace
from typing import Any
from unittest import mock

if sys.version_info >= (3, 8):  # noqa: UP036
    import tpu_compat

    tpu_compat.install()

import data
import tensorflow.compat.v1 as tf
import tf1_models
import turns

OPTIONS: dict[str, dict[str, Any]] = {
    "legacy": {"backend": "legacy"},
    "modern": {"backend": "modern"},
    "jit=False": {"backend": "modern", "jit": False},
}


class _Timing(tf.train.SessionRunHook):
    def __init__(self, stopwatch: turns.Stopwatch) -> None:
        self._stopwatch, self._steps = stopwatch, itertools.count(1)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._stopwatch.is_done_at(next(self._steps)):
            run_context.request_stop()


class Contestant:
    def __init__(self, model: SimpleNamespace, name: str) -> None:
        self._model, self._name, self._folder = model, name, tempfile.mkdtemp()
        self._rows = data.table(model)

    def train(self) -> dict[str, float]:
        """From nothing. A hook would have modern take single steps, so its calls are watched."""
        estimator, steps = self._estimator(), 2**40
        if self._name in ("tf1", "legacy"):
            stopwatch = turns.Stopwatch()
            estimator.train(self._batches, [_Timing(stopwatch)], steps)
            return stopwatch.figures()
        from tpu_compat import modern

        advance = modern.GraphRun.advance
        stopwatch = turns.Stopwatch(modern.loop.PLAIN_STEPS * (self._name == "modern"))

        def watched(run: modern.GraphRun, call: modern.LoopCall) -> None:
            advance(run, call)
            call.stop_requested |= stopwatch.is_done_at(call.first_step + call.steps)

        with mock.patch.object(modern.GraphRun, "advance", watched):
            estimator.train(self._batches, steps=steps)
        return stopwatch.figures()

    def predict(self) -> float:
        """Batches a second."""
        stopwatch = turns.Stopwatch()
        batches = self._estimator().predict(self._batches, yield_single_examples=False)
        for count, _ in enumerate(batches, 1):
            if stopwatch.is_done_at(count):
                break
        return stopwatch.figures()["rate"]

    def write_port(self, folder: str, target: str) -> None:
        task = tpu_compat.Task.from_model_fn(
            tf1_models.model_fn,
            self._batches,
            batch_size=self._model.batch,
            params={"model": self._model},
        )
        result = tpu_compat.port(task, folder, steps=2, target=target)
        if not result.ok:
            shutil.rmtree(folder)
            raise RuntimeError(result.verdict())

    def _batches(self, params: dict[str, Any]) -> Any:
        return data.batches(self._rows, params["batch_size"])

    def _estimator(self) -> Any:
        config = tf.estimator.tpu.RunConfig(tpu_config=tf.estimator.tpu.TPUConfig(100))
        return (tf.estimator.tpu if self._name == "tf1" else tpu_compat).TPUEstimator(
            tf1_models.model_fn,
            self._folder,
            config,
            {"model": self._model},
            use_tpu=False,
            train_batch_size=self._model.batch,
            predict_batch_size=self._model.batch,
            **OPTIONS.get(self._name, {}),
        )
