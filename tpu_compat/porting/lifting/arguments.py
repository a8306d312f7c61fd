"""The expression that stands for a Python value which a call was given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow.compat.v2 as tf

from tpu_compat import internals
from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting.table import Declined
from tpu_compat.porting.lifting.values import Values, steps_into
from tpu_compat.porting.tracing.numbers import as_number
from tpu_compat.porting.tracing.records import key_of
from tpu_compat.types import Tensor

_SPECS = (tf.io.FixedLenFeature, tf.io.FixedLenSequenceFeature, tf.io.VarLenFeature)


class Arguments(Values):
    """Writes variables, numbers, containers and composite tensors."""

    def operand(self, value: Any, hint: str = "") -> ir.Expr:
        """The same for keras.ops, which takes Keras's own variables."""
        written = self.argument(value, hint)
        return self.variable(written.name) if isinstance(written, ir.Var) else written

    def argument(self, value: Any, hint: str = "") -> ir.Expr:
        """Any Python value that a call was given."""
        if isinstance(value, tf.Variable):
            if not internals.variables.is_in_tf1_graph(value):
                raise Declined("it takes a variable from outside the graph")
            # What an assignment returns is a variable too, but its op is the assignment.
            return self.variable(self.variable_name(value.handle) or value.op.name, raw=True)
        if isinstance(value, tf.Tensor):
            return self.natural(value, hint)
        if (steps := steps_into(value)) is not None:
            return self._composite(value, steps)
        if (number := as_number(value)) is not None and not isinstance(value, np.generic):
            return constants.number(number, self.place, hint)
        if value is None or isinstance(value, str | bytes | bool):
            return ir.Lit(value, hint)
        if isinstance(value, tf.DType) or (
            isinstance(value, type) and issubclass(value, np.generic)
        ):
            return constants.tf_dtype(tf.as_dtype(value).name)
        if isinstance(value, tf.TensorShape):
            return ir.invoke(
                "tf.TensorShape", self.argument(None if value.rank is None else value.as_list())
            )
        if isinstance(value, tf.compat.v1.Dimension):
            return ir.Lit(None)
        if hasattr(value, "__array__"):  # as a column of pandas has
            return self._array(np.asarray(value), hint)
        return self._container(value, hint)

    def _array(self, array: np.ndarray, hint: str) -> ir.Expr:
        if not 0 < array.size <= constants.MOST_WRITTEN or array.dtype.kind not in "biuf":
            return constants.stored(array, self.place, hint, self.shared)
        written = constants.written_out(array, self.place, hint)
        if array.dtype.name in constants.NATURAL and not array.ndim:
            return written
        return ir.invoke("np.array", written, ir.Const(array.dtype.name))

    def _container(self, value: Any, hint: str) -> ir.Expr:
        if isinstance(value, _SPECS):
            fields = dict(zip(value._fields, value))
            given = {k: self.argument(v, k) for k, v in fields.items() if v is not None}
            return ir.invoke(f"tf.io.{type(value).__name__}", **given)
        if isinstance(value, tf.TensorSpec):
            sizes = None if value.shape.rank is None else value.shape.as_list()
            return ir.invoke("tf.TensorSpec", ir.Const(sizes), self.argument(value.dtype))
        if isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
            return ir.keyed((key, self.argument(each, str(key))) for key, each in value.items())
        if not isinstance(value, list | tuple | range):
            raise Declined(f"it takes a {type(value).__name__}")
        if len(value) > 4 * constants.MOST_WRITTEN and not [*self.tensors_in(list(value))]:
            if isinstance(value, list | range) and (array := as_array(value)) is not None:
                return constants.stored(array, self.place, hint, self.shared)
        items: list[ir.Expr] = [self.argument(each, hint) for each in value]
        numbers = [as_number(each) for each in value]
        for at, source in enumerate(self.place.sources_of(numbers) if "axis" not in hint else ()):
            if isinstance(item := items[at], ir.Lit):
                items[at] = ir.Lit(item.value, hint, source)
        return ir.tupled(items) if isinstance(value, tuple) else ir.listed(items)

    def _composite(self, value: Any, steps: dict[ir.Path, Tensor]) -> ir.Expr:
        resolved = [self.outermost(tensor) for tensor in steps.values()]
        owner, keys = resolved[0][0], tuple(key_of(tensor) for _, tensor in resolved)
        if keys not in owner.wholes and keys[0] not in owner.known:
            owner.produce(keys[0][0])
        if keys in owner.wholes:
            self.touched.update(map(key_of, steps.values()))
            return owner.wholes[keys]
        if isinstance(value, tf.SparseTensor):
            return ir.invoke(
                "tf.SparseTensor",
                *map(self.value, (value.indices, value.values, value.dense_shape)),
            )
        if isinstance(value, tf.IndexedSlices):
            return ir.invoke("tf.IndexedSlices", *map(self.value, steps.values()))
        raise Declined(f"it takes a {type(value).__name__} that no one call made")


def as_array(value: Any) -> np.ndarray | None:
    """In the type that TensorFlow would give the list."""
    try:
        return tf.make_ndarray(tf.make_tensor_proto(list(value)))
    except (TypeError, ValueError):
        return None
