"""Puts parity's switches behind JAX's random numbers, ReLUs and max pools, as a step is traced."""

from __future__ import annotations

import contextlib
import functools
import itertools
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from tpu_compat import patching
from tpu_compat.parity.draws import numbers
from tpu_compat.parity.draws.sites import Site, Sites
from tpu_compat.parity.reference.messages import ReplicaStep
from tpu_compat.parity.reference.near_switches import NEAR_A_SWITCH
from tpu_compat.types import Tensor

# Takes a draw's kind, its real numbers, and what else they depend on.
Switch = Callable[..., Tensor]
_UNKEYED = "gamma beta binomial poisson dirichlet choice exponential gumbel laplace".split()


@contextlib.contextmanager
def switched(switch: Switch, unkeyed: Callable[[str], object] = str) -> Iterator[None]:
    """Meanwhile, jax.random's results pass through `switch`, as TensorFlow's ops would give them."""
    real_uniform = jax.random.uniform

    def uniform(
        real: Any,
        key: Any,
        shape: Any = (),
        dtype: Any = "float32",
        minval: Any = 0.0,
        maxval: Any = 1.0,
        **more: Any,
    ) -> Tensor:
        return switch(numbers.UNIFORM, real(key, shape, dtype)) * (maxval - minval) + minval

    def bernoulli(real: Any, key: Any, p: Any = 0.5, shape: Any = None, **more: Any) -> Tensor:
        """TensorFlow's dropout keeps the other end of the uniform numbers."""
        shape = np.shape(p) if shape is None else shape
        return switch(numbers.UNIFORM, real_uniform(key, shape, "float32")) >= 1 - p

    def plain(kind: str, real: Any, *args: Any, **kwargs: Any) -> Tensor:
        return switch(kind, real(*args, **kwargs))

    def randint(real: Any, key: Any, shape: Any, minval: Any, maxval: Any, **more: Any) -> Tensor:
        return switch(numbers.INTEGER, real(key, shape, minval, maxval, **more), minval, maxval)

    def categorical(real: Any, key: Any, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        drawn = real(key, logits, *args, **kwargs)
        return switch(numbers.CATEGORICAL, drawn, logits.reshape(len(drawn), -1))

    def permutation(real: Any, key: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return switch(numbers.PERMUTATION, real(key, x, *args, **kwargs), x)

    def other(real: Any, *args: Any, **kwargs: Any) -> Tensor:
        unkeyed(real.__name__)
        return real(*args, **kwargs)

    handlers: dict[str, Any] = {
        **{each.__name__: each for each in (uniform, bernoulli, randint, categorical, permutation)},
        "normal": functools.partial(plain, numbers.NORMAL),
        "truncated_normal": functools.partial(plain, numbers.TRUNCATED),
        **dict.fromkeys(_UNKEYED, other),
    }
    with contextlib.ExitStack() as stack:
        for name, handler in handlers.items():
            stack.enter_context(patching.intercepted(jax.random, name, handler))
        yield


def fixed(kind: str, real: Tensor, *_: Any) -> Tensor:
    """The switch for initialisers."""
    if kind not in numbers.FLOAT_KINDS:
        return real
    return jnp.asarray(numbers.floats(kind, numbers.FIXED, real.shape, real.dtype), real.dtype)


def _called(function: Callable[..., np.ndarray], like: Tensor, *given: Any) -> Tensor:
    def call(*values: Any) -> np.ndarray:
        return np.asarray(function(*map(np.asarray, values)), like.dtype).reshape(like.shape)

    given = jax.lax.stop_gradient((like, *given))
    shape = jax.ShapeDtypeStruct(like.shape, like.dtype)
    return jax.pure_callback(call, shape, *given, vmap_method="sequential")


class Interception:
    """A compiled step asks it at each run, so it may serve one candidate after another."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.sites = Sites()
        self.unkeyed: dict[str, None] = {}
        self.reference: Sequence[ReplicaStep] = ()

    def _place(self) -> str:
        frames = [
            each for each in traceback.extract_stack() if Path(each.filename).parent == self._folder
        ]
        own = [each for each in frames if Path(each.filename).stem in ("model", "train")]
        return "".join(f"{Path(each.filename).name}:{each.lineno}" for each in own[-1:])

    def drawing(self, first: int = 0) -> contextlib.AbstractContextManager[None]:
        indices = itertools.count(first)

        def switch(kind: str, real: Tensor, *given: Any) -> Tensor:
            index = next(indices)
            site = Site(index, index, kind, tf.compat.v1.NodeDef(name=self._place()))
            return _called(
                lambda own, *rest: self.sites.draw_at(site, [own], [*rest])[0], real, *given
            )

        return switched(switch, lambda name: self.unkeyed.setdefault(f"{name} at {self._place()}"))

    @contextlib.contextmanager
    def switching(self) -> Iterator[None]:
        """ReLUs and max pools fall as the reference's did, where round-off decides."""

        def relu(real: Any, x: Tensor) -> Tensor:
            return real(x + _called(self._towards_relu, x) if x.dtype == "float32" else x)

        def pool(real: Any, x: Tensor, first: Any, join: Any, *args: Any, **kwargs: Any) -> Tensor:
            def pooled(values: Tensor) -> Tensor:
                return real(values, first, join, *args, **kwargs)

            if join is not jax.lax.max or x.dtype != "float32":
                return pooled(x)
            wins = jax.grad(lambda values: pooled(values).sum())(jax.lax.stop_gradient(x))
            return pooled(x + _called(self._towards_pool, x, wins))

        with (
            patching.intercepted(jax.nn, "relu", relu),
            patching.intercepted(jax.nn, "relu6", relu),
            patching.intercepted(jax.lax, "reduce_window", pool),
        ):
            yield

    def _towards_relu(self, x: np.ndarray) -> np.ndarray:
        """Towards the first of the reference's that has its size and all but these values."""
        flat, change = x.ravel(), np.zeros(x.size, x.dtype)
        reach = NEAR_A_SWITCH * np.abs(flat).max(initial=0)
        for size, places, values in (e for each in self.reference for e in each.get("relus", ())):
            if size == x.size and (np.abs(flat[places] - values) <= reach).all():
                change[places] = values - flat[places]
                break
        return change

    def _towards_pool(self, x: np.ndarray, wins: np.ndarray) -> np.ndarray:
        """By round-off's reach: up where the reference's won more windows, down where fewer."""
        pools = (each for replica in self.reference for each in replica.get("pools", ()))
        alike = (each.reshape(x.shape) for each in pools if each.size == x.size)
        theirs = min(alike, key=lambda each: np.count_nonzero(each != wins), default=wins)
        return NEAR_A_SWITCH * np.abs(x).max(initial=0) * np.sign(theirs - wins)
