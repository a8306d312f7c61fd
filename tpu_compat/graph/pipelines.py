"""How input pipelines run: never read ahead where somebody could notice, and with no tuner."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.types import Dataset, Op, Tensor

# Ops that have an effect, or read something that may change.
_OBSERVABLE = re.compile(
    "PyFunc|Generator|Variable|Resource|Rng|Queue|Iterator|Mutable|Insert|Callback|Print|Write"
    "|Stage|Timestamp"
)
# Each of these rewrites of tf.data's works ahead of the reader, unasked.
_READING_AHEAD = (
    "inject_prefetch",
    "map_parallelization",
    "map_and_batch_fusion",
    "parallel_batch",
)


def attach() -> None:
    """TF1 code builds its iterators in a graph. Eager code keeps tf.data's own defaults."""
    internals.datasets.before_iterating(
        lambda dataset: dataset if tf.executing_eagerly() else untuned(as_written(dataset))
    )
    internals.datasets.for_each_device(untuned)


def untuned(dataset: Dataset) -> Dataset:
    """Each AUTOTUNE gets as many calls as there are cores, which is the most that it could get.

    tf.data's tuning thread can miss the call to stop, and whatever ends the iterator then waits
    for up to a minute. Options that the user has set stay.
    """
    chosen, options = internals.datasets.options_of(dataset).autotune, tf.data.Options()
    if chosen != options.autotune:
        return dataset
    options.autotune.enabled = False
    options.autotune.initial_parallelism = os.cpu_count()
    return internals.datasets.with_options(dataset, options)


def as_written(dataset: Dataset) -> Dataset:
    """If it is observable, it then works ahead only where it has a prefetch or parallel calls."""
    variant = internals.datasets.variant_of(dataset)
    if not (has_effects(variant) if tf.is_symbolic_tensor(variant) else is_observable(dataset)):
        return dataset
    chosen, options = internals.datasets.options_of(dataset), tf.data.Options()
    for name in _READING_AHEAD:
        if getattr(chosen.experimental_optimization, name) is None:
            setattr(options.experimental_optimization, name, False)
    return internals.datasets.with_options(dataset, options)


def has_effects(variant: Tensor) -> bool:
    """Whether a dataset in a graph has effects, or reads state."""
    return any_observable(walk.ancestors([variant]))


def any_observable(ops: Iterable[Op]) -> bool:
    return any(_OBSERVABLE.search(node.op) for node in walk.all_nodes(ops))


def may_read_ahead(variants: Iterable[Tensor]) -> bool:
    return not any(map(has_effects, variants))


def is_observable(dataset: Dataset) -> bool:
    """The same, of an eager dataset. A part that cannot be looked into counts as such."""
    if internals.datasets.is_opaque(dataset):
        return True
    graphs = internals.datasets.function_graphs(dataset)
    return any_observable(op for graph in graphs for op in graph.get_operations()) or any(
        map(is_observable, internals.datasets.sources_of(dataset))
    )
