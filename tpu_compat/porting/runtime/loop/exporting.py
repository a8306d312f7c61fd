"""SavedModels with the original's signatures, and when to write them."""

from __future__ import annotations

import copy
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tpu_compat.porting.runtime.loop.checkpoints import local_files
from tpu_compat.types import Nest


class Signature:
    """One way to call a SavedModel.

    Attributes:
      inputs: a tf.TensorSpec for each key of a request.
      prepare: makes the model's features of a request.
      outputs: the model's output for each key of the answer.
      method: "predict", "classify" or "regress", for TensorFlow Serving.
    """

    def __init__(
        self,
        inputs: Mapping[str, tf.TensorSpec],
        prepare: Callable[..., Nest],
        outputs: Mapping[str, str],
        method: str = "predict",
    ) -> None:
        self.inputs, self.prepare, self.outputs, self.method = inputs, prepare, outputs, method

    def names(self) -> dict[str, str]:
        """A name for each key of a request. TensorFlow 2 takes no key such as "petal width"."""
        are_plain = all(re.fullmatch(r"[A-Za-z][\w/.-]*", key, re.ASCII) for key in self.inputs)
        are_plain &= len({re.sub(r"\W", "_", key) for key in self.inputs}) == len(self.inputs)
        return {key: key if are_plain else f"input_{i}" for i, key in enumerate(self.inputs)}

    def traced(self, model: keras.Model) -> Any:
        names = self.names()

        @tf.function
        def serve(request: Nest) -> Nest:
            features = self.prepare({key: request[name] for key, name in names.items()})
            outputs = model(features, training=False)
            return {key: outputs[name] for key, name in self.outputs.items()}

        return serve.get_concrete_function(
            {names[k]: tf.TensorSpec(e.shape, e.dtype, names[k]) for k, e in self.inputs.items()}
        )


def tables_in(owner: Any) -> Iterator[Any]:
    """The lookup tables of a layer, and of those inside it."""
    for each in owner if isinstance(owner, list) else vars(owner).values():
        if isinstance(each, tf.saved_model.experimental.TrackableResource):
            yield each
        elif isinstance(each, list | keras.Layer | tf.Module):
            yield from tables_in(each)


class Serving:
    """What an export offers. `tables` are those that its `prepare` functions use."""

    def __init__(
        self,
        signatures: Mapping[str, Signature],
        tables: Sequence[Any] = (),
        assets_extra: Mapping[str, str] | None = None,
    ) -> None:
        self.signatures, self.tables, self.assets_extra = signatures, tables, assets_extra or {}

    def save(self, model: keras.Model, path: str) -> None:
        module = tf.Module()
        module.weights = [variable.value for variable in model.variables]
        module.tables = [*self.tables, *{id(each): each for each in tables_in(model)}.values()]
        traced = {name: each.traced(model) for name, each in self.signatures.items()}
        tf.saved_model.save(module, path, traced, local_files(tf.saved_model.SaveOptions, path))
        for name, source in self.assets_extra.items():
            tf.io.gfile.makedirs(
                os.path.dirname(target := os.path.join(path, "assets.extra", name))
            )
            tf.io.gfile.copy(source, target)
        self.restore_names(os.path.join(path, "saved_model.pb"))

    def restore_names(self, file: str) -> None:
        """tf.saved_model.save calls every signature a predict, and knows no key but the names."""
        with tf.io.gfile.GFile(file, "rb") as stored:
            saved = saved_model_pb2.SavedModel.FromString(stored.read())
        for name, each in self.signatures.items():
            signature = saved.meta_graphs[0].signature_def[name]
            signature.method_name = f"tensorflow/serving/{each.method}"
            inputs = {
                key: copy.deepcopy(signature.inputs[own]) for key, own in each.names().items()
            }
            signature.ClearField("inputs")
            for key, tensor in inputs.items():
                signature.inputs[key].CopyFrom(tensor)
        with tf.io.gfile.GFile(file, "wb") as stored:
            stored.write(saved.SerializeToString())


def new_export(folder: str, save: Callable[[str], None], keep: int | None) -> str:
    """A server that watches `folder` sees the export only when it is whole."""
    tf.io.gfile.makedirs(folder)
    names = (name.rstrip("/") for name in tf.io.gfile.listdir(folder))
    versions = sorted(int(name) for name in names if name.isdigit() and len(name) == 10)
    versions.append(max([int(time.time()), *(each + 1 for each in versions)]))
    draft, path = (os.path.join(folder, f"{start}{versions[-1]}") for start in ("temp-", ""))
    save(draft)
    tf.io.gfile.rename(draft, path)
    for version in versions[:-keep] if keep else ():
        tf.io.gfile.rmtree(os.path.join(folder, str(version)))
    return path


class LatestExporter:
    """Exports after each evaluation."""

    def __init__(self, name: str, serving: Callable[[], Serving], keep: int | None = None) -> None:
        self.name, self.serving, self.keep = name, serving, keep

    def is_due(self, history: list[dict[str, Any]], is_last: bool) -> bool:
        return True


class FinalExporter(LatestExporter):
    """Exports once the training has reached its max_steps."""

    def is_due(self, history: list[dict[str, Any]], is_last: bool) -> bool:
        return is_last


class BestExporter(LatestExporter):
    """Exports when an evaluation is better than all before it, by `is_better(best, current)`."""

    def __init__(
        self,
        name: str,
        serving: Callable[[], Serving],
        keep: int | None = None,
        is_better: Callable[..., bool] = lambda best, current: current["loss"] < best["loss"],
    ) -> None:
        super().__init__(name, serving, keep)
        self.is_better = is_better

    def is_due(self, history: list[dict[str, Any]], is_last: bool) -> bool:
        best = history[0]
        for scores in history[1:]:
            best = scores if self.is_better(best, scores) else best
        return best is history[-1]
