"""Has several replicas take the step of one device, where the original is no TPUEstimator.

Each runs the model on its share, and the loss on all shares. That holds for any loss, summed or
weighted, as long as the model treats each example by itself, which the port's loop checks.
"""

from __future__ import annotations

from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.program import EVALUATION, Program

_FORWARD = ir.Primitive.MODEL, ir.Primitive.LOSS


def join_replicas(program: Program) -> None:
    """Sets `needs_one_replica` where that cannot be done."""
    if program.fixed_batch:
        program.needs_one_replica = "The model has the batch size written into it"
    elif not (program.plan.by_cores or program.sums_by_itself):
        program.needs_one_replica = _obstacle(program)
        for node in (n for step in program.step_blocks for n in step.nodes):
            if ir.calls(node.code, ir.Primitive.LOSS) and not program.needs_one_replica:
                given = {
                    k: ir.invoke(ir.Primitive.WHOLE_BATCH, each) for k, each in node.code.keywords
                }
                node.code = node.code.updated(**given)


def _obstacle(program: Program) -> str:
    if any(each.kind is ir.Kind.BATCH_NORM for each in program.shared.members.values()):
        return "Batch norm would see only a share of each batch"
    blocks = (block for _, block in program.blocks())
    if any(ir.Primitive.INNER_GRADIENT in ir.walk_block(each) for each in blocks):
        return "The loss takes a gradient through the model"
    if EVALUATION not in program.functions:
        return "Without an evaluation, nothing shows that the model treats each example by itself"
    for step in program.step_blocks:
        forward = [node for node in step.nodes if ir.calls(node.code, *_FORWARD)]
        if any(node.writes for node in forward):
            return "The forward pass updates variables, from what would be a share of each batch"
        shares = {*step.params, *(n for n in forward if ir.calls(n.code, ir.Primitive.MODEL))}
        rest = [node for node in step.nodes if node not in forward]
        updates = dataflow.ancestors(node for node in rest if dataflow.writes(node)).intersection(
            rest
        )
        if any(ref.node in shares for node in updates for ref in dataflow.refs(node.code)):
            return "The update uses the batch, and not only the loss"
        if any(
            "random" in getattr(e, "text", "").lower() for n in updates for e in ir.walk(n.code)
        ):
            return "The update draws random numbers"
    return ""
