"""Times hand-written ports under Keras 3's fit."""

from __future__ import annotations

import time
from typing import Any

import data
import keras
import keras_models


def fit(workload: str, steps: int, steps_per_execution: int, jit_compile: bool) -> dict[str, float]:
    marks = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: marks.append(time.perf_counter())
    )
    began = time.perf_counter()
    model, optimizer, loss, batches = _parts(workload)
    model.compile(optimizer, loss, steps_per_execution=steps_per_execution, jit_compile=jit_compile)
    calls = max(1, steps // steps_per_execution)
    model.fit(
        batches, steps_per_epoch=(1 + calls) * steps_per_execution, callbacks=[clock], verbose=0
    )
    return {
        "first_step": marks[0] - began,
        "train": calls * steps_per_execution / (marks[-1] - marks[0]),
    }


def _parts(workload: str) -> tuple[Any, ...]:
    rows = data.table(workload)
    return *keras_models.build(workload, rows[0]), data.batches(rows, data.BATCH_SIZES[workload])
