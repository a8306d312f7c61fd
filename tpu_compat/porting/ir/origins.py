"""Where in the author's source a statement or a number came from."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from tpu_compat.types import Op

Number = int | float
# A tensor as a dict's key.
TensorKey = tuple[Op, int]
# These mean too many things for their value alone to say where they came from.
_COMMON = (-1, 0, 1)


@dataclasses.dataclass(eq=False)
class Scope:
    """One run of one of the project's functions, or one pass of a `for` loop in it."""

    name: str
    file: str
    line: int
    parent: Scope | None
    is_pass: bool = False
    passes: Source | None = None  # what the loop's range() was given
    called_at: int = 0  # the line of its parent's
    owner: str = ""  # the class, if it is a method
    parameters: list[str] = dataclasses.field(default_factory=list)

    @property
    def key(self) -> tuple[str, int]:
        return self.file, self.line

    def chain(self) -> list[Scope]:
        """From the outermost down to this one."""
        return [*(self.parent.chain() if self.parent else ()), self]


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a number came from. This base class is one that was written out."""

    value: Number


@dataclasses.dataclass(frozen=True)
class Setting(Source):
    """A flag, a global, or an entry of a configuration."""

    name: str


@dataclasses.dataclass(frozen=True)
class Bound(Source):
    """A parameter or a local variable of a function."""

    name: str
    scope: Scope
    given: Source


@dataclasses.dataclass(frozen=True)
class Formula(Source):
    """Arithmetic on other numbers."""

    operation: str  # an operator's sign, or the dotted name of a function or a constant
    parts: tuple[Source, ...]


@dataclasses.dataclass(frozen=True)
class Extent(Source):
    """The size of a tensor along an axis."""

    tensor: TensorKey
    axis: int
    name: str = ""
    scope: Scope | None = None
    time: int = 0


def leaves(source: Source) -> list[Source]:
    if isinstance(source, Bound):
        return leaves(source.given)
    if isinstance(source, Formula):
        return [leaf for part in source.parts for leaf in leaves(part)]
    return [source]


def same_number(one: object, other: object) -> bool:
    """As a graph would hold them."""
    if not all(type(each) in (int, float) for each in (one, other)):
        return False
    with np.errstate(over="ignore"):
        return one == other or (float in (type(one), type(other)) and _alike(one, other))


def _alike(one: Any, other: Any) -> bool:
    return bool(np.float32(one) == np.float32(other))


@dataclasses.dataclass(frozen=True)
class Mention:
    """A number that a statement computes."""

    source: Source
    keyword: str = ""  # of the argument that it is
    is_part: bool = False  # of a larger formula


@dataclasses.dataclass(eq=False)
class Place:
    """One run of one of the project's statements."""

    scope: Scope
    file: str
    line: int
    mentions: list[Mention] = dataclasses.field(default_factory=list)
    # Its lists, with None for an entry that is no number.
    lists: list[list[Source | None]] = dataclasses.field(default_factory=list)
    # The sizes of tensors that its function has given names.
    extents: list[Extent] = dataclasses.field(default_factory=list)

    def source_of(self, value: Number, hint: str = "") -> Source | None:
        """The author's expression for a number, if only one of them fits."""
        equal = [each for each in self.mentions if same_number(each.source.value, value)]
        named = [each for each in equal if _is_called(each, hint)]
        if not named and value in _COMMON:
            return None
        fitting = named or [each for each in equal if not each.is_part] or equal
        sources = {each.source for each in fitting}
        source = sources.pop() if len(sources) == 1 else None
        return None if type(source) is Source else source

    def sources_of(self, values: list[Number | None]) -> list[Source | None]:
        """The same for a shape, where each entry's position helps."""
        for listed in self.lists:
            if len(listed) == len(values) and all(
                value is None or (each is not None and same_number(each.value, value))
                for each, value in zip(listed, values)
            ):
                return [None if type(each) is Source else each for each in listed]
        return [
            None if value is None else self.source_of(value) or self._extent(value)
            for value in values
        ]

    def _extent(self, size: Number) -> Extent | None:
        equal = [each for each in self.extents if each.value == size and size not in _COMMON]
        return equal[0] if len(equal) == 1 else None


def _is_called(mention: Mention, hint: str) -> bool:
    names = (mention.keyword, getattr(mention.source, "name", "") * (not mention.keyword))
    return bool(hint) and hint.rstrip("s") in (name.rstrip("s") for name in names)
