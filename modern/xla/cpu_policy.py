"""The ops that XLA may take over on a CPU: it is no slower at them, and means the same by them.

Random draws are not among them, since XLA has other streams. Nor are gathers, scatters and asserts,
whose errors it would drop, nor 16-bit floats, whose roundings it would skip. Convolutions, pools and
batch norm gain nothing by it.
"""

from __future__ import annotations

import re
from collections.abc import Collection

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.types import Op, Tensor

# They compute nothing.
PLUMBING = {
    *"Const Identity IdentityN StopGradient PreventGradient NoOp".split(),
    *"Reshape ExpandDims Squeeze ReadVariableOp".split(),
}
SHAPES = {"Shape", "ShapeN", "Size", "Rank"}
PRODUCTS = {"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"}
# Its check of the labels has to be made again around it.
CHECKED = "SparseSoftmaxCrossEntropyWithLogits"

_ANY_TYPE = """
    Abs Add AddN AddV2 Equal Greater GreaterEqual Less LessEqual LogicalAnd LogicalNot LogicalOr
    Maximum Minimum Mul Neg NotEqual OnesLike Pack Select SelectV2 Square SquaredDifference Sub
    Unpack ZerosLike AssignVariableOp AssignAddVariableOp AssignSubVariableOp
""".split()
FLOATS_ONLY = """
    BiasAdd BiasAddGrad Ceil Cos DivNoNan Elu EluGrad Erf Exp Floor IsFinite IsNan L2Loss LeakyRelu
    LeakyReluGrad Log Log1p LogSoftmax Pow RealDiv Reciprocal Relu Relu6 Relu6Grad ReluGrad Rsqrt
    RsqrtGrad Sigmoid SigmoidGrad Sign Sin Softmax SoftmaxCrossEntropyWithLogits Softplus Sqrt
    SqrtGrad Tanh TanhGrad
    ResourceApplyAdadelta ResourceApplyAdagrad ResourceApplyAdagradV2 ResourceApplyAdam
    ResourceApplyGradientDescent ResourceApplyKerasMomentum ResourceApplyMomentum
    ResourceApplyRMSProp
""".split()
# The inputs that must be constant. XLA would compile again whenever one of them changed.
CONSTANT_INPUTS = {
    **dict.fromkeys("All Any ArgMax Max Mean Min Sum Prod".split(), (1,)),
    **dict.fromkeys("BroadcastTo ExpandDims Pad Reshape ReverseV2 Tile Transpose".split(), (1,)),
    **dict.fromkeys(["FloorDiv", "FloorMod", "OneHot"], (1,)),
    **dict.fromkeys(["Fill", "Split"], (0,)),
    "ConcatV2": (-1,),
    "Slice": (1, 2),
    "SplitV": (1, 2),
    "StridedSlice": (1, 2, 3),
    "StridedSliceGrad": (0, 1, 2, 3),
}
OPS = {*PLUMBING, *PRODUCTS, *_ANY_TYPE, *FLOATS_ONLY, *CONSTANT_INPUTS, "Cast", CHECKED}
ON_CONSTANTS_ONLY = {
    *"BroadcastGradientArgs ConcatOffset DynamicStitch GatherV2 InvertPermutation Range".split()
}
TYPES = (tf.float32, tf.int32, tf.int64, tf.bool)


def is_constant(op: Op, constants: Collection[Op]) -> bool:
    """Whether `op` gives the same at every step. `constants` has its ancestors that do."""
    if op.type in SHAPES:
        return all(tensor.shape.is_fully_defined() for tensor in op.inputs)
    if (
        internals.graphs.is_stateful(op)
        or not op.outputs
        or not (op.type in OPS or op.type in ON_CONSTANTS_ONLY)
    ):
        return False
    return all(t.op in constants for t in op.inputs) and all(t.dtype in TYPES for t in op.outputs)


def after_its_constants(op: Op, constants: Collection[Op], done: Collection[Op]) -> list[Op]:
    """The constants that `op` is computed from, each after its own, and then `op`."""

    def earlier(each: Op) -> list[Op]:
        return [] if each.type in SHAPES else [t.op for t in each.inputs if t.op in constants]

    return walk.in_order([op], earlier, done)


def is_eligible(op: Op, constants: Collection[Op], eligible: Collection[Op]) -> bool:
    """`eligible` has the eligible ancestors of `op`, whose shapes XLA can work out."""
    if op.type not in OPS:
        return False
    inputs = list(op.inputs)
    handles = [tensor for tensor in inputs if tensor.dtype == tf.resource]
    values = [tensor for tensor in inputs if tensor.dtype != tf.resource]
    return (
        all(handle.op.type == "Placeholder" for handle in handles)
        and all(tensor.dtype in TYPES for tensor in (*values, *op.outputs))
        and all(has_shape(t) or t.op in constants or t.op in eligible for t in values)
        and (not handles or all(map(has_shape, op.outputs)))
        and all(inputs[at].op in constants for at in CONSTANT_INPUTS.get(op.type, ()))
        and _is_the_usual_kind(op)
    )


def has_shape(tensor: Tensor) -> bool:
    return bool(tensor.shape.is_fully_defined())


def _is_the_usual_kind(op: Op) -> bool:
    if op.type == "Cast":
        return not (op.inputs[0].dtype.is_floating and op.outputs[0].dtype.is_integer)
    if op.type in ("FloorDiv", "FloorMod"):
        return op.outputs[0].dtype.is_integer
    if op.type in ("Pow", "Sign", "Mean", "Relu", "Relu6", "RealDiv", "BiasAdd"):
        return op.outputs[0].dtype.is_floating
    if op.type == CHECKED:
        return op.inputs[0].shape[1:].is_fully_defined()
    if op.type == "ResourceApplyAdam":
        return not op.get_attr("use_nesterov")
    return op.type != "Einsum" or _is_plain_product(op)


def _is_plain_product(op: Op) -> bool:
    """Of two float tensors, with no diagonal and no broadcasting."""
    terms = re.split(",|->", op.get_attr("equation").decode())
    is_plain = all(len(set(term)) == len(term) for term in terms)  # an ellipsis repeats its dot
    return is_plain and len(op.inputs) == 2 and op.outputs[0].dtype.is_floating


def is_fused_anyway(op: Op) -> bool:
    """oneDNN does a dense layer's bias in the pass that does its product."""
    return op.type == "BiasAdd" and op.inputs[0].op.type == "MatMul"


def is_convolution(op: Op) -> bool:
    return op.type.startswith(("Conv", "DepthwiseConv"))
