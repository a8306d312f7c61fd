"""to_keras and load_model."""

from __future__ import annotations

import importlib
import json
import os
import tempfile
import zipfile
from typing import Any

import tensorflow as tf

from tpu_compat import log, scopes
from tpu_compat.checkpoints import state
from tpu_compat.errors import InputFileError

_MAX_CONFIG_BYTES = 1 << 30


def to_keras(
    model_fn: Any,
    input_fn: Any = None,
    params: Any = None,
    batch_size: int | None = None,
    checkpoint: Any = None,
    outputs: Any = None,
    keras_version: int = 2,
    *,
    inference_only: bool = False,
) -> Any:
    """A Keras model whose call gives the model_fn's predictions.

    Args:
      model_fn: what a model_fn_builder returns, an Estimator, or a Task made from a model_fn.
      input_fn: gives the features' names, types and shapes. No data is read.
      params, batch_size: what the model_fn and the input_fn expect in `params`.
      checkpoint: a folder, prefix or file. Default: an Estimator's newest, else initial values.
      outputs: prediction keys or tensor names, in place of all predictions. A string gives a
        model with one output; a list or a dict gives a dict.
      keras_version: 2 for tf-keras, 3 for Keras 3.
      inference_only: leave the TRAIN behaviour out.
    """
    flavour = keras_module(keras_version)
    from tpu_compat.adapter import modes, restoring
    from tpu_compat.adapter.cutting import Cutter

    with scopes.detached():
        source = modes.source_of(model_fn, input_fn, params, batch_size)
        own = state.latest(source.estimator.model_dir) if source.owns_model_dir else None
        prefix = own if checkpoint is None else state.locate(checkpoint)
        graphs = {"infer": modes.build(source, "infer")}
        why_not = "it was converted with inference_only=True" if inference_only else ""
        for mode in () if inference_only else ("train", "eval"):
            try:
                graphs[mode] = modes.build(source, mode)
            except Exception as error:
                if mode == "train":
                    why_not = f"the model_fn fails in TRAIN mode on this input ({error!r})"
                    log.logger.warning(f"the model is for inference only: {why_not}.")
        cutter = Cutter(graphs, outputs)
        bundle = cutter.bundle(why_not)
        values: dict[str, Any] = {}
        for mode in bundle.graphs:
            built = graphs[mode]
            if prefix is None and (settings := source.estimator._warm_start_settings):
                with scopes.building(built.graph):
                    tf.compat.v1.train.warm_start(*settings)
            names = [
                w["name"]
                for w in bundle.weights
                if w["name"] in built.variables.keys() - values.keys()
            ]
            found, tables = restoring.read_state(built, names, cutter.tables(mode), prefix)
            values.update(found)
            bundle.tables.update({f"{mode}/{name}": packed for name, packed in tables.items()})
    return flavour.ConvertedModel(bundle, values)


def load_model(path: Any, **keras_options: Any) -> Any:
    """Reopen a .keras file that holds a converted model, alone or inside a larger one."""
    path = os.fspath(path)
    if "://" in path:
        with tempfile.TemporaryDirectory() as folder:
            tf.io.gfile.copy(path, local := os.path.join(folder, "model.keras"))
            return load_model(local, **keras_options)
    flavour = keras_module(_keras_version_of(path))
    if tf.executing_eagerly():
        return flavour.keras.saving.load_model(path, **keras_options)
    # Inside a TF1 graph, as on the legacy backend, Keras would load into a Session of its own.
    with scopes.detached():
        model = flavour.keras.saving.load_model(path, compile=False)
        values = {weight._tpu_compat_name: weight.numpy() for weight in model.weights}
    return flavour.ConvertedModel(model.runner.bundle, values)


def keras_module(version: int) -> Any:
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
            return int(json.loads(archive.read("metadata.json"))["keras_version"].partition(".")[0])
    except FileNotFoundError:
        raise InputFileError(
            f"There is no model at {path}. Make one with `tpu-compat convert`."
        ) from None
    except (zipfile.BadZipFile, KeyError, json.JSONDecodeError) as error:
        raise InputFileError(
            f"{path} is not a whole .keras file ({error}). Save or copy it again."
        ) from None
