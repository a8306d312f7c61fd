"""Times an Estimator, with default settings: on either backend, or on real TF 1.15 and Python 3.7."""

from __future__ import annotations

import glob
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 8):  # noqa: UP036
    import tpu_compat

    tpu_compat.install()

import data
import tensorflow.compat.v1 as tf
import tf1_models

OPTIONS: dict[str, dict[str, Any]] = {
    "legacy": {"backend": "legacy"},
    "modern": {"backend": "modern"},
    "jit=False": {"backend": "modern", "jit": False},
}


class Contestant:
    def __init__(self, workload: str, name: str) -> None:
        """A "-plain" workload has an Estimator, whose batches have no fixed size, for a TPUEstimator."""
        self._workload, _, self._plain = workload.partition("-")
        self._name, self._folder = name, tempfile.mkdtemp()
        self._rows, self._size = data.table(self._workload), data.BATCH_SIZES[self._workload]
        self._estimator = self._new_estimator()

    def train(self, steps: int) -> dict[str, float]:
        """From nothing. Each writes the loss at step 1 and every 100 steps, with the time."""
        began = time.time()
        self._estimator.train(self._batches, steps=steps)
        tf.summary.FileWriterCache.clear()
        [path] = glob.glob(f"{self._folder}/events.*")
        events = tf.train.summary_iterator(path)
        marks = [
            (e.step, e.wall_time) for e in events if any(v.tag == "loss" for v in e.summary.value)
        ]
        found = {"first_step": marks[0][1] - began}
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

        reusing = self._new_estimator(reuse_model=self._name == "modern")

        def call(row: int) -> None:
            example = self._rows[0][row : row + 1]
            [_] = reusing.predict(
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

    def _new_estimator(self, **more: Any) -> Any:
        home = (tf.estimator, tf.estimator.tpu) if self._name == "tf1" else (tpu_compat,) * 2
        given = dict(model_dir=self._folder, params={"workload": self._workload})
        given.update(OPTIONS.get(self._name, {}), **more)
        if self._plain:
            return home[0].Estimator(tf1_models.plain_model_fn, **given)
        config = tf.estimator.tpu.RunConfig(tpu_config=tf.estimator.tpu.TPUConfig(100))
        given.update({f"{mode}_batch_size": self._size for mode in ("train", "eval", "predict")})
        return home[1].TPUEstimator(tf1_models.model_fn, config=config, use_tpu=False, **given)


def _timed(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
