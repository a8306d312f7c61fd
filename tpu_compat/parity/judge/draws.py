"""Pairs the candidate's random ops with the reference's, and names how the two sets differ."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from tpu_compat.parity.draws import independence, numbers, sites
from tpu_compat.parity.draws.drawn import Drawn
from tpu_compat.parity.draws.numbers import Key
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.reference.messages import Facts, Message

if TYPE_CHECKING:
    from tpu_compat.parity.draws.sites import Choice

# A draw that one side lacks does nothing, like dropout at rate 0, if so many numbers changed nothing.
_TELLING = 64


class Draws:
    """One phase's pairing. Draws are alike by kind and size, and pair up in the order of building."""

    def __init__(self, facts: Facts, by_order: bool) -> None:
        """`by_order`: the first guess is that both sides build the same draws."""
        self._facts, self._by_order = facts, by_order
        self._partners: dict[int, int] = {}  # the reference's site, by the candidate's
        self._reference: list[Drawn] = []
        self._candidate: list[Drawn] = []
        self._choices: dict[int, Choice] = {}
        self._names: dict[int, str] = {}
        self._real: dict[int, list[int]] = collections.defaultdict(list)
        self._lone: collections.Counter[tuple[str, str]] = collections.Counter()
        # What each of the candidate's sites gave, and how often, for a run of many steps to follow.
        self.script: dict[int, list[tuple[Choice, int]]] = collections.defaultdict(list)

    def expect(self, message: Message) -> None:
        """Take note of the reference's step."""
        if "drawn" in message:
            self._reference = message["drawn"]
            self._choices = {
                e["site"]: Key(*e["key"]) if e["key"] else None for e in self._reference
            }
            if self._by_order:
                unseen = self._choices.keys() - {*self._partners, *self._partners.values()}
                self._partners.update({site: site for site in unseen})
            return
        stored = message["replicas"][0]["draws"]  # version 1 holds the numbers themselves
        self._choices = dict(enumerate(stored))
        self._reference = [
            sites.entry_for(at, op_type, str(numbers.kind_of(op_type)), stored[at], calls=1)
            for at, op_type in enumerate(self._facts["draws"])
        ]

    @property
    def expects_any(self) -> bool:
        return bool(self._reference)

    @property
    def choices(self) -> dict[int, Choice]:
        """The numbers for each of the candidate's sites."""
        return {own: self._choices.get(other) for own, other in self._partners.items()}

    def as_arrays(self) -> dict[int, np.ndarray]:
        """The choices, for a candidate that has to be handed its numbers."""
        expected, found = {each["site"]: each for each in self._reference}, {}
        for own, choice in self.choices.items():
            drawn = expected.get(self._partners[own])
            if isinstance(choice, np.ndarray):
                found[own] = choice
            elif choice and drawn and drawn["kind"] in numbers.FLOAT_KINDS:
                dtype = tf.as_dtype(drawn["dtype"]).as_numpy_dtype
                found[own] = numbers.floats(drawn["kind"], choice, drawn["shape"], dtype)
        return found

    def learn(self, candidate: Sequence[Drawn]) -> bool:
        """Pair up what the candidate drew. Returns whether it must step again, with other numbers."""
        known = dict(self._partners)
        for each in candidate:
            self._partners.pop(each["site"], None)
        expected = _alike(self._reference)
        for likeness, group in _alike(candidate).items():
            for own, other in zip(group, expected.get(likeness, ())):
                self._partners[own["site"]] = other["site"]
        return known != self._partners

    def note(self, candidate: Sequence[Drawn]) -> None:
        """Take note of the candidate's step."""
        self._candidate = list(candidate)
        for side, each in self._unpaired():
            count = math.prod(each["shape"]) * each["calls"]
            self._lone[side, _described(each, shaped=False)] += count

    def extend_script(self, candidate: Sequence[Drawn]) -> None:
        """For a step that the run of many steps will take too."""
        choices = self.choices
        for each in candidate:
            self.script[each["site"]].append((choices.get(each["site"]), each["calls"]))
        for each in self._reference:
            self._names[each["site"]] = each["name"]
            self._real[each["site"]] += each["real"]

    def obstacle(self, candidate: Facts, same_streams: bool, replicas: int) -> str | None:
        """Why the two sides cannot have had the same numbers in this step."""
        if endless := [each for each in self._reference if each["calls"] > sites.MOST_CALLS]:
            return f"{endless[0]['name']} draws over {sites.MOST_CALLS:,} times in one step"
        hidden = self._facts["hidden_draws"]
        if "draws" in self._facts and (hidden or (replicas > 1 and self._reference)):
            return (
                "the recording does not hold all random draws. Record again, with `parity --record`"
            )
        if candidate.get("compiles_draws") and candidate["hidden_draws"]:
            return f'{candidate["hidden_draws"][0]} draws inside XLA\'s step. Use jit="auto"'
        if (hidden := hidden + candidate["hidden_draws"]) and not same_streams:
            return f"{hidden[0]} draws numbers that cannot be made the same on both sides"
        return None

    def cause(self) -> str | None:
        """How this step's draws differ, if they do."""
        lone = collections.defaultdict(list)
        for side, each in self._unpaired():
            lone[side].append(_described(each))
        if len(lone) == 2:
            return (
                f"dropout or noise of another kind, shape or place: the reference draws "
                f"{lone['reference'][0]}, and the candidate {lone['candidate'][0]}"
            )
        for side, found in lone.items():
            return f"dropout or noise: only the {side} draws {found[0]}"
        return None

    def judge_loops(self, ledger: Ledger, replicas: int) -> None:
        """Every turn of a loop gets the same numbers, so a draw that left its loop changes none."""
        expected = {each["site"]: each for each in self._reference}
        for own in self._candidate:
            other = expected.get(self._partners.get(own["site"], -1))
            if other and (other["calls"] > replicas) != (own["calls"] > replicas):
                detail = f"{other['calls']} draws in a step against {own['calls']}"
                cause = (
                    "dropout or noise: one side draws once, and the other at each turn of a loop"
                )
                ledger.fail("forward", other["name"], detail, cause)

    def judge_unpaired(self, ledger: Ledger, stage: str) -> None:
        """For draws that only one side makes, though all values agreed. A rare event may hang on one."""
        for (side, what), count in self._lone.items():
            if count >= _TELLING:
                ledger.note(f"Only the {side} draws {what}, which changed nothing")
            elif count:
                cause = "dropout or noise that did not act in these steps, but may in others"
                ledger.fail(stage, "a random draw", f"only the {side} draws {what}", cause)

    def judge_independence(self, ledger: Ledger, candidate: Sequence[Drawn]) -> None:
        """`candidate`: its real draws in the steps of the script."""
        streams = [
            independence.Streams(self._names[other], self._real[other], each["real"])
            for each in candidate
            if (other := self._partners.get(each["site"], -1)) in self._names
        ]
        for _, name, cause in independence.differences(streams):
            ledger.fail("forward", name, "the real draws are not as independent", cause)

    def _unpaired(self) -> list[tuple[str, Drawn]]:
        """The draws that have no partner, but for those from a computed seed, which show in the values."""
        taken = {self._partners.get(each["site"]) for each in self._candidate}
        keyed = [each for each in self._reference if self._choices[each["site"]] is not None]
        return [
            *(("reference", each) for each in keyed if each["site"] not in taken),
            *(("candidate", e) for e in self._candidate if e["site"] not in self._partners),
        ]


def _alike(draws: Sequence[Drawn]) -> dict[tuple[str, int], list[Drawn]]:
    groups = collections.defaultdict(list)
    for each in draws:
        groups[each["kind"], math.prod(each["shape"])].append(each)
    return groups


def _described(drawn: Drawn, shaped: bool = True) -> str:
    shape = f" of shape {drawn['shape']}" * shaped
    return f"{drawn['kind']} numbers{shape} at {drawn['name']}"
