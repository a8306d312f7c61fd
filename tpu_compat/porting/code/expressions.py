"""Expressions, and the statements that hold them.

Text of the user's only ever enters as a Lit, which is printed with repr().
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

from tpu_compat.porting.tracing.records import Place, Scope, Source

# The modes, or the weights of a loop, in which something happens.
Cases = frozenset[str]
NO_DEFAULT = object()


@dataclasses.dataclass(frozen=True)
class Expr:
    """An expression."""


@dataclasses.dataclass(frozen=True)
class Lit(Expr):
    """A number, a string, a bool, None, or a tuple of these."""

    value: object
    hint: str = dataclasses.field(default="", compare=False)  # a name, should it need one
    source: Source | None = dataclasses.field(default=None, compare=False)
    # As a keyword argument it is left out if it has this value.
    default: object = dataclasses.field(default=NO_DEFAULT, compare=False)
    kind: type = dataclasses.field(init=False)  # for Python, 1, 1.0 and True are equal

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", type(self.value))


@dataclasses.dataclass(frozen=True)
class Code(Expr):
    """Our own text, with a `{}` for each argument."""

    template: str
    args: tuple[Expr, ...] = ()


@dataclasses.dataclass(frozen=True)
class Invoke(Expr):
    """A call."""

    callee: Expr
    args: tuple[Expr, ...] = ()
    keywords: tuple[tuple[str, Expr], ...] = ()


@dataclasses.dataclass(frozen=True)
class Of:
    """In a path: the entry for one weight, in a list that has one for each."""

    weight: str


Path = tuple[str | Of, ...]


@dataclasses.dataclass(frozen=True)
class Ref(Expr):
    """A statement's value, or the part of it that steps such as `[0]` or `.values` lead to."""

    node: Node
    path: Path = ()

    def __getitem__(self, step: str | Of) -> Ref:
        return Ref(self.node, (*self.path, step))


@dataclasses.dataclass(frozen=True)
class Var(Expr):
    """A variable, by its TF1 name. `raw` asks for a tf.Variable, where it is one of Keras's."""

    name: str
    raw: bool = False


@dataclasses.dataclass(eq=False)
class Member:
    """An object that is made once: a layer, a table, an optimizer or a metric."""

    kind: str
    callee: str
    args: list[Expr] = dataclasses.field(default_factory=list)
    options: dict[str, Expr] = dataclasses.field(default_factory=dict)
    # The attribute that holds each TF1 variable, such as "kernel", in Keras's order.
    weights: dict[str, str] = dataclasses.field(default_factory=dict)
    hint: str = ""


@dataclasses.dataclass(frozen=True)
class Part(Expr):
    """A Member."""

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
    is_tuple: bool = False  # a loop's: it has several results
    keys: list[str] = dataclasses.field(default_factory=list)  # a mode's: the names of its results


@dataclasses.dataclass(frozen=True)
class Func(Expr):
    """A nested function."""

    block: Block
    name: str = dataclasses.field(default="", compare=False)
    decorator: str = ""


@dataclasses.dataclass(frozen=True)
class Each(Expr):
    """A `for` loop: a list of the block's results, with a parameter for each of `lists`.

    The last parameters are `carried`: they start at those values, and take the block's results.
    """

    block: Block
    lists: tuple[Expr, ...]
    carried: tuple[Expr, ...] = ()
    only: Cases = frozenset()  # if given, it passes over the other weights


# The code of a parameter.
GIVEN = Expr()


@dataclasses.dataclass(eq=False)
class Node:
    """A statement, or a parameter."""

    code: Expr
    place: Place
    hint: str = ""
    time: float = 0
    cases: Cases = frozenset()
    writes: frozenset[str] = frozenset()
    reads: frozenset[str] = frozenset()  # variables that its code no longer names
    # It has an effect or draws random numbers, so it keeps its turn and is never copied.
    is_pinned: bool = False
    # What the author called it, or a part of it.
    names: list[tuple[Path, Scope, str]] = dataclasses.field(default_factory=list)
    tag: str = ""
    # Its op's name scope, and whether it follows the gradients. Two modes must agree on these.
    origin: tuple[str, bool] = ("", False)
    comment: str = ""
    wraps: str = "{}"  # what goes around its list of gradients, once that is one list
    is_rate: bool = False  # it could be one: a float with no axes
    is_tensor: bool = False  # surely, and never a Python number or a shape
    width: int = 0  # if its value is a tuple or a list, that one's length
    scope: Scope = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.scope = self.place.scope

    @property
    def is_parameter(self) -> bool:
        return self.code == GIVEN


