"""Private parts of tf-keras's and Keras 3's layers and models."""

from __future__ import annotations

import collections
import contextlib
import copy
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from tpu_compat import internals, patching
from tpu_compat.types import KerasModel, Nest, Variable, Weight


def is_keras_3(thing: object) -> bool:
    return any(cls.__module__.startswith("keras.") for cls in type(thing).__mro__)


def tf_variable(weight: Weight) -> Variable:
    """The tf.Variable inside a Keras 3 variable, or the weight itself. Under JAX there is none."""
    return weight._value if is_keras_3(weight) and hasattr(weight._value, "assign") else weight


def layer_seeds() -> random.Random | None:
    """Where tf-keras's initialisers and dropout get their seeds. None: Python's own generator."""
    return getattr(internals.keras_backend._SEED_GENERATOR, "generator", None)


def seeding_layers_from(generator: random.Random | None) -> AbstractContextManager[None]:
    seeds = internals.keras_backend._SEED_GENERATOR
    vars(seeds).setdefault("generator", None)  # each thread starts without the attribute
    return patching.scoped(seeds, "generator", generator)


@contextlib.contextmanager
def fresh_names() -> Iterator[None]:
    """Make the first Dense `dense` again, so that checkpoint names do not depend on history."""
    with contextlib.ExitStack() as stack:
        if "tf_keras" in sys.modules:
            backend = internals.keras_backend
            counts: dict[object, int] = collections.defaultdict(int)
            stack.enter_context(
                patching.intercepted(backend, "get_default_graph_uid_map", lambda _: counts)
            )
            stack.enter_context(patching.scoped(backend, "OBSERVED_NAMES", set()))
        if "keras" in sys.modules:
            state = internals.keras_3_state
            stack.callback(
                state.set_global_attribute,
                "object_name_uids",
                state.get_global_attribute("object_name_uids"),
            )
            state.set_global_attribute("object_name_uids", None)
        yield


@contextlib.contextmanager
def classes_restored() -> Iterator[None]:
    """In a TF1 graph, tf-keras rebases each layer class it meets onto a TF1 Layer, for good.

    That would change the eager models which this process already holds.
    """
    swapped = []

    def noting_swap(
        swap: Callable[..., type], cls: type, v2_class: type, v1_class: type, use_v2: bool
    ) -> type:
        swapped.append((cls, v2_class, v1_class))
        return swap(cls, v2_class, v1_class, use_v2)

    try:
        with patching.intercepted(internals.keras_versions, "swap_class", noting_swap):
            yield
    finally:
        for classes in dict.fromkeys(swapped):
            internals.keras_versions.swap_class(*classes, True)


def with_mean_on_replicas(loss: Any) -> Any:
    """A tf-keras Loss refuses to take a mean under a strategy, unless it is told that it may."""
    if hasattr(loss, "_allow_sum_over_batch_size"):
        loss = copy.copy(loss)
        loss._allow_sum_over_batch_size = True
    return loss


def loss_tracker(model: KerasModel) -> Any:
    """The Mean metric in which a compiled model keeps its loss."""
    return model._loss_tracker if is_keras_3(model) else model.compiled_loss._total_loss_mean


def has_compiled_metrics(model: KerasModel) -> bool:
    if is_keras_3(model):
        return bool(model._compile_metrics)
    return model.compiled_metrics._metrics is not None


def set_save_spec(model: KerasModel, specs: Nest) -> None:
    """The inputs with which tf-keras exports a model that was never called."""
    model._set_save_spec(specs)


def pass_inputs_unchanged(model: KerasModel) -> None:
    """Keras 3 would convert each input to a tensor of the model's float type, or refuse it."""
    model._convert_input_args = False
    model._allow_non_tensor_positional_args = True


def sublayers(layer: KerasModel) -> list[KerasModel]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def own_weights(layer: KerasModel) -> list[Weight]:
    """Without those of its sublayers. Trainable ones first, each group in creation order."""
    below = {id(weight) for child in sublayers(layer) for weight in all_weights(child)}
    return [weight for weight in all_weights(layer) if id(weight) not in below]


def all_weights(layer: KerasModel) -> list[Weight]:
    try:
        return list(layer.weights)
    except ValueError:  # a tf-keras Model that was never called
        return []


def set_constraint(weight: Weight, constraint: Callable[..., Any]) -> None:
    weight._constraint = constraint


def cell_settings(cell: object) -> dict[str, Any]:
    """The constructor's arguments that a TF1 RNN cell has kept."""
    return {name.lstrip("_"): value for name, value in vars(cell).items()}
