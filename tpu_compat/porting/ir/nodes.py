"""Expressions, and the statements and blocks that hold them.

Text of the user's only ever enters as a Lit, a Const or a key, which are printed with repr().
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

from tpu_compat.porting.ir.origins import Place, Scope, Source
from tpu_compat.porting.ir.types import (
    UNKNOWN,
    DictType,
    ObjectType,
    PerWeightType,
    TupleType,
    Type,
)

# The modes, or the weights of a loop, in which something happens.
Cases = frozenset[str]
NO_DEFAULT = object()


class Expr:
    """An expression. It never changes, though a block inside it may."""


@dataclasses.dataclass(frozen=True)
class Lit(Expr):
    """A value of the author's, which may become a setting: a number, text, a bool, None or a tuple."""

    value: object
    hint: str = dataclasses.field(default="", compare=False)  # a name, should it need one
    source: Source | None = dataclasses.field(default=None, compare=False)
    # As a keyword argument it is left out if it has this value.
    default: object = dataclasses.field(default=NO_DEFAULT, compare=False)
    kind: type = dataclasses.field(init=False)  # for Python, 1, 1.0 and True are equal

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", type(self.value))


@dataclasses.dataclass(frozen=True)
class Const(Expr):
    """A value that is part of the structure, such as an axis or a key, and never a setting."""

    value: Any
    kind: type = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", type(self.value))
        if self.kind is list:
            object.__setattr__(self, "value", tuple(self.value))


class ListUse(enum.Enum):
    """What a function makes of its first argument, a list with something of each weight's."""

    UNORDERED = "as in a sum, the order means nothing"
    PARALLEL = "it returns such a list first, or pairs it with the weights"


@dataclasses.dataclass(frozen=True)
class Name(Expr):
    """The dotted name of something in a library, in `runtime`, or at the port's top level."""

    text: str
    list_use: ListUse | None = None


@dataclasses.dataclass(frozen=True)
class Flag(Expr):
    """One of the flags that tell the modes apart, to be handed on."""

    name: str


@dataclasses.dataclass(frozen=True)
class Argument(Expr):
    """A number that a generated class or function is handed."""

    name: str
    in_method: bool = False  # outside the constructor, which keeps it
    in_config: bool = False  # it is a field of the model's Config


class Primitive(Expr, enum.Enum):
    """What has to do with state, gradients or replicas, and so is written by each emitter its own way.

    A primitive is the callee of an Invoke. Its value gives the arguments.
    """

    READ = "variable"
    ASSIGN = "variable, new value"
    ASSIGN_ADD = "variable, summand"
    ASSIGN_SUB = "variable, subtrahend"
    SCATTER_UPDATE = "variable, new rows, indices"
    SCATTER_ADD = "variable, summands, indices"
    SCATTER_SUB = "variable, subtrahends, indices"
    GRADIENT = "objective, weights; chosen: if not all of them; of_share: divide it among replicas"
    INNER_GRADIENT = "objectives, sources: as a value of the model or the loss. It gives a list"
    DENSIFY = "a gradient that may be sparse"
    USED_ROWS = "a gradient, to be made sparse: the rows that are not 0, and the first"
    ALL_ROWS = "a gradient, to be made sparse with every row listed"
    SHARE = "an objective, or a list of them, to be divided by the number of replicas"
    REPLICA_SUM = "a value that is not differentiated"
    ALL_REDUCE = "a value that may be differentiated"
    REPLICA_MEAN = "gradients"
    WHOLE_BATCH = "a replica's share of it, or of what was computed of it"
    APPLY = "gradients, weights; optimizer; is_share: it adds them up; rate; step: to advance; decay, decayed"
    SET_RATE = "optimizer, rate"
    SET_DECAY = "optimizer, share, weights"
    SCHEDULE = "step"
    MODEL = "features; labels, if it takes them"
    LOSS = "training; those of features, labels and outputs that it takes"
    PENALTIES = "none: the list of the layers' regularisers"
    REPEAT = "a layer's constructor, how many"
    OWN_NAME = "none: in a constructor, the name of the attribute that gets the result"


