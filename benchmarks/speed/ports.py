"""Times the hand-written ports: Keras 3's fit, and a plain tape loop."""

from __future__ import annotations

import itertools
import time
from typing import Any

import data
import keras
import keras_models
import tensorflow as tf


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


def tape_loop(workload: str, steps: int) -> dict[str, float]:
    began = time.perf_counter()
    model, optimizer, loss, batches = _parts(workload)
    optimizer.build(model.trainable_weights)

    @tf.function
    def step(features: Any, labels: Any) -> None:
        with tf.GradientTape() as tape:
            value = loss(labels, model(features, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)

    iterator = iter(batches)
    step(*next(iterator))
    first = time.perf_counter()
    for batch in itertools.islice(iterator, steps):
        step(*batch)
    return {"first_step": first - began, "train": steps / (time.perf_counter() - first)}


def bert_floor(steps: int) -> float:
    """Steps a second, if BERT's step were nothing but its matrix products, forward and backward."""
    batch, (length, width, heads) = (
        data.BATCH_SIZES["bert"],
        (data.BERT[k] for k in ("length", "width", "heads")),
    )
    tokens, depth = batch * length, width // heads
    layer = [((tokens, width), (width, width))] * 4
    layer += [((tokens, width), (width, 4 * width)), ((tokens, 4 * width), (4 * width, width))]
    layer += [((batch, heads, length, depth), (batch, heads, depth, length))]
    layer += [((batch, heads, length, length), (batch, heads, length, depth))]
    pairs = [[tf.random.normal(shape) for shape in pair] for pair in layer * data.BERT["layers"]]

    def products(pairs: Any) -> Any:
        results = [(a, b, a @ b) for a, b in pairs]
        return [(tf.matmul(c, b, transpose_b=True), tf.matmul(a, c, True)) for a, b, c in results]

    def rate(function: Any) -> float:
        function(pairs)
        began = time.perf_counter()
        for _ in range(steps):
            function(pairs)
        return steps / (time.perf_counter() - began)

    return max(rate(tf.function(products, jit_compile=jit)) for jit in (False, True))


def _parts(workload: str) -> tuple[Any, ...]:
    rows = data.table(workload)
    return *keras_models.build(workload, rows[0]), data.batches(rows, data.BATCH_SIZES[workload])
