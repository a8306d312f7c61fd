"""A port's own checkpoints, and the way in for the original's."""

from __future__ import annotations

import argparse
import json
import os
import sys
from typing import Any

import keras
import tensorflow as tf

from tpu_compat.porting.runtime.data import HERE
from tpu_compat.types import Variable


def state_of(trainer: Any) -> dict[str, Any]:
    """Variable by variable, since tf.train.Checkpoint misses what Keras keeps in a list."""
    state = {**vars(trainer), "model": {each.path: each.value for each in trainer.model.weights}}
    for name, part in state.items():
        if isinstance(part, keras.optimizers.Optimizer):
            state[name] = [each.value for each in part.variables]
    return state


def variables_of(trainer: Any) -> dict[str, Variable]:
    """The same by paths, such as "model/model/dense/kernel" and "optimizer/3"."""
    found: dict[str, Any] = {}
    for name, part in state_of(trainer).items():
        found[name] = part
        if isinstance(part, list | dict):
            items = part.items() if isinstance(part, dict) else enumerate(part)
            found |= {f"{name}/{key}": each for key, each in items}
    return {path: each for path, each in found.items() if isinstance(each, tf.Variable)}


def tf1_names() -> dict[str, Any]:
    return json.loads((HERE / "checkpoint" / "tf1_names.json").read_text("utf-8"))


def load_tf1_checkpoint(trainer: Any, checkpoint: str, whole: bool = True) -> None:
    """Weights, slots and step. Unless it must be `whole`, the weights alone will do."""
    reader, sources = tf.train.load_checkpoint(checkpoint), tf1_names()["variables"]
    shapes = reader.get_variable_to_shape_map()
    for path, variable in variables_of(trainer).items():
        source, is_weight = sources.get(path, {}), path.startswith("model/")
        if shapes.get(source.get("name")) == source.get("shape", list(variable.shape)):
            value = reader.get_tensor(source["name"])
            if "corner" in source:  # one part of a partitioned variable
                value = tf.slice(value, source["corner"], variable.shape)
            variable.assign(tf.cast(value, variable.dtype).numpy())
        elif is_weight or (whole and source):
            sys.exit(f"{checkpoint} has no {source.get('name', path)} of shape {variable.shape}.")


def newest_of_tf1(model_dir: str) -> str | None:
    newest = tf.train.latest_checkpoint(model_dir)
    return newest if newest and tf.train.load_checkpoint(newest).has_tensor("global_step") else None


def step_of_tf1(checkpoint: str | None) -> int:
    try:
        return tf.train.load_variable(checkpoint, "global_step") if checkpoint else -1
    except (ValueError, tf.errors.OpError) as error:
        sys.exit(f"{checkpoint} is no TF1 checkpoint with a global step: {error}")


def local_files(kind: Any, path: str) -> Any:
    """Options under which this process uses a local path, and no remote worker does."""
    return kind(experimental_io_device=None if "://" in path else "/job:localhost")


class Checkpoints:
    """Those of a model_dir. Beside a TF1 run's, they go into keras/, so that these stay whole."""

    def __init__(self, trainer: Any, model_dir: str, keep: int | None, hours: float | None) -> None:
        self.trainer, self.checkpoint = trainer, trainer.checkpoint()
        self.tf1 = newest_of_tf1(model_dir)
        self.folder = os.path.join(model_dir, "keras") if self.tf1 else model_dir
        self.manager = tf.train.CheckpointManager(self.checkpoint, self.folder, keep, hours)

    def start(self, flags: argparse.Namespace) -> str:
        """Take the newer of the model_dir's and --tf1_checkpoint, or else the ported one."""
        own, ported = self.manager.latest_checkpoint, str(HERE / "checkpoint" / "training")
        old = flags.tf1_checkpoint or self.tf1
        old_step = step_of_tf1(old)
        if own and int(own.rpartition("-")[2]) > old_step:
            return self.read(own)
        if old:
            load_tf1_checkpoint(self.trainer, old)
            return old
        if not flags.from_scratch:
            return self.read(ported)
        loaded, weights = tf1_names()["loaded"], state_of(self.trainer)["model"]
        some = {path: each for path, each in weights.items() if f"model/{path}" in loaded}
        self.read(ported, tf.train.Checkpoint(state={"model": some}))
        return "the initialisers" + f", and {len(some)} weights that the original loads" * bool(
            some
        )

    def read(self, prefix: str, checkpoint: Any = None) -> str:
        try:
            options = local_files(tf.train.CheckpointOptions, prefix)
            status = (checkpoint or self.checkpoint).read(prefix, options)
            status.expect_partial().assert_existing_objects_matched()
        except (ValueError, AssertionError) as error:
            sys.exit(
                f"{prefix} does not fit the model: {str(error)[:300]}\n"
                "For a model of other sizes, pass --from_scratch and a new --model_dir."
            )
        return prefix

    def read_step(self, step: int) -> None:
        self.read(os.path.join(self.folder, f"ckpt-{step}"))

    def save(self, step: int) -> None:
        for path, variable in variables_of(self.trainer).items():
            if variable.dtype.is_floating and tf.reduce_any(tf.math.is_nan(variable)):
                raise FloatingPointError(f"{path} is NaN at step {step}, and so is not saved.")
        self.manager.save(step, options=local_files(tf.train.CheckpointOptions, self.folder))
