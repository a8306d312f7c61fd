"""The expression that stands for each tensor of a graph."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow.compat.v2 as tf

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Bound, Extent, Formula, Place, Source, TensorKey, leaves
from tpu_compat.porting.ir.shared import SharedState
from tpu_compat.porting.ir.types import (
    SIZE,
    UNKNOWN,
    DictType,
    ObjectType,
    TensorType,
    TupleType,
    Type,
)
from tpu_compat.porting.lifting.table import Declined
from tpu_compat.porting.tracing.records import Call, Trace, key_of
from tpu_compat.types import Element, Graph, Nest, Op, Tensor

_FOLDED = (
    "Cast",
    "ConcatV2",
    "Const",
    "Fill",
    "Identity",
    "Pack",
    "Range",
    "Rank",
    "Size",
    "Shape",
)
# A Dataset has no such attribute. The step only tells its tensor from the object.
_VARIANT = ir.Field("variant")
_SHAPES = ir.Name("ops.shape"), ir.Name("tf.shape")


def steps_into(value: Any) -> dict[ir.Path, Tensor] | None:
    """The tensors of an object that is made of them, by the path that leads to each."""
    if isinstance(value, tf.SparseTensor | tf.IndexedSlices):
        parts = {name: getattr(value, name) for name in ("values", "indices", "dense_shape")}
        return {(ir.Field(name),): t for name, t in parts.items() if tf.is_symbolic_tensor(t)}
    if isinstance(value, tf.RaggedTensor):
        splits = enumerate(value.nested_row_splits)
        flat: dict[ir.Path, Tensor] = {(ir.Field("flat_values"),): value.flat_values}
        return flat | {(ir.Field("nested_row_splits"), at): each for at, each in splits}
    if isinstance(value, tf.TensorArray):
        return {(ir.Field("flow"),): value.flow}
    if isinstance(value, tf.data.Dataset):
        return {(_VARIANT,): internals.datasets.variant_of(value)}
    return None


def type_of(value: Nest, is_input: bool = False) -> Type:
    if isinstance(value, tf.Tensor):
        shape = None if value.shape.rank is None else tuple(value.shape.as_list())
        return TensorType(value.dtype.name, shape, is_input)
    if steps_into(value) is not None:
        return ObjectType("Dataset" if isinstance(value, tf.data.Dataset) else type(value).__name__)
    if isinstance(value, Mapping):
        return DictType({key: type_of(each, is_input) for key, each in value.items()})
    if isinstance(value, list | tuple):
        return TupleType(tuple(type_of(each, is_input) for each in value))
    return UNKNOWN


def size_along(shape_function: str, tensor: ir.Expr, axis: object) -> ir.Expr:
    return ir.Index((ir.invoke(shape_function, tensor), ir.Const(axis)))


def is_size(expr: ir.Expr) -> bool:
    """Whether it was read off a tensor's shape, and so is not negative."""
    if isinstance(expr, ir.Index):
        return ir.calls(expr.args[0], *_SHAPES) and isinstance(expr.args[1], ir.Const)
    return isinstance(expr, ir.Ref) and expr.node.type == SIZE


