"""Rewrites the statements that stay on the devices, so that none calls TensorFlow."""

from __future__ import annotations

import dataclasses
import re

from tpu_compat.porting.for_jax import host, names
from tpu_compat.porting.for_jax.names import name_of
from tpu_compat.porting.for_jax.shapes import KNOWN, Shapes
from tpu_compat.porting.ir import dataflow, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.modes import EVAL, TRAIN
from tpu_compat.porting.ir.program import EVALUATION, LOSS, MERGED, METRICS, SCHEDULE, Program
from tpu_compat.porting.ir.types import PYTHON, TensorType, TupleType

_PRIMITIVES = {
    ir.Primitive.READ: "ops.copy",
    ir.Primitive.DENSIFY: "ops.convert_to_tensor",
    ir.Primitive.SCATTER_UPDATE: "extra_ops.scatter_update",
    ir.Primitive.SCATTER_ADD: "extra_ops.scatter_add",
    ir.Primitive.SCATTER_SUB: "extra_ops.scatter_sub",
    ir.Primitive.USED_ROWS: "extra_ops.rows_of_loop",
    ir.Primitive.ALL_ROWS: "extra_ops.all_rows",
    ir.Primitive.REPLICA_SUM: "extra_ops.sum_over_replicas",
    ir.Primitive.ALL_REDUCE: "extra_ops.sum_over_replicas",
    ir.Primitive.REPLICA_MEAN: "extra_ops.mean_over_replicas",
}
# Under JAX they take no variable.
_FOR_ARRAYS = [f"ops.{each}" for each in "ones_like zeros_like all any where moments".split()]
_SHUFFLING = re.compile(r"shuffle|tf\.data\..*(list_files|shuffle_and_repeat|sample_from_datasets)")
_FORWARD = ir.Primitive.MODEL, ir.Primitive.LOSS
_DTYPES = frozenset(
    f"tf.{kind}{bits}" for kind in ("float", "int", "uint", "bfloat") for bits in (8, 16, 32, 64)
) | {"tf.bool", "tf.string"}


def give_seeds(program: Program) -> None:
    """Each random op gets a layer, since JAX has no stream of random numbers but the model's own."""

    def seeded(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Invoke) or not (method := names.draw_of(expr)):
            return expr
        seed = {key: value for key, value in expr.keywords if key == "seed"}
        draws = ir.Member(ir.Kind.DRAWS, "extra_ops.Draws", [], seed, hint="draws")
        return ir.method(
            ir.MemberRef(draws), method, *expr.args, **dict(expr.updated(seed=None).keywords)
        )

    ir.rewrite_block(program.functions[MERGED], seeded)


def seed_shuffles(program: Program) -> None:
    """Those of a whole pipeline, and not those in a function that it maps."""

    def seeded(expr: ir.Expr) -> ir.Expr:
        expr = ir.with_children(expr, [*map(seeded, ir.children(expr))])
        word = getattr(getattr(expr, "callee", None), "label", "") or name_of(expr)
        if not isinstance(expr, ir.Invoke) or not _SHUFFLING.fullmatch(word):
            return expr
        given = dict(expr.keywords)
        is_due = "seed" not in given and getattr(given.get("shuffle"), "value", True) is not False
        return expr.updated(seed=ir.invoke("loop.shuffle_seed")) if is_due else expr

    for node in (n for each in program.plan.pipelines.values() for n in each.block.nodes):
        node.code = seeded(node.code)


