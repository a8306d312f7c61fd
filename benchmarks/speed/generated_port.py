"""Times the train.py that `tpu-compat port` writes, in a process that has none of tpu_compat."""

from __future__ import annotations

import contextlib
import importlib
import sys
import tempfile
import time

import tensorflow as tf


def train(folder: str, steps: int) -> dict[str, float]:
    """The steady rate is that of `steps` more steps, with the loop's own checkpoints left out."""
    sys.path.insert(0, folder)
    began = time.perf_counter()
    script = importlib.import_module("train")
    strategy = script.connect(None, 1)
    trainer = script.Trainer(script.build_model())
    with contextlib.redirect_stdout(sys.stderr):
        script.train(strategy, trainer, tempfile.mkdtemp(), 1)
    first_step = time.perf_counter() - began
    take_steps = script.training_loop(strategy, trainer)
    batches = iter(strategy.experimental_distribute_dataset(script.inputs.train_input()))
    take_steps(batches, tf.constant(1))
    began, taken = time.perf_counter(), 0
    while taken < steps:
        count = min(script.STEPS_PER_CALL, steps - taken)
        taken += int(take_steps(batches, tf.constant(count))[0])
    return {"first_step": first_step, "train": taken / (time.perf_counter() - began)}