class Values:
    """Knows the tensors that have an expression. Its subclass makes a statement for one that has none."""

    def __init__(
        self,
        trace: Trace,
        shared: SharedState,
        mode: str,
        graph: Graph,
        opened: Collection[Call] = (),
        portable: bool = True,
    ) -> None:
        """`portable`: write keras.ops where it means the same. A tf.data function cannot."""
        self.trace, self.shared, self.mode, self.graph = trace, shared, mode, graph
        self.opened, self.portable = opened, portable and shared.uses_keras
        self.outer: Values | None = None
        self.span: range | None = None  # of the trace's ops, if it has only part of the graph
        self.nodes: list[ir.Node] = []
        self.made: set[ir.Node] = set()
        self.known: dict[TensorKey, ir.Expr] = {}
        self.touched: set[TensorKey] = set()
        self.place = Place(trace.root, "", 0)
        self.wholes: dict[tuple[TensorKey, ...], ir.Expr] = {}
        # For the call in hand: the later reads that its ops were given, by those that it was.
        self.delayed: dict[TensorKey, Tensor] = {}
        self._extents: dict[Extent, ir.Expr] = {}
        self._captures = {key_of(inner): t for t, inner in getattr(graph, "captures", ())}

    def produce(self, op: Op) -> None:
        raise NotImplementedError

    def is_own(self, element: Element) -> bool:
        op = walk.op_of(element)
        return op.graph is self.graph and (
            self.span is None or self.trace.times.get(op) in self.span
        )

    def time_of(self, op: Op) -> float:
        """A read that was added after the trace takes the turn of what uses it."""
        if op in self.trace.times:
            return self.trace.times[op]
        later = (self.time_of(user) - 0.1 for tensor in op.outputs for user in tensor.consumers())
        return min(later, default=0)

    def add(self, expr: ir.Expr, hint: str, time: float, place: Place | None = None) -> ir.Node:
        node = ir.Node(expr, place or self.place, hint, time, frozenset([self.mode]))
        self.nodes.append(node)
        self.made.add(node)
        return node

    def parameter(self, value: Nest, hint: str, place: Place) -> ir.Node:
        node = ir.Node(ir.PARAMETER, place, hint)
        self.made.add(node)
        self.bind(value, ir.Ref(node))
        node.type = type_of(value, is_input=self.outer is None)
        return node

    def bind(self, value: Nest, ref: ir.Ref, among: Collection[Op] | None = None) -> None:
        """From now on, `ref` stands for `value`."""
        if not ref.path:
            ref.node.type = SIZE if is_size(ref.node.code) else type_of(value)
        if (steps := steps_into(value)) is not None:
            self.wholes[tuple(map(key_of, steps.values()))] = ref
            for path, tensor in steps.items():
                self.bind(tensor, ir.Ref(ref.node, (*ref.path, *path)), among)
            for tensor in [*steps.values()][:1]:  # the object goes by the name of its values
                names = self.trace.names.get(key_of(tensor), ())
                ref.node.names += [(ref.path, *each) for each in names]
        elif tf.is_symbolic_tensor(value):
            if among is None or value.op in among:
                self.known[key_of(value)] = ref
        elif isinstance(value, Mapping):
            for key, each in value.items():
                self.bind(each, ref[key], among)
        elif isinstance(value, list | tuple):
            for at, each in enumerate(value):
                self.bind(each, ref[at], among)

    def tensors_in(self, value: Nest) -> Iterator[Tensor]:
        for leaf in tf.nest.flatten(value):
            parts = steps_into(leaf) or {(): leaf}
            yield from filter(tf.is_symbolic_tensor, parts.values())

    def captured(self, tensor: Tensor) -> Tensor | None:
        """The outer tensor that a function's own stands for."""
        return self._captures.get(key_of(tensor))

    def outermost(self, tensor: Tensor) -> tuple[Values, Tensor]:
        if tf.is_symbolic_tensor(tensor):
            tensor = self.delayed.get(key_of(tensor), tensor)
        if not tf.is_symbolic_tensor(tensor) or self.outer is None or key_of(tensor) in self.known:
            return self, tensor
        outer = self.captured(tensor) if self.is_own(tensor) else tensor
        return (self, tensor) if outer is None else self.outer.outermost(outer)

    def outside(self, tensor: Tensor) -> Tensor:
        """The tensor itself, where this one only brings it into a function."""
        return self.outermost(tensor)[1]

    def variable_name(self, handle: Tensor) -> str | None:
        if handle.dtype != tf.resource or (op := walk.variable_behind(handle)) is None:
            return None
        return walk.variable_name(op) if op.type != "VarHandleOp" else op.name

    def variable_read(self, tensor: Tensor) -> str | None:
        """The variable whose value this is, untouched."""
        while tensor.op.type == "Identity":
            tensor = tensor.op.inputs[0]
        is_read = tensor.op.type == "ReadVariableOp"
        return self.variable_name(tensor.op.inputs[0]) if is_read else None

    def variable(self, name: str, raw: bool = False) -> ir.Var:
        """Keras would compute with one of another type in float32."""
        self.shared.variables[name].is_used = True
        return ir.Var(name, raw or self.shared.variables[name].dtype != "float32")

    def static(self, tensor: Tensor) -> np.ndarray | None:
        """Its value, if that is a constant."""
        _, tensor = self.outermost(tensor)
        if not tf.is_symbolic_tensor(tensor):
            return None if tensor.dtype == tf.resource else np.asarray(tensor.numpy())
        op = tensor.op
        if _adds_nothing(op):
            return self.static(op.inputs[0])
        if op.type not in _FOLDED or tensor.dtype in (tf.resource, tf.variant):
            return None
        if op.type == "Identity":
            return self.static(op.inputs[0])
        size = tensor.shape.num_elements()
        if op.type != "Const" and (size is None or size > constants.MOST_WRITTEN):
            return None
        if op.type in ("Cast", "ConcatV2", "Pack") and any(
            self.static(t) is None for t in op.inputs
        ):
            return None
        value = tf.get_static_value(tensor)
        return None if value is None else np.asarray(value, tensor.dtype.as_numpy_dtype)

    def origin(self, tensor: Tensor) -> Place:
        """Of a constant."""
        _, tensor = self.outermost(tensor)
        if not tf.is_symbolic_tensor(tensor):
            return self.place
        while tensor.op.type in ("Identity", "Cast") or _adds_nothing(tensor.op):
            tensor = tensor.op.inputs[0]
        return self.trace.place_of(tensor.op)

    def is_portable(self, *tensors: Tensor) -> bool:
        return self.portable and all(each.dtype.name in constants.PORTABLE for each in tensors)

    def value(self, tensor: Tensor, hint: str = "") -> ir.Expr:
        """An expression that is a tensor, or a variable."""
        if (constant := self.static(tensor)) is not None:
            hint = hint or self.name_of(tensor)
            return constants.as_tensor(
                constant, self.origin(tensor), hint, self.shared, self.portable
            )
        self.touched.add(key_of(tensor))
        if name := self.variable_name(tensor):
            return ir.Attribute((ir.Var(name, True),), "handle")
        owner, source = self.outermost(tensor)
        if not tf.is_symbolic_tensor(source):
            raise Declined("it takes a resource from outside the graph")
        if key_of(source) not in owner.known and owner.is_own(source):
            owner.produce(source.op)
        found = owner.known.get(key_of(source))
        if found is None or (isinstance(found, ir.Ref) and found.path[-1:] == (_VARIANT,)):
            raise Declined(f"it takes {source.name}, for which the port has no value")
        return found

    def name_of(self, tensor: Tensor) -> str:
        names = self.trace.names.get(key_of(tensor)) if tf.is_symbolic_tensor(tensor) else None
        return names[0][1] if names else "constant"

    def plain(self, tensor: Tensor, hint: str = "") -> ir.Expr:
        """For a place that gives a Python value its type: a small constant is written bare."""
        constant = self.static(tensor)
        if constant is None or not 0 < constant.size <= constants.MOST_WRITTEN:
            return self.value(tensor)
        written = constants.written_out(constant, self.origin(tensor), hint)
        if isinstance(written, ir.Lit) and tensor.dtype == tf.int32 and hint in ("", "size"):
            return self._size(written.value, written.source)
        return written

    def natural(self, tensor: Tensor, hint: str = "") -> ir.Expr:
        """For a place that converts it: bare only if it comes back in the same type."""
        return (
            constants.in_own_type(self.plain(tensor, hint))
            if tensor.dtype.name in constants.NATURAL
            else self.value(tensor)
        )

    def scalar(self, tensor: Tensor, hint: str = "") -> ir.Expr:
        """For an operand beside a tensor."""
        return self.plain(tensor, hint) if tensor.shape.rank == 0 else self.value(tensor)

    def shape(self, tensor: Tensor) -> ir.Expr:
        """A list of sizes, where a size that the author took from a tensor still follows it."""
        constant, op = self.static(tensor), tensor.op
        if constant is None and op.type == "Shape" and self.is_portable(op.inputs[0], tensor):
            return ir.invoke("ops.shape", self.value(op.inputs[0]))
        if (entries := self._entries(tensor)) is None:
            return self.value(tensor)
        sizes = [each if isinstance(each, int) else None for each in entries]
        sources = self.origin(tensor).sources_of([*sizes])
        self.touched.add(key_of(tensor))
        return ir.listed(
            self.value(entry) if size is None else self._size(size, source)
            for entry, size, source in zip(entries, sizes, sources)
        )

    def _entries(self, vector: Tensor) -> list[Any] | None:
        """Numbers and scalar tensors, if it was put together from those."""
        constant, op = self.static(vector), vector.op
        if constant is not None:
            return [int(each) for each in constant.flat]
        if op.type == "Pack" or (op.type == "ExpandDims" and op.inputs[0].shape.rank == 0):
            scalars = list(op.inputs) if op.type == "Pack" else [op.inputs[0]]
            return [
                each if (fixed := self.static(each)) is None else int(fixed) for each in scalars
            ]
        parts = (
            [self._entries(each) for each in op.inputs[:-1]] if op.type == "ConcatV2" else [None]
        )
        return None if None in parts else [entry for part in parts for entry in part or ()]

    def _size(self, size: Any, source: Source | None) -> ir.Expr:
        if source is None or not any(isinstance(leaf, Extent) for leaf in leaves(source)):
            return ir.Lit(size, "size", source)
        if isinstance(source, Bound):
            return self._size(size, source.given)
        if isinstance(source, Formula):
            if source.operation not in ("+", "-", "*", "//") or not source.parts[1:]:
                return ir.Lit(
                    size, "size", source
                )  # a size may be a tensor, which int() cannot take
            return ir.formula(source.operation, [self._size(p.value, p) for p in source.parts])
        assert isinstance(source, Extent)
        if source not in self._extents:
            self._extents[source] = self._extent(source)
        return self._extents[source]

    def _extent(self, extent: Extent) -> ir.Expr:
        op, index = extent.tensor
        tensor = self.known.get(extent.tensor)
        if not isinstance(tensor, ir.Ref) or ir.calls(tensor.node.code, ir.Primitive.READ):
            return ir.Lit(extent.value, "size")
        portable = self.portable and op.outputs[index].dtype.is_numeric
        size = size_along("ops.shape" if portable else "tf.shape", tensor, extent.axis)
        if not extent.scope:
            named = (
                ref
                for other, ref in self._extents.items()
                if other.scope in self.place.scope.chain()
                and isinstance(ref, ir.Ref)
                and ref.node.code == size
            )
            return next(named, size)
        node = self.add(
            size, extent.name, extent.time - 0.5, Place(extent.scope, self.place.file, 0)
        )
        node.names, node.type = [((), extent.scope, extent.name)], SIZE
        return ir.Ref(node)


def _adds_nothing(op: Op) -> bool:
    """A constant less 0, as a schedule that ends at 0 has it."""
    if op.type != "Sub" or op.inputs[1].shape.rank != 0 or op.inputs[1].op.type != "Const":
        return False
    return bool(tf.get_static_value(op.inputs[1]) == 0)
