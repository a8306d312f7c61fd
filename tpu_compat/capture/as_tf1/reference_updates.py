"""Lets code that was written for reference variables update the resource variables in their place.

An optimizer has one set of methods for each kind, and many of that time wrote only the first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching
from tpu_compat.capture.as_tf1 import variable_kinds
from tpu_compat.types import Tensor, Variable


def attach() -> None:
    internals.variables.restore_reference_method()
    internals.optimizers.choose_reference_methods(variable_kinds.stands_for_reference)
    for module, resource_ops in (
        (internals.gen_training_ops, internals.gen_training_ops),
        (internals.gen_state_ops, internals.gen_resource_variable_ops),
    ):
        for name, function in list(vars(module).items()):
            twin: Any = getattr(resource_ops, f"resource_{name}", None)
            if twin and "apply_" in name and not name.endswith("_fallback"):
                patching.permanent(module, name, _for_either_kind(function, _applying(twin)))
            elif name in ("scatter_div", "scatter_max", "scatter_min", "scatter_mul"):
                patching.permanent(module, name, _for_either_kind(function, _scattering(twin)))


def _is_resource(value: object) -> bool:
    return internals.resource_variable_ops.is_resource_variable(value)


def _applying(op: Callable[..., Any]) -> Callable[..., Any]:
    """The variable and its slots come first. A later argument may be a variable too, to be read."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        op_types = {name.lower(): name for name in dir(tf.raw_ops)}
        inputs = internals.op_def_registry.get(op_types[op.__name__.replace("_", "")]).input_arg
        handles = [each.name for each in inputs if each.type == tf.resource.as_datatype_enum]
        given = {**dict(zip(handles, args)), **kwargs}
        first = [given.pop(name).handle for name in handles]
        return op(*first, *args[len(handles) :], **given)

    return apply


def _scattering(op: Callable[..., Any]) -> Callable[..., Any]:
    def scatter(
        ref: Variable,
        indices: Tensor,
        updates: Tensor,
        use_locking: bool = False,
        name: str | None = None,
    ) -> Any:
        return op(ref.handle, indices, tf.convert_to_tensor(updates, ref.dtype), name)

    return scatter


def _for_either_kind(
    on_reference: Callable[..., Tensor], on_resource: Callable[..., Any]
) -> Callable[..., Tensor]:
    @functools.wraps(on_reference)
    def update(*args: Any, **kwargs: Any) -> Tensor:
        variable: Variable = args[0] if args else kwargs.get("var", kwargs.get("ref"))
        if not _is_resource(variable):
            return on_reference(*args, **kwargs)
        with tf.control_dependencies([on_resource(*args, **kwargs)]):
            return variable.read_value()

    return update
