"""Private parts of the layers that take feature columns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def of_layer(local_variables: Mapping[str, Any]) -> list[Any]:
    """The columns of an input layer or a linear model in its own order, from its call's variables."""
    if "ordered_columns" in local_variables:
        return [*local_variables["ordered_columns"]]
    if "self" in local_variables:
        return [*local_variables["self"]._feature_columns]
    return sorted(local_variables["feature_columns"], key=lambda column: column.name)


def combiner_of(linear_model: Any) -> str:
    layers = getattr(linear_model, "_column_layers", {}).values()
    return next(iter(layers), linear_model)._sparse_combiner
