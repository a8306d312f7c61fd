"""A digest that is equal for two captured models only if they compute the same.

Names of ops and functions are left out: they count up from one call to the next.
"""

from __future__ import annotations

import hashlib
import itertools

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.graph import digests, random_ops, walk
from tpu_compat.graph.captured import CapturedGraph
from tpu_compat.types import Op

_VOCABULARY = "InitializeTableFromTextFileV2"


def digest_of(captured: CapturedGraph) -> bytes | None:
    """Of the predictions, all that initialises the model, and its vocabulary files.

    None if two equal graphs could still load different things.
    """
    graph, scaffold = captured.graph, captured.scaffold
    if scaffold.local_init_feed_dict or (scaffold.saver and not scaffold.saver.saver_def):
        return None
    keys = (tf.GraphKeys.TABLE_INITIALIZERS, "saved_model_initializers")
    start_up = [scaffold.local_init_op, *map(graph.get_collection, keys)]
    start_up += [each.initializer for each in graph.get_collection(tf.GraphKeys.LOCAL_VARIABLES)]
    initializers = walk.ancestors(walk.elements(start_up))
    files = [_file_digest(op) for op in initializers if op.type == _VOCABULARY]
    batch = [tensor.name for tensor in captured.inputs.tensors]
    ops = [*initializers, *walk.ancestors(walk.elements(captured.predictions), batch)]
    nodes = (node for op in ops if op.type != _VOCABULARY for node in walk.nodes_of(op))
    varies = any(digests.UNREPEATABLE.search(n.op) or random_ops.has_stream(n) for n in nodes)
    if varies or None in files:
        return None
    savers = filter(None, [scaffold.saver, *graph.get_collection(tf.GraphKeys.SAVERS)])
    restores = [graph.as_graph_element(s.saver_def.restore_op_name) for s in savers if s.saver_def]
    roots = walk.elements([captured.predictions, start_up, restores])
    order = walk.ancestors(roots, batch)
    places = {name: str(index) for index, name in enumerate([*batch, *(op.name for op in order)])}
    parts = [
        tf.nest.map_structure(lambda _: None, captured.predictions),
        [digests.place(root.name, places) for root in roots],
        [(tensor.dtype, tensor.shape) for tensor in captured.inputs.tensors],
        [internals.variables.stored_as(each) for each in graph.get_collection("variables")],
        files,
    ]
    described = digests.described(graph, (op.node_def for op in order), places)
    return digests.joined(itertools.chain([repr(parts).encode()], described))


def _file_digest(initializer: Op) -> bytes | None:
    path = tf.get_static_value(initializer.inputs[1])
    if path is None or not tf.io.gfile.exists(name := tf.compat.as_str(np.asarray(path).item())):
        return None
    with tf.io.gfile.GFile(name, "rb") as file:
        return hashlib.sha256(file.read()).digest()
