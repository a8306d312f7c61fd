"""The variables and optimizers that a generated Trainer or Evaluator keeps."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Collection

import tensorflow as tf

from tpu_compat.checkpoints.names import slot_owner
from tpu_compat.porting.code import naming
from tpu_compat.porting.code.expressions import Code, Expr, Lit, Member, Part, Var, invoke
from tpu_compat.porting.code.printing import literal
from tpu_compat.porting.lifting import constants
from tpu_compat.porting.lifting.holdings import Holdings, VariableFacts
from tpu_compat.porting.shaping.weight_loop import Slot

_FAMILIAR = {"ExponentialMovingAverage": "average"}
_TAKEN = (
    "model",
    "train_step",
    "averaged_weights",
    "forward",
    "update",
    "results",
    *dir(tf.Module),
)


def pattern_of(slot: str, weights: Collection[str]) -> tuple[str, str] | None:
    """A slot's weight, and its name with `{}` for the weight's."""
    if not (owner := slot_owner(slot, weights)):
        return None
    return owner[0], f"{slot.removesuffix('/'.join(owner))}{{}}/{owner[1]}"


class State:
    """Gives each an attribute. The slots of one kind are one list, with an entry for each weight."""

    def __init__(
        self, names: list[str], members: list[Member], weights: list[str], holdings: Holdings
    ) -> None:
        self._holdings, self._weights = holdings, weights
        self.attributes: dict[str | Member, str] = {}
        self.lists: dict[str, dict[str, str]] = collections.defaultdict(
            dict
        )  # pattern: weight: slot
        self.singles: list[str] = []
        for name in names:
            found = pattern_of(name, weights)
            if found and self._first_value(holdings.variables[name], found[0]):
                self.lists[found[1]][found[0]] = name
            else:
                self.singles.append(name)
        for pattern, slots in [*self.lists.items()]:
            if len({self._first_value(holdings.variables[s], w) for w, s in slots.items()}) > 1:
                self.singles += self.lists.pop(pattern).values()
        self.members = members
        keys: list[str | Member] = [*self.singles, *self.lists, *members]
        for key in keys:
            self.attributes[key] = naming.fresh(
                self._wish(key), [*_TAKEN, *self.attributes.values()]
            )

    def _wish(self, key: str | Member) -> str:
        if isinstance(key, Member):
            return key.hint
        *scopes, last = key.split("/")
        if key in self.lists:
            return naming.plural(_FAMILIAR[last]) if last in _FAMILIAR else naming.snake(last)
        is_plain = re.fullmatch(
            r"total|count|biased|local_step|iter|ExponentialMovingAverage", last
        )
        return naming.snake("_".join([*scopes[-1:] * bool(is_plain), _FAMILIAR.get(last, last)]))

    def _first_value(self, facts: VariableFacts, weight: str) -> str | None:
        own = self._holdings.variables[weight]
        if (facts.shape, facts.dtype) != (own.shape, own.dtype):
            return None
        if facts.copies == weight or facts.fill is None and "MovingAverage" in facts.name:
            return "tf.identity(weight)"
        if facts.fill in (0, 1):
            return f"tf.{'ones' if facts.fill else 'zeros'}_like(weight)"
        return None if facts.fill is None else f"{literal(facts.fill)} * tf.ones_like(weight)"

    def slots(self) -> dict[str, Slot]:
        return {
            slot: Slot(
                weight,
                Code(f"self.{self.attributes[pattern]}"),
                naming.singular(self.attributes[pattern]),
            )
            for pattern, slots in self.lists.items()
            for weight, slot in slots.items()
        }

    def text(self, expr: Expr) -> str | None:
        key = (
            expr.member if isinstance(expr, Part) else expr.name if isinstance(expr, Var) else None
        )
        if key in self.attributes:
            return f"self.{self.attributes[key]}"
        for pattern, slots in self.lists.items():
            for weight in (weight for weight, slot in slots.items() if slot == key):
                return f"self.{self.attributes[pattern]}[{self._weights.index(weight)}]"
        return None

    def lines(
        self, show: Callable[[Expr], str], test: Callable[[Collection[str]], str]
    ) -> list[str]:
        """For __init__. `test` picks these weights out of the list."""
        lines = [
            f"self.{self.attributes[name]} = {show(self._variable(name))}" for name in self.singles
        ]
        for pattern, slots in self.lists.items():
            weight, slot = next(iter(slots.items()))
            made = f"tf.Variable({self._first_value(self._holdings.variables[slot], weight)}, trainable=False)"
            made += f" if {test(slots)} else None" if len(slots) < len(self._weights) else ""
            lines.append(f"self.{self.attributes[pattern]} = [{made} for weight in weights]")
        for member in self.members:
            lines.append(
                f"self.{self.attributes[member]} = {show(invoke(member.callee, *member.args, **member.options))}"
            )
        return lines

    def _variable(self, name: str) -> Expr:
        facts = self._holdings.variables[name]
        dtype = constants.tf_dtype(facts.dtype)
        first: Expr
        if facts.copies in self._weights:
            first = invoke("tf.identity", Var(facts.copies))
        elif facts.values is not None:
            first = constants.as_tensor(facts.values, facts.place, name, self._holdings, False)
        elif facts.shape:
            first = invoke("tf.constant", Lit(facts.fill or 0), dtype, Lit(tuple(facts.shape)))
        else:
            first = Lit(0 if facts.fill is None else facts.fill)
        if facts.fill is None and facts.values is None and facts.copies not in self._weights:
            self._holdings.leave(facts.place, f"{name} starts from the checkpoint, or else at zero")
        return invoke(
            "tf.Variable",
            first,
            dtype=dtype if isinstance(first, Lit) else None,
            trainable=Lit(False),
        )
