"""Converted models and optimizer parts for tf-keras."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf
import tf_keras as keras

from tpu_compat import internals
from tpu_compat.adapter.bundle import Bundle
from tpu_compat.adapter.model import Converted
from tpu_compat.adapter.schedule import PackedRate
from tpu_compat.checkpoints.keras_weights import assign
from tpu_compat.errors import CheckpointError
from tpu_compat.optimizers import exact
from tpu_compat.types import Nest, Op, Tensor, Variable

if TYPE_CHECKING:
    import h5py

register = keras.saving.register_keras_serializable("tpu_compat")


@register
class ConvertedModel(Converted, keras.Model):
    """A TF1 model_fn as a tf-keras model. Make one with to_keras or load_model."""

    _optimizer_without_state: weakref.ref[Any] | None = None

    def __init__(
        self, bundle: Bundle, values: Mapping[str, np.ndarray] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**self._options(keras, kwargs))
        layer = keras.layers.Layer(name="tf1_graph", dtype="float32")
        weights = {each["name"]: _add_weight(layer, **each) for each in bundle.weights}
        layer.built = True
        self._attach(bundle, layer, weights)
        for name, value in (values or {}).items():
            assign(weights[name], value)
        if "penalties" in bundle.slices:
            runner = self.runner
            layer.add_loss(lambda: tf.add_n([tf.reduce_sum(term) for term in runner.penalties()]))
        self.built = True
        if specs := self.feature_specs():
            internals.keras.set_save_spec(self, specs)

    def train_step(self, data: Nest) -> dict[str, Tensor]:
        if self._optimizer_without_state and self._optimizer_without_state() is self.optimizer:
            raise CheckpointError(
                f"The model's file holds no state for its {type(self.optimizer).__name__}, which "
                "would start again at step 0. Compile it with to_keras_optimizer(task, model, "
                "checkpoint) to go on with the run, or with a new optimizer."
            )
        if self.loss:
            return super().train_step(data)
        features, labels = self._unpack(data)
        loss = self._train_on_own_loss(features, labels)
        return self._own_logs(loss, features, labels)

    def test_step(self, data: Nest) -> dict[str, Tensor]:
        if self.loss:
            return super().test_step(data)
        features, labels = self._unpack(data)
        return self._own_logs(self.runner.own_loss(features, labels, False), features, labels)

    def _own_logs(self, loss: Tensor, features: Nest, labels: Nest) -> dict[str, Tensor]:
        self._track_loss(loss, features)
        if internals.keras.has_compiled_metrics(self):
            self.compiled_metrics.update_state(labels, self(features, training=False))
        results = {metric.name: metric.result() for metric in self.compiled_metrics.metrics}
        return {"loss": internals.keras.loss_tracker(self).result(), **results}

    def save_own_variables(self, store: h5py.Group) -> None:
        """tf-keras leaves a legacy optimizer's step and slots out of the file without a word."""
        for index, variable in enumerate(self._legacy_optimizer_state()):
            store[f"optimizer_{index}"] = variable.numpy()

    def load_own_variables(self, store: h5py.Group) -> None:
        state = self._legacy_optimizer_state()
        if len(state) == len(store.keys()):
            for index, variable in enumerate(state):
                assign(variable, store[f"optimizer_{index}"][()])
        elif state:
            self._optimizer_without_state = weakref.ref(self.optimizer)

    def _legacy_optimizer_state(self) -> list[Variable]:
        optimizer = getattr(self, "optimizer", None)
        if optimizer is None or not internals.optimizers.is_legacy(optimizer):
            return []
        internals.optimizers.build_legacy(optimizer, self.trainable_weights)
        slots = sorted(optimizer.get_slot_names())
        weights = self.trainable_weights
        return [
            optimizer.iterations,
            *(optimizer.get_slot(w, slot) for w in weights for slot in slots),
        ]

    def reset_metrics(self) -> None:
        super().reset_metrics()
        if self.compiled_loss is not None:
            internals.keras.loss_tracker(self).reset_state()


def _add_weight(
    layer: keras.layers.Layer, name: str, shape: list[int], dtype: str, trainable: bool
) -> Variable:
    # Each replica updates its own batch statistics, and a read gives their mean, as in Keras.
    averaged = not trainable and tf.as_dtype(dtype).is_floating
    syncing = dict(
        synchronization=tf.VariableSynchronization.ON_READ, aggregation=tf.VariableAggregation.MEAN
    )
    return layer.add_weight(
        name,
        shape,
        dtype,
        "zeros",
        trainable=trainable,
        experimental_autocast=False,
        **(syncing if averaged else {}),
    )


@register
class Tf1Schedule(PackedRate, keras.optimizers.schedules.LearningRateSchedule):
    """A TF1 learning-rate expression, as a function of the step."""


@register
class Tf1Momentum(keras.optimizers.legacy.Optimizer):
    """tf.train.MomentumOptimizer's rule: unlike Keras's SGD, it applies a new rate to old momentum."""

    _HAS_AGGREGATE_GRAD = True

    def __init__(
        self,
        learning_rate: float | Tf1Schedule,
        momentum: float,
        nesterov: bool,
        name: str = "Tf1Momentum",
        **kwargs: Any,
    ) -> None:
        super().__init__(name, **kwargs)
        self._set_hyper("learning_rate", learning_rate)
        self.momentum, self.nesterov = momentum, nesterov

    def _create_slots(self, var_list: Sequence[Variable]) -> None:
        for variable in var_list:
            self.add_slot(variable, "accumulator")

    def _resource_apply_dense(self, grad: Tensor, var: Variable, apply_state: object = None) -> Op:
        return tf.raw_ops.ResourceApplyMomentum(**self._arguments(grad, var))

    def _resource_apply_sparse(
        self, grad: Tensor, var: Variable, indices: Tensor, apply_state: object = None
    ) -> Op:
        return tf.raw_ops.ResourceSparseApplyMomentum(indices=indices, **self._arguments(grad, var))

    def _arguments(self, grad: Tensor, var: Variable) -> dict[str, Tensor | bool]:
        return dict(
            var=var.handle,
            accum=self.get_slot(var, "accumulator").handle,
            lr=self._decayed_lr(var.dtype.base_dtype),
            grad=grad,
            momentum=tf.cast(self.momentum, var.dtype.base_dtype),
            use_nesterov=self.nesterov,
        )

    def get_config(self) -> dict[str, Any]:
        rate = self._serialize_hyperparameter("learning_rate")
        return {
            **super().get_config(),
            "learning_rate": rate,
            "momentum": self.momentum,
            "nesterov": self.nesterov,
        }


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
