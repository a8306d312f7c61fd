"""Which function takes the place of each of TensorFlow's under JAX, and the other way round."""

from __future__ import annotations

import ast
import functools
import inspect
import operator
import re
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tpu_compat.porting.emit import modules
from tpu_compat.porting.ir import naming
from tpu_compat.porting.ir import nodes as ir

# tf.A and ops.B take the same first arguments and compute the same. Without a B, it is A's last word.
_PAIRS = """
abs cast cos einsum equal exp expand_dims floor logical_and logical_not logical_or maximum minimum
not_equal ones_like round sigmoid sign sin sqrt square squeeze stop_gradient tan tanh tensordot
unstack where zeros_like convert_to_tensor identity=copy pow=power less less_equal greater
greater_equal add subtract multiply divide negative math.ceil math.divide_no_nan math.erf math.expm1
math.log math.log1p math.log_sigmoid math.reciprocal math.rsqrt math.is_finite=isfinite
math.is_nan=isnan math.is_inf=isinf nn.elu nn.log_softmax nn.relu nn.relu6 nn.selu nn.softmax
nn.softplus nn.softsign nn.silu reduce_sum=sum reduce_max=max reduce_min=min reduce_prod=prod
reduce_all=all reduce_any=any sinh cosh asin=arcsin acos=arccos atan=arctan atan2=arctan2 math.erfinv
math.logical_xor linalg.inv linalg.det
"""
# For these, TensorFlow's can stand for Keras's, but takes more.
_FROM_OPS = """
reshape shape transpose stack tile pad one_hot zeros ones split matmul argmax argmin concat=concatenate
range=arange gather=take constant=array fill=full reduce_mean=mean clip_by_value=clip
"""
# Under JAX they take another gradient at a tie. They are replaced where one is taken.
AT_TIES = {
    "ops.maximum": "tf.maximum",
    "ops.minimum": "tf.minimum",
    "ops.abs": "tf.abs",
    "ops.clip": "tf.clip_by_value",
    "ops.leaky_relu": "tf.nn.leaky_relu",
}
_OTHERS = {
    "tf.IndexedSlices": "extra_ops.IndexedSlices",
    "tf.Variable": "keras.Variable",
    "tf.cond": "extra_ops.cond",
    "cond_on_size": "extra_ops.cond",
    "SparseEmbedding": "extra_ops.Embedding",
    "keras.layers.Embedding": "extra_ops.Embedding",
    "ops.take": "extra_ops.gather",
}
_DRAWS = "uniform normal truncated_normal categorical shuffle".split()
_SUMMARIES = {f"tf.summary.{each}": each for each in ("scalar", "histogram", "image")} | {
    "log": "log"
}
# It does no work of its own where one thread updates a variable.
_IDLE = ("use_locking",)


def _pairs(text: str) -> dict[str, str]:
    found = (word.partition("=") for word in text.split())
    return {f"tf.{name}": f"ops.{own or name.rpartition('.')[2]}" for name, _, own in found}


def _function(name: str) -> Any:
    """A function of TensorFlow's has several names."""
    try:
        return operator.attrgetter(name.removeprefix("tf."))(tf) if name.startswith("tf.") else None
    except AttributeError:
        return None


def _signature(node: ast.FunctionDef) -> inspect.Signature:
    names = [each.arg for each in node.args.args if each.arg != "self"]
    required, kind = len(names) - len(node.args.defaults), inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature(
        [
            inspect.Parameter(
                name, kind, default=inspect.Parameter.empty if at < required else None
            )
            for at, name in enumerate(names)
        ]
    )


@functools.cache
def _extra_ops() -> dict[str, Any]:
    """The definitions of extra_ops.py. They are read and not imported, since that would load JAX."""
    texts = modules.definitions_of("extra_ops", True)
    return {name: ast.parse(text).body[0] for name, text in texts.items()}


@functools.cache
def _versions() -> dict[int, list[tuple[str, inspect.Signature]]]:
    """For each function of TensorFlow's, by its id: extra_ops's version, and then Keras's."""
    found: dict[int, list[tuple[str, inspect.Signature]]] = {}
    for name, node in _extra_ops().items():
        for mark in getattr(node, "decorator_list", ()):
            if isinstance(mark, ast.Call) and ast.unparse(mark.func) == "like":
                original = _function(f"tf.{ast.literal_eval(mark.args[0])}")
                found[id(original)] = [(f"extra_ops.{name}", _signature(node))]
    for name, own in _pairs(_PAIRS).items():
        signature = inspect.signature(getattr(keras.ops, own.removeprefix("ops.")))
        found.setdefault(id(_function(name)), []).append((own, signature))
    return found


def _fits(call: ir.Invoke, signature: inspect.Signature) -> bool:
    try:
        signature.bind(*call.args, **dict(call.keywords))
    except TypeError:
        return False
    return True


