"""What we need to know about a tf.compat.v1.train optimizer."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import patching
from tpu_compat.internals import optimizers as private
from tpu_compat.types import Gradient, Op, Tensor, Tf1Optimizer, Variable

Pairs = Iterable[tuple[Gradient, Variable]]


class Application(NamedTuple):
    """One call of apply_gradients."""

    optimizer: Tf1Optimizer
    pairs: list[tuple[Gradient, Variable]]
    is_stock: bool  # it went through tf.train.Optimizer's own method


def unwrapped(optimizer: Tf1Optimizer) -> Tf1Optimizer:
    """Without its CrossShardOptimizer: a Task takes the mean over the replicas by itself."""
    if not isinstance(optimizer, tf.tpu.CrossShardOptimizer):
        return optimizer
    if private.tf1_argument(
        optimizer, "reduction"
    ) != tf.losses.Reduction.MEAN or private.tf1_argument(optimizer, "group_assignment"):
        raise ValueError(
            "A Task averages gradients over all replicas, so CrossShardOptimizer's `reduction` and "
            "`group_assignment` cannot apply. Pass the inner optimizer, and scale the loss."
        )
    return private.tf1_argument(optimizer, "opt")


def summing_gradients() -> AbstractContextManager[None]:
    """Under a strategy, a TF1 optimizer sums its gradients over the replicas by itself."""

    def apply_sums(
        apply: Callable[..., Op], optimizer: Tf1Optimizer, pairs: Pairs, *args: Any, **kwargs: Any
    ) -> Op:
        summed = [
            (g if g is None or _is_sum(g) else tf.tpu.cross_replica_sum(g), v) for g, v in pairs
        ]
        return apply(optimizer, summed, *args, **kwargs)

    return patching.intercepted(tf.train.Optimizer, "apply_gradients", apply_sums)


@contextlib.contextmanager
def noting_applications(applications: list[Application]) -> Iterator[None]:
    """Add each call of apply_gradients to the list, but for those that only wrap another."""

    def noted(
        cls: type, apply: Callable[..., Op], optimizer: Tf1Optimizer, *args: Any, **kwargs: Any
    ) -> Op:
        pairs = list(args[0] if args else kwargs.pop("grads_and_vars"))
        count, present = len(applications), [(g, v) for g, v in pairs if g is not None]
        update = apply(optimizer, pairs, *args[1:], **kwargs)
        if len(applications) == count:
            applications.append(Application(optimizer, present, cls is tf.train.Optimizer))
        return update

    with contextlib.ExitStack() as stack:
        classes = [tf.train.Optimizer]
        for cls in classes:
            classes += [each for each in cls.__subclasses__() if each not in classes]
            if "apply_gradients" in vars(cls):
                handler = functools.partial(noted, cls)
                stack.enter_context(patching.intercepted(cls, "apply_gradients", handler))
        yield


def _is_sum(gradient: Gradient) -> bool:
    return isinstance(gradient, tf.Tensor) and gradient.op.type == "CrossReplicaSum"


def rate_of(optimizer: Tf1Optimizer) -> Tensor | None:
    """The learning rate as a tensor of the current graph, or None if it is kept elsewhere."""
    rate = private.tf1_learning_rate(optimizer)
    if rate is not None and not (callable(rate) or tf.is_tensor(rate) or np.isscalar(rate)):
        return None  # such as a rate for each layer
    return None if rate is None else tf.convert_to_tensor(rate() if callable(rate) else rate)
