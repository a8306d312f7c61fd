"""How a model_fn's graph is built. Both backends build the same one."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, log, scopes
from tpu_compat.graph import walk
from tpu_compat.graph.ordering import order_accesses


def attach() -> None:
    base = internals.estimator.Estimator
    create_global_step = base._create_global_step

    def create_resource_step(self: Any, graph: Any) -> Any:
        with resource_variables():
            return create_global_step(self, graph)

    base._create_global_step = create_resource_step
    base._call_model_fn = _repeatable(base._call_model_fn)


def _repeatable(call_model_fn: Any) -> Any:
    @functools.wraps(call_model_fn)
    def call(self: Any, features: Any, labels: Any, mode: str, config: Any) -> Any:
        # A model_fn may call another estimator's. Only the outermost graph is complete.
        graph = tf.get_default_graph()
        if getattr(graph, "_tpu_compat_building", False):
            return call_model_fn(self, features, labels, mode, config)
        with model_fn_scope():
            spec = call_model_fn(self, features, labels, mode, config)
        if mode == "train":
            order_accesses(walk.elements([spec.train_op, spec.loss]))
        return spec

    return call


@contextlib.contextmanager
def model_fn_scope() -> Iterator[None]:
    """Resource variables, and Keras initialisers and dropout that follow the graph's seed."""
    graph = tf.get_default_graph()
    seeds = internals.keras_backend._SEED_GENERATOR
    earlier = getattr(seeds, "generator", None)
    if graph.seed is not None:
        seeds.generator = random.Random(graph.seed)
    graph._tpu_compat_building = True
    try:
        with resource_variables(), _keras_classes_restored():
            yield
    finally:
        seeds.generator = earlier
        graph._tpu_compat_building = False


def resource_variables() -> Any:
    """A ref variable's reads alias its buffer, so no ordering could make them repeatable."""
    return tf.variable_creator_scope(lambda create, **kw: create(**{**kw, "use_resource": True}))


@contextlib.contextmanager
def _keras_classes_restored() -> Iterator[None]:
    """In a TF1 graph, tf-keras rebases each layer class it meets onto a TF1 Layer, for good.

    That would change the eager models which this process already holds.
    """
    swap = internals.keras_versions.swap_class
    swapped = []

    def noting_swap(cls: type, v2_class: type, v1_class: type, use_v2: bool) -> type:
        swapped.append((cls, v2_class, v1_class))
        return swap(cls, v2_class, v1_class, use_v2)

    try:
        with scopes.replaced(internals.keras_versions, "swap_class", noting_swap):
            yield
    finally:
        for classes in dict.fromkeys(swapped):
            swap(*classes, True)


def unpartitioned(getter: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """TPU code ignores partitioners, as TensorFlow's own does."""
    if kwargs.pop("partitioner", None) is not None:
        log.once(f"{name} is not partitioned: a TPU holds each variable whole.")
    return getter(name, *args, **kwargs)