def enclose_inner_gradients(program: Program) -> None:
    """JAX differentiates a function, so what lies between the sources and the objective runs again."""
    whole = program.functions[MERGED]
    for node in whole.nodes:
        if not ir.calls(node.code, ir.Primitive.INNER_GRADIENT):
            continue
        ends, given = node.code.args
        sources = given.args if isinstance(given, ir.List) else (given,)
        refs = [each for each in sources if isinstance(each, ir.Ref)]
        users = (n for n in whole.nodes if any(ref in refs for ref in dataflow.refs(n.code)))
        between = dataflow.descendants(users, whole.nodes)
        between &= dataflow.ancestors(ref.node for ref in dataflow.refs(ends))
        if len(refs) < len(sources) or any(map(dataflow.is_pinned, between)):
            continue  # a second run would draw other numbers, or update a variable twice
        params = [ir.Node(ir.PARAMETER, node.place, "x", type=each.type) for each in refs]
        block = dataflow.copied(ir.Block([n for n in whole.nodes if n in between], ends), {})
        ir.rewrite_block(block, dataflow.replacing(dict(zip(refs, map(ir.Ref, params)))))
        block.params = params
        for each in block.nodes:
            each.cases = node.cases
        node.code = ir.invoke("extra_ops.inner_gradients", ir.Func(block, "objective"), *refs)
    dataflow.prune(whole)


def check_subscripts(program: Program) -> None:
    """JAX would clamp one that the batch decides, where TF1 failed."""
    whole = program.functions[MERGED]
    shapes, of_batch = Shapes(whole), dataflow.descendants(whole.params, whole.nodes)

    def checked(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Index):
            return expr
        source, *pieces = expr.args
        axes = [each for each in pieces if each != ir.Const(None)]
        for at, piece in enumerate(pieces):
            if isinstance(piece, ir.Ref) and piece.node in of_batch and not shapes.is_known(piece):
                axis = axes.index(piece)
                axis -= len(axes) * (ir.Const(...) in axes[:axis])
                pieces[at] = ir.invoke("extra_ops.checked_index", piece, source, ir.Const(axis))
        return ir.Index((source, *pieces))

    ir.rewrite_block(whole, checked)


def check_gradients(program: Program) -> None:
    """Gives TensorFlow's gradients at ties, and refuses what JAX cannot differentiate."""
    whole = program.functions[MERGED]
    shapes, variables = Shapes(whole), program.shared.variables
    taken = (n.code for n in dataflow.all_nodes(whole) if ir.calls(n.code, ir.Primitive.GRADIENT))
    above = dataflow.ancestors(ref.node for each in taken for ref in dataflow.refs(each.args[0]))
    trained = (
        n for n in whole.nodes if any(variables[v].trainable for v in dataflow.reads(n.code))
    )
    differentiated = dataflow.descendants(trained, whole.nodes) & above

    def at_ties(expr: ir.Expr) -> ir.Expr:
        return (
            ir.Name(names.AT_TIES.get(expr.text, expr.text), expr.list_use)
            if isinstance(expr, ir.Name)
            else expr
        )

    for node in whole.nodes:
        inner = [each for block in dataflow.blocks(node.code) for each in block.nodes]
        if any(ir.calls(each.code, ir.Primitive.GRADIENT) for each in inner):
            raise host.refusal(node, "a gradient that is taken inside a cond or a loop")
        for each in (node, *inner) if node in differentiated else ():
            if shapes.has_no_bound(each.code):
                raise host.refusal(
                    each, "the gradient of a loop that data ends, with no maximum_iterations,"
                )
        if node in differentiated:
            node.code = ir.rewrite(node.code, at_ties)
    shapes.mark()


def lowered(expr: ir.Expr) -> ir.Expr:
    return ir.rewrite(expr, _change)


