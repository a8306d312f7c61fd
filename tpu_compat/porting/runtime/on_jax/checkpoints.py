"""A port's own checkpoints, which are Orbax's."""

from __future__ import annotations

import argparse
import datetime
import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

import keras
import numpy as np
import orbax.checkpoint as ocp
import tensorflow as tf

from tpu_compat.porting.runtime.data import HERE
from tpu_compat.porting.runtime.loop.checkpoints import (
    load_tf1_checkpoint,
    newest_of_tf1,
    step_of_tf1,
    tf1_names,
)
from tpu_compat.porting.runtime.loop.devices import seeds_of

CHECKPOINT_VERSION = 1


def variables_of(trainer: Any) -> dict[str, keras.Variable]:
    """By their paths, such as "model/model/dense/kernel" and "optimizer/3"."""
    found = {f"model/{each.path}": each for each in trainer.model.weights}
    for name, part in vars(trainer).items():
        parts = part.variables if isinstance(part, keras.Optimizer) else part
        listed = enumerate(parts) if isinstance(parts, list) else ()
        found |= {name: part, **{f"{name}/{at}": each for at, each in listed}}
    return {path: each for path, each in found.items() if isinstance(each, keras.Variable)}


def state_of(trainer: Any) -> dict[str, keras.Variable]:
    """Each of them once, and the seeds of the model's random numbers."""
    seeds = {f"seeds/{at}": each for at, each in enumerate(seeds_of(trainer.model))}
    return dict({id(v): (path, v) for path, v in (variables_of(trainer) | seeds).items()}.values())


def to_store(variables: Mapping[str, keras.Variable], **more: Any) -> Any:
    values = {path: np.array(each) for path, each in variables.items() if 0 not in each.shape}
    return ocp.args.PyTreeSave({"format_version": CHECKPOINT_VERSION, "variables": values, **more})


def restore(stored: Any, variables: Mapping[str, keras.Variable], name: object) -> None:
    if stored["format_version"] > CHECKPOINT_VERSION:
        sys.exit(f"{name} was written by a newer port. Use that one, or a new --model_dir.")
    for path, variable in variables.items():
        value = stored["variables"].get(path, variable.value if 0 in variable.shape else None)
        if value is None or value.shape != variable.shape:
            sys.exit(
                f"{name} does not fit the model: it has no {path} of shape {variable.shape}.\n"
                "For a model of other sizes, pass --from_scratch and a new --model_dir."
            )
        variable.assign(value)


def write_ported(trainer: Any) -> None:
    ocp.PyTreeCheckpointer().save(HERE / "checkpoint" / "training", to_store(variables_of(trainer)))


def read_ported(trainer: Any, paths: Collection[str] | None = None) -> str:
    """The original's state, or those of its variables."""
    folder = HERE.resolve() / "checkpoint" / "training"
    chosen = {k: v for k, v in variables_of(trainer).items() if paths is None or k in paths}
    restore(ocp.PyTreeCheckpointer().restore(folder), chosen, folder)
    return str(folder)


class Checkpoints:
    """Those of a model_dir, in its checkpoints/. With several hosts, all must see that folder.

    Attributes:
      progress: which `call` of train was the last, how many `batches` it has used, at which step
        each call `began`, and the `seed` of the run's shuffles.
    """

    def __init__(self, trainer: Any, model_dir: str, keep: int | None, hours: float | None) -> None:
        self.trainer, self.tf1 = trainer, newest_of_tf1(model_dir)
        if not self.tf1 and tf.train.latest_checkpoint(model_dir):
            sys.exit(f"{model_dir} holds the checkpoints of a port for TensorFlow. Name another.")
        base = model_dir if "://" in model_dir else os.path.abspath(model_dir)
        self.folder = os.path.join(base, "checkpoints")
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep or None,
            keep_time_interval=datetime.timedelta(hours=hours) if hours else None,
            enable_async_checkpointing=False,
        )
        self.manager = ocp.CheckpointManager(self.folder, options=options)
        seed = np.random.randint(2**31 - 1)
        self.progress: dict[str, Any] = {"call": 0, "began": [0], "batches": 0, "seed": seed}
        self.saved: Any = None

    def start(self, flags: argparse.Namespace) -> str:
        """Take the newer of the model_dir's and --tf1_checkpoint, or else the ported one."""
        own, old = self.manager.latest_step(), flags.tf1_checkpoint or self.tf1
        old_step = step_of_tf1(old)
        if own is not None and own > old_step:
            self.progress = {key: each.tolist() for key, each in self.read_step(own).items()}
            self.saved = own, dict(self.progress)
            return os.path.join(self.folder, str(own))
        if old:
            load_tf1_checkpoint(self.trainer, old)
            return old
        if not flags.from_scratch:
            return read_ported(self.trainer)
        if loaded := tf1_names()["loaded"]:
            read_ported(self.trainer, loaded)
        return "the initialisers" + f", and {len(loaded)} weights that the original loads" * bool(
            loaded
        )

    def read_step(self, step: int) -> Mapping[str, Any]:
        stored = self.manager.restore(step, args=ocp.args.PyTreeRestore())
        restore(stored, state_of(self.trainer), os.path.join(self.folder, str(step)))
        return stored["progress"]

    def save(self, step: int) -> None:
        if self.saved == (step, self.progress):
            return
        progress = {key: np.array(each) for key, each in self.progress.items()}
        stored = to_store(state_of(self.trainer), progress=progress)
        for path, value in stored.item["variables"].items():
            if (value != value).any():
                raise FloatingPointError(f"{path} is NaN at step {step}, and so is not saved.")
        if step in self.manager.all_steps():  # a training may leave the global step as it is
            self.manager.delete(step)
        self.manager.save(step, args=stored, force=True)
        self.saved = step, dict(self.progress)
