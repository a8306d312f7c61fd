"""Keeps an imported graph's functions apart from the other functions of this process.

A Session has a library for each graph. Eager TensorFlow has one for all, in which a name stands for
one body. An export of this process, read back, has the same names with slightly other bodies.
"""

from __future__ import annotations

import hashlib
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals


def without_clashes(graph_def: tf.GraphDef) -> tf.GraphDef:
    """`graph_def`, or a copy with all its functions renamed if one's name is taken."""
    if not any(map(_clashes, graph_def.library.function)):
        return graph_def
    # The same library gets the same names each time, so a loaded model can be kept.
    digest = hashlib.sha256(graph_def.library.SerializeToString(deterministic=True)).hexdigest()
    old = [function.signature.name for function in graph_def.library.function]
    names = {name: f"{name}_{digest[:8]}" for name in old}
    new = tf.GraphDef()
    new.CopyFrom(graph_def)
    nodes = list(new.node)
    for function in new.library.function:
        function.signature.name = names[function.signature.name]
        nodes += function.node_def
    for node in nodes:
        node.op = names.get(node.op, node.op)
        for value in node.attr.values():
            for called in [value.func] if value.HasField("func") else value.list.func:
                called.name = names.get(called.name, called.name)
    for pair in new.library.gradient:
        pair.function_name = names.get(pair.function_name, pair.function_name)
        pair.gradient_func = names.get(pair.gradient_func, pair.gradient_func)
    return new


def _clashes(function: Any) -> bool:
    context, name = internals.context.context(), function.signature.name
    return context.has_function(name) and context.get_function_def(name) != function
