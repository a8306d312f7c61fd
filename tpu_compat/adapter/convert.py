"""to_keras and load_model."""

from __future__ import annotations

import importlib
import json
import os
import tempfile
import zipfile
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import scopes, storage
from tpu_compat.adapter import weights
from tpu_compat.adapter.graphs import Graphs, capture_graphs
from tpu_compat.adapter.split import Outputs, Splitter
from tpu_compat.capture.modes import ModelSource
from tpu_compat.checkpoints import state
from tpu_compat.checkpoints.keras_weights import WeightNotes
from tpu_compat.errors import InputFileError, brief
from tpu_compat.frontend.install import ensure_installed
from tpu_compat.task.definition import Task
from tpu_compat.task.model_fns import as_input_fn, source_of
from tpu_compat.types import Estimator, InputFn, KerasModel, ModelFn, Params, StrPath

_MAX_CONFIG_BYTES = 1 << 30


def to_keras(
    model_fn: ModelFn | Estimator | Task,
    input_fn: InputFn | None = None,
    params: Params = None,
    batch_size: int | None = None,
    checkpoint: StrPath | None = None,
    outputs: Outputs = None,
    keras_version: int = 2,
    *,
    inference_only: bool = False,
    predict_input_fn: InputFn | None = None,
) -> KerasModel:
    """A Keras model whose call gives the model_fn's predictions.

    Args:
      model_fn: what a model_fn_builder returns, an Estimator, or a Task made from a model_fn.
      input_fn: gives the features' names, types and shapes. No data is read.
      params, batch_size: what the model_fn and the input_fn expect in `params`.
      checkpoint: a folder, prefix or file. Default: an Estimator's newest, else initial values.
      outputs: prediction keys or tensor names, in place of all predictions. A string gives a
        model with one output; a list or a dict gives a dict. A model_fn without PREDICT needs them,
        as names in its EVAL graph.
      keras_version: 2 for tf-keras, 3 for Keras 3.
      inference_only: leave the TRAIN behaviour out.
      predict_input_fn: for a PREDICT that takes other features than TRAIN does.
    """
    keras_module(keras_version)
    ensure_installed()
    with scopes.detached():
        source = source_of(model_fn, input_fn, params, batch_size)
        own = state.trained(source.estimator.model_dir) if source.owns_model_dir else None
        prefix = own if checkpoint is None else state.locate(checkpoint)
        other = predict_input_fn and as_input_fn(predict_input_fn)
        graphs = capture_graphs(source, other, outputs is not None, inference_only)
    return from_graphs(source, graphs, prefix, outputs, keras_version)


def from_graphs(
    source: ModelSource, graphs: Graphs, prefix: str | None, outputs: Outputs, keras_version: int
) -> KerasModel:
    with scopes.detached():
        splitter = Splitter(graphs.calls, outputs)
        bundle = splitter.bundle(graphs.why_not_trainable)
        used_tables = {mode: splitter.tables(mode) for mode in bundle.graphs}
        bundle.why_no_eval = graphs.why_no_eval
        values: dict[str, np.ndarray] = {}
        for mode in bundle.graphs:
            built = graphs.calls[mode]
            if prefix is None and (settings := source.estimator._warm_start_settings):
                with scopes.building(built.graph):
                    tf.compat.v1.train.warm_start(*settings)
            unread = built.variables.keys() - values.keys()
            names = [weight["name"] for weight in bundle.weights if weight["name"] in unread]
            restored, tables = weights.read_state(
                built, names, used_tables[mode], prefix, mode == "infer"
            )
            values.update(restored)
            bundle.tables.update({f"{mode}/{name}": packed for name, packed in tables.items()})
    return keras_module(keras_version).ConvertedModel(bundle, values)


def load_model(path: StrPath, **keras_options: Any) -> KerasModel:
    """Reopen a .keras file that holds a converted model, alone or inside a larger one."""
    path = os.fspath(path)
    if storage.is_remote(path):
        storage.require_file_system(path)
        with tempfile.TemporaryDirectory() as folder:
            tf.io.gfile.copy(path, local := os.path.join(folder, "model.keras"))
            return load_model(local, **keras_options)
    flavour = keras_module(_keras_version_of(path))
    if tf.executing_eagerly():
        return flavour.keras.saving.load_model(path, **keras_options)
    # Inside a TF1 graph, as on the legacy backend, Keras would load into a Session of its own.
    with scopes.detached():
        model = flavour.keras.saving.load_model(path, compile=False)
        values = {WeightNotes.of(weight).tf1_name: weight.numpy() for weight in model.weights}
    return flavour.ConvertedModel(model.runner.bundle, values)


def keras_module(version: int) -> ModuleType:
    if version not in (2, 3):
        raise ValueError(f"keras_version must be 2 (tf-keras) or 3, got {version!r}.")
    return importlib.import_module(f"tpu_compat.adapter.keras_{version}")


def _keras_version_of(path: str) -> int:
    if os.path.isdir(path):
        raise InputFileError(f"{path} is a folder. Open a SavedModel with tf.saved_model.load.")
    try:
        with zipfile.ZipFile(path) as archive:
            if (
                max(archive.getinfo(f"{n}.json").file_size for n in ("config", "metadata"))
                > _MAX_CONFIG_BYTES
            ):
                raise InputFileError(f"The architecture in {path} exceeds the limit of 1 GiB.")
            version = json.loads(archive.read("metadata.json"))["keras_version"]
            if broken := archive.testzip():
                raise zipfile.BadZipFile(f"{broken} has a wrong checksum")
            if not any(name.startswith("model.weights") for name in archive.namelist()):
                raise zipfile.BadZipFile("it has no weights")
            return int(version.partition(".")[0])
    except FileNotFoundError:
        raise InputFileError(
            f"There is no model at {path}. Make one with `tpu-compat convert`."
        ) from None
    except (InputFileError, PermissionError):
        raise
    except Exception as error:  # zipfile raises many kinds
        raise InputFileError(
            f"{path} is not a whole .keras file ({brief(error)}). Save or copy it again."
        ) from None
