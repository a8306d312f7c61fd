"""The ops by which TF1's optimizers update a variable, for a step that no Keras optimizer can take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import keras
from keras import ops

from tpu_compat.porting.runtime.on_jax.arrays import NO_ROW, checked_ids
from tpu_compat.porting.runtime.on_jax.gradients import IndexedSlices
from tpu_compat.porting.runtime.on_jax.scopes import Scope
from tpu_compat.types import Tensor


def scatter_add(variable: keras.Variable, rows: Tensor, indices: Tensor) -> None:
    ids, row = ops.reshape(indices, [-1, 1]), variable.shape[1:]
    rows = ops.reshape(ops.broadcast_to(rows, (*ops.shape(indices), *row)), [-1, *row])
    counts = ops.reshape(ids != NO_ROW, [-1, *[1] * len(row)])
    ids = checked_ids(ids, variable.shape[0])
    rows = ops.cast(ops.where(counts, rows, ops.zeros_like(rows)), variable.dtype)
    variable.assign_add(ops.scatter(ops.cast(ids, "int32"), rows, variable.shape))


def scatter_sub(variable: keras.Variable, rows: Tensor, indices: Tensor) -> None:
    scatter_add(variable, -rows, indices)


def scatter_update(variable: keras.Variable, rows: Tensor, indices: Tensor) -> None:
    """What is meant for NO_ROW goes to a spare row."""
    spare = ops.concatenate([variable, variable[:1]])
    ids = checked_ids(indices, variable.shape[0])
    ids = ops.cast(ops.where(indices == NO_ROW, variable.shape[0], ids), "int32")
    variable.assign(ops.scatter_update(spare, ids[..., None], rows)[:-1])


def on_rows(
    apply: Callable[..., None], var: Any, grad: Tensor, indices: Tensor, **given: Any
) -> None:
    """The sparse form of an update: only the listed rows of the weight and its slots change."""
    gradient = IndexedSlices(grad, indices, var.shape)
    with Scope() as scope:
        apply(var=var, grad=jnp.asarray(gradient), **given)
    for each in scope.written.values():
        each.assign(jnp.where(gradient.used(), scope.get_current_value(each), each.value))


def apply_gradient_descent(var: Any, alpha: Any, grad: Tensor) -> None:
    var.assign_sub(alpha * grad)


def apply_momentum(
    var: Any, accum: Any, lr: Any, grad: Tensor, momentum: Any, use_nesterov: bool = False
) -> None:
    accum.assign(accum * momentum + grad)
    var.assign_sub(lr * (grad + accum * momentum if use_nesterov else accum))


def apply_keras_momentum(
    var: Any, accum: Any, lr: Any, grad: Tensor, momentum: Any, use_nesterov: bool = False
) -> None:
    accum.assign(accum * momentum - grad * lr)
    var.assign_add(accum * momentum - grad * lr if use_nesterov else accum)


def apply_adam(
    var: Any,
    m: Any,
    v: Any,
    beta1_power: Any,
    beta2_power: Any,
    lr: Any,
    beta1: Any,
    beta2: Any,
    epsilon: Any,
    grad: Tensor,
    use_nesterov: bool = False,
) -> None:
    m.assign_add((grad - m) * (1 - beta1))
    v.assign_add((ops.square(grad) - v) * (1 - beta2))
    mean = grad * (1 - beta1) + beta1 * m if use_nesterov else m
    rate = lr * ops.sqrt(1 - beta2_power) / (1 - beta1_power)
    var.assign_sub(mean * rate / (ops.sqrt(v) + epsilon))


def apply_ada_max(
    var: Any,
    m: Any,
    v: Any,
    beta1_power: Any,
    lr: Any,
    beta1: Any,
    beta2: Any,
    epsilon: Any,
    grad: Tensor,
) -> None:
    m.assign_add((grad - m) * (1 - beta1))
    v.assign(ops.maximum(beta2 * v, ops.abs(grad)))
    var.assign_sub(lr / (1 - beta1_power) * (m / (v + epsilon)))


def apply_adagrad(var: Any, accum: Any, lr: Any, grad: Tensor) -> None:
    apply_adagrad_v2(var, accum, lr, 0.0, grad)


def apply_adagrad_v2(var: Any, accum: Any, lr: Any, epsilon: Any, grad: Tensor) -> None:
    accum.assign_add(ops.square(grad))
    var.assign_sub(grad * lr / (ops.sqrt(accum) + epsilon))


def shrunk(moved: Tensor, rate: Any, l1: Any, l2: Any) -> Tensor:
    return ops.sign(moved) * ops.relu(ops.abs(moved) - rate * l1) / (1 + rate * l2)


def apply_proximal_gradient_descent(var: Any, alpha: Any, l1: Any, l2: Any, grad: Tensor) -> None:
    var.assign(shrunk(var - alpha * grad, alpha, l1, l2))


def apply_proximal_adagrad(var: Any, accum: Any, lr: Any, l1: Any, l2: Any, grad: Tensor) -> None:
    accum.assign_add(ops.square(grad))
    apply_proximal_gradient_descent(var, lr * ops.rsqrt(accum), l1, l2, grad)


def apply_adadelta(
    var: Any, accum: Any, accum_update: Any, lr: Any, rho: Any, epsilon: Any, grad: Tensor
) -> None:
    accum.assign(accum * rho + ops.square(grad) * (1 - rho))
    change = ops.sqrt(accum_update + epsilon) * ops.rsqrt(accum + epsilon) * grad
    var.assign_sub(change * lr)
    accum_update.assign(accum_update * rho + ops.square(change) * (1 - rho))


def apply_rms_prop(
    var: Any, ms: Any, mom: Any, lr: Any, rho: Any, momentum: Any, epsilon: Any, grad: Tensor
) -> None:
    apply_centered_rms_prop(var, None, ms, mom, lr, rho, momentum, epsilon, grad)


def apply_centered_rms_prop(
    var: Any,
    mg: Any,
    ms: Any,
    mom: Any,
    lr: Any,
    rho: Any,
    momentum: Any,
    epsilon: Any,
    grad: Tensor,
) -> None:
    spread = ms.assign_add((ops.square(grad) - ms) * (1 - rho))
    if mg is not None:
        spread -= ops.square(mg.assign_add((grad - mg) * (1 - rho)))
    var.assign_sub(mom.assign(mom * momentum + grad * lr / ops.sqrt(spread + epsilon)))


def apply_ftrl(
    var: Any, accum: Any, linear: Any, grad: Tensor, lr: Any, l1: Any, l2: Any, lr_power: Any
) -> None:
    apply_ftrl_v2(var, accum, linear, grad, lr, l1, l2, 0.0, lr_power)


def apply_ftrl_v2(
    var: Any,
    accum: Any,
    linear: Any,
    grad: Tensor,
    lr: Any,
    l1: Any,
    l2: Any,
    l2_shrinkage: Any,
    lr_power: Any,
) -> None:
    both = accum.value, accum.assign_add(ops.square(grad))
    old, new = (ops.where(lr_power == -0.5, ops.sqrt(x), x**-lr_power) for x in both)
    linear.assign_add(grad + 2 * l2_shrinkage * var - (new - old) / lr * var)
    var.assign(ops.divide_no_nan(ops.clip(linear, -l1, l1) - linear, new / lr + 2 * l2))
