"""The lists of weights that a step goes over, and the state that is kept beside them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from tpu_compat.checkpoints.names import slot_owner
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Place, Scope
from tpu_compat.porting.ir.types import WEIGHT

STEP = "global_step"


def case_of(weight: str) -> str:
    return f"weight {weight}"


def pattern_of(slot: str, weights: Collection[str]) -> tuple[str, str] | None:
    """A slot's weight, and its name with `{}` for the weight's."""
    if not (owner := slot_owner(slot, weights)):
        return None
    return owner[0], f"{slot.removesuffix('/'.join(owner))}{{}}/{owner[1]}"


class Slot(NamedTuple):
    """A variable that the update keeps for one weight."""

    weight: str
    listed: ir.SlotList
    hint: str  # a name for one of them


@dataclasses.dataclass
class Weights:
    """The list that loops go over, and the slots that have a list beside it."""

    names: list[str] = dataclasses.field(default_factory=list)
    code: ir.WeightList = ir.WeightList()
    slots: dict[str, Slot] = dataclasses.field(default_factory=dict)

    @property
    def cases(self) -> ir.Cases:
        return frozenset(map(case_of, self.names))

    def owner_of(self, variable: str) -> str | None:
        if variable in self.slots:
            return self.slots[variable].weight
        return variable if variable in self.names else None

    def some(self, names: list[str], place: Place) -> ir.Expr:
        """A list of these alone."""
        if len(names) == len(self.names):
            return self.code
        weight, only = self.parameter(place), frozenset(map(case_of, names))
        return ir.ForLoop(ir.Block([], ir.Ref(weight), [weight]), (self.code,), only=only)

    def parameter(self, place: Place) -> ir.Node:
        return ir.Node(ir.PARAMETER, place, cases=self.cases, type=WEIGHT)


@dataclasses.dataclass
class WeightOrder:
    """The model's weights by their TF1 names, in the order in which Keras lists them."""

    paths: dict[str, str] = dataclasses.field(default_factory=dict)  # Keras's, of all
    trainable: list[str] = dataclasses.field(default_factory=list)

    def covering(self, names: Collection[str]) -> Weights:
        """The shorter of the model's two lists that has these."""
        has_all = not set(names) <= set(self.trainable)
        return Weights([*self.paths] if has_all else self.trainable, ir.WeightList(has_all))


@dataclasses.dataclass
class Slots:
    """The slots of one kind."""

    by_weight: dict[str, str]
    fill: object  # the number that they start at, or None for the weight's own value
    without: int = 0  # -1 or -2, if they lack that axis of their weight's


class OwnOptimizer(NamedTuple):
    """What an optimizer of the project's does to one weight."""

    scope: Scope  # of its method
    block: ir.Block  # it takes the weight, its gradient, the rate and its slots
    slots: dict[str, object]  # the number that each starts at
    cases: ir.Cases


@dataclasses.dataclass
class State:
    """The variables, optimizers and metrics that a generated Trainer or Evaluator keeps."""

    singles: list[str] = dataclasses.field(default_factory=list)
    lists: dict[str, Slots] = dataclasses.field(default_factory=dict)  # by their pattern
    members: list[ir.Member] = dataclasses.field(default_factory=list)
    attributes: dict[str | ir.Member, str] = dataclasses.field(default_factory=dict)  # of all three
