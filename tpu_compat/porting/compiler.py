"""The compiler from end to end: reads a project, runs the passes, and writes its source files."""

from __future__ import annotations

import functools
import json
import os
import shutil
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tpu_compat import internals, scopes
from tpu_compat.checkpoints import keras_weights
from tpu_compat.checkpoints.layouts import Layout
from tpu_compat.checkpoints.mappings import WeightMapping
from tpu_compat.errors import ConversionError, abbreviate
from tpu_compat.frontend.dispatch import options_of
from tpu_compat.porting import passes, reading, serving
from tpu_compat.porting.emit import inputs_file, modules, serving_file
from tpu_compat.porting.emit.model_file import ModelFile
from tpu_compat.porting.emit.train_file import TrainFile
from tpu_compat.porting.for_jax import names as jax_names
from tpu_compat.porting.for_jax import target as jax_target
from tpu_compat.porting.for_jax.host import Host
from tpu_compat.porting.importing import import_port
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.plan import Code, invocation
from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.ir.weights import WeightOrder
from tpu_compat.porting.reading import Project
from tpu_compat.porting.rehearsal.planning import Original
from tpu_compat.task import keras_parts
from tpu_compat.types import KerasModel, Variable


def write_sources(
    original: Original, folder: Path, plain: bool, script: str, for_jax: bool = False
) -> Project:
    """`script` is the original's name, unless that is a Task."""
    with scopes.building(tf.Graph()):
        project = reading.read(original, plain, jax_names.on_jax if for_jax else None)
    program, call = project.program, project.training.call
    plan, host = program.plan, Host()
    plan.origin, plan.is_whole_script = script, bool(script)
    variables = {variable.op.name: variable for variable, _ in project.training.starts}
    draft = Draft(program, folder, original.rehearsal.copies.folder, variables)
    if for_jax:
        draft.compile(
            functools.partial(jax_target.passes_in_order, host),
            lambda: jax_target.model_text(program, host, call.features, call.labels, folder),
        )
        replicas = options_of(original.source.estimator).replicas
        jax_target.require_open_batch(program, replicas, project.needs_batch_size)
        train_file: TrainFile = jax_target.JaxTrainFile(program, host)
    else:
        draft.compile(passes.in_order, lambda: ModelFile(program).text(call.features, call.labels))
        train_file = TrainFile(program)
    if not original.rehearsal.receivers:
        features = ModelFile(program).features_used(project.predicting.call.features, host.reads)
        if offered := serving.plain_serving(features, program.predictions):
            plan.servings["signatures"] = offered
            plan.statements = [
                *plan.statements,
                *[invocation("export", Code("serving.signatures"))] * (not script),
            ]
    inputs = jax_target.inputs_text(program, host) if for_jax else inputs_file.text(program)
    texts = {"train": train_file.text(), "inputs": inputs}
    if plan.servings:
        texts["serving"] = serving_file.text(program)
    draft.finish(texts, train_file.parity())
    return project


class Draft:
    """A port's folder while it is written. `copies` holds the files for its data/."""

    def __init__(
        self, program: Program, folder: Path, copies: Path, variables: Mapping[str, Variable]
    ) -> None:
        self._program, self._folder, self._copies = program, folder, copies
        self._variables = variables
        self._texts: dict[str, str] = {}
        if lists := [f"{name} = {words!r}" for name, words in program.shared.vocabularies.items()]:
            self._texts["vocabularies"] = modules.module(
                "The words of the feature columns.", lists, ""
            )

    def compile(
        self, in_order: Callable[[passes.Pass], list[passes.Pass]], model_text: Callable[[], str]
    ) -> None:
        def order_weights(program: Program) -> None:
            """The update is written for Keras's own order and paths of the weights, so the model is built."""
            folder, for_jax = self._folder, program.shared.for_jax
            _write_data(program, folder, self._copies)
            _write_modules(folder, self._texts, for_jax)
            self._texts["model"] = model_text()
            _write_modules(folder, self._texts, for_jax)
            try:
                model = keras_parts.fresh_model(
                    import_port(folder, ["model"])[0].build_model, seed=0
                )
            except Exception:  # it is built again once all is written, which reports the line
                program.order = _likely_order(program)
                return
            names = _tf1_names(program, model)
            program.order = WeightOrder(
                {names[id(weight)]: weight.path for weight in model.weights},
                [names[id(weight)] for weight in model.trainable_weights],
            )
            _mapping(self._variables, model, names).save(folder / "mapping.json")

        passes.run(self._program, in_order(order_weights))

    def finish(self, others: Mapping[str, str], parity: str) -> None:
        texts = self._texts | dict(others)
        for_jax = self._program.shared.for_jax
        texts |= {"loop": modules.loop_file("".join(texts.values()), for_jax), "parity": parity}
        _write_modules(self._folder, texts, for_jax)
        _write(self._folder / "requirements.txt", _requirements(for_jax))


def _likely_order(program: Program) -> WeightOrder:
    variables, classes = program.shared.variables, program.classes
    held = [name for name in variables if classes.path(classes.root, name)]
    return WeightOrder({name: name for name in held}, [e for e in held if variables[e].trainable])


def _write_modules(folder: Path, texts: Mapping[str, str], for_jax: bool) -> None:
    for name, text in {**texts, **modules.helper_files(texts.values(), for_jax)}.items():
        _write(folder / f"{name}.py", text)


def _write(path: Path, text: str) -> None:
    path.write_text(text, "utf-8")


def _requirements(for_jax: bool) -> str:
    """The releases that the proof ran on, and later ones."""
    versions = {"tensorflow": tf.__version__, "keras": keras.__version__}
    versions |= {name: metadata.version(name) for name in ("jax", "orbax-checkpoint") if for_jax}
    pins = [f"{name}>={'.'.join(version.split('.')[:2])}" for name, version in versions.items()]
    return "\n".join([*pins, "numpy", "tensorboard", ""])


def _write_data(program: Program, folder: Path, copies: Path) -> None:
    shared = program.shared
    if copies.exists():
        shutil.copytree(copies, folder / "data", copy_function=os.link)
    if shared.arrays:
        arrays: dict[str, Any] = shared.arrays
        np.savez(folder / "arrays.npz", **arrays)
    if shared.carried_data:
        _write(folder / "data.json", json.dumps(shared.carried_data))


def _tf1_names(program: Program, model: KerasModel) -> dict[int, str]:
    names = {}
    for name in program.shared.variables:
        if path := program.classes.path(program.classes.root, name):
            weight = model
            for step in path:
                weight = getattr(weight, step.name) if isinstance(step, ir.Field) else weight[step]
            names[id(weight)] = name
    if unknown := [weight.path for weight in model.weights if id(weight) not in names]:
        raise ConversionError(
            f"The port has weights that the original lacks: {abbreviate(unknown)}."
        )
    return names


def _mapping(
    variables: Mapping[str, Variable], model: KerasModel, names: Mapping[int, str]
) -> WeightMapping:
    mapping = WeightMapping()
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
