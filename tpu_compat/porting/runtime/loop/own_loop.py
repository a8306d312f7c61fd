"""The command line, the devices and the checkpoints of a port whose train.py has its own loop."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat.porting.runtime.loop.checkpoints import local_files
from tpu_compat.porting.runtime.loop.devices import connect
from tpu_compat.types import Nest, Strategy


def strategy_for(replicas: int, tpu: str | None = None) -> Strategy:
    """So many replicas, on a TPU's first cores or else on the CPU."""
    if tpu is None:
        return connect(None, replicas)
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu)
    tf.config.experimental_connect_to_cluster(resolver)
    topology = tf.tpu.experimental.initialize_tpu_system(resolver)
    cores = tf.tpu.experimental.DeviceAssignment.build(topology, num_replicas=replicas)
    return tf.distribute.TPUStrategy(resolver, cores)


def run_plan(
    plan: Callable[[Any], Iterator[Nest]],
    make_trainer: Callable[..., Any],
    has_end: bool = True,
    has_tpu: bool = False,
) -> None:
    """Parse the flags, and follow the plan from the newest checkpoint in --model_dir, if it has one."""
    parser = argparse.ArgumentParser(description=plan.__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model_dir", required=True, help="for all output")
    add("--max_steps", type=int, required=not has_end, help="stop after so many runs that train")
    add("--from_scratch", action="store_true", help="skip the ported checkpoint")
    if has_tpu:
        add("--tpu", nargs="?", const="local", help="a TPU's name, address, or 'local'")
    flags = vars(parser.parse_args())
    folder, most = flags.pop("model_dir"), flags.pop("max_steps")
    trainer = make_trainer(**flags)
    manager = tf.train.CheckpointManager(trainer.checkpoint(), folder, 5)
    options, done = local_files(tf.train.CheckpointOptions, folder), 0
    if manager.latest_checkpoint:
        manager.checkpoint.read(manager.latest_checkpoint, options).expect_partial()
        done = int(manager.latest_checkpoint.rpartition("-")[2])
        print(f"Starting the plan from {manager.latest_checkpoint}")

    def save(step: int) -> None:
        if not all(np.isfinite(each.numpy()).all() for each in trainer.model.trainable_weights):
            sys.exit(f"A weight is not finite at step {step}, and so is not saved.")
        manager.save(step, options=options)

    step, saved_at = done, time.monotonic()
    with contextlib.suppress(tf.errors.OutOfRangeError):  # the input has ended
        for step, results in enumerate(itertools.islice(plan(trainer), most), done + 1):
            if step % 100 == 1:
                print(f"step {step}" if results is None else f"step {step}: {results}")
            if time.monotonic() > saved_at + 600:
                save(step)
                saved_at = time.monotonic()
    save(step)
    trainer.model.save_weights(os.path.join(folder, "final.weights.h5"))
    print(f"Saved step {step} in {folder}")