@dataclasses.dataclass(frozen=True)
class Invoke(Expr):
    """A call."""

    callee: Expr
    args: tuple[Expr, ...] = ()
    keywords: tuple[tuple[str, Expr], ...] = ()

    def updated(self, *args: Expr, **keywords: Expr | None) -> Invoke:
        """With other first arguments, and other keywords. None takes one out."""
        merged = {**dict(self.keywords), **keywords}
        return invoke(self.callee, *args, *self.args[len(args) :], **merged)


@dataclasses.dataclass(frozen=True)
class Compound(Expr):
    """A piece of Python's own syntax around other expressions."""

    args: tuple[Expr, ...]
    label: str = ""


class Operator(Compound):
    """The sign in `label`, before one argument or between two."""


class Attribute(Compound):
    """The attribute `label` of its one argument."""


class Index(Compound):
    """The first argument, with the others in brackets."""


class Slice(Compound):
    """A start, a stop and a step, each of which may be Const(None)."""


class List(Compound):
    """`[a, b]`"""


class Tuple(Compound):
    """`(a, b)`"""


class Dict(Compound):
    """Keys and values, by turns."""


@dataclasses.dataclass(frozen=True)
class Field:
    """In a path: an attribute."""

    name: str


@dataclasses.dataclass(frozen=True)
class WeightIndex:
    """In a path: the entry for one weight, in a list that has one for each."""

    weight: str


# Each step is one of those two, or else an index or a key.
Path = tuple[Hashable, ...]


@dataclasses.dataclass(frozen=True)
class Ref(Expr):
    """A statement's value, or the part of it that a path leads to."""

    node: Node
    path: Path = ()

    def __getitem__(self, step: Hashable) -> Ref:
        return Ref(self.node, (*self.path, step))

    @property
    def type(self) -> Type:
        """Raises LookupError if the path does not fit."""
        kind = self.node.type
        for step in self.path:
            is_field = isinstance(step, Field)
            if isinstance(kind, DictType) and not is_field:
                kind = kind.items[step]
            elif isinstance(kind, TupleType) and isinstance(step, int):
                kind = kind.items[step]
            elif kind == UNKNOWN or isinstance(kind, ObjectType if is_field else PerWeightType):
                kind = UNKNOWN
            else:
                raise LookupError(step)
        return kind


@dataclasses.dataclass(frozen=True)
class Var(Expr):
    """A variable, by its TF1 name. `raw` asks for the backend's own, where it is one of Keras's."""

    name: str
    raw: bool = False


@dataclasses.dataclass(frozen=True)
class WeightList(Expr):
    """The model's trainable weights, or all of them."""

    has_all: bool = False


@dataclasses.dataclass(frozen=True)
class SlotList(Expr):
    """The slots of one kind, with an entry for each weight."""

    pattern: str  # their TF1 name, with `{}` for the weight's


class Kind(enum.Enum):
    """What a Member is."""

    LAYER = "any other layer"
    DROPOUT = "dropout"
    BATCH_NORM = "batch norm"
    EMBEDDING = "embedding"
    CELL = "one step of an RNN"
    RNN = "a whole RNN"
    COLUMNS = "a layer over feature columns"
    TABLE = "lookup table"
    DRAWS = "a source of random numbers"
    OPTIMIZER = "optimizer"
    METRIC = "metric"
    CLASS = "an instance of a generated class"
    FUNCTION = "a call of a generated function"
    LIST = "a list of layers"

    @property
    def is_layer(self) -> bool:
        """Whether it is one of Keras's or of `runtime`'s."""
        return self.name in (
            "LAYER",
            "DROPOUT",
            "BATCH_NORM",
            "EMBEDDING",
            "CELL",
            "RNN",
            "COLUMNS",
        )


