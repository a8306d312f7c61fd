"""Compares how independent two sides' real draws are, which keyed numbers would hide."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tpu_compat.parity.draws.drawn import Drawn


class Streams(NamedTuple):
    """One op's real draws on each side, as digests."""

    name: str
    reference: Sequence[int]
    candidate: Sequence[int]


class Finding(NamedTuple):
    """One way in which a side's draws are less independent than the other's."""

    side: str
    name: str
    cause: str


def by_kind(reference: Sequence[Drawn], candidate: Sequence[Drawn]) -> list[Streams]:
    """Pairs the ops of two input pipelines, as their keys do."""

    def keyed(side: Sequence[Drawn]) -> Mapping[tuple[str, int], Drawn]:
        return {(each["kind"], each["key"][0]): each for each in side if each["key"]}

    theirs = keyed(candidate)
    return [
        Streams(each["name"], each["real"], theirs[key]["real"])
        for key, each in keyed(reference).items()
        if key in theirs
    ]


def differences(streams: Sequence[Streams]) -> Iterator[Finding]:
    streams = [each for each in streams if each.reference and each.candidate]
    for name, *sides in streams:
        count = min(map(len, sides))
        expected, actual = (len(set(side[:count])) for side in sides)
        if max(expected, actual) >= 2 * min(expected, actual):
            side = "candidate" if actual < expected else "reference"
            cause = (
                f"only the {side} repeats this op's numbers, over steps, replicas or a loop's "
                f"turns: {min(expected, actual)} of its {count} draws differ. A fixed seed does so"
            )
            yield Finding(side, name, cause)
    sets = [(name, set(reference), set(candidate)) for name, reference, candidate in streams]
    for (name, *one), (other_name, *other) in itertools.combinations(sets, 2):
        expected, actual = (2 * len(a & b) > min(len(a), len(b)) for a, b in zip(one, other))
        if expected != actual:
            side = "candidate" if actual else "reference"
            cause = f"only in the {side} does it draw the same numbers as {other_name}: one seed"
            yield Finding(side, name, cause)
