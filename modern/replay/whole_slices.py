"""Makes a function of a plain slice in one call, where a replay would build it op by op.

Initialising, restoring and saving are such slices, with several ops for each variable.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.graph import random_ops, walk
from tpu_compat.types import Element, Op, Tensor

_PLAIN_EFFECTS = {
    *"VarHandleOp ReadVariableOp AssignVariableOp VarIsInitializedOp".split(),
    *"SaveV2 RestoreV2 MergeV2Checkpoints".split(),
    *random_ops.DRAWS,
}
_PLACEMENT = ("_class", "_tpu_replicate")


def is_plain(order: Sequence[Op], elements: Sequence[Element], fed: Sequence[Tensor]) -> bool:
    """Whether no op of the slice needs rewriting, and its results do not depend on their order."""
    body = {op for op in order if op.type != "VarHandleOp"}
    uses = collections.Counter(t.op for op in body for t in op.inputs if t.dtype == tf.resource)
    return (
        bool(elements)
        and all(walk.op_of(element) in body for element in elements)
        and all(len(tensor.op.outputs) == 1 and tensor.op not in body for tensor in fed)
        and all(map(_is_plain_op, body))
        and all(uses[variable] == 1 for variable in walk.written_by(body))
    )


def _is_plain_op(op: Op) -> bool:
    return (
        (op.type in _PLAIN_EFFECTS or not internals.graphs.is_stateful(op))
        and not op.type.startswith("Placeholder")
        and not any(each.dtype in (tf.resource, tf.variant) for each in op.outputs)
        and not walk.functions_below(op.graph, op.node_def)
    )


def function_of(
    order: Sequence[Op],
    elements: Sequence[Element],
    fed: Sequence[Tensor],
    handle_of: Callable[[Op], Tensor],
    optimized: bool,
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """From the values of `fed` to those of the tensors among `elements`."""
    variables = [op for op in order if op.type == "VarHandleOp"]
    definition = internals.graphs.as_function_def(
        [op for op in order if op.type != "VarHandleOp"],
        [*fed, *(op.outputs[0] for op in variables)],
        [each for each in elements if not isinstance(each, tf.Operation)],
        list(dict.fromkeys(each for each in elements if isinstance(each, tf.Operation))),
    )
    definition.ClearField("arg_attr")
    for node in definition.node_def:
        node.device = ""
        for key in _PLACEMENT:
            node.attr.pop(key, None)
    call = internals.eager.definition_caller(definition, optimized)
    handles = [handle_of(op) for op in variables]
    return lambda values: call([*values, *handles])
