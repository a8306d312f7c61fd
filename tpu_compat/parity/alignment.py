"""Which variable, input and output of the candidate answers to which of the reference's."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tpu_compat.checkpoints.matching import Pairing, pair_up, slot_owner, some

_CLOCK = re.compile(r"beta[12]_power(_\d+)?$")
Described = Sequence[Mapping[str, Any]]


@dataclasses.dataclass
class Inventory:
    """One side's variables, sorted by the stage that judges them."""

    model: dict[str, Any]  # name: shape, trainable or not
    trainable: set[str]
    slots: dict[str, tuple[str, str]]  # name: (variable, slot)
    clocks: list[str]  # the global step, Adam's powers

    @classmethod
    def of(cls, variables: Described) -> Inventory:
        names = {each["name"] for each in variables}
        found = cls({}, {each["name"] for each in variables if each["trainable"]}, {}, [])
        for each in variables:
            name = each["name"]
            if name == "global_step" or _CLOCK.search(name) or name.startswith("optimizer/"):
                found.clocks.append(name)
            elif not each["trainable"] and (owner := slot_owner(name, names)):
                found.slots[name] = owner
            else:
                found.model[name] = each["shape"]
        return found


class Variables:
    """`pairs` maps the candidate's names to the reference's, slots and counters included."""

    def __init__(self, reference: Described, candidate: Described, mapping: Any = None) -> None:
        self.reference, self.candidate = Inventory.of(reference), Inventory.of(candidate)
        self.pairing: Pairing = pair_up(self.reference.model, self.candidate.model, mapping)
        self.pairs = dict(self.pairing.pairs)
        slots = {owner: name for name, owner in self.reference.slots.items()}
        renamed = self._slot_pairs()
        for name, (variable, slot) in self.candidate.slots.items():
            owner = self.pairs.get(variable, "")
            if other := slots.get((owner, renamed.get(slot, slot))):
                self.pairs[name] = other
        clocks = {name.rpartition("/")[2]: name for name in self.reference.clocks}
        for name in self.candidate.clocks:
            if (
                other := name
                if name in self.reference.clocks
                else clocks.get(name.rpartition("/")[2])
            ):
                self.pairs[name] = other

    def _slot_pairs(self) -> dict[str, str]:
        """Hand-written optimizers name their slots freely, so those are paired in order."""
        ours, theirs = (
            [*dict.fromkeys(slot for _, slot in side.slots.values())]
            for side in (self.reference, self.candidate)
        )
        if "velocity" in theirs and "Momentum" in ours:
            return {"velocity": "Momentum"}
        ours, theirs = [s for s in ours if s not in theirs], [s for s in theirs if s not in ours]
        own_rule = any(slot.islower() for slot in ours + theirs) and "velocity" not in theirs
        return dict(zip(theirs, ours)) if own_rule and len(ours) == len(theirs) else {}

    def group_of(self, name: str) -> str:
        """For a variable of the reference: "weights", "state", "clocks" or the name of its slot."""
        found = self.reference
        if name in found.model:
            return "weights" if name in found.trainable else "state"
        return found.slots[name][1] if name in found.slots else "clocks"

    def problems(self, training: bool) -> list[tuple[str, str, str]]:
        """(name, detail, cause) for each way in which the two sets fail to pair up."""
        ours, theirs, pairing = self.reference, self.candidate, self.pairing
        found = []
        for target, source in pairing.misshapen.items():
            detail = f"shape {ours.model[source]} against {theirs.model[target]}"
            found.append((source, detail, "a variable of another shape"))
        for target, source in pairing.pairs.items() if training else ():
            if (source in ours.trainable) != (target in theirs.trainable):
                side = "candidate" if source in ours.trainable else "reference"
                detail = f"trainable on one side only (the candidate calls it {target})"
                found.append((source, detail, f"a frozen variable: the {side} does not train it"))
        for name in pairing.unused:
            detail = f"the candidate has no variable of shape {ours.model[name]} left for it"
            found.append((name, detail, f"a missing variable: {some(pairing.unused, 3)}"))
        for name in pairing.missing if training else ():
            detail = f"the reference has no variable of shape {theirs.model[name]} left for it"
            found.append((name, detail, f"an extra variable: {some(pairing.missing, 3)}"))
        return found

    def unpaired_slots(self) -> list[str]:
        """The reference's slots that nothing answers to, though their variable is paired."""
        paired = set(self.pairs.values())
        slots = self.reference.slots
        return [name for name, owner in slots.items() if owner[0] in paired and name not in paired]


def pair_inputs(reference: Mapping[str, Any], candidate: Mapping[str, Any]) -> dict[str, str]:
    """The reference's path for each of the candidate's: by name, then by value, then by shape."""
    pairs = {path: path for path in candidate if path in reference}

    def last_word(path: str) -> str:
        return path.rpartition("/")[2].rstrip("s")

    tests = (
        lambda ours, theirs: last_word(ours) == last_word(theirs),
        lambda ours, theirs: np.array_equal(reference[ours], candidate[theirs]),
        lambda ours, theirs: _form(reference[ours]) == _form(candidate[theirs]),
    )
    for test in tests:
        for theirs in candidate:
            fits = [ours for ours in reference if ours not in pairs.values() and test(ours, theirs)]
            if theirs not in pairs and len(fits) == 1:
                pairs[theirs] = fits[0]
    return pairs


def _form(value: Any) -> Any:
    return np.shape(value), np.asarray(value).dtype.kind
