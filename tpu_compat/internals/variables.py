"""Private parts of variables and savers."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tpu_compat import internals, patching
from tpu_compat.types import Op, Tensor, Variable

COLLECTIONS = tf.compat.v1.GraphKeys._VARIABLE_COLLECTIONS


class StoredAs(NamedTuple):
    """A variable's name and shape in a checkpoint."""

    name: str
    shape: list[int]


def uninitialized_handle(shape: tf.TensorShape, dtype: tf.DType, name: str) -> Tensor:
    create = internals.resource_variable_ops._variable_handle_from_shape_and_dtype
    return create(shape, dtype, None, name, False)


def name_resource(op: Op) -> None:
    """In a Session, all VarHandleOps without a shared name would be one variable."""
    if not op.get_attr("shared_name"):
        op._set_attr("shared_name", tf.compat.v1.AttrValue(s=op.name.encode()))


def is_in_tf1_graph(variable: Variable) -> bool:
    return getattr(variable, "_in_graph_mode", False)


def set_initializer(variable: Variable, op: Op) -> None:
    variable._initializer_op = op


def stored_as(variable: Variable) -> StoredAs:
    """A part of a partitioned variable is stored under the whole one's name."""
    whole = getattr(variable, "_save_slice_info", None)
    if whole:
        return StoredAs(whole.full_name, list(whole.full_shape))
    return StoredAs(variable.op.name, variable.shape.as_list())


def saved_by(saver: tf.compat.v1.train.Saver) -> Sequence[Variable] | Mapping[str, Variable]:
    return saver._var_list


def handles_on_tpu(variable: Variable) -> list[Tensor]:
    """Each handle by which a TPUStrategy's step may capture it."""
    packed = [] if variable._packed_var is None else [variable._packed_var.packed_handle]
    return [*packed, *(each.handle for each in variable.values)]


def restore_reference_method() -> None:
    """`variable._ref()` was the tensor to read anew or to assign to. The variable serves as both."""
    resource = internals.resource_variable_ops.BaseResourceVariable
    patching.permanent(resource, "_ref", lambda variable: variable)


def bind_as_documented() -> None:
    """tf.compat.v1.Variable's third argument is `collections`, but is taken for `validate_shape`."""
    cls = tf.compat.v1.Variable
    names = list(inspect.signature(cls.__init__).parameters)[1:]
    create = cls._variable_call.__func__

    def by_name(owner: type, *args: Any, **kwargs: Any) -> Variable | None:
        if owner is not cls:  # a subclass, which has arguments of its own
            return create(owner, *args, **kwargs)
        return create(owner, **dict(zip(names, args)), **kwargs)

    patching.permanent(cls, "_variable_call", classmethod(by_name))


def buckets_of(table: object) -> int:
    """How many ids a lookup table has for unknown keys."""
    return getattr(table, "_num_oov_buckets", 0)


def part_of(variable: Variable) -> tuple[str, list[int], list[int]]:
    """The name and the shape of the whole that a checkpoint holds, and where this part starts."""
    part = variable._save_slice_info
    if part is None:
        return variable.op.name, variable.shape.as_list(), []
    return part.full_name, [*map(int, part.full_shape)], [*map(int, part.var_offset)]
