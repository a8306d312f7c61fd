"""tf.contrib.lookup, whose functions call their first argument `mapping`."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.tf1.contrib import needs_wheel
from tpu_compat.types import Op, Tensor

__all__ = [
    "HashTable",
    "MutableDenseHashTable",
    "index_table_from_tensor",
    "index_to_string",
    "index_to_string_table_from_tensor",
    "string_to_index",
]
# lookup_ops has only the raw op under this name.
MutableDenseHashTable = tf.lookup.experimental.DenseHashTable


class HashTable(tf.lookup.StaticHashTable):  # type: ignore[name-defined]
    """Its third argument is not that of StaticHashTable."""

    def __init__(
        self,
        initializer: Any,
        default_value: Any,
        shared_name: str | None = None,
        name: str | None = None,
    ) -> None:
        if shared_name is not None:
            needs_wheel.refuse("HashTable with shared_name")
        super().__init__(initializer, default_value, name)

    @property
    def init(self) -> Op:
        return self.initializer


def index_table_from_tensor(mapping: Any, *args: Any, **kwargs: Any) -> Any:
    return internals.lookup_ops.index_table_from_tensor(mapping, *args, **kwargs)


def index_to_string_table_from_tensor(mapping: Any, *args: Any, **kwargs: Any) -> Any:
    return internals.lookup_ops.index_to_string_table_from_tensor(mapping, *args, **kwargs)


def string_to_index(
    tensor: Tensor, mapping: Any, default_value: int = -1, name: str | None = None
) -> Any:
    table = index_table_from_tensor(mapping, default_value=default_value, name=name)
    return table.lookup(tf.convert_to_tensor(tensor))


def index_to_string(
    tensor: Tensor, mapping: Any, default_value: str = "UNK", name: str | None = None
) -> Any:
    return index_to_string_table_from_tensor(mapping, default_value, name).lookup(tensor)
