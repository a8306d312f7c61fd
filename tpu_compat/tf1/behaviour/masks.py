"""Masks reach fewer places than they do today."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.tf1.behaviour.mending import Mend, arguments
from tpu_compat.types import KerasModel, Nest, Tensor


def _without_the_inputs_mask(call: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    given = arguments(call, *args, **kwargs)
    if given["mask"] is internals.old_keras.mask_of(given["inputs"]):
        given["mask"] = None
    return call(**given)


def _ending_the_mask(
    plain: Callable[..., None], layer: KerasModel, /, *args: Any, **kwargs: Any
) -> None:
    plain(layer, *args, **kwargs)
    layer.supports_masking = False


def _loss_weights(
    weigh: Callable[..., Tensor], losses: Tensor, weights: Tensor, mask: Tensor, reduction: str
) -> Tensor:
    """A loss ignores its input's mask. `fit` applies it, and still averages over all positions."""
    return weigh(losses, weights, internals.old_keras.mask_of(losses), reduction)


def _each_step(
    call: Callable[..., Tensor],
    layer: KerasModel,
    inputs: Nest,
    training: Nest = None,
    mask: Nest = None,
) -> Tensor:
    """TimeDistributed takes some layers through a loop, which did not see the mask."""
    loops = _has_fixed_batch(inputs) and not internals.old_keras.always_reshapes(layer)
    return call(layer, inputs, training, None if loops else mask)


def _mask_of_each_step(
    compute: Callable[..., Tensor], layer: KerasModel, inputs: Nest, mask: Nest = None
) -> Tensor:
    return mask if _has_fixed_batch(inputs) else compute(layer, inputs, mask)


def _has_fixed_batch(inputs: Nest) -> bool:
    return bool(tf.nest.flatten(inputs)[0].shape[0])


MENDS = [
    Mend("keras.layers.TimeDistributed.call", _each_step),
    Mend("keras.layers.TimeDistributed.compute_mask", _mask_of_each_step),
    Mend("keras.layers.BatchNormalization.call", _without_the_inputs_mask),
    Mend("keras.layers.Softmax.call", _without_the_inputs_mask),
    Mend("keras.layers.ReLU.__init__", _ending_the_mask),
    Mend(internals.old_keras.APPLY_VALID_MASK, _loss_weights),
]
