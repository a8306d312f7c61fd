"""Takes what JAX cannot run out of the model: before it into tf.data, or after it, for predictions."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Collection, Iterable

from tpu_compat.errors import ConversionError
from tpu_compat.porting.for_jax import names
from tpu_compat.porting.for_jax.names import name_of
from tpu_compat.porting.for_jax.shapes import Shapes
from tpu_compat.porting.ir import dataflow, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.modes import EVAL, PREDICT, TRAIN
from tpu_compat.porting.ir.program import MERGED, Program
from tpu_compat.porting.ir.shared import located
from tpu_compat.porting.ir.types import DictType, ObjectType, TensorType, Type

_COMPOSITE = ObjectType("SparseTensor"), ObjectType("RaggedTensor")
_BY_DATA = "a shape that depends on data"
# Data decides how many rows they give, and with those the batch no longer has a row for each example.
_SCATTERING = re.compile(
    r"tf\.(.*\.)?(where|unique\w*|boolean_mask|dynamic_partition)", re.IGNORECASE
)
_GATHERING = re.compile(r"padded_ids|encoded_columns|.*(to_dense|ToDense|segment_\w+|scatter_nd)")
_PREPARING = ("padded_ids", "encoded_columns")
_BARE_COLUMNS = "list"  # what makes the columns, without the layer that had them
_SUMMARY = re.compile(r"tf\.summary\.\w+|log")


def refusal(node: ir.Node, what: str) -> ConversionError:
    where = f"{located(node.place)}: " * bool(node.place.file)
    return ConversionError(
        f"{where}{what} cannot be written for JAX. Use the TensorFlow target, by leaving out --target jax."
    )


def _is_numeric(kind: Type) -> bool:
    return kind not in _COMPOSITE and getattr(kind, "dtype", "") not in ("string", "variant")


def _holds_numbers(ref: ir.Ref) -> bool:
    return all(_is_numeric(ir.Ref(ref.node, ref.path[:n]).type) for n in range(len(ref.path) + 1))


def _is_of_a_gradient(expr: ir.Expr) -> bool:
    return (
        isinstance(expr, ir.Ref)
        and expr.path[-1:] == (ir.Field("indices"),)
        and _holds_numbers(expr)
    )


def obstacle(node: ir.Node, shapes: Shapes | None = None) -> str:
    """What JAX cannot do of it. Without `shapes`, it runs op by op, and any shape will do."""
    exprs, name = [*ir.walk(node.code)], names.first_without(names.on_jax, node.code)
    if dataflow.members([node.code], ir.Kind.TABLE):
        return "a lookup table"
    is_unique = name_of(node.code) == "tf.unique" and not _is_of_a_gradient(
        ir.arguments(node.code)[0]
    )
    if is_unique or _SCATTERING.fullmatch(name) or (shapes and shapes.depend_on_data(node)):
        return _BY_DATA
    if not (_is_numeric(node.type) and all(map(_holds_numbers, dataflow.refs(node.code)))):
        return "a string or a sparse tensor"
    if ir.Primitive.INNER_GRADIENT in exprs:
        return "a gradient inside the loss, of a weight or through dropout or batch norm,"
    return name or next(filter(None, map(name_of, exprs)), "") * (name_of(node.code) in _PREPARING)


def blame(node: ir.Node, shapes: Shapes) -> ConversionError:
    """By the innermost line, where it lies in a cond or a loop."""
    inner = (each for block in dataflow.blocks(node.code) for each in block.nodes)
    found = next((each for each in reversed([*inner]) if obstacle(each, shapes)), node)
    return refusal(found, obstacle(found, shapes))


@dataclasses.dataclass
class Host:
    """`prepare` takes features and labels, and `finish` the prepared features and the outputs."""

    prepare: ir.Block | None = None
    finish: ir.Block | None = None
    _wraps: bool = False
    reads: set[ir.Path] = dataclasses.field(default_factory=set)  # the keys of the features

    def move(self, program: Program) -> None:
        whole = program.functions[MERGED]
        shapes = Shapes(whole)
        _drop_summaries(program, whole, shapes)
        stuck = [node for node in whole.nodes if obstacle(node, shapes)]
        stateful = (node for node in whole.nodes if _has_state(node))
        on_device = dataflow.descendants(stateful, whole.nodes)
        for node in stuck:
            if node in on_device and TRAIN in node.cases:
                raise blame(node, shapes)
        self._move_finish(program, whole, [node for node in stuck if node in on_device], shapes)
        needed = [n for n in stuck if n in whole.nodes and n not in on_device and n.cases != {EVAL}]
        if needed:
            self._move_prepare(program, whole, needed, on_device, shapes)
        for block in filter(None, (self.prepare, self.finish)):
            self.reads |= {r.path[:1] for r in dataflow.refs_in(block) if r.node is block.params[0]}
            _without_keras(block)
        if self.prepare and self.finish and self._wraps:
            _wrap(self.finish, self.finish.params[0])

    def _move_finish(
        self, program: Program, whole: ir.Block, late: list[ir.Node], shapes: Shapes
    ) -> None:
        loss, given = ir.arguments(whole.result)
        predictions = ir.entries(given)
        after = {n for n in dataflow.descendants(late, whole.nodes) if PREDICT in n.cases}
        moved = {
            key: value
            for key, value in predictions.items()
            if any(r.node in after or not _holds_numbers(r) for r in dataflow.refs(value))
            or names.first_without(names.on_jax, value)
            or ir.Name("tf.string") in ir.walk(value)
        }
        if not moved:
            return
        own: set[ir.Node] = set()
        todo = [ref for value in moved.values() for ref in dataflow.refs(value)]
        for ref in todo:
            is_own = ref.node in after or not _holds_numbers(ref) or shapes.is_known(ref)
            if is_own and not ref.node.is_parameter and ref.node not in own:
                own.add(ref.node)
                todo += dataflow.free_refs([ref.node])
        nodes = [node for node in whole.nodes if node in own]
        if any(map(_has_state, nodes)):
            raise blame(next(each for each in late if PREDICT in each.cases), shapes)
        outputs = ir.Node(ir.PARAMETER, whole.params[0].place, "outputs")
        kept = {key: value for key, value in predictions.items() if key not in moved}
        taken: dict[ir.Expr, ir.Expr] = {}
        for ref in dataflow.free_refs(nodes, ir.keyed(moved.items())):
            if not ref.node.is_parameter:
                same = (key for key, value in kept.items() if value == ref)
                key = next(same, None) or naming.fresh(
                    naming.suggested_name(ref, None), [*predictions, *kept]
                )
                kept[key], taken[ref] = ref, ir.Ref(outputs)[key]
        block = _copy(ir.Block(nodes, ir.keyed(moved.items()), [whole.params[0], outputs]), taken)
        for node in block.nodes:
            node.cases = frozenset([PREDICT])
        self.finish, whole.result = block, ir.tupled([loss, ir.keyed(kept.items())])
        program.predictions = program.predictions or [*predictions]
        for node in after:
            node.cases -= {PREDICT}
        dataflow.prune(whole)

    def _move_prepare(
        self,
        program: Program,
        whole: ir.Block,
        early: list[ir.Node],
        on_device: Collection[ir.Node],
        shapes: Shapes,
    ) -> None:
        features, scattered = whole.params[0], _scattered(whole.nodes)
        moved = {*early, *(node for node in scattered if node not in on_device)}
        above = dataflow.ancestors(moved)
        nodes = [node for node in whole.nodes if node in above]
        rest = [node for node in whole.nodes if node not in moved]
        counted = [node for node in rest if node.cases == {EVAL} and obstacle(node)]
        handed = dataflow.free_refs([node for node in rest if node not in counted], whole.result)
        self._wraps = not isinstance(features.type, DictType)
        types = {"features": features.type} if self._wraps else dict(features.type.items)  # type: ignore[attr-defined]
        keys: dict[ir.Expr, str] = {}
        of_batch = dataflow.descendants(whole.params, whole.nodes)
        for ref in (each for each in handed if each.node in moved):
            is_constant = ref.node not in of_batch and getattr(ref.type, "shape", ()) != ()
            if ref.node in scattered or (is_constant and program.plan.by_cores):
                raise blame(next(n for n in early if n in dataflow.ancestors([ref.node])), shapes)
            keys[ref] = key = naming.fresh(naming.suggested_name(ref, None), [*map(str, types)])
            kind = ref.type
            types[key] = (
                dataclasses.replace(kind, is_input=True) if isinstance(kind, TensorType) else kind
            )
        added = [(key, ref) for ref, key in keys.items()]
        given = ir.Ref(features)
        result = (
            ir.keyed([("features", given), *added])
            if self._wraps
            else ir.operation("|", given, ir.keyed(added))
        )
        self.prepare = _copy(ir.Block(nodes, result, whole.params), {})
        if self._wraps:
            _wrap(whole, features)
        features.type = DictType(types)
        change = dataflow.replacing({ref: given[key] for ref, key in keys.items()})
        for node in rest:
            node.code = ir.rewrite(node.code, change)
        whole.result = whole.result and ir.rewrite(whole.result, change)
        dataflow.prune(whole)
        for node in moved:  # what is left of them serves a metric
            node.cases = frozenset([EVAL])


def _wrap(block: ir.Block, features: ir.Node) -> None:
    """The features are no dict, so they become one entry of the prepared ones."""
    inside: dict[ir.Expr, ir.Expr] = {ir.Ref(features): ir.Ref(features)["features"]}
    ir.rewrite_block(block, dataflow.replacing(inside))


def _copy(block: ir.Block, taken: dict[ir.Expr, ir.Expr]) -> ir.Block:
    outputs = {node: node for node in block.params if node.hint == "outputs"}
    own = dataflow.copied(block, outputs)
    ir.rewrite_block(own, dataflow.replacing(taken))
    return own


def _has_state(node: ir.Node) -> bool:
    """Variables, layers, random numbers or gradients. Tables and bare feature columns are none."""

    def is_state(expr: ir.Expr) -> bool:
        if isinstance(expr, ir.MemberRef):
            return expr.member.kind is not ir.Kind.TABLE and expr.member.callee != _BARE_COLUMNS
        return isinstance(expr, ir.Var | ir.Primitive)

    is_bound = dataflow.is_pinned(node) or dataflow.has_effect(node)
    return is_bound or any(map(is_state, ir.walk(node.code)))


def _scattered(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    """Those that have a row for each value of a sparse tensor, or the like."""
    found: set[ir.Node] = set()
    for node in nodes:
        refs, name = dataflow.refs(node.code), name_of(node.code)
        starts = _SCATTERING.fullmatch(name) and obstacle(node)
        of_sparse = any(
            ir.Field("values") in r.path or ir.Field("indices") in r.path
            for r in refs
            if not _holds_numbers(r)
        )
        follows = any(ref.node in found for ref in refs)
        if (starts or of_sparse or follows) and not _GATHERING.fullmatch(name):
            found.add(node)
    return found


def _drop_summaries(program: Program, whole: ir.Block, shapes: Shapes) -> None:
    stuck = dataflow.descendants(
        (node for node in whole.nodes if obstacle(node, shapes)), whole.nodes
    )
    summaries = [node for node in whole.nodes if _SUMMARY.fullmatch(name_of(node.code))]
    rest = ir.Block([node for node in whole.nodes if node not in summaries], whole.result)
    dataflow.prune(rest)
    for node in summaries:
        own = dataflow.ancestors([node]) - {*rest.nodes}
        if node in stuck and any(obstacle(each, shapes) for each in own if not each.is_parameter):
            program.shared.leave(node.place, "a summary is not ported, since JAX cannot compute it")
            whole.nodes.remove(node)
    dataflow.prune(whole)


def _without_keras(block: ir.Block) -> None:
    def converted(expr: ir.Expr) -> ir.Expr:
        return names.on_tensorflow(expr) or expr if isinstance(expr, ir.Invoke) else expr

    for node in block.nodes:
        if name := names.first_without(names.on_tensorflow, node.code):
            raise refusal(node, f"{name} among the work on strings or sparse tensors")
    ir.rewrite_block(block, converted)


def split_lookups(program: Program) -> None:
    """A sparse lookup becomes two statements: one lists each example's ids, and one takes the rows."""
    whole = program.functions[MERGED]
    columns: dict[ir.Member, ir.Member] = {}
    for node in [*whole.nodes]:
        code, first = node.code, copy.copy(node)
        if not isinstance(code, ir.Invoke):
            continue
        given, first.names, first.type, first.reads = dict(code.keywords), [], Type(), frozenset()
        if member := ir.member_called(code, ir.Kind.COLUMNS):
            if member not in columns:
                columns[member] = _split_columns(member, program)
            is_linear = member.callee == "LinearModel"
            combiner = ir.Const(member.options["combiner"].value) if is_linear else None  # type: ignore[attr-defined]
            first.code = ir.invoke(
                "encoded_columns", ir.MemberRef(columns[member]), code.args[0], combiner=combiner
            )
            first.hint, node.code = "columns", code.updated(ir.Ref(first))
        elif name_of(code).endswith("embedding_lookup_sparse") and "default_id" not in given:
            if len(getattr(node.type, "shape", None) or (None, None)) != 2:
                continue
            is_safe = ir.Const(True) if "safe" in name_of(code) else None
            first.code = ir.invoke(
                "padded_ids", *code.args[1:], safe=is_safe, combiner=is_safe and given["combiner"]
            )
            first.hint, node.code = (
                "ids",
                ir.invoke("combined_rows", code.args[0], ir.Ref(first), **given),
            )
        else:
            continue
        whole.nodes.insert(whole.nodes.index(node), first)


