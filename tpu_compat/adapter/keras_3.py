"""Converted models and optimizer parts for Keras 3."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tpu_compat import internals
from tpu_compat.adapter.bundle import Bundle
from tpu_compat.adapter.model import Converted, to_keras_3_name
from tpu_compat.adapter.schedule import PackedRate
from tpu_compat.checkpoints.keras_weights import assign
from tpu_compat.errors import UnsupportedError
from tpu_compat.internals.keras import tf_variable
from tpu_compat.optimizers import exact, table
from tpu_compat.optimizers.averaging import Averaging
from tpu_compat.types import Nest, StrPath, Tensor

if keras.backend.backend() != "tensorflow":
    raise UnsupportedError("A converted model runs TensorFlow ops. Set KERAS_BACKEND=tensorflow.")

register = keras.saving.register_keras_serializable("tpu_compat")


@register
class ConvertedModel(Converted, keras.Model):
    """A TF1 model_fn as a Keras 3 model. Make one with to_keras or load_model."""

    def __init__(
        self, bundle: Bundle, values: Mapping[str, np.ndarray] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**self._options(keras, kwargs))
        internals.keras.pass_inputs_unchanged(self)
        layer = keras.layers.Layer(name="tf1_graph", dtype="float32")
        weights = {
            each["name"]: layer.add_weight(
                each["shape"], "zeros", each["dtype"], trainable=each["trainable"], autocast=False,
                name=to_keras_3_name(each["name"]),
            )
            for each in bundle.weights
        }  # fmt: skip
        layer.built = True
        self._attach(bundle, layer, weights)
        for name, value in (values or {}).items():
            assign(tf_variable(weights[name]), value)
        if "penalties" in bundle.slices:
            # Keras 3 asks only the weights for regularisers, so one weight speaks for them all.
            runner = self.runner
            layer.trainable_weights[0].regularizer = lambda _: tf.add_n(
                [*map(tf.reduce_sum, runner.penalties())]
            )
        self.built = True

    def compute_loss(
        self,
        x: Nest = None,
        y: Nest = None,
        y_pred: Nest = None,
        sample_weight: Nest = None,
        training: bool = True,
    ) -> Tensor:
        if not self.loss:
            return self.runner.own_loss(x, y, training=False)
        outputs = y_pred if isinstance(self.loss, Mapping) else self._like_labels(y_pred, y)
        return super().compute_loss(x, y, outputs, sample_weight, training)

    def compute_metrics(
        self, x: Nest, y: Nest, y_pred: Nest, sample_weight: Nest = None
    ) -> dict[str, Tensor]:
        return super().compute_metrics(x, y, self._like_labels(y_pred, y), sample_weight)

    def train_step(self, data: Nest) -> dict[str, Tensor]:
        if self.loss:
            return super().train_step(data)
        features, labels = self._unpack(data)
        loss = self._train_on_own_loss(features, labels)
        self._track_loss(loss, features)
        return self.compute_metrics(
            features, labels, self(features) if internals.keras.has_compiled_metrics(self) else None
        )

    def export(self, filepath: StrPath, *args: Any, **kwargs: Any) -> object:
        if len(args) < 3 and (specs := self.feature_specs()):
            kwargs.setdefault("input_signature", [specs])
        return super().export(filepath, *args, **kwargs)


@register
class Tf1Schedule(PackedRate, keras.optimizers.schedules.LearningRateSchedule):
    """A TF1 learning-rate expression, as a function of the step."""


@register
class Tf1Momentum(exact.Momentum, keras.optimizers.Optimizer):
    """tf.train.MomentumOptimizer."""


@register
class AdamWeightDecay(exact.AdamWeightDecay, keras.optimizers.Optimizer):
    """BERT's optimizer."""


@register
class Tf1AdamW(exact.AdamW, keras.optimizers.Optimizer):
    """tf.contrib.opt.AdamWOptimizer."""

    SAVING = keras.saving


@register
class Tf1Lars(exact.Lars, keras.optimizers.Optimizer):
    """tf.contrib.opt.LARSOptimizer."""


@register
class LazyAdam(exact.LazyAdam, keras.optimizers.Optimizer):
    """tf.contrib.opt.LazyAdamOptimizer."""


@register
class Tf1Adam(exact.SummingRows, keras.optimizers.Adam):
    """Adam, for a model with sparse gradients."""


@register
class Tf1Adagrad(exact.SummingRows, keras.optimizers.Adagrad):
    """Adagrad, for a model with sparse gradients."""


FOR_SPARSE = {"Adam": Tf1Adam, "Adagrad": Tf1Adagrad}


@functools.cache
def averaging(cls: Any) -> Any:
    """The same optimizer, which also keeps TF1's moving averages."""
    return register(type(f"Averaging{cls.__name__}", (Averaging, cls), {"__module__": __name__}))


# So that a stored model finds its optimizer's class.
for _row in table.ROWS:
    averaging(globals().get(_row.keras_class) or getattr(keras.optimizers, _row.keras_class))
for _cls in FOR_SPARSE.values():
    averaging(_cls)
