"""Finds the number that a TF1 LSTM adds to its forget gate. No checkpoint holds it.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import tensorflow.compat.v1 as tf

from tpu_compat.types import NodeDef, Op


def in_graph(graph: tf.GraphDef) -> dict[str, float]:
    """By the name of the op that adds it."""
    found = _in_nodes(graph.node)
    for function in graph.library.function:
        found.update(_in_nodes(function.node_def, function.signature.name.rpartition("_")[0]))
    return found


def in_ops(ops: Sequence[Op], inner_nodes: Callable[[Op], Iterable[NodeDef]]) -> dict[str, float]:
    """As in_graph, without writing out a graph that may hold large constants."""
    kinds = ("Add", "AddV2", "Split", "BlockLSTM", "LSTMBlockCell")
    added = [op for op in ops if op.type in kinds]
    added += [t.op for op in added for t in op.inputs if t.shape.ndims == 0]
    found = _in_nodes(op.node_def for op in added)
    for op in ops:
        found.update(_in_nodes(inner_nodes(op), op.name))
    return found


def of_variable(name: str, found: Mapping[str, float]) -> float | None:
    """That of the op whose scopes are most like the variable's."""
    own = collections.Counter(re.split("[/_]", name))

    def likeness(op: str) -> tuple[int, int]:
        words = collections.Counter(re.split("[/_]", op))
        return sum((own & words).values()), -len(words)

    return found[max(found, key=likeness)] if found else None


def _in_nodes(nodes: Iterable[NodeDef], scope: str = "") -> dict[str, float]:
    by_name, found = {node.name: node for node in nodes}, {}
    for node in by_name.values():
        if "forget_bias" in node.attr:
            found[f"{scope}/{node.name}"] = node.attr["forget_bias"].f
        elif node.op in ("Add", "AddV2") and node.input[0].endswith(":2"):
            gate, number = (by_name.get(name.partition(":")[0]) for name in node.input[:2])
            if gate and number and (gate.op, number.op) == ("Split", "Const"):
                value = tf.make_ndarray(number.attr["value"].tensor)
                if gate.attr["num_split"].i == 4 and value.size == 1:
                    found[f"{scope}/{node.name}"] = float(value.item())
    return found
