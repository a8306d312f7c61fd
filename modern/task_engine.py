"""train, evaluate and predict for a native Task. Estimator is never imported."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import scopes
from tpu_compat.modern import services, strategies
from tpu_compat.modern.controller import Pace, closing, drive
from tpu_compat.modern.predicting import Predictor
from tpu_compat.modern.task_run import TaskRun
from tpu_compat.modern.training import Schedule, training_services


def train(run: TaskRun, schedule: Schedule) -> None:
    all_services = training_services(run, schedule)
    with closing(all_services):
        drive(run, all_services, schedule.pace)


def evaluate(run: TaskRun, steps: int | None, folder: str) -> dict[str, Any]:
    with closing(stop := [services.StopAfterCount(steps)]):
        drive(run, stop, Pace())
    assert run.metrics is not None
    found = run.metrics.results()
    events = services.Events(os.fspath(folder))
    events.scalars(run.global_step(), **{k: float(v) for k, v in found.items() if np.ndim(v) == 0})
    events.writer.flush()
    return {**found, "global_step": np.int64(run.global_step())}


def predict(run: TaskRun) -> Iterator[Any]:
    """Yield the predictions of one batch after another."""

    def predict_batch(batch: Any) -> Any:
        found = run.loop.on_replicas(run.predict_step, batch)
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *found)

    with scopes.eager(), scopes.tf2_behavior():
        alone = strategies.is_one_cpu(run.strategy)
        batches = iter(
            run.dataset if alone else run.strategy.experimental_distribute_dataset(run.dataset)
        )
    predictor = Predictor(predict_batch, batches.element_spec, run.strategy, run.jit)
    for found in predictor.over(batches):
        yield tf.nest.map_structure(lambda value: value.numpy(), found)
