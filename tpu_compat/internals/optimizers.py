"""Private parts of TF1's, tf-keras's and Keras 3's optimizers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tpu_compat import internals, patching
from tpu_compat.types import Gradient, KerasOptimizer, Tf1Optimizer, Variable, Weight


def tf1_argument(optimizer: Tf1Optimizer, name: str) -> Any:
    """What its constructor was given under that name."""
    return getattr(optimizer, f"_{name}")


def tf1_learning_rate(optimizer: Tf1Optimizer) -> Any:
    """A number, a tensor or a function. None if the optimizer keeps it under another name."""
    rates = (getattr(optimizer, name, None) for name in ("_lr", "_learning_rate", "learning_rate"))
    return next((rate for rate in rates if rate is not None), None)


def choose_reference_methods(stands_for_reference: Callable[[Variable], bool]) -> None:
    """An optimizer that has a method for reference variables only is called as it was in 1.15."""
    base, processor = (
        tf.compat.v1.train.Optimizer,
        internals.optimizer._DenseResourceVariableProcessor,
    )
    on_resource = processor.update_op

    def update_op(self: Any, optimizer: Tf1Optimizer, gradient: Gradient) -> Any:
        kind = "_apply_dense" if isinstance(gradient, tf.Tensor) else "_apply_sparse"
        suffixes = ("", "_duplicate_indices")
        lopsided = any(
            any(f"{kind}{suffix}" in vars(cls) for suffix in suffixes)
            and not any(f"_resource{kind}{suffix}" in vars(cls) for suffix in suffixes)
            for cls in type(optimizer).__mro__
            if cls is not base
        )
        if lopsided and stands_for_reference(self._v):
            return internals.optimizer._RefVariableProcessor(self._v).update_op(optimizer, gradient)
        return on_resource(self, optimizer, gradient)

    patching.permanent(processor, "update_op", update_op)


def is_legacy(optimizer: KerasOptimizer) -> bool:
    """Whether it is one of tf_keras.optimizers.legacy."""
    return hasattr(optimizer, "_hyper")


def is_built(optimizer: KerasOptimizer) -> bool:
    return getattr(optimizer, "built", False) or getattr(optimizer, "_built", False)


def build_legacy(optimizer: KerasOptimizer, weights: Sequence[Weight]) -> None:
    optimizer._create_all_weights(weights)


def iterations(optimizer: KerasOptimizer) -> Weight:
    """Keras 3's public property may give a tensor that is computed from this variable."""
    public = optimizer.iterations  # a legacy optimizer makes the variable only now
    return getattr(optimizer, "_iterations", public)


def learning_rate(optimizer: KerasOptimizer) -> Any:
    """A number, a variable, a schedule or a function."""
    return (
        optimizer._hyper.get("learning_rate")
        if is_legacy(optimizer)
        else getattr(optimizer, "_learning_rate", None)
    )


def current_rate_variable(optimizer: KerasOptimizer) -> Variable | None:
    """Where tf-keras keeps its schedule's latest value."""
    return getattr(optimizer, "_current_learning_rate", None)


def inverse_time_decay(optimizer: KerasOptimizer) -> float:
    """A legacy optimizer's `decay` argument."""
    return getattr(optimizer, "_initial_decay", 0.0)


def has_momentum(optimizer: KerasOptimizer) -> bool:
    return optimizer._momentum if is_legacy(optimizer) else optimizer.momentum != 0


def clipped(
    optimizer: KerasOptimizer, gradients: Sequence[Gradient], weights: Sequence[Weight]
) -> list[Gradient]:
    if hasattr(optimizer, "_clip_gradients"):
        return optimizer._clip_gradients(list(gradients))
    return [
        gradient for gradient, _ in optimizer._transform_gradients(list(zip(gradients, weights)))
    ]


def classes_that_apply_gradients() -> list[type]:
    """The optimizer classes of TF1 and tf-keras whose apply_gradients sums over replicas."""
    tf1, keras = tf.compat.v1, tf.compat.v1.keras
    return [
        tf1.train.Optimizer,
        tf1.mixed_precision.MixedPrecisionLossScaleOptimizer,
        keras.optimizers.legacy.Optimizer,
        internals.keras_loss_scaling.LossScaleOptimizer,
    ]


def give_first_rate(optimizer: KerasOptimizer, rate: object) -> None:
    """tf-keras's base class leaves this to each optimizer's constructor."""
    optimizer._learning_rate = optimizer._build_learning_rate(rate)


def place_of(optimizer: KerasOptimizer, variable: Variable) -> int:
    """A variable's index among the weights that the optimizer was built for."""
    if hasattr(optimizer, "_get_variable_index"):
        return optimizer._get_variable_index(variable)
    return optimizer._index_dict[optimizer._var_key(variable)]


def spares(optimizer: Tf1Optimizer, variable: Variable) -> bool:
    """Whether contrib's AdamW or LARS leaves a variable out of its decay."""
    if chosen := getattr(optimizer, "_decay_var_list", None):
        return not any(variable is each for each in chosen)
    return any(part in variable.name for part in getattr(optimizer, "_skip_list", None) or ())


def average_arguments(average: tf.compat.v1.train.ExponentialMovingAverage) -> tuple[Any, Any]:
    """A moving average's decay and num_updates."""
    return average._decay, average._num_updates
