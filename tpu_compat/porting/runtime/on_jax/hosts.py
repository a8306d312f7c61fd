"""What stays on TensorFlow: the input, and the model's work on strings, tables and sparse tensors."""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras
import numpy as np
import tensorflow as tf
from keras import ops

from tpu_compat.porting.runtime.data import HERE
from tpu_compat.porting.runtime.loop.devices import features_and_labels
from tpu_compat.types import Dataset, Nest, Tensor

# While a training builds its input, this holds the generator of its shuffles' seeds.
SHUFFLING: Any = []


def shuffle_seed() -> int | None:
    """A run draws them once, so that all its hosts, and the run when it resumes, see one order."""
    return int(SHUFFLING[-1].integers(1, 2**31)) if SHUFFLING else None


class Host:
    """The parts of the model that JAX cannot run.

    Attributes:
      prepare: makes the model's features of a batch, in tf.data.
      finish: gives further predictions, of the prepared features and the model's outputs.
      tables: the lookup tables and the feature columns that these use.
    """

    def __init__(
        self,
        prepare: Callable[..., Nest] = lambda features, labels, training, for_loss: features,
        finish: Callable[..., Nest] = lambda features, outputs: {},
        tables: Sequence[Any] = (),
    ) -> None:
        self.prepare, self.finish, self.tables = prepare, finish, list(tables)

    def prepared(self, batch: Nest, mode: str, pads: bool = False) -> tuple[Nest, Nest]:
        features, labels = features_and_labels(
            tf.nest.map_structure(padded, batch) if pads else batch
        )
        return self.prepare(features, labels, mode == "train", mode != "infer"), labels

    def batches(self, dataset: Dataset, function: Callable[[Nest], Nest]) -> Iterator[Nest]:
        return iter(
            dataset.map(lambda *batch: function(batch if batch[1:] else batch[0])).prefetch(2)
        )

    def finished(self, features: Nest, outputs: Nest) -> Nest:
        return {**outputs, **self.finish(features, tf.nest.map_structure(as_tensor, outputs))}


def as_tensor(value: Any) -> Any:
    return tf.constant(np.asarray(value)) if isinstance(value, jax.Array | np.ndarray) else value


def padded(x: Any) -> Any:
    """Each axis whose size varies, but the first, is filled up to a power of two, as padded_batch would."""
    if not isinstance(x, tf.Tensor) or None not in x.shape[1:].as_list():
        return x
    powers, shape = 2 ** tf.range(3, 31), tf.unstack(tf.shape(x))
    ends = [powers[tf.searchsorted(powers, [n])[0]] for n in shape]
    widths = [
        [0, end - n if at and x.shape[at] is None else 0]
        for at, (n, end) in enumerate(zip(shape, ends))
    ]
    return tf.pad(x, widths, constant_values=tf.zeros([], x.dtype))


def numbers_of(batch: Nest) -> Nest:
    """As NumPy's, without the strings and the sparse tensors."""
    if isinstance(batch, dict):
        found = {key: numbers_of(each) for key, each in batch.items()}
        return {key: each for key, each in found.items() if each is not None}
    if isinstance(batch, tuple | list):
        return tuple(map(numbers_of, batch))
    if isinstance(batch, tf.Tensor):
        return None if batch.dtype == tf.string else np.asarray(batch)
    return batch if isinstance(batch, np.ndarray | np.generic) else None


def for_jax(value: Any) -> Any:
    """A tensor of numbers becomes JAX's."""
    is_numeric = isinstance(value, tf.Tensor) and value.dtype != tf.string
    return ops.array(value.numpy(), value.dtype.name) if is_numeric else value


def on_host(function: Callable[..., Nest]) -> Callable[..., Nest]:
    """A function of TensorFlow's, for a metric. Metrics are counted op by op, so the two can mix."""

    def given(value: Any) -> Any:
        return as_tensor(value.value if isinstance(value, keras.Variable) else value)

    def call(*args: Any, **kwargs: Any) -> Nest:
        args, kwargs = tf.nest.map_structure(given, (args, kwargs))
        return tf.nest.map_structure(for_jax, function(*args, **kwargs))

    return call


class Served:
    """The model between its Host's two parts, as Serving.save takes a model."""

    def __init__(self, model: keras.Model, host: Host) -> None:
        self.model, self.host, self.tables, self.variables = (
            model,
            host,
            host.tables,
            model.variables,
        )

    def __call__(self, features: Nest, training: bool) -> dict[str, Tensor]:
        features = self.host.prepare(features, None, False, False)
        return self.host.finished(features, self.model(features, training=training))


def export_on_tensorflow(model: keras.Model, serving: Any, host: Any, path: str) -> None:
    """A process has one Keras backend, so another one loads the model and writes the SavedModel."""

    def named(function: Any) -> list[Any]:
        own = getattr(function, "func", function)
        return [own.__module__, own.__name__, getattr(function, "keywords", {})]

    with tempfile.TemporaryDirectory() as scratch:
        model.save(file := os.path.join(scratch, "model.keras"))
        job = json.dumps([file, named(serving), named(host), path])
        start = "import sys; sys.path[0] = sys.argv[1]; import loop; loop.export_here(sys.argv[2])"
        settings = {**os.environ, "KERAS_BACKEND": "tensorflow", "JAX_PLATFORMS": "cpu"}
        if subprocess.call([sys.executable, "-B", "-c", start, str(HERE), job], env=settings):
            sys.exit(f"The export to {path} failed, as shown above.")


def export_here(job: str) -> None:
    file, *makers, path = json.loads(job)
    importlib.import_module("model")
    serving, host = (
        getattr(importlib.import_module(m), name)(**given) for m, name, given in makers
    )
    serving.save(Served(keras.models.load_model(file), host), path)
