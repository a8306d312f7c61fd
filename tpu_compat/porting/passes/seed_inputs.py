"""Gives an input's shuffles and draws the seeds under which TensorFlow 2 does what TF1 did."""

from __future__ import annotations

import collections
import copy
import functools
import inspect
import itertools

import tensorflow as tf

from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.types import ObjectType


def seed_apart(block: ir.Block, first: int) -> None:
    """Under one global seed, the first draws of all mapped functions would be the same."""
    seeds = itertools.count(first)

    def seeded(expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Invoke) and "seed" not in dict(expr.keywords) and _takes_seed(expr):
            return expr.updated(seed=ir.Const(next(seeds)))
        return expr

    ir.rewrite_block(block, seeded)


def _takes_seed(call: ir.Invoke) -> bool:
    name = getattr(call.callee, "text", "")
    if not name.startswith("tf.") or "stateless" in name.lower():
        return _is_shuffle(call)
    function = functools.reduce(
        lambda owner, word: getattr(owner, word, None), name.split(".")[1:], tf
    )
    return inspect.isfunction(function) and "seed" in inspect.signature(function).parameters


def _is_shuffle(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Invoke) and getattr(expr.callee, "label", "") == "shuffle"


def keep_in_step(block: ir.Block) -> None:
    """Two readers of one shuffle got one order in TF1. In TF2 each needs a shuffle of its own for that."""
    shuffles = [node for node in block.nodes if _is_shuffle(node.code)]
    shuffled = {
        n for n in dataflow.descendants(shuffles, block.nodes) if n.type == ObjectType("Dataset")
    }
    uses = collections.Counter(ref.node for ref in dataflow.refs_in(block) if ref.node in shuffled)
    forks = [node for node, count in uses.items() if count > 1]
    for node in dataflow.ancestors(forks).intersection(shuffles):
        assert isinstance(node.code, ir.Invoke)
        if "seed" not in dict(node.code.keywords):
            seed = ir.Node(
                ir.invoke("np.random.randint", ir.Const(2**31)), node.place, "seed", is_pinned=True
            )
            block.nodes.insert(block.nodes.index(node), seed)
            node.code = node.code.updated(seed=ir.Ref(seed))
    seen: set[ir.Node] = set()

    def own(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Ref) or expr.node not in shuffled:
            return expr
        if expr.node not in seen:
            seen.add(expr.node)
            return expr
        twin = copy.copy(expr.node)
        twin.code = ir.with_children(twin.code, [anew(each) for each in ir.children(twin.code)])
        block.nodes.insert(block.nodes.index(expr.node) + 1, twin)
        shuffled.add(twin)
        seen.add(twin)
        return ir.Ref(twin, expr.path)

    def anew(expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Func):
            return ir.Func(dataflow.copied(expr.block, {}), expr.name, expr.decorator)
        return own(ir.with_children(expr, [anew(each) for each in ir.children(expr)]))

    for node in [*block.nodes] if forks else ():
        node.code = ir.rewrite(node.code, own)
    block.result = block.result and ir.rewrite(block.result, own)
