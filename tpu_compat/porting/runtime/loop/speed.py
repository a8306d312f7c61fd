"""What makes a port's steps faster on a CPU."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
from collections.abc import Callable

import tensorflow as tf

from tpu_compat.types import ConcreteFunction, Nest, Op

# With other ops, XLA is slower on a CPU, drops a check of an index, or may magnify its rounding.
XLA_OPS = """
Abs Add AddN AddV2 AssignAddVariableOp AssignSubVariableOp AssignVariableOp BatchMatMulV2 BiasAdd
BiasAddGrad BroadcastGradientArgs BroadcastTo Cast ConcatOffset ConcatV2 Const Conv2D
Conv2DBackpropFilter Conv2DBackpropInput DivNoNan DynamicStitch Einsum Elu EluGrad Equal Exp
ExpandDims Fill FloorDiv FloorMod Greater GreaterEqual Identity IdentityN InvertPermutation IsFinite
L2Loss LeakyRelu LeakyReluGrad Less LessEqual Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr
MatMul Max Maximum Mean Min Minimum Mul Neg NoOp NotEqual OneHot OnesLike Pack Placeholder Pow Prod
Range ReadVariableOp RealDiv Relu Relu6 Relu6Grad ReluGrad Reshape Rsqrt RsqrtGrad Select SelectV2
Shape ShapeN Sigmoid SigmoidGrad Sign Size Slice Softmax SoftmaxCrossEntropyWithLogits
SparseSoftmaxCrossEntropyWithLogits Split SplitV Sqrt SqrtGrad Square SquaredDifference Squeeze
StopGradient StridedSlice StridedSliceGrad Sub Sum Tanh TanhGrad Tile Transpose Unpack ZerosLike
""".split()
COMPILING = "XLA compiles the training step."


def suits_xla(op: Op) -> bool:
    types = [each.dtype for each in (*op.inputs, *op.outputs) if each.dtype != tf.resource]
    if op.type not in XLA_OPS or not {*types} <= {tf.float32, tf.int32, tf.int64, tf.bool}:
        return False
    if op.type == "Conv2D":  # only a short one along a sequence
        is_plain = {*op.get_attr("strides"), *op.get_attr("dilations")} == {1}
        return is_plain and op.inputs[0].shape[1] == 1 and op.inputs[1].shape[1] <= 7
    rounds = op.type.startswith("Floor") or op.type == "Cast" and types[1].is_integer
    return not (rounds and types[0].is_floating)


def gains_by_xla(step: ConcreteFunction) -> bool:
    """XLA compiles anew for each shape, and would clamp a slice, so the data may decide neither."""
    of_data: set[Op] = set()
    for op in step.graph.get_operations():
        given = [each for each in op.inputs if each.op in of_data]
        if op.type == "Placeholder" or given and op.type not in ("Shape", "ShapeN", "Size"):
            of_data.add(op)
            is_fixed = all(each.shape.is_fully_defined() for each in op.outputs)
            may_decide = not given or any(each.dtype.is_integer for each in given)
            if may_decide and ("Slice" in op.type or not is_fixed):
                return False
    return all(map(suits_xla, step.graph.get_operations()))


def faster_step(method: Callable[..., Nest], features: Nest, labels: Nest) -> Nest:
    """Takes the step on one device, and compiles it if it gains by that."""
    step = tf.function(method).get_concrete_function(features, labels)
    if not gains_by_xla(step):
        return step(features, labels)
    print(COMPILING, "--no_jit turns that off.", file=sys.stderr)
    return tf.function(lambda *batch: step(*batch), jit_compile=True)(features, labels)


def keep_freed_memory() -> None:
    """Otherwise glibc hands large tensors back after each step, and the next must fault them in."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mmap_max, trim_threshold, top_pad = -4, -1, -2
        for setting, value in ((mmap_max, 0), (trim_threshold, 1 << 30), (top_pad, 64 << 20)):
            ctypes.CDLL(None).mallopt(setting, value)
