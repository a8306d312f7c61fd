"""Writes a program's files and its checkpoint into a folder."""

from __future__ import annotations

import functools
import json
import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import internals, scopes
from tpu_compat.adapter.weights import read_state
from tpu_compat.checkpoints import keras_weights
from tpu_compat.checkpoints.layouts import Layout
from tpu_compat.checkpoints.mappings import WeightMapping
from tpu_compat.errors import ConversionError, abbreviate
from tpu_compat.porting.files import inputs_file
from tpu_compat.porting.files.model_file import ModelFile
from tpu_compat.porting.files.train_file import TrainFile
from tpu_compat.porting.files.weight_lists import WeightLists
from tpu_compat.porting.folders import CHECKPOINT
from tpu_compat.porting.importing import import_port
from tpu_compat.porting.program import Original, Program
from tpu_compat.porting.shaping.regions import TRAIN
from tpu_compat.task import custom_loop, keras_parts
from tpu_compat.task.definition import Task
from tpu_compat.types import KerasModel, Variable, Weight


def write_sources(program: Program, folder: Path) -> bool:
    """Returns whether the original says where replicas add up their gradients."""
    holdings, call = program.holdings, program.training.call
    model_file = ModelFile(program.classes, program.regions, holdings)
    _write(folder / "model.py", model_file.text(call.features, call.labels))
    _write_data(program, folder)
    # The update is written for Keras's own order and paths of the weights, so the model is built.
    model = keras_parts.fresh_model(import_port(folder, ["model"])[0].build_model, seed=0)
    names = _tf1_names(program, model_file, model)
    paths = {names[id(weight)]: weight.path for weight in model.weights}
    lists = WeightLists(paths, [names[id(weight)] for weight in model.trainable_weights])
    train_file = TrainFile(program, model_file, lists)
    _write(folder / "train.py", train_file.text())
    _write(folder / "parity.py", train_file.parity())
    blocks = {mode: each.block for mode, each in program.pipelines.items()}
    _write(
        folder / "inputs.py", inputs_file.text(blocks, program.pipelines[TRAIN].origin, holdings)
    )
    _write_data(program, folder)
    _mapping(program, model, names).save(folder / "mapping.json")
    return train_file.sums_by_itself


def _write(path: Path, text: str) -> None:
    path.write_text(text, "utf-8")


def _write_data(program: Program, folder: Path) -> None:
    holdings = program.holdings
    if holdings.arrays:
        arrays: dict[str, Any] = holdings.arrays
        np.savez(folder / "arrays.npz", **arrays)
    if holdings.carried_data:
        _write(folder / "data.json", json.dumps(holdings.carried_data))


def _tf1_names(program: Program, model_file: ModelFile, model: KerasModel) -> dict[int, str]:
    names = {}
    for name in program.holdings.variables:
        if path := program.classes.path(model_file.root.unit, name):
            steps = re.findall(r"\.(\w+)|\[(\d+)\]", path)
            weight = functools.reduce(
                lambda at, s: getattr(at, s[0]) if s[0] else at[int(s[1])], steps, model
            )
            names[id(weight)] = name
    if unknown := [weight.path for weight in model.weights if id(weight) not in names]:
        raise ConversionError(
            f"The port has weights that the original lacks: {abbreviate(unknown)}."
        )
    return names


def _mapping(program: Program, model: KerasModel, names: Mapping[int, str]) -> WeightMapping:
    mapping, variables = WeightMapping(), {v.op.name: v for v, _ in program.training.starts}
    for path, weight in keras_weights.named_weights(model).items():
        name = names[id(weight)]
        whole, shape, offsets = (
            internals.variables.part_of(variables[name]) if name in variables else (name, [], [])
        )
        if whole == name:
            mapping.layouts[path] = Layout(name)
            continue
        axis = next((at for at, size in enumerate(weight.shape) if size != shape[at]), 0)
        mapping.layouts[path] = Layout(
            whole, slice=(axis, offsets[axis], offsets[axis] + weight.shape[axis])
        )
        mapping.shapes = {**mapping.shapes, whole: shape}
    return mapping


def load_task(folder: Path, batch_size: int) -> Task:
    """What `parity --port` would load. The port asks the original for nothing but its batch size."""
    with scopes.eager(), scopes.tf2_behavior():
        scope = runpy.run_path(str(folder / "parity.py"), run_name="port_parity")
        return scope["port"](Task(model=object, input_fn=object, batch_size=batch_size))


def write_checkpoint(program: Program, original: Original, task: Task, folder: Path) -> None:
    """The original's state, as the port's own. It is read back into a second trainer, and compared."""
    built, source = program.training.call, original.source
    if original.checkpoint is None and (settings := source.estimator._warm_start_settings):
        with scopes.building(built.graph):
            tf.compat.v1.train.warm_start(*settings)
    names = [name for name in program.trained_state if name in built.variables]
    values, _ = read_state(built, names, [], original.checkpoint, serves=False)
    prefix, weights = (
        str(folder / CHECKPOINT / "training"),
        folder / CHECKPOINT / "model.weights.h5",
    )
    first = custom_loop.build(task, seed=0)
    first.load({name: values[name] for name in first.variables if name in values})
    weights.parent.mkdir()
    first.model.save_weights(weights)
    first.trainer.checkpoint().write(prefix)
    del first
    second = custom_loop.build(task, seed=1)
    _spoil(second.variables)
    second.model.load_weights(weights)
    _require_equal(second.weights, values, weights.name)
    _spoil(second.variables)
    second.trainer.checkpoint().read(prefix).assert_consumed()
    _require_equal(second.variables, values, "checkpoint")


def _spoil(variables: Mapping[str, Variable]) -> None:
    """Otherwise one that is not restored could be right by its initial value."""
    for variable in variables.values():
        if variable.dtype.is_floating or variable.dtype.is_integer:
            variable.assign(tf.fill(variable.shape, tf.constant(77, variable.dtype)))


def _require_equal(variables: Mapping[str, Weight], values: Mapping[str, Any], what: str) -> None:
    for name, variable in variables.items():
        is_float = name in values and np.asarray(values[name]).dtype.kind == "f"
        if name in values and not np.array_equal(
            variable.numpy(), values[name], equal_nan=is_float
        ):
            raise ConversionError(f"The port's {what} does not give {name} back as it was.")
