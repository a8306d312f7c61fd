"""JAX fixes every shape when it traces a step. This finds those that data would decide."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from tpu_compat.porting.for_jax.names import name_of
from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.types import SIZE

KNOWN = "extra_ops.known"
_OF_SHAPES = ("ops.shape", "tf.shape", "tf.size", "tf.rank")
# The arguments that give a shape, by their places or keywords, for the last word of each function.
_SIZES = {
    **dict.fromkeys("zeros ones full fill uniform normal truncated_normal".split(), (0, "shape")),
    **dict.fromkeys("arange range eye".split(), (0, 1, 2, "limit", "delta", "num_columns")),
    **dict.fromkeys("reshape broadcast_to tile pad split one_hot".split(), (1, "shape", "depth")),
    **dict.fromkeys(
        "transpose top_k sequence_mask categorical".split(), (1, "perm", "k", "maxlen")
    ),
    **dict.fromkeys("slice scatter_nd unsorted_segment_sum conv2d_transpose".split(), (2,)),
    **dict.fromkeys(["ResizeBilinear", "ResizeNearestNeighbor"], ("size",)),
    "IndexedSlices": (2, "dense_shape"),
    "dropout": ("noise_shape",),
    "TensorArray": ("size",),
}
# These go better with a known value, and can do without.
_WISHED = {"cond_on_size": (0,), "while_loop": (2, "maximum_iterations"), "slice": (1,)}


def _mapped(
    call: ir.Invoke, places: tuple[object, ...], change: Callable[[ir.Expr], ir.Expr]
) -> ir.Expr:
    args = tuple(change(each) if at in places else each for at, each in enumerate(call.args))
    keywords = tuple((key, change(each) if key in places else each) for key, each in call.keywords)
    return ir.Invoke(call.callee, args, keywords)


def _word(expr: ir.Expr) -> str:
    """A draw is a method by now."""
    callee = getattr(expr, "callee", None)
    is_draw = isinstance(callee, ir.Attribute) and isinstance(callee.args[0], ir.MemberRef)
    return getattr(callee, "label", "") if is_draw else name_of(expr).rpartition(".")[2]


def _given(code: ir.Expr, table: Mapping[str, tuple[object, ...]]) -> Iterator[ir.Expr]:
    for each in ir.walk(code):
        if isinstance(each, ir.Invoke):
            given = [*enumerate(each.args), *each.keywords]
            yield from (value for at, value in given if at in table.get(_word(each), ()))
        elif isinstance(each, ir.Slice) and table is _SIZES:
            yield from each.args


class Shapes:
    """Of one function, with those inside it."""

    def __init__(self, block: ir.Block) -> None:
        self._block = block
        self._known: dict[ir.Node, bool] = {}
        for node in sorted(dataflow.all_nodes(block), key=lambda each: each.time):
            self.is_known(ir.Ref(node))

    def is_known(self, expr: ir.Expr) -> bool:
        """Whether shapes and constants alone decide it."""
        if isinstance(expr, ir.Ref):
            node = expr.node
            if node not in self._known:
                self._known[node] = not (node.is_parameter or node.is_pinned) and self.is_known(
                    node.code
                )
            return self._known[node] or expr.path[-1:] == (ir.Field("dense_shape"),)
        if isinstance(expr, ir.Var | ir.MemberRef | ir.Primitive | ir.Func):
            return False
        return name_of(expr) in _OF_SHAPES or all(map(self.is_known, ir.children(expr)))

    def depend_on_data(self, node: ir.Node) -> bool:
        return not all(map(self.is_known, _given(node.code, _SIZES)))

    def has_no_bound(self, expr: ir.Expr) -> bool:
        """Whether it is a loop that data ends."""
        if name_of(expr) != "tf.while_loop":
            return False
        assert isinstance(expr, ir.Invoke) and isinstance(expr.args[0], ir.Func)
        most = dict(expr.keywords).get("maximum_iterations")
        return not (most and self.is_known(most) or all(map(self.is_known, _bounds(expr))))

    def mark(self) -> None:
        """Have what gives a shape computed at once. Otherwise even 2 + 2 would be a step of the graph."""
        codes = [node.code for node in self._block.nodes]
        loops = (e for code in codes for e in ir.walk(code) if name_of(e) == "tf.while_loop")
        given = [
            each for code in codes for table in (_SIZES, _WISHED) for each in _given(code, table)
        ]
        todo = [*given, *(bound for each in loops for bound in _bounds(each))]
        seen: set[ir.Node] = set()
        for expr in todo:
            if isinstance(expr, ir.Ref) and expr.node not in seen and self._known.get(expr.node):
                seen.add(expr.node)
                todo.append(expr.node.code)
            elif name_of(expr) not in _OF_SHAPES:
                todo += ir.children(expr)

        def at_once(expr: ir.Expr) -> ir.Expr:
            computes = any(name_of(each) not in ("", KNOWN, *_OF_SHAPES) for each in ir.walk(expr))
            is_due = computes and name_of(expr) != KNOWN and self.is_known(expr)
            return ir.invoke(KNOWN, expr) if is_due else expr

        def in_sizes(expr: ir.Expr) -> ir.Expr:
            is_call = isinstance(expr, ir.Invoke)
            return _mapped(expr, _SIZES.get(_word(expr), ()), at_once) if is_call else expr  # type: ignore[arg-type]

        for node in (each for each in seen if each.type != SIZE):
            node.code = at_once(node.code)
        ir.rewrite_block(self._block, in_sizes)


def _bounds(loop: ir.Expr) -> list[ir.Ref]:
    """What its test takes from outside."""
    test = ir.arguments(loop)[0]
    assert isinstance(test, ir.Func)
    free = dataflow.free_refs(test.block.nodes, test.block.result)
    return [ref for ref in free if ref.node not in test.block.params]
