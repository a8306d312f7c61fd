"""Guards for the values on which keras.ops differs from TF1, unless a tensor cannot hold them."""

from __future__ import annotations

import numpy as np

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.types import Tensor

# Their elements are among those of their first input.
_MOVING = ("Identity", "Reshape", "Squeeze", "ExpandDims", "Transpose", "StridedSlice", "Slice")
_COUNTING = ("ArgMax", "ArgMin", "Where", "Shape", "Multinomial", "StringToHashBucketFast")
# A sum is -0.0 only if both its terms are, and no initialiser or update gives a bias that value.
_NO_NEGATIVE_ZERO = ("BiasAdd", "Softmax", "Sigmoid", "Exp", "Abs", "Square", "OneHot")


def _source(tensor: Tensor, *more: str) -> Tensor:
    while tensor.op.type in (*_MOVING, *more):
        tensor = tensor.op.inputs[0]
    return tensor


def as_ids(lift: Lifter, tensor: Tensor) -> ir.Expr:
    """For ops.take and Keras's Embedding."""
    source = _source(tensor, "Cast")
    bounds = source.op.inputs[::2] if source.op.type == "Range" else [source]
    fixed = [lift.static(each) for each in bounds]
    is_safe = source.op.type in _COUNTING or all(v is not None and np.all(v >= 0) for v in fixed)
    return lift.natural(tensor) if is_safe else ir.invoke("no_negatives", lift.value(tensor))


def as_scores(lift: Lifter, tensor: Tensor) -> ir.Expr:
    """For ops.argmax and ops.argmin."""
    if not tensor.dtype.is_floating or _source(tensor).op.type in _NO_NEGATIVE_ZERO:
        return lift.value(tensor)
    return ir.invoke("unsigned_zeros", lift.value(tensor))
