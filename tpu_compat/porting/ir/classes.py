"""The model's classes and functions, and the way from one of them down to a weight."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Scope
from tpu_compat.porting.ir.shared import SharedState

# A layer or a table, or a variable that is in no layer.
Held = ir.Member | str


@dataclasses.dataclass(eq=False)
class Unit:
    """One instance of a generated class, or one call of a generated function."""

    scope: Scope
    block: ir.Block
    cases: ir.Cases
    holds: list[Held]
    member: ir.Member  # what its caller knows it by


@dataclasses.dataclass
class Definition:
    """A class or a function. Its text is that of its first unit."""

    name: str
    unit: Unit
    arguments: dict[str, ir.Lit]  # of the constructor, with the first unit's values
    kept: list[str]  # those that build() or call() needs
    attributes: list[str]  # for each of unit.holds
    constructors: list[ir.Expr]  # likewise
    inputs: list[str]
    positional: int  # so many inputs are tensors, and Keras takes nothing else by position
    flags: list[str]
    # If it takes a Config: the field that stands for each of these arguments.
    settings: dict[str, str] | None = None

    def calls(self) -> list[ir.Invoke]:
        """All calls in its constructors."""
        return [
            expr
            for each in self.constructors
            for expr in ir.walk(each)
            if isinstance(expr, ir.Invoke)
        ]


class Factory(NamedTuple):
    """A function that makes a stock layer, whose kernel has an initialiser with one argument."""

    layer: str
    initializer: str
    argument: str


def items_of(holder: Held) -> list[ir.Member]:
    """The layers of a list of them."""
    is_list = isinstance(holder, ir.Member) and holder.kind is ir.Kind.LIST
    return [
        e.member for e in getattr(holder, "args", ()) if is_list and isinstance(e, ir.MemberRef)
    ]


@dataclasses.dataclass
class Classes:
    """The model as a tree of units. In both lists, each follows those that it uses."""

    shared: SharedState
    units: dict[ir.Member, Unit] = dataclasses.field(default_factory=dict)
    definitions: list[Definition] = dataclasses.field(default_factory=list)
    definition_of: dict[ir.Member, Definition] = dataclasses.field(default_factory=dict)
    factories: dict[Factory, str] = dataclasses.field(default_factory=dict)  # with their names

    @property
    def root(self) -> Unit:
        return next(reversed(self.units.values()))

    def route(self, unit: Unit, target: Held) -> list[tuple[Unit, int, ir.Path]] | None:
        """The way down to a layer or a variable: at each unit, which attribute, and what follows."""
        holder = self.shared.holders.get(target) if isinstance(target, str) else None
        words = holder.weights[target].split(".") if holder and isinstance(target, str) else []
        end = tuple(int(word) if word.isdigit() else ir.Field(word) for word in words)
        for at, held in enumerate(unit.holds):
            for step, item in [((), held), *(((i,), e) for i, e in enumerate(items_of(held)))]:
                if item == (holder or target):
                    return [(unit, at, (*step, *end))]
                if item in self.units and (rest := self.route(self.units[item], target)):
                    return [(unit, at, step), *rest]
        return None

    def path(self, unit: Unit, target: Held) -> ir.Path:
        """The same as attributes and indices. It is empty if the unit does not hold the target."""
        return tuple(
            step
            for inner, at, more in self.route(unit, target) or ()
            for step in (ir.Field(self.definition_of[inner.member].attributes[at]), *more)
        )
