"""Times the train.py that `tpu-compat port` writes, in a process that has none of tpu_compat."""

from __future__ import annotations

import contextlib
import importlib
import sys
import tempfile
import time
from unittest import mock

import tensorflow as tf


def train(folder: str, steps: int) -> dict[str, float]:
    """The steady rate is that of `steps` more steps, with the loop's own checkpoints left out."""
    sys.path.insert(0, folder)
    began = time.perf_counter()
    script = importlib.import_module("train")
    strategy = tf.distribute.get_strategy()
    trainer = script.Trainer(script.build_model())
    words = ["train.py", f"--model_dir={tempfile.mkdtemp()}", "--mode=train", "--max_steps=1"]
    with contextlib.redirect_stdout(sys.stderr), mock.patch.object(sys, "argv", words):
        with mock.patch.multiple(
            script, Trainer=lambda model: trainer, build_model=lambda **_: None
        ):
            script.main()
    first_step = time.perf_counter() - began
    take_steps = script.training_loop(strategy, trainer)
    batches = iter(strategy.experimental_distribute_dataset(script.inputs.train_input()))
    take_steps(batches, tf.constant(1))
    began, taken = time.perf_counter(), 0
    while taken < steps:
        count = min(100, steps - taken)
        taken += int(take_steps(batches, tf.constant(count))[0])
    return {"first_step": first_step, "train": taken / (time.perf_counter() - began)}