def _split_columns(layer: ir.Member, program: Program) -> ir.Member:
    """Leaves the layer its weights. Returns the columns, which then only read the features."""
    made = [each.updated(initializer=None) for each in ir.arguments(layer.args[0])]  # type: ignore[attr-defined]
    tables = [program.shared.variables[name] for name in layer.weights]
    taken: list[str] = []
    for each in tables:
        taken.append(naming.fresh(naming.snake(each.name.split("/part_")[0].split("/")[-2]), taken))
    if layer.callee == "LinearModel":
        sizes = (
            ir.tupled([ir.Const(key), ir.Lit(each.shape[0])])
            for key, each in zip(taken, tables[:-1])
        )
        layer.args = [ir.listed(sizes)]
        return ir.Member(ir.Kind.COLUMNS, _BARE_COLUMNS, [ir.listed(made)])
    places: dict[object, int] = {}
    described: list[ir.Expr] = []
    for at, column in enumerate(made):
        options = dict(column.keywords)
        if name_of(column) != "EmbeddingColumn":
            described.append(ir.Const(None))
            continue
        place = places.setdefault(options.get("key", at), len(places))
        facts = tables[place]
        own = {"name": ir.Const(taken[place]), "shape": ir.tupled(map(ir.Lit, facts.shape))}
        unusual = {k: v for k in ("combiner", "max_norm") if (v := options[k]).value != v.default}
        described.append(ir.keyed({**own, "initializer": facts.initializer, **unusual}.items()))
    layer.args = [ir.listed(described)]
    return ir.Member(ir.Kind.COLUMNS, _BARE_COLUMNS, [ir.listed(made)])