@dataclasses.dataclass(eq=False)
class Member:
    """An object that is made once, by calling `callee`."""

    kind: Kind
    callee: str
    args: list[Expr] = dataclasses.field(default_factory=list)
    options: dict[str, Expr] = dataclasses.field(default_factory=dict)
    # The attribute that holds each TF1 variable, such as "kernel" or "stack.0.cell.bias", in Keras's order.
    weights: dict[str, str] = dataclasses.field(default_factory=dict)
    hint: str = ""


@dataclasses.dataclass(frozen=True)
class MemberRef(Expr):
    """A reference to a layer, or to another Member."""

    member: Member


@dataclasses.dataclass(frozen=True)
class Choice(Expr):
    """Another value in different cases."""

    options: tuple[tuple[Cases, Expr], ...]


@dataclasses.dataclass(eq=False)
class Block:
    """Statements in their order, and what they come to."""

    nodes: list[Node]
    result: Expr | None = None
    params: list[Node] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Func(Expr):
    """A nested function."""

    block: Block
    name: str = dataclasses.field(default="", compare=False)
    decorator: str = ""


@dataclasses.dataclass(frozen=True)
class ForLoop(Expr):
    """A list of the block's results, or a tuple of such lists. It has a parameter for each of `lists`.

    The last parameters are `carried`: they start at those values, and take the block's results.
    """

    block: Block
    lists: tuple[Expr, ...]
    carried: tuple[Expr, ...] = ()
    only: Cases = frozenset()  # if given, it passes over the other weights


# The code of a parameter.
PARAMETER = Expr()


@dataclasses.dataclass(eq=False)
class Node:
    """A statement, or a parameter."""

    code: Expr
    place: Place
    hint: str = ""  # a name, should the author have given it none
    time: float = 0
    cases: Cases = frozenset()
    type: Type = UNKNOWN
    writes: frozenset[str] = frozenset()
    reads: frozenset[str] = frozenset()  # variables that its code no longer names
    # It has an effect or draws random numbers, so it keeps its turn and is never copied.
    is_pinned: bool = False
    # It stays although nothing uses its value, and in order with others of its kind.
    is_effect: bool = False
    # What the author called it, or a part of it.
    names: list[tuple[Path, Scope, str]] = dataclasses.field(default_factory=list)
    # Its op's name scope, and whether it follows the gradients. Two modes must agree on these.
    origin: tuple[str, bool] = ("", False)
    comment: str = ""
    scope: Scope = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.scope = self.place.scope

    @property
    def is_parameter(self) -> bool:
        return self.code is PARAMETER

    @property
    def width(self) -> int:
        """The length of its value, if that is a tuple, or else 0."""
        return len(self.type.items) if isinstance(self.type, TupleType) else 0


def invoke(callee: str | Expr, /, *args: Expr, **keywords: Expr | None) -> Invoke:
    given = tuple((name, value) for name, value in keywords.items() if value is not None)
    return Invoke(Name(callee) if isinstance(callee, str) else callee, args, given)


def method(owner: Expr, name: str, /, *args: Expr, **keywords: Expr | None) -> Invoke:
    return invoke(Attribute((owner,), name), *args, **keywords)


def operation(sign: str, first: Expr, *others: Expr) -> Expr:
    """From the left."""
    for each in others:
        first = Operator((first, each), sign)
    return first


def formula(name: str, parts: Sequence[Expr]) -> Expr:
    """A Formula's operation, on these."""
    if not name[0].isalpha():
        return Operator(tuple(parts), name)
    return invoke(name, *parts) if parts else Name(name)


def between(start: Expr | None = None, stop: Expr | None = None, step: Expr | None = None) -> Slice:
    return Slice(tuple(each or Const(None) for each in (start, stop, step)))


def listed(items: Iterable[Expr]) -> List:
    return List(tuple(items))


def tupled(items: Iterable[Expr]) -> Tuple:
    return Tuple(tuple(items))


def keyed(items: Iterable[tuple[object, Expr]]) -> Dict:
    return Dict(tuple(each for key, value in items for each in (Const(key), value)))


