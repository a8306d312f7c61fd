"""Keeps Grappler, TensorFlow's optimiser of graphs, from rewrites that it did not make in 1.15.

It leaves an op alone if that carries an attribute, which also goes into functions and exports.
"""

from __future__ import annotations

from tpu_compat import internals
from tpu_compat.types import Op, Tensor

_SUMS = ("Add", "AddV2", "Sub")
# Grappler removes these first, or merges them into a neighbour, and then sees the sum behind.
_TRANSPARENT = ("Identity", "StopGradient", "Reshape", "Squeeze", "Cast", "Neg")
_FROM_SHAPES = ("OnesLike", "ZerosLike", "Fill", "Shape", "Size")
_DEEPEST = 6


def attach() -> None:
    internals.graphs.watch_new_ops(_SUMS, _keep_grouping)
    internals.graphs.watch_new_ops(("Tanh", "Sigmoid"), _keep_from_batch_norm)


def _keep_from_batch_norm(activation: Op) -> None:
    """After a convolution, the three would be fused into an op that has no kernel."""
    source = activation.inputs[0].op
    while source.type == "Identity":
        source = source.inputs[0].op
    if source.type.startswith("FusedBatchNorm"):
        internals.graphs.hide_from_grappler(source)


def _keep_grouping(op: Op) -> None:
    """`1 - p + 1e-8` would become `(1 + 1e-8) - p`, and lose its epsilon. So would `a - b + 1e-8`."""
    if not op.outputs[0].dtype.is_floating:
        return
    left, right = op.inputs
    for term, other in ((left, right), (right, left)):
        inner = _sum_behind(term)
        # A loop's or a function's scalar argument can turn out to be a constant.
        if inner and (other.shape.rank == 0 or _is_constant(other)) and not _is_constant(term):
            internals.graphs.hide_from_grappler(inner)


def _sum_behind(tensor: Tensor) -> Op | None:
    op = tensor.op
    if op.type in _TRANSPARENT:
        return _sum_behind(op.inputs[0])
    if op.type in ("Mul", "RealDiv"):  # by a factor that may be 1 or -1
        varying = [each for each in op.inputs if not _is_constant(each)]
        return _sum_behind(varying[0]) if len(varying) == 1 else None
    return op if op.type in _SUMS else None


def _is_constant(tensor: Tensor, depth: int = _DEEPEST) -> bool:
    op = tensor.op
    if op.type == "Const" or op.type in _FROM_SHAPES:
        return True
    return bool(depth and op.inputs) and all(_is_constant(each, depth - 1) for each in op.inputs)
