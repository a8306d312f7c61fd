"""Optimizers of tf.contrib.opt, with TF1's slot names."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.tf1.contrib import needs_wheel
from tpu_compat.types import Op, Tensor, Variable

__all__ = [
    "AdamWOptimizer",
    "DecoupledWeightDecayExtension",
    "LARSOptimizer",
    "LazyAdamOptimizer",
    "MomentumWOptimizer",
    "NadamOptimizer",
    "extend_with_decoupled_weight_decay",
]
_ON_REFERENCES = needs_wheel.refusing("on a reference variable")
_ON_SPARSE = needs_wheel.refusing("on a sparse gradient")


class DecoupledWeightDecayExtension:
    """Takes `weight_decay` times each weight off it before the update. The rate plays no part."""

    def __init__(self, weight_decay: float | Tensor, **kwargs: Any) -> None:
        self._weight_decay = weight_decay
        self._decayed: set[int] = set()
        super().__init__(**kwargs)

    def minimize(self, loss: Tensor, *args: Any, decay_var_list: Any = None, **kwargs: Any) -> Any:
        self._decayed = set(map(id, decay_var_list or ()))
        return super().minimize(loss, *args, **kwargs)  # type: ignore[misc]

    def apply_gradients(
        self,
        grads_and_vars: Any,
        global_step: Any = None,
        name: str | None = None,
        decay_var_list: Any = None,
    ) -> Any:
        # As in TF 1.15, this also forgets a list that was given to minimize.
        self._decayed = set(map(id, decay_var_list or ()))
        return super().apply_gradients(grads_and_vars, global_step, name)  # type: ignore[misc]

    def _decay(self, grad: Tensor, var: Variable, rows: Any = None) -> list[Any]:
        if self._decayed and id(var) not in self._decayed:
            return []
        share = tf.cast(
            self._weight_decay() if callable(self._weight_decay) else self._weight_decay,
            var.dtype.base_dtype,
        )
        # In a bare Session, the decay would otherwise race with the forward pass.
        with tf.control_dependencies([grad]):
            if rows is None:
                return [var.assign_sub(share * var)]
            return [tf.scatter_sub(var, rows, share * tf.gather(var, rows))]

    _apply_dense = _apply_sparse = _ON_REFERENCES

    def _resource_apply_dense(self, grad: Tensor, var: Variable) -> Op:
        with tf.control_dependencies(self._decay(grad, var)):
            return super()._resource_apply_dense(grad, var)  # type: ignore[misc]

    def _resource_apply_sparse(self, grad: Tensor, var: Variable, indices: Tensor) -> Op:
        with tf.control_dependencies(self._decay(grad, var, indices)):
            return super()._resource_apply_sparse(grad, var, indices)  # type: ignore[misc]


def extend_with_decoupled_weight_decay(base_optimizer: type) -> type:
    return type(
        "OptimizerWithDecoupledWeightDecay", (DecoupledWeightDecayExtension, base_optimizer), {}
    )


class AdamWOptimizer(DecoupledWeightDecayExtension, tf.train.AdamOptimizer):
    """Adam with decoupled weight decay."""

    def __init__(
        self,
        weight_decay: float | Tensor,
        learning_rate: float | Tensor = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        use_locking: bool = False,
        name: str = "AdamW",
    ) -> None:
        adam = dict(beta1=beta1, beta2=beta2, epsilon=epsilon, use_locking=use_locking, name=name)
        super().__init__(weight_decay, learning_rate=learning_rate, **adam)


class MomentumWOptimizer(DecoupledWeightDecayExtension, tf.train.MomentumOptimizer):
    """Momentum with decoupled weight decay."""

    def __init__(
        self,
        weight_decay: float | Tensor,
        learning_rate: float | Tensor,
        momentum: float | Tensor,
        use_locking: bool = False,
        name: str = "MomentumW",
        use_nesterov: bool = False,
    ) -> None:
        rest = dict(use_locking=use_locking, name=name, use_nesterov=use_nesterov)
        super().__init__(weight_decay, learning_rate=learning_rate, momentum=momentum, **rest)


def _adam_terms(adam: Any, var: Variable) -> list[Any]:
    """The two beta powers, the rate, the two betas and epsilon, in the variable's type."""
    terms = internals.optimizers.adam_terms(adam)
    return [tf.cast(term, var.dtype.base_dtype) for term in terms]


class LazyAdamOptimizer(tf.train.AdamOptimizer):
    """On a sparse gradient, only the rows that were used move, and only their moments decay."""

    _apply_sparse = _ON_REFERENCES

    def _resource_apply_sparse(self, grad: Tensor, var: Variable, indices: Tensor) -> Op:
        power1, power2, rate, beta1, beta2, epsilon = _adam_terms(self, var)
        first, second = self.get_slot(var, "m"), self.get_slot(var, "v")
        mean = beta1 * tf.gather(first, indices) + (1 - beta1) * grad
        square = beta2 * tf.gather(second, indices) + (1 - beta2) * tf.square(grad)
        step = rate * tf.sqrt(1 - power2) / (1 - power1) * mean / (tf.sqrt(square) + epsilon)
        return tf.group(
            tf.scatter_update(first, indices, mean),
            tf.scatter_update(second, indices, square),
            tf.scatter_sub(var, indices, step),
        )


class NadamOptimizer(tf.train.AdamOptimizer):
    """Adam with Nesterov momentum."""

    _apply_dense = _ON_REFERENCES
    _apply_sparse = _resource_apply_sparse = _ON_SPARSE

    def _resource_apply_dense(self, grad: Tensor, var: Variable) -> Op:
        names = ("beta1_power", "beta2_power", "lr", "beta1", "beta2", "epsilon")
        slots = {name: self.get_slot(var, name).handle for name in "mv"}
        terms = dict(zip(names, _adam_terms(self, var)))
        return tf.raw_ops.ResourceApplyAdam(
            var=var.handle, grad=grad, use_nesterov=True, **slots, **terms
        )


class LARSOptimizer(tf.train.Optimizer):
    """Momentum with a rate for each layer, in proportion to its weight norm over its gradient norm."""

    _apply_dense = _ON_REFERENCES
    _apply_sparse = _resource_apply_sparse = _ON_SPARSE

    def __init__(
        self,
        learning_rate: float | Tensor,
        momentum: float = 0.9,
        weight_decay: float = 0.0001,
        eeta: float = 0.001,
        epsilon: float = 0.0,
        name: str = "LARSOptimizer",
        skip_list: Any = None,
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(False, name)
        self._learning_rate, self._momentum, self._nesterov = learning_rate, momentum, use_nesterov
        self._weight_decay, self._trust, self._epsilon = weight_decay, eeta, epsilon
        self._skipped = skip_list or ()

    def _create_slots(self, var_list: Any) -> None:
        for var in var_list:
            self._zeros_slot(var, "momentum", self._name)

    def _resource_apply_dense(self, grad: Tensor, var: Variable) -> Op:
        rate = self._learning_rate
        if not any(word in var.name for word in self._skipped):
            weight, slope = tf.norm(var), tf.norm(grad)
            ratio = self._trust * weight / (slope + self._weight_decay * weight + self._epsilon)
            rate *= tf.where((weight > 0) & (slope > 0), ratio, tf.ones_like(ratio))
            grad += self._weight_decay * var
        return tf.raw_ops.ResourceApplyMomentum(
            var=var.handle,
            accum=self.get_slot(var, "momentum").handle,
            lr=tf.ones([], grad.dtype),
            grad=grad * rate,
            momentum=self._momentum,
            use_nesterov=self._nesterov,
        )
