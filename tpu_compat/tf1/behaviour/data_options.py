"""The fields that tf.data.Options has lost. Setting a field that it lacks is an error.

Only `auto_shard` decided which elements came. The others tuned speed or gathered statistics, so
they are kept and have no effect.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpu_compat import patching

_TUNING = (
    "autotune",
    "autotune_algorithm",
    "autotune_buffers",
    "autotune_cpu_budget",
    "filter_with_random_uniform_fusion",
    "hoist_random_uniform",
)


@dataclasses.dataclass(slots=True)
class _Vectorization:
    """`experimental_optimization.map_vectorization`."""

    enabled: bool | None = None
    use_choose_fastest: bool | None = None


@dataclasses.dataclass(slots=True)
class _Statistics:
    """`experimental_stats`."""

    aggregator: object = None
    counter_prefix: str = ""
    latency_all_edges: bool | None = None
    prefix: str = ""


def attach() -> None:
    experimental = tf.data.experimental
    for name in _TUNING:
        patching.permanent(experimental.OptimizationOptions, name, None)
    patching.permanent(tf.data.Options, "experimental_stateful_whitelist", None)
    _add_group(experimental.OptimizationOptions, "map_vectorization", _Vectorization)
    _add_group(tf.data.Options, "experimental_stats", _Statistics)
    patching.permanent(experimental.DistributeOptions, "auto_shard", property(_shards, _set_shards))


def _add_group(owner: type, name: str, make: Callable[[], object]) -> None:
    group = functools.cached_property(lambda _: make())
    group.__set_name__(owner, name)
    patching.permanent(owner, name, group)


def _shards(options: Any) -> bool:
    return options.auto_shard_policy != tf.data.experimental.AutoShardPolicy.OFF


def _set_shards(options: Any, wanted: bool) -> None:
    policies = tf.data.experimental.AutoShardPolicy
    options.auto_shard_policy = policies.AUTO if wanted else policies.OFF
