"""How code that assigns to Keras variables becomes a pure function."""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import keras
import numpy as np

from tpu_compat.types import Nest


def on_jax() -> bool:
    return keras.backend.backend() == "jax"


def of_tensorflow(name: str) -> Any:
    return operator.attrgetter(name)(importlib.import_module("tensorflow"))


def arrays_of(nest: Nest) -> Nest:
    """With each variable's value in its place."""
    return jax.tree.map(lambda x: x.value if isinstance(x, keras.Variable) else x, nest)


def like(name: str) -> Callable[[Any], Any]:
    """Marks JAX's version of tf.NAME. On Keras's TensorFlow backend, that function itself runs."""

    def chosen(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def on_arrays(*args: Any, **kwargs: Any) -> Any:
            return function(*arrays_of(args), **arrays_of(kwargs))

        return on_arrays if on_jax() else of_tensorflow(name)

    return chosen


def known(compute: Callable[[], Nest]) -> Nest:
    """A value that shapes alone decide, computed while the step is traced, as a shape must be."""
    if not on_jax():
        return compute()
    with jax.ensure_compile_time_eval():
        found = jax.tree.map(np.asarray, compute())
    return jax.tree.map(lambda x: x.item() if x.dtype == "int32" and not x.ndim else x[()], found)


class Scope(keras.StatelessScope):
    """Inside it, variables have the given values, or else the outer scope's, and keep what they had.

    Attributes:
      written: the variables that were assigned to, by their ids.
      summaries: what `summary` was given.
    """

    active: Any = []

    def __init__(self, values: Iterable[tuple[keras.Variable, Any]] = ()) -> None:
        super().__init__(list(values), collect_losses=True)
        self.written: dict[int, keras.Variable] = {}
        self.summaries: dict[Any, Any] = {}

    def __enter__(self) -> Any:
        self.active.append(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self.active.pop()
        super().__exit__(*error)

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        super().add_update(update)
        self.written[id(update[0])] = update[0]

    def get_current_value(self, variable: keras.Variable) -> Any:
        own, outer = super().get_current_value(variable), self.original_scope
        return outer.get_current_value(variable) if own is None and outer else own


def purely(function: Callable[..., Nest], variables: list[keras.Variable]) -> Callable[..., Any]:
    """`function` as one that first takes these variables' values, and first gives their new ones."""

    def pure(values: list[Any], *args: Nest) -> tuple[list[Any], Nest]:
        with Scope(zip(variables, values, strict=True)):
            result = arrays_of(function(*args))
            return arrays_of(variables), result

    return pure


def assign_all(variables: Iterable[keras.Variable], values: Iterable[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def written_by(function: Callable[..., Nest], *args: Nest) -> list[keras.Variable]:
    """The variables that a call would assign to. Dropout's seeds are among them."""
    scope = Scope()

    def tried(*given: Nest) -> None:
        with scope:
            function(*given)

    jax.eval_shape(tried, *args)
    return list(scope.written.values())


def summary(kind: str, tag: str, value: Any, max_outputs: int = 0) -> None:
    """Hand the loop a "scalar", a "histogram" or an "image" for TensorBoard, or a value to "log"."""
    Scope.active[-1].summaries[kind, tag, max_outputs] = arrays_of(value)


def first_call(model: keras.Model, traces: bool = False, **given: Nest) -> None:
    """Make the weights. With `traces`, TensorFlow needs a real trace, since branches assign to some."""
    if on_jax():
        return first_call_on_jax(model, given)
    if not traces:
        return model(**given, training=True)
    spec, function = of_tensorflow("TensorSpec"), of_tensorflow("function")
    specs = keras.tree.map_structure(lambda x: x if x is None else spec(x.shape, x.dtype), given)
    function(lambda each: model(**each, training=True)).get_concrete_function(specs)


def first_call_on_jax(model: keras.Model, given: Nest) -> None:
    """JAX needs a number for each open size. No weight depends on it, but a model may not take any."""

    def sized(rows: int, length: int, each: Any) -> Any:
        if each is None:
            return None
        shape = [size or (length if at else rows) for at, size in enumerate(each.shape)]
        return keras.KerasTensor(shape, each.dtype)

    failures = []
    for sizes in (8, 16), (12, 3), (480, 256):
        try:
            return model(
                **keras.tree.map_structure(functools.partial(sized, *sizes), given), training=True
            )
        except (TypeError, ValueError, RuntimeError) as error:
            failures.append(error)
    raise failures[0]
