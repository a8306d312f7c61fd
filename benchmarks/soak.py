"""Kills a trainer again and again, then makes many calls in one process. Exits 1 on any loss or leak.

Usage: python benchmarks/soak.py [--kills 200] [--calls 200] [--seed 0]
"""

from __future__ import annotations

import argparse
import collections
import gc
import logging
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import tpu_compat

tpu_compat.install()
import tensorflow.compat.v1 as tf  # noqa: E402

Estimator = tpu_compat.Estimator  # loaded once, and not by each trainer

ROWS = np.random.RandomState(0).randn(64, 100).astype(np.float32)
KEPT = 3
EXPECTED = re.compile(
    r"checkpoint|graph\.pbtxt|events\.out\..*|model\.ckpt-\d+\.(index|meta|data-[\d-]+of-\d+)"
)
_MOST_GROWTH_MIB = 40


def model_fn(features: Any, mode: str) -> Any:
    """The batch follows from the global step, since a resumed run reads its input from the start."""
    step = tf.train.get_global_step()
    batch = features * tf.gather(ROWS, (tf.range(8, dtype=tf.int64) + 8 * step) % len(ROWS))
    hidden = tf.layers.dense(batch, 1000, tf.tanh)
    loss = tf.reduce_mean(tf.square(tf.layers.dense(hidden, 100) - tf.sin(batch)))
    update = tf.train.AdamOptimizer(1e-4).minimize(loss, step)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)


def input_fn() -> Any:
    return tf.data.Dataset.from_tensors(1.0).repeat().prefetch(tf.data.AUTOTUNE)


def estimator(folder: Path, every: int, **options: Any) -> Any:
    config = tf.estimator.RunConfig(
        str(folder), 1, save_checkpoints_steps=every, keep_checkpoint_max=KEPT
    )
    return Estimator(model_fn, config=config, backend="modern", **options)


class Telling(tf.train.CheckpointSaverListener):
    """Tells the killer of each save that has ended."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def after_save(self, session: object, step: int) -> None:
        self._pipe.send(step)


def train(folder: Path, every: int, max_steps: int | None, pipe: Connection) -> None:
    estimator(folder, every, jit=False).train(
        input_fn, max_steps=max_steps, saving_listeners=[Telling(pipe)]
    )


def start(folder: Path, every: int, max_steps: int | None = None) -> tuple[Any, Connection]:
    """This process has run no TensorFlow operation yet, so a fork is a fresh trainer."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    trainer = context.Process(target=train, args=(folder, every, max_steps, theirs))
    trainer.start()
    theirs.close()
    return trainer, ours


def last_told(pipe: Connection, known: int) -> int:
    try:
        while True:
            known = max(known, pipe.recv())
    except EOFError:
        return known


def values_in(folder: Path) -> dict[str, np.ndarray]:
    reader = tf.train.load_checkpoint(str(folder))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def kill_repeatedly(scratch: Path, kills: int, seed: int) -> list[str]:
    rng, folder, problems = random.Random(seed), scratch / "killed", []
    seen: collections.Counter[str] = collections.Counter()
    saved = -1
    for index in range(kills):
        trainer, pipe = start(folder, every=3)
        # One kill in five comes during start-up, which is when an earlier save is finished.
        if rng.random() < 0.2:
            time.sleep(rng.uniform(0, 0.8))
        else:
            saved = max(saved, pipe.recv(), pipe.recv())  # the second comes after real steps
            time.sleep(rng.uniform(0, 0.2))
        number = rng.choice([signal.SIGKILL, signal.SIGTERM])
        os.kill(trainer.pid, number)
        saved = last_told(pipe, saved)
        trainer.join()
        seen[number.name] += 1
        seen["in a save"] += any(folder.glob("*.saving"))
        if trainer.exitcode not in (-number, 128 + number):
            problems.append(f"kill {index}: the trainer ended with status {trainer.exitcode}")
        if saved >= 0 and (found := values_in(folder)["global_step"]) < saved:
            problems.append(f"kill {index}: step {saved} was saved, and {found} is there")
    last = saved + 10
    for each, every in ((folder, 3), (scratch / "calm", last)):
        trainer, pipe = start(each, every, last)
        last_told(pipe, 0)
        trainer.join()
    killed, calm = values_in(folder), values_in(scratch / "calm")
    problems += [f"{name} differs" for name in calm if not np.array_equal(killed[name], calm[name])]
    problems += [f"{name} is left" for name in os.listdir(folder) if not EXPECTED.fullmatch(name)]
    steps = {re.sub(r"\.[^.]*$", "", path.name) for path in folder.glob("model.ckpt-*")}
    if len(steps) != KEPT:
        problems.append(f"there are files of {len(steps)} checkpoints")
    print(f"{kills} kills ({dict(seen)}), {last} steps, {len(calm)} variables compared exactly")
    return problems


def usage() -> tuple[float, int, int]:
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = (len(os.listdir(f"/proc/self/{part}")) for part in ("task", "fd"))
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, next(counts), next(counts)


def call_repeatedly(scratch: Path, calls: int) -> list[str]:
    model, marks = estimator(scratch / "calls", 1000), {}
    for done in range(2, calls + 1, 2):
        model.train(input_fn, steps=5).evaluate(input_fn, steps=2)
        if done % (calls // 5) == 0:
            marks[done] = usage()
            print(
                "after {} calls: {:.0f} MiB, {} threads, {} open files".format(done, *marks[done])
            )
    first, *_, last = marks.values()
    limits = {"memory": _MOST_GROWTH_MIB, "the thread count": 0, "the number of open files": 0}
    return [
        f"{name} grows" for (name, most), a, b in zip(limits.items(), first, last) if b - a > most
    ]


def main() -> int:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--kills", type=int, default=200)
    cli.add_argument("--calls", type=int, default=200, help="a multiple of 10")
    cli.add_argument("--seed", type=int, default=0)
    given = cli.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", UserWarning)
    with tempfile.TemporaryDirectory() as scratch:
        problems = kill_repeatedly(Path(scratch), given.kills, given.seed) if given.kills else []
        problems += call_repeatedly(Path(scratch), given.calls) if given.calls else []
    print("\n".join(problems) or "Nothing was lost, and nothing is left.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
