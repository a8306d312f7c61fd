"""Times the two backends, through the public API and with default settings."""

from __future__ import annotations

import glob
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import tpu_compat

tpu_compat.install()

import data  # noqa: E402
import tensorflow.compat.v1 as tf  # noqa: E402
import tf1_models  # noqa: E402


class Contestant:
    def __init__(self, workload: str, backend: str, plain: bool = False) -> None:
        """`plain`: an Estimator, whose batches have no fixed size, in place of a TPUEstimator."""
        self._workload, self._backend, self._plain = workload, backend, plain
        self._rows, self._size = data.table(workload), data.BATCH_SIZES[workload]

    def train(self, steps: int) -> dict[str, float]:
        """From nothing. Both backends write the loss at step 1 and every 100 steps, with the time."""
        self._estimator = self._new_estimator()
        began = time.time()
        self._estimator.train(self._batches, steps=steps)
        seconds = time.time() - began
        tf.summary.FileWriterCache.clear()
        [path] = glob.glob(f"{self._estimator.model_dir}/events.*")
        events = tf.train.summary_iterator(path)
        marks = [
            (e.step, e.wall_time) for e in events if any(v.tag == "loss" for v in e.summary.value)
        ]
        found = {"first_step": marks[0][1] - began, "train_call": seconds}
        if marks[1:]:
            found["train"] = (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])
        return found

    def evaluate(self, steps: int) -> float:
        """Batches a second, from the time that `steps` more of them take."""
        self._estimator.evaluate(self._batches, steps=1)
        few, more = (
            _timed(lambda n=n: self._estimator.evaluate(self._batches, steps=n))
            for n in (1, 1 + steps)
        )
        return steps / (more - few)

    def predict(self, steps: int) -> float:
        batches = self._estimator.predict(self._batches, yield_single_examples=False)
        next(batches)
        return steps / _timed(lambda: list(itertools.islice(batches, steps)))

    def predict_one(self, calls: int) -> float:
        """Calls a second, each on a new example. The first two, which load the model, are left out."""

        def call(row: int) -> None:
            example = self._rows[0][row : row + 1]
            [_] = self._estimator.predict(
                lambda params: tf.data.Dataset.from_tensor_slices(example).batch(1)
            )

        times = [_timed(lambda row=row: call(row)) for row in range(2 + calls)]
        return 1 / statistics.median(times[2:])

    def write_port(self, folder: str) -> None:
        task = tpu_compat.Task.from_model_fn(
            tf1_models.model_fn,
            self._batches,
            batch_size=self._size,
            params={"workload": self._workload},
        )
        result = tpu_compat.port(task, folder, steps=2)
        if not result.ok:
            raise RuntimeError(result.verdict())

    def _batches(self, params: dict[str, Any]) -> Any:
        if self._plain:
            return tf.data.Dataset.from_tensor_slices(self._rows).repeat().batch(self._size)
        return data.batches(self._rows, params["batch_size"])

    def _new_estimator(self) -> Any:
        common: dict[str, Any] = dict(
            model_dir=tempfile.mkdtemp(),
            params={"workload": self._workload},
            backend=self._backend,
            reuse_model=self._backend == "modern",
        )
        if self._plain:
            return tpu_compat.Estimator(tf1_models.plain_model_fn, **common)
        config = tf.estimator.tpu.RunConfig(tpu_config=tf.estimator.tpu.TPUConfig(100))
        sizes = {f"{mode}_batch_size": self._size for mode in ("train", "eval", "predict")}
        return tpu_compat.TPUEstimator(
            tf1_models.model_fn, config=config, use_tpu=False, **sizes, **common
        )


def _timed(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
