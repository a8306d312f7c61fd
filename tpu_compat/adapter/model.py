"""What a converted model does under either Keras."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.adapter import serialization
from tpu_compat.adapter.bundle import Bundle
from tpu_compat.adapter.slice_runner import SliceRunner, build_tables
from tpu_compat.checkpoints.keras_weights import WeightNotes
from tpu_compat.types import KerasModel, KerasOptimizer, Nest, Tensor, Weight


def to_keras_3_name(name: str) -> str:
    """Keras 3 forbids "/" in a name, so it becomes "."; from_keras_3_name undoes this."""
    return name.replace(">", ">>").replace(".", ">-").replace("/", ".")


def from_keras_3_name(name: str) -> str:
    return re.sub(r">>|>-|\.", lambda match: {">>": ">", ">-": ".", ".": "/"}[match.group()], name)


class _Untracked:
    """Hides the runner from Keras, which would otherwise walk through it looking for state."""

    def __init__(self, runner: SliceRunner) -> None:
        self.get = lambda: runner


class Converted:
    """Mixed into each Keras's Model. `layer` holds the weights, so that summary() lists them."""

    trainable: bool
    optimizer: KerasOptimizer

    def _attach(self, bundle: Bundle, layer: KerasModel, weights: Mapping[str, Weight]) -> None:
        for name, weight in weights.items():
            WeightNotes.update(weight, tf1_name=name)
        self.graph_layer = layer
        tables = build_tables(bundle)
        self.lookup_tables = list(tables.values())
        runner = SliceRunner(bundle, weights, tables)
        self._runner = _Untracked(runner)
        for name, weight in weights.items():
            if f"constraint/{name}" in bundle.slices:
                internals.keras.set_constraint(weight, functools.partial(runner.constrain, name))

    @staticmethod
    def _options(keras: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        """The graph's types are fixed, so the model must not claim another policy."""
        policy = keras.mixed_precision.global_policy().name
        if policy != "float32":
            warnings.warn(
                f"A converted model computes in its TF1 graph's types, and not under the {policy} "
                "policy. Its own policy is float32.",
                stacklevel=2,
            )
        return {"name": "converted_model", "autocast": False, "dtype": "float32", **given}

    @property
    def runner(self) -> SliceRunner:
        return self._runner.get()

    def call(self, inputs: Nest, training: bool | None = None) -> Nest:
        """The PREDICT outputs. With training=True: TRAIN's dropout, batch statistics and updates."""
        if tf.is_tensor(training):
            return tf.cond(
                training, lambda: self.call(inputs, True), lambda: self.call(inputs, False)
            )
        return self.runner.predict(inputs, bool(training) and self.trainable)

    def feature_specs(self) -> tf.TensorSpec | dict[str, tf.TensorSpec] | None:
        """The features that a prediction needs, with their shapes and types; None if not dense."""
        specs = self.runner.input_specs()
        if list(specs) == ["features"]:
            return specs["features"]
        by_key = {path.removeprefix("features/"): spec for path, spec in specs.items()}
        by_key = {key: tf.TensorSpec(spec.shape, spec.dtype, key) for key, spec in by_key.items()}
        return None if any(re.search(r"(^|/)part\d+$|^\d+$", key) for key in by_key) else by_key

    def _track_loss(self, loss: Tensor, features: Nest) -> None:
        rows = tf.shape(tf.nest.flatten(features)[0])[0]
        internals.keras.loss_tracker(self).update_state(loss, rows)

    def _train_on_own_loss(self: Any, features: Nest, labels: Nest) -> Tensor:
        weights = self.trainable_weights
        with tf.GradientTape() as tape:
            loss = self.runner.own_loss(features, labels, training=True)
            objective = loss / tf.distribute.get_strategy().num_replicas_in_sync
        self.optimizer.apply_gradients(zip(tape.gradient(objective, weights), weights))
        return loss

    def _unpack(self, data: Nest) -> tuple[Nest, Nest]:
        features, labels, sample_weight = (
            (*data, None, None)[:3] if isinstance(data, tuple) else (data, None, None)
        )
        if sample_weight is not None:
            raise ValueError(
                "The model_fn's own loss takes no sample weights. Compile with a loss."
            )
        return features, labels

    @staticmethod
    def _like_labels(outputs: Nest, labels: Nest) -> Nest:
        """A lone prediction may be scored against plain labels."""
        lone = isinstance(outputs, Mapping) and len(outputs) == 1
        return next(iter(outputs.values())) if lone and not isinstance(labels, Mapping) else outputs

    def get_config(self: Any) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "bundle": self.runner.bundle.to_config(),
        }

    @classmethod
    def from_config(cls: Any, config: dict[str, Any], custom_objects: Any = None) -> Any:
        with serialization.reading("converted model"):
            model = cls(Bundle.from_config(config["bundle"]), name=config["name"])
            model.trainable = config["trainable"]
        return model