def _change(expr: ir.Expr) -> ir.Expr:
    if isinstance(expr, ir.Name) and expr.text in _DTYPES:
        return ir.Const(expr.text.removeprefix("tf."))
    if isinstance(expr, ir.Var):
        return ir.Var(expr.name)
    if isinstance(expr, ir.Attribute) and expr.label in ("handle", "value"):
        return expr.args[0]
    if isinstance(expr, ir.Ref) and ir.Field("value") in expr.path:
        return ir.Ref(expr.node, expr.path[: expr.path.index(ir.Field("value"))])
    if isinstance(expr, ir.Func) and expr.decorator:
        return dataclasses.replace(expr, decorator="extra_ops.custom_gradient")
    if isinstance(expr, ir.Index) and name_of(expr.args[0]) == "extra_ops.shape_of":
        shape = expr.args[0]
        assert isinstance(shape, ir.Invoke)
        return (
            expr
            if shape.keywords
            else ir.Index((ir.invoke("ops.shape", *shape.args), *expr.args[1:]))
        )
    if not isinstance(expr, ir.Invoke):
        return expr
    if isinstance(expr.callee, ir.Primitive):
        return _primitive(expr)
    if name_of(expr) == KNOWN and not isinstance(expr.args[0], ir.Func):
        return expr.updated(ir.Func(ir.Block([], expr.args[0])))
    own = names.on_jax(expr) or expr
    if isinstance(own, ir.Invoke) and name_of(own) in _FOR_ARRAYS:
        return own.updated(*map(_as_array, own.args))
    return own


def _as_array(expr: ir.Expr) -> ir.Expr:
    if isinstance(expr, ir.Var) or expr == ir.Name("weight"):
        return ir.Attribute((expr,), "value")
    is_given = isinstance(expr, ir.Ref) and expr.node.is_parameter and not expr.path
    may_be_one = is_given and not isinstance(expr.type, TensorType)  # type: ignore[attr-defined]
    return ir.invoke("ops.convert_to_tensor", expr) if may_be_one else expr


def _primitive(call: ir.Invoke) -> ir.Expr:
    given = dict(call.keywords)
    if call.callee is ir.Primitive.SHARE:
        parts = call.args[0].args if isinstance(call.args[0], ir.List) else ()
        shares = [ir.operation("/", e, ir.invoke("extra_ops.replicas")) for e in parts or call.args]
        return ir.listed(shares) if parts else shares[0]
    if call.callee is ir.Primitive.APPLY:
        gradients, weights = call.args
        if given["is_share"] == ir.Const(True):
            gradients = ir.invoke("extra_ops.sum_over_replicas", gradients)
        return ir.method(given["optimizer"], "apply", gradients, weights)
    name = _PRIMITIVES.get(call.callee)  # type: ignore[call-overload]
    return ir.Invoke(ir.Name(name), call.args) if name else call


def _on_host(expr: ir.Expr) -> ir.Expr:
    callee = getattr(expr, "callee", None)
    of_table = isinstance(callee, ir.Attribute) and dataflow.members([callee], ir.Kind.TABLE)
    if isinstance(expr, ir.Invoke) and (of_table or name_of(expr).startswith("tf.")):
        is_type = name_of(expr) in ("tf.TensorSpec", "tf.TensorShape", "tf.SparseTensor")
        return (
            expr
            if is_type
            else ir.Invoke(ir.invoke("loop.on_host", expr.callee), expr.args, expr.keywords)
        )
    return expr


def _lower(block: ir.Block, counts: ir.Cases = frozenset()) -> None:
    """The statements of the modes in `counts` run op by op, and so may leave some to TensorFlow."""
    for node in block.nodes:
        what = host.obstacle(node)
        if what and node.cases and node.cases <= counts:
            node.code = ir.rewrite(node.code, _on_host)
        elif what and names.first_without(names.on_jax, node.code):
            raise host.refusal(node, what)
        node.code = lowered(node.code)
    for node in dataflow.all_nodes(block):
        node.comment = "" if "no function for this op" in node.comment else node.comment
    block.result = block.result and lowered(block.result)


def lower_model(program: Program) -> None:
    for definition in program.classes.definitions:
        _lower(definition.unit.block)
        definition.constructors = [*map(lowered, definition.constructors)]
        for each in definition.constructors:
            if name := names.first_without(names.on_jax, each):
                raise host.refusal(definition.unit.block.nodes[0], name)