def name_of(expr: ir.Expr) -> str:
    """That of the function which it calls, if it has one."""
    return getattr(getattr(expr, "callee", None), "text", "")


def draw_of(call: ir.Invoke) -> str | None:
    """The method of extra_ops.Draws that does the same."""
    methods = {each.name: each for each in _extra_ops()["Draws"].body[1:]}
    originals = {each: getattr(tf.random, each) for each in _DRAWS} | {"dropout": tf.nn.dropout}
    own = next((k for k, each in originals.items() if each is _function(name_of(call))), None)
    return own if own and _fits(call.updated(seed=None), _signature(methods[own])) else None


@functools.cache
def _needs_tensorflow(helper: str) -> bool:
    """Whether a definition of layers.py or helpers.py uses it, or one that does."""
    known = modules.definitions_of("layers", True) | modules.definitions_of("helpers", True)
    if helper not in known or helper in _extra_ops():
        return False
    used = {each.id for each in ast.walk(ast.parse(known[helper])) if isinstance(each, ast.Name)}
    return "tf" in used or any(map(_needs_tensorflow, used - {helper}))


def on_jax(call: ir.Invoke) -> ir.Expr | None:
    """The same call for JAX, or None if there is none."""
    name = name_of(call)
    if name in _OTHERS:
        return ir.Invoke(ir.Name(_OTHERS[name]), call.args, call.keywords)
    if name in _SUMMARIES:
        return ir.Invoke(
            ir.Name("extra_ops.summary"), (ir.Const(_SUMMARIES[name]), *call.args), call.keywords
        )
    if name in ("keras.regularizers.L1", "keras.regularizers.L1L2"):
        return ir.Invoke(ir.Name("extra_ops.L1L2"), call.args, call.keywords)
    if name in ("tf.TensorShape", "no_negatives"):  # extra_ops checks the ids itself
        return call.args[0]
    if not name.startswith("tf."):
        return None if _needs_tensorflow(name) else call
    if found := re.fullmatch(r"tf\.raw_ops\.Resource(Sparse)?(Apply\w+)", name):
        return _update(call.updated(**dict.fromkeys(_IDLE)), naming.snake(found[2]), bool(found[1]))
    if _function(name) is tf.where and len(call.args) + len(call.keywords) < 3:
        return None
    if dict(call.keywords).get("dynamic_size") == ir.Lit(True):
        return None
    for own, signature in _versions().get(id(_function(name)), ())[
        :: 1 if _keeps_ties(name) else -1
    ]:
        if _fits(call, signature):
            stacks = own.startswith("ops.") and getattr(call.callee, "list_use", None)
            args = (ir.invoke("ops.stack", call.args[0]), *call.args[1:]) if stacks else call.args
            return ir.Invoke(ir.Name(own), args, call.keywords)
    return None


def _keeps_ties(name: str) -> bool:
    return name in AT_TIES.values()


def _update(call: ir.Invoke, function: str, is_sparse: bool) -> ir.Invoke | None:
    if "delta" in (given := dict(call.keywords)):
        call = call.updated(delta=None, grad=given["delta"])
    dense = call.updated(indices=None)
    if function not in _extra_ops() or not _fits(dense, _signature(_extra_ops()[function])):
        return None
    own = ir.Name(f"extra_ops.{function}")
    if is_sparse:
        return ir.Invoke(ir.Name("extra_ops.on_rows"), (own,), call.keywords)
    return ir.Invoke(own, (), call.keywords)


def on_tensorflow(call: ir.Invoke) -> ir.Expr | None:
    """The same call without keras.ops, which in a process of JAX's cannot take TensorFlow's tensors."""
    name = name_of(call)
    if name in ("no_negatives", "unsigned_zeros"):  # they only undo what keras.ops does otherwise
        return call.args[0]
    if not name.startswith("ops."):
        text = modules.helpers().get(name, "")
        return None if re.search(r"\bops\.", text) else call
    originals = {own: original for original, own in (_pairs(_PAIRS) | _pairs(_FROM_OPS)).items()}
    more: dict[str, Any] = {"dtype": None} if name == "ops.full" else {}
    more |= {"output_type": ir.Name("tf.int32")} if name in ("ops.argmax", "ops.argmin") else {}
    if name not in originals:
        return None
    return ir.Invoke(ir.Name(originals[name]), call.args, call.keywords).updated(**more)


def first_without(version: Callable[[ir.Invoke], ir.Expr | None], code: ir.Expr) -> str:
    """The name of the first function in it that has no such version."""
    calls = (each for each in ir.walk(code) if isinstance(each, ir.Invoke) and name_of(each))
    return next((name_of(each) for each in calls if version(each) is None), "")
