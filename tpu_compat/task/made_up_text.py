"""A string that a serving input accepts: a tf.Example that it can parse, or a word that it knows."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat.types import Op, Tensor

ANY_WORD = b"a"


def text_for(tensor: Tensor, assets: Mapping[str, str], otherwise: bytes = ANY_WORD) -> bytes:
    """`assets` gives the file that a tensor names."""
    for op in _readers(tensor):
        if op.type in ("ParseExample", "ParseExampleV2"):
            return _example(op, assets, otherwise)
        if op.type == "DecodeCSV":
            return op.get_attr("field_delim").join([b"1"] * len(op.outputs))
        if op.type == "LookupTableFindV2" and (word := _first_key(op.inputs[0], assets)):
            return word
    return otherwise


def _readers(tensor: Tensor) -> Iterator[Op]:
    """The ops that read it, or a string made from it, nearest first."""
    waiting, seen = collections.deque(tensor.consumers()), set()
    while waiting:
        if (op := waiting.popleft()) not in seen:
            seen.add(op)
            yield op
            waiting.extend(c for t in op.outputs if t.dtype == tf.string for c in t.consumers())


def _example(op: Op, assets: Mapping[str, str], otherwise: bytes) -> bytes:
    sparse, shapes = len(op.get_attr("sparse_types")), op.get_attr("dense_shapes")
    given = (
        op.inputs[2:4] if op.type == "ParseExampleV2" else op.inputs[2 : 2 + sparse + len(shapes)]
    )
    keys = [key for each in given for key in np.ravel(np.array(tf.get_static_value(each), object))]
    counts = [1] * sparse + [math.prod(abs(dim.size) for dim in shape.dim) for shape in shapes]
    values = [*op.outputs[sparse : 2 * sparse], *op.outputs[3 * sparse :]]
    example = tf.train.Example()
    for key, count, parsed in zip(keys, counts, values):
        feature = example.features.feature[key.decode()]
        if parsed.dtype == tf.string:
            feature.bytes_list.value.extend([text_for(parsed, assets, otherwise)] * count)
        elif parsed.dtype.is_floating:
            feature.float_list.value.extend(np.linspace(0.5, 1, count))
        else:
            feature.int64_list.value.extend([1] * count)
    return example.SerializeToString()


def _first_key(table: Tensor, assets: Mapping[str, str]) -> bytes | None:
    for op in table.consumers():
        if op.type in ("LookupTableImportV2", "InitializeTableV2"):
            keys = tf.get_static_value(op.inputs[1])
            return keys.flat[0] if keys is not None and keys.size else None
        if op.type == "InitializeTableFromTextFileV2":
            path = assets.get(op.inputs[1].name) or tf.get_static_value(op.inputs[1])
            if path is None:
                return None
            with tf.io.gfile.GFile(np.asarray(path).item(), "rb") as file:
                line, column = file.readline().rstrip(b"\r\n"), op.get_attr("key_index")
            return line if column < 0 else line.split(op.get_attr("delimiter"))[column]
    return None
