"""Sorts a training's variables into weights, slots and counters, and pairs them with another's."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

from tpu_compat.checkpoints.counters import is_counter
from tpu_compat.checkpoints.mappings import WeightMapping
from tpu_compat.checkpoints.names import slot_owner
from tpu_compat.checkpoints.pairing.keras_layers import Structure
from tpu_compat.checkpoints.pairing.weights import pair_up
from tpu_compat.checkpoints.views import View
from tpu_compat.errors import abbreviate


class Described(TypedDict):
    """A variable, as a recording holds it."""

    name: str
    shape: list[int | None]
    trainable: bool


class SlotName(NamedTuple):
    """`dense/kernel/Adam_1`, taken apart."""

    variable: str
    slot: str


class Problem(NamedTuple):
    """One way in which two sets of variables fail to pair up."""

    name: str
    detail: str
    cause: str


@dataclasses.dataclass
class Inventory:
    """One side's variables."""

    model: dict[str, list[int | None]]  # name: shape, trainable or not
    trainable: set[str]
    slots: dict[str, SlotName]
    counters: list[str]  # the global step, Adam's powers

    @classmethod
    def of(cls, variables: Sequence[Described]) -> Inventory:
        names = {each["name"] for each in variables}
        inventory = cls({}, {each["name"] for each in variables if each["trainable"]}, {}, [])
        for each in variables:
            name = each["name"]
            if is_counter(name):
                inventory.counters.append(name)
            elif not each["trainable"] and (owner := slot_owner(name, names)):
                inventory.slots[name] = SlotName(*owner)
            else:
                inventory.model[name] = each["shape"]
        return inventory

    @property
    def slot_kinds(self) -> list[str]:
        return list(dict.fromkeys(each.slot for each in self.slots.values()))


class PairedVariables:
    """`pairs` maps the candidate's names to the reference's, slots and counters included.

    The reference is seen through `view`, in the candidate's layouts.
    """

    def __init__(
        self,
        reference: Sequence[Described],
        candidate: Sequence[Described],
        mapping: WeightMapping | None = None,
        equivalent_slots: Mapping[str, str] | None = None,
        structure: Structure | None = None,
        forget_biases: Mapping[str, float] | None = None,
    ) -> None:
        """`equivalent_slots`: {candidate's slot: reference's}, where their names differ."""
        stored, self.candidate = Inventory.of(reference), Inventory.of(candidate)
        self.pairing = pair_up(
            stored.model, self.candidate.model, mapping, structure, forget_biases
        )
        view = self.view = View.of(self.pairing.layouts, {v["name"]: v["shape"] for v in reference})
        seen: list[Described] = [
            {"name": n, "shape": [*s], "trainable": view.layout(n).names[0] in stored.trainable}
            for n, s in view.shapes.items()
        ]
        self.reference, self.pairs = Inventory.of(seen), dict(view.by_weight)
        slots = {parts: name for name, parts in self.reference.slots.items()}
        renamed = self._slot_pairs(equivalent_slots or {})
        for name, (variable, slot) in self.candidate.slots.items():
            if other := slots.get(SlotName(self.pairs.get(variable, ""), renamed.get(slot, slot))):
                self.pairs[name] = other
        by_last_part = {name.rpartition("/")[2]: name for name in self.reference.counters}
        for name in self.candidate.counters:
            if name in self.reference.counters:
                self.pairs[name] = name
            elif other := by_last_part.get(name.rpartition("/")[2]):
                self.pairs[name] = other

    def _slot_pairs(self, equivalent: Mapping[str, str]) -> dict[str, str]:
        """Hand-written optimizers name their slots freely, so those are paired in order."""
        reference, candidate = self.reference.slot_kinds, self.candidate.slot_kinds
        if known := {k: v for k, v in equivalent.items() if k in candidate and v in reference}:
            return known
        unused = [slot for slot in reference if slot not in candidate]
        missing = [slot for slot in candidate if slot not in reference]
        own_rule = any(map(str.islower, unused + missing)) and equivalent.keys().isdisjoint(missing)
        return dict(zip(missing, unused)) if own_rule and len(unused) == len(missing) else {}

    def group_of(self, name: str) -> str:
        """For a variable of the reference: "weights", "state", "counters" or the name of its slot."""
        reference = self.reference
        if name in reference.model:
            return "weights" if name in reference.trainable else "state"
        if name not in reference.slots:
            return "counters"
        variable, slot = reference.slots[name]
        # A moving average of batch norm's statistics follows the forward pass, as they do.
        is_of_state = variable in reference.model and variable not in reference.trainable
        return "state" if is_of_state else slot

    def problems(self, training: bool) -> list[Problem]:
        reference, candidate, pairing = self.reference, self.candidate, self.pairing
        problems = []
        for target, source in pairing.misshapen.items():
            detail = f"shape {reference.model[source]} against {candidate.model[target]}"
            problems.append(Problem(source, detail, "a variable of another shape"))
        for target, source in self.view.by_weight.items() if training else ():
            if (source in reference.trainable) != (target in candidate.trainable):
                side = "candidate" if source in reference.trainable else "reference"
                detail = f"trainable on one side only (the candidate calls it {target})"
                problems.append(
                    Problem(source, detail, f"a frozen variable: the {side} does not train it")
                )
        for name in pairing.unused:
            detail = f"the candidate has no variable of shape {reference.model[name]} left for it"
            problems.append(
                Problem(name, detail, f"a missing variable: {abbreviate(pairing.unused, 3)}")
            )
        for name in pairing.missing if training else ():
            detail = f"the reference has no variable of shape {candidate.model[name]} left for it"
            problems.append(
                Problem(name, detail, f"an extra variable: {abbreviate(pairing.missing, 3)}")
            )
        return problems

    def unpaired_slots(self) -> list[str]:
        """The reference's slots that nothing answers to, though their variable is paired."""
        paired = set(self.pairs.values())
        slots = self.reference.slots.items()
        return [name for name, parts in slots if parts.variable in paired and name not in paired]
