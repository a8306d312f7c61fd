"""The types of values."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping


@dataclasses.dataclass(frozen=True)
class Type:
    """The base class, which stands for a value of which nothing is known."""

    def __str__(self) -> str:
        return "?"


@dataclasses.dataclass(frozen=True)
class TensorType(Type):
    """A tensor of the original's."""

    dtype: str
    shape: tuple[int | None, ...] | None
    is_input: bool = False

    @property
    def is_float_scalar(self) -> bool:
        return "float" in self.dtype and self.shape == ()

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{self.dtype}[{','.join(map(str, sizes))}]"


@dataclasses.dataclass(frozen=True)
class ObjectType(Type):
    """Something with fields: a sparse tensor, a TensorArray, a Dataset, or a Keras weight."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclasses.dataclass(frozen=True)
class SizeType(Type):
    """A tensor's size along one axis, which is a Python int where it is known."""

    def __str__(self) -> str:
        return "size"


@dataclasses.dataclass(frozen=True)
class TupleType(Type):
    """A tuple or a list of known length."""

    items: tuple[Type, ...]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.items))})"


@dataclasses.dataclass(frozen=True)
class DictType(Type):
    """A dict with known keys."""

    items: Mapping[Hashable, Type]

    def __str__(self) -> str:
        return "{" + ", ".join(f"{key!r}: {each}" for key, each in self.items.items()) + "}"


@dataclasses.dataclass(frozen=True)
class PerWeightType(Type):
    """A list with an entry for each weight."""

    def __str__(self) -> str:
        return "per weight"


UNKNOWN, SIZE, PER_WEIGHT, WEIGHT = Type(), SizeType(), PerWeightType(), ObjectType("weight")


def is_surely_tensor(kind: Type) -> bool:
    """A port may compute a scalar or a vector as a Python number or a list of sizes."""
    return isinstance(kind, TensorType) and (kind.is_input or len(kind.shape or ()) > 1)


def one_or_several(kinds: list[Type]) -> Type:
    return kinds[0] if len(kinds) == 1 else TupleType(tuple(kinds))


def joined(first: Type, second: Type) -> Type:
    """The type of a value that has one of two in each mode. A tensor keeps its first shape."""
    if isinstance(first, DictType) and isinstance(second, DictType):
        both = {key: joined(each, second.items.get(key, each)) for key, each in first.items.items()}
        return DictType({**second.items, **both})
    if isinstance(first, TupleType) and isinstance(second, TupleType):
        is_alike = len(first.items) == len(second.items)
        return TupleType(tuple(map(joined, first.items, second.items))) if is_alike else UNKNOWN
    return first if type(first) is type(second) else UNKNOWN


SWITCH = ObjectType("bool")  # Python's
# A function, or an object of `runtime`'s.
PYTHON = ObjectType("Python")


def stays_in_layer(kind: Type) -> bool:
    """A Keras layer can neither take nor give it."""
    return kind in (ObjectType("TensorArray"), PYTHON)