def entries(expr: Expr | None) -> dict[Any, Expr]:
    """The inverse of `keyed`."""
    assert isinstance(expr, Dict)
    pairs = zip(expr.args[::2], expr.args[1::2])
    return {key.value: value for key, value in pairs if isinstance(key, Const)}


def one_or_tuple(items: Sequence[Expr]) -> Expr | None:
    return None if not items else items[0] if len(items) == 1 else tupled(items)


def parts_of(node: Node, count: int) -> list[Ref]:
    """The parts of a node whose value is one_or_tuple of so many."""
    return [Ref(node)] if count == 1 else [Ref(node)[at] for at in range(count)]


def calls(expr: Expr | None, *callees: Expr) -> TypeGuard[Invoke]:
    return isinstance(expr, Invoke) and expr.callee in callees


def member_called(expr: Expr, *kinds: Kind) -> Member | None:
    """The Member that `expr` is a call of, if it is of one of these kinds, or none are given."""
    callee = expr.callee if isinstance(expr, Invoke) else None
    if isinstance(callee, MemberRef) and (callee.member.kind in kinds or not kinds):
        return callee.member
    return None


def children(expr: Expr) -> Sequence[Expr]:
    """The expressions directly below it that lie in no block."""
    if isinstance(expr, Compound):
        return expr.args
    if isinstance(expr, Invoke):
        return (expr.callee, *expr.args, *(value for _, value in expr.keywords))
    if isinstance(expr, Choice):
        return [value for _, value in expr.options]
    return (*expr.lists, *expr.carried) if isinstance(expr, ForLoop) else ()


def with_children(expr: Expr, new: Sequence[Expr]) -> Expr:
    if isinstance(expr, Compound):
        return type(expr)(tuple(new), expr.label)
    if isinstance(expr, Invoke):
        count = 1 + len(expr.args)
        keywords = tuple(zip((name for name, _ in expr.keywords), new[count:]))
        return Invoke(new[0], tuple(new[1:count]), keywords)
    if isinstance(expr, Choice):
        return Choice(tuple(zip((cases for cases, _ in expr.options), new)))
    if isinstance(expr, ForLoop):
        count = len(expr.lists)
        return ForLoop(expr.block, tuple(new[:count]), tuple(new[count:]), expr.only)
    return expr


def outline_of(expr: Expr) -> Expr:
    """It with blanks for its children."""
    return with_children(expr, [Lit(None)] * len(children(expr)))


def arguments(expr: Expr | None) -> tuple[Expr, ...]:
    """A call's positional arguments, or the items of a list or a tuple."""
    return expr.args if isinstance(expr, Compound | Invoke) else ()


def walk(expr: Expr | None) -> Iterator[Expr]:
    """It and all below it, inside blocks too."""
    if expr is not None:
        yield expr
        for child in children(expr):
            yield from walk(child)
        if isinstance(expr, Func | ForLoop):
            yield from walk_block(expr.block)


def walk_block(block: Block) -> Iterator[Expr]:
    for node in block.nodes:
        yield from walk(node.code)
    yield from walk(block.result)


def rewrite(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Apply `change` from the leaves up. Blocks are changed in place."""
    expr = with_children(expr, [rewrite(child, change) for child in children(expr)])
    if isinstance(expr, Func | ForLoop):
        rewrite_block(expr.block, change)
    return change(expr)


def rewrite_block(block: Block, change: Callable[[Expr], Expr]) -> None:
    for node in block.nodes:
        node.code = rewrite(node.code, change)
    block.result = block.result and rewrite(block.result, change)


def follow(base: Expr, path: Path) -> Expr:
    """The part of any expression that a path leads to."""
    if isinstance(base, Ref):
        return Ref(base.node, (*base.path, *path))
    for step in path:
        base = (
            Attribute((base,), step.name) if isinstance(step, Field) else Index((base, Const(step)))
        )
    return base


def path_text(path: Path) -> str:
    return "".join(f".{step.name}" if isinstance(step, Field) else f"[{step!r}]" for step in path)