def code(template: str, *args: Expr) -> Code:
    return Code(template, args)


def invoke(callee: str | Expr, *args: Expr, **keywords: Expr | None) -> Invoke:
    given = tuple((name, value) for name, value in keywords.items() if value is not None)
    return Invoke(Code(callee) if isinstance(callee, str) else callee, args, given)


def listed(items: Iterable[Expr]) -> Code:
    items = tuple(items)
    return Code("[" + ", ".join(["{}"] * len(items)) + "]", items)


def tupled(items: Iterable[Expr]) -> Code:
    items = tuple(items)
    return Code("(" + "{}, " * len(items) + ")", items)


def keyed(items: Iterable[tuple[object, Expr]]) -> Code:
    args = tuple(each for key, value in items for each in (key_literal(key), value))
    return Code("{{" + ", ".join(["{}: {}"] * (len(args) // 2)) + "}}", args)


def key_literal(key: object) -> Code:
    """Text that is part of the structure, and so never becomes an argument."""
    return Code(repr(key).replace("{", "{{").replace("}", "}}"))


def is_list(expr: Expr) -> bool:
    return isinstance(expr, Code) and expr == listed(expr.args)


def one_or_tuple(items: Sequence[Expr]) -> Expr | None:
    return None if not items else items[0] if len(items) == 1 else tupled(items)


def parts_of(node: Node, count: int) -> list[Ref]:
    """Of a node whose value is one_or_tuple of so many."""
    return [Ref(node)] if count == 1 else [Ref(node, (f"[{at}]",)) for at in range(count)]


def children(expr: Expr) -> Sequence[Expr]:
    """Those that lie in no block."""
    if isinstance(expr, Code):
        return expr.args
    if isinstance(expr, Invoke):
        return (expr.callee, *expr.args, *(value for _, value in expr.keywords))
    if isinstance(expr, Choice):
        return [value for _, value in expr.options]
    return (*expr.lists, *expr.carried) if isinstance(expr, Each) else ()


def with_children(expr: Expr, new: Sequence[Expr]) -> Expr:
    if isinstance(expr, Code):
        return Code(expr.template, tuple(new))
    if isinstance(expr, Invoke):
        count = 1 + len(expr.args)
        keywords = tuple(zip((name for name, _ in expr.keywords), new[count:]))
        return Invoke(new[0], tuple(new[1:count]), keywords)
    if isinstance(expr, Choice):
        return Choice(tuple(zip((cases for cases, _ in expr.options), new)))
    if isinstance(expr, Each):
        count = len(expr.lists)
        return Each(expr.block, tuple(new[:count]), tuple(new[count:]), expr.only)
    return expr


def arguments(expr: Expr | None) -> tuple[Expr, ...]:
    """A call's positional ones, or the items of a list or a tuple."""
    return expr.args if isinstance(expr, Code | Invoke) else ()


def walk(expr: Expr | None) -> Iterator[Expr]:
    """It and all below it, inside blocks too."""
    if expr is not None:
        yield expr
        for child in children(expr):
            yield from walk(child)
        if isinstance(expr, Func | Each):
            yield from walk_block(expr.block)


def walk_block(block: Block) -> Iterator[Expr]:
    for node in block.nodes:
        yield from walk(node.code)
    yield from walk(block.result)


def rewrite(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """From the leaves up. Blocks are changed in place."""
    expr = with_children(expr, [rewrite(child, change) for child in children(expr)])
    if isinstance(expr, Func | Each):
        rewrite_block(expr.block, change)
    return change(expr)


def rewrite_block(block: Block, change: Callable[[Expr], Expr]) -> None:
    for node in block.nodes:
        node.code = rewrite(node.code, change)
    block.result = block.result and rewrite(block.result, change)


def follow(base: Expr, path: Path) -> Expr:
    """The part of any expression."""
    if isinstance(base, Ref):
        return Ref(base.node, (*base.path, *path))
    steps = "".join(map(str, path)).replace("{", "{{").replace("}", "}}")
    return code("{}" + steps, base) if path else base
