"""Loads a written port, and gives it the original's weights and state as its checkpoint."""

from __future__ import annotations

import json
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tpu_compat import internals, scopes
from tpu_compat.adapter.weights import read_state
from tpu_compat.errors import ComparisonError, ConversionError
from tpu_compat.parity.on_jax.remote import JaxProcess
from tpu_compat.porting.crashes import WrittenCodeError
from tpu_compat.porting.folders import CHECKPOINT
from tpu_compat.porting.importing import import_port
from tpu_compat.porting.reading import Project
from tpu_compat.porting.rehearsal.planning import Original
from tpu_compat.porting.runtime.loop.checkpoints import variables_of
from tpu_compat.task import custom_loop, keras_parts
from tpu_compat.task.definition import Task
from tpu_compat.types import KerasModel, Variable, Weight

_NAMES_VERSION = 1


def load_task(folder: Path, batch_size: int) -> Task:
    """What `parity --port` would load. The port asks the original for nothing but its batch size."""
    with scopes.eager(), scopes.tf2_behavior():
        scope = runpy.run_path(str(folder / "parity.py"), run_name="port_parity")
        return scope["port"](Task(model=object, input_fn=object, batch_size=batch_size))


def write_checkpoint(project: Project, original: Original, task: Task, folder: Path) -> KerasModel:
    """The original's state, as the port's own. Returns a model that holds it."""
    values, port = values_of(project, original), custom_loop.build(task, seed=0)
    write_values(port, values, folder)
    write_names(tf1_paths(port, variables_of(port.trainer)), project, original, folder)
    return port.model


def write_checkpoint_on_jax(
    project: Project, original: Original, process: JaxProcess, folder: Path
) -> KerasModel:
    """The same, by JAX's process. The model that is returned is on TensorFlow, as an export has it."""
    program = project.program
    process.send(
        {"kind": "values", "values": values_of(project, original), "modes": sorted(program.modes)}
    )
    model = keras_parts.fresh_model(import_port(folder, ["model"])[0].build_model, seed=0)
    try:
        answer = process.answer()
    except ComparisonError as error:
        raise WrittenCodeError(str(error)) from None
    write_names(answer["paths"], project, original, folder)
    for mode, what in answer["unpadded"].items():
        program.shared.leave(
            None,
            f"in the mode {mode}, JAX compiles for each length, since more padding would change {what}",
        )
    return model


def values_of(project: Project, original: Original) -> dict[str, np.ndarray]:
    """As the first step met them, after warm starts and hooks."""
    built, source = project.training.call, original.source
    outcome = original.leading.outcome if original.leading.kind == "train" else None
    start = outcome.start if outcome else original.checkpoint
    if start is None and (settings := source.estimator._warm_start_settings):
        with scopes.building(built.graph):
            tf.compat.v1.train.warm_start(*settings)
    names = [name for name in project.program.stored if name in built.variables]
    return read_state(built, names, [], start, serves=False)[0]


def write_values(port: custom_loop.Built, values: Mapping[str, Any], folder: Path) -> None:
    """Stores them in both of the port's formats, and reads each back."""
    prefix, weights = (
        str(folder / CHECKPOINT / "training"),
        folder / CHECKPOINT / "model.weights.h5",
    )
    port.load({name: values[name] for name in port.variables if name in values})
    weights.parent.mkdir()
    port.model.save_weights(weights)
    port.trainer.checkpoint().write(prefix)
    _spoil(port.variables)
    port.model.load_weights(weights)
    require_equal(port.weights, values, weights.name)
    _spoil(port.variables)
    port.trainer.checkpoint().read(prefix).assert_consumed()
    require_equal(port.variables, values, "checkpoint")


def tf1_paths(port: custom_loop.Built, variables: Mapping[str, Variable]) -> dict[str, str]:
    """The TF1 name for the path of each of these variables that has one."""
    names = {id(variable): name for name, variable in port.variables.items()}
    for part in vars(port.trainer).values():
        if isinstance(
            part, keras.optimizers.Optimizer
        ):  # Adam's bias correction follows this count
            names[id(internals.keras.tf_variable(part.iterations))] = custom_loop.STEP
    return {path: names[id(each)] for path, each in variables.items() if id(each) in names}


def write_names(
    paths: Mapping[str, str], project: Project, original: Original, folder: Path
) -> None:
    """tf1_names.json: where a TF1 checkpoint has each of the port's variables."""
    graph, outcome = project.training.call.graph, original.leading.outcome
    saved = {v.op.name: v for v in graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)}
    loaded = outcome.loaded if outcome and original.leading.kind == "train" else []
    sources = {}
    for path, name in (each for each in paths.items() if each[1] in saved):
        whole, shape, corner = internals.variables.part_of(saved[name])
        sources[path] = {"name": whole, **({"shape": shape, "corner": corner} if corner else {})}
    own = [path for path in sources if paths[path] in loaded and path.startswith("model/")]
    content = {"format_version": _NAMES_VERSION, "variables": sources, "loaded": own}
    (folder / CHECKPOINT / "tf1_names.json").write_text(
        json.dumps(content, indent=1) + "\n", "utf-8"
    )


def _spoil(variables: Mapping[str, Variable]) -> None:
    """Otherwise one that is not restored could be right by its initial value."""
    for variable in variables.values():
        if variable.dtype.is_floating or variable.dtype.is_integer:
            variable.assign(tf.fill(variable.shape, tf.constant(77, variable.dtype)))


def require_equal(variables: Mapping[str, Weight], values: Mapping[str, Any], what: str) -> None:
    for name, variable in variables.items():
        is_float = name in values and np.asarray(values[name]).dtype.kind == "f"
        if name in values and not np.array_equal(
            variable.numpy(), values[name], equal_nan=is_float
        ):
            raise ConversionError(f"The port's {what} does not give {name} back as it was.")
