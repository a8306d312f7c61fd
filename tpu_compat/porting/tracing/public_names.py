"""The functions that TensorFlow 2 exports, by the code that runs when they are called."""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import tensorflow.compat.v2 as tf2

# Where a function has several names, the first of these modules gives it.
_MODULES = (
    "",
    "nn",
    "math",
    "linalg",
    "random",
    "image",
    "io",
    "strings",
    "sparse",
    "ragged",
    "sets",
    "signal",
    "bitwise",
    "debugging",
    "quantization",
    "data.experimental",
)
# TF1's functions that TensorFlow 2 has with the same defaults: the new name, and renamed arguments.
_SURVIVORS: dict[str, tuple[str, dict[str, str]]] = {
    "boolean_mask": ("boolean_mask", {}),
    "decode_csv": ("io.decode_csv", {}),
    "decode_raw": ("io.decode_raw", {"bytes": "input_bytes"}),
    "gather": ("gather", {}),
    "gather_nd": ("gather_nd", {}),
    "nn.in_top_k": ("math.in_top_k", {}),
    "parse_example": ("io.parse_example", {}),
    "parse_single_example": ("io.parse_single_example", {}),
    "reverse_sequence": ("reverse_sequence", {"seq_dim": "seq_axis", "batch_dim": "batch_axis"}),
    "size": ("size", {}),
    "string_to_number": ("strings.to_number", {"string_tensor": "input"}),
    "string_to_hash_bucket": ("strings.to_hash_bucket", {"string_tensor": "input"}),
}


class Public(NamedTuple):
    """A function, as a port would call it."""

    name: str
    signature: inspect.Signature
    # For one of TF1's: the keywords of the function that it has become, by its own.
    keywords: dict[str, str] | None = None


@functools.cache
def by_code() -> dict[types.CodeType, Public]:
    found: dict[types.CodeType, Public] = {}
    for path in _MODULES:
        module = functools.reduce(getattr, filter(None, path.split(".")), tf2)
        for name, function in sorted(
            vars(module).items(), key=lambda item: (len(item[0]), item[0])
        ):
            if not name.startswith("_") and (inner := _innermost(function)):
                dotted = ".".join(filter(None, ["tf", path, name]))
                found.setdefault(inner.__code__, Public(dotted, inspect.signature(inner)))
    for old, (new, renamed) in _SURVIVORS.items():
        before, after = (
            functools.reduce(getattr, n.split("."), m)
            for n, m in ((old, tf2.compat.v1), (new, tf2))
        )
        if inner := _innermost(before):
            keywords = {name: name for name in inspect.signature(after).parameters} | renamed
            found.setdefault(
                inner.__code__, Public(f"tf.{new}", inspect.signature(inner), keywords)
            )
    for name, method in sorted(vars(tf2.data.Dataset).items()):
        if not name.startswith("_") and (inner := _innermost(method)):
            found[inner.__code__] = Public(f"tf.data.Dataset.{name}", inspect.signature(inner))
    # TF1's methods have the same arguments, and do not all go through those.
    for name, method in sorted(vars(tf2.compat.v1.data.Dataset).items()):
        inner = getattr(method, "__func__", method)
        while _is_plain(inner) and not inner.__globals__["__name__"].endswith("dataset_ops"):
            inner = getattr(inner, "__wrapped__", None)
        if _is_plain(inner) and not name.startswith("_") and name in vars(tf2.data.Dataset):
            signature = inspect.signature(inner, follow_wrapped=False)
            found[inner.__code__] = Public(f"tf.data.Dataset.{name}", signature)
    for name in ("Dataset.map", "Dataset.filter", "experimental.map_and_batch"):
        legacy = operator.attrgetter(f"{name}_with_legacy_function")(tf2.compat.v1.data)
        if inner := _innermost(legacy):
            found[inner.__code__] = Public(f"tf.data.{name}", inspect.signature(inner))
    for name in ("TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset"):
        if inner := _innermost(getattr(tf2.data, name).__init__):
            found[inner.__code__] = Public(f"tf.data.{name}", inspect.signature(inner))
    if inner := _innermost(tf2.data.experimental.CsvDataset.__init__):
        found[inner.__code__] = Public("tf.data.experimental.CsvDataset", inspect.signature(inner))
    return found


def _innermost(function: Callable[..., Any]) -> types.FunctionType | None:
    if not isinstance(function, types.FunctionType | staticmethod):
        return None
    inner = inspect.unwrap(function)
    is_theirs = inner.__globals__["__name__"].startswith("tensorflow.") if _is_plain(inner) else 0
    return inner if is_theirs else None


def _is_plain(function: object) -> TypeGuard[types.FunctionType]:
    return isinstance(function, types.FunctionType)