def lower_training(program: Program) -> None:
    by_cores = program.plan.by_cores or program.sums_by_itself

    def alone(expr: ir.Expr) -> ir.Expr:
        """Devices that take the steps of one have one gradient already."""
        return expr.args[0] if ir.calls(expr, ir.Primitive.REPLICA_MEAN) and not by_cores else expr

    def exact(expr: ir.Expr) -> ir.Expr:
        is_quotient = isinstance(expr, ir.Operator) and expr.label == "/"
        return ir.invoke("extra_ops.quotient", *ir.children(expr)) if is_quotient else expr

    if SCHEDULE in program.functions:
        ir.rewrite_block(program.functions[SCHEDULE], exact)
    for step in program.step_blocks:
        ir.rewrite_block(step, alone)
        _with_vjp(step, program)
        _lower(step)
    for name in {LOSS, SCHEDULE, EVALUATION, METRICS} & program.functions.keys():
        _lower(program.functions[name], frozenset([EVAL]))
    for own in program.own_optimizers.values():
        _lower(own.block)


def _with_vjp(step: ir.Block, program: Program) -> None:
    """All that is differentiated becomes a function, in place of the tape."""
    taken = {
        e: n for n in step.nodes for e in ir.walk(n.code) if ir.calls(e, ir.Primitive.GRADIENT)
    }
    objectives = [*dict.fromkeys(each.args[0] for each in taken)]
    if not objectives:
        return
    taped = dataflow.ancestors(ref.node for each in objectives for ref in dataflow.refs(each))
    turns = [at for at, n in enumerate(step.nodes) if n in taped or ir.calls(n.code, *_FORWARD)]
    inside, after = step.nodes[turns[0] : turns[-1] + 1], step.nodes[turns[-1] + 1 :]
    for node in (each for each in taken.values() if each in inside):
        raise host.refusal(node, "a loss that is computed after another one's update")
    place = inside[0].place
    call = ir.Node(
        ir.Const(None), place, "forward", cases=frozenset([TRAIN]), is_pinned=True, is_effect=True
    )
    function = ir.Node(ir.Const(None), place, "forward", cases=call.cases, is_pinned=True)
    blank = {each: ir.Const(("objective", at)) for at, each in enumerate(objectives)}

    def through_vjp(expr: ir.Expr) -> ir.Expr:
        if not ir.calls(expr, ir.Primitive.GRADIENT):
            return expr
        return ir.Invoke(
            ir.Const("gradients_of"), (blank[expr.args[0]], expr.args[1]), expr.keywords
        )

    later = ir.Block(after, step.result)
    ir.rewrite_block(later, through_vjp)
    exits = [ref for ref in dataflow.free_refs(after, step.result) if ref.node in inside]
    results = [*dict.fromkeys([*objectives, *exits])]
    parts = ir.parts_of(call, len(results) + 1)
    ir.rewrite_block(later, dataflow.replacing(dict(zip(results, parts))))
    filled = {ir.Const("gradients_of"): parts[-1], **dict(zip(blank.values(), parts))}
    ir.rewrite_block(later, lambda e: filled.get(e, e) if isinstance(e, ir.Const) else e)
    wishes = [
        naming.suggested_name(e, None) if isinstance(e, ir.Ref) else "objective" for e in results
    ]
    call.names = [(part.path, call.scope, name) for part, name in zip(parts, [*wishes, "backward"])]
    call.type = TupleType((*(getattr(each, "type", PYTHON) for each in results), PYTHON))
    function.code = ir.Func(ir.Block(inside, ir.one_or_tuple(results)), "forward")
    count = ir.Lit(len(objectives), default=1)
    call.code = ir.invoke("extra_ops.vjp", ir.Ref(function), program.weights.code, objectives=count)
    step.nodes, step.result = [*step.nodes[: turns[0]], function, call, *after], later.result
