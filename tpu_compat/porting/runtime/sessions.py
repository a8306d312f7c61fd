"""What the port of a Session program needs in place of the Session."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tpu_compat.types import Nest, Strategy


def session_run(**specs: Any) -> Callable[..., Any]:
    """Compiles a method. As Session.run did, it takes what NumPy can convert, and gives arrays."""

    def converted(spec: Nest, value: Any) -> Nest:
        if isinstance(spec, dict):
            return {key: converted(each, value[key]) for key, each in spec.items()}
        if isinstance(spec, tuple):
            return tuple(converted(*pair) for pair in zip(spec, value, strict=True))
        if tf.is_tensor(value):
            return value
        return np.asarray(value, object if spec.dtype == tf.string else spec.dtype.as_numpy_dtype)

    def decorate(method: Callable[..., Nest]) -> Callable[..., Nest]:
        compiled = tf.function(method, input_signature=list(specs.values()), autograph=False)

        @functools.wraps(method)
        def run(self: Any, *args: Any, **kwargs: Any) -> Nest:
            given = dict(zip(specs, args), **kwargs)
            if len(args) + len(kwargs) != len(specs) or given.keys() != specs.keys():
                raise TypeError(f"{method.__name__}() takes ({', '.join(specs)}).")
            results = compiled.__get__(self, type(self))(*converted(specs, given).values())
            return tf.nest.map_structure(lambda x: x.numpy() if tf.is_tensor(x) else x, results)

        return run

    return decorate


def on_replicas(strategy: Strategy, step: Callable[..., Nest], arguments: list[Nest]) -> Nest:
    """Runs `step` on each replica, with that one's arguments. Returns each one's results."""
    if strategy.num_replicas_in_sync != len(arguments):
        raise ValueError(f"This step is for {len(arguments)} replicas. See make_trainer.")
    own = strategy.experimental_distribute_values_from_function(
        lambda replica: tuple(arguments[replica.replica_id_in_sync_group])
    )
    results = strategy.run(step, own)
    parts = [strategy.experimental_local_results(each) for each in results or ()]
    return [[each[at % len(each)] for each in parts] for at in range(len(arguments))]


def slot_of(optimizer: keras.Optimizer, weight: keras.Variable, name: str) -> keras.Variable:
    """The variable of that name which the optimizer keeps for the weight."""
    wanted = f"{weight.path.replace('/', '_')}_{name}"
    return next(each for each in optimizer.variables if each.name == wanted)
