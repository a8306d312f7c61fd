"""Rolls a script's repeated calls back into loops."""

from __future__ import annotations

import ast
import dataclasses
import itertools
from collections.abc import Collection, Sequence

from tpu_compat.porting.ir.plan import Invocation, Loop, calls_in
from tpu_compat.porting.rehearsal.sites import Site

_LONGEST_BODY = 64
Placed = tuple[Site, Invocation]


@dataclasses.dataclass
class Rolled:
    """A plan. `turns` has the place of each recorded call among all that the plan makes."""

    statements: list[Invocation | Loop] = dataclasses.field(default_factory=list)
    turns: list[int] = dataclasses.field(default_factory=list)
    unknown: list[ast.stmt] = dataclasses.field(default_factory=list)  # loops of no known length
    # Loops that were left in the first of several passes, which cannot show how passes differ.
    seen_once: list[ast.stmt] = dataclasses.field(default_factory=list)


def rolled(calls: Sequence[Placed], cut_short: Collection[ast.stmt]) -> Rolled:
    """`cut_short` are the loops that a metric may end, or in which the rehearsal ended."""
    plan, turn = Rolled(), 0
    for loop, grouped in itertools.groupby(calls, lambda each: each[0].loop):
        group = [*grouped]
        found: list[Invocation | Loop] = _rolled(group) if loop else [call for _, call in group]
        site = group[-1][0]
        if site.passes == 1 and len({each for each, _ in group}) == len(group):
            found = [Loop(found, 1)]
        if loop and loop in cut_short and not (site.bound and site.passes == site.bound):
            first = found[0]
            # What follows the whole passes is the one that was cut short.
            is_regular = isinstance(first, Loop) and first.count + len(found[1:2]) == site.passes
            if isinstance(first, Loop) and is_regular and site.bound and not first.ends:
                found = [dataclasses.replace(first, count=site.bound)]
                plan.seen_once += [loop] * (site.passes == 1)
            else:
                plan.unknown.append(loop)
        plan.turns += range(turn, turn + len(group))
        plan.statements += found
        turn += len([*calls_in(found)])
    return plan


def _rolled(calls: Sequence[Placed]) -> list[Invocation | Loop]:
    found: list[Invocation | Loop] = []
    at = 0
    while at < len(calls):
        sizes = range(1, min(_LONGEST_BODY, (len(calls) - at) // 2) + 1)
        options = [(size, *_repeats(calls, at, size)) for size in sizes]
        size, count, ends = max(options, key=lambda e: e[0] * e[1] * (e[1] > 1), default=(1, 1, ()))
        if count > 1:
            found.append(Loop(_rolled(calls[at : at + size]), count, ends))
        else:
            found.append(calls[at][1])
        at += size * count
    return found


def _repeats(calls: Sequence[Placed], at: int, size: int) -> tuple[int, tuple[int, ...]]:
    """How often so many calls follow each other, and their max_steps, if that rises evenly."""

    def form(start: int) -> list[Placed]:
        return [(site, call.updated(max_steps=None)) for site, call in calls[start : start + size]]

    def limits(start: int) -> list[int]:
        return [
            c.keywords["max_steps"]
            for _, c in calls[start : start + size]
            if "max_steps" in c.keywords
        ]

    starts = [
        *itertools.takewhile(lambda start: form(start) == form(at), range(at, len(calls), size))
    ]
    same = [*itertools.takewhile(lambda start: limits(start) == limits(at), starts)]
    if len(same) > 1 or any(len(limits(start)) != 1 for start in starts):
        return len(same), ()
    ends = [limits(start)[0] for start in starts]
    for count in range(len(ends), 1, -1):
        if ends[1] > ends[0] and ends[:count] == [
            *range(ends[0], ends[count - 1], ends[1] - ends[0]),
            ends[count - 1],
        ]:
            return count, tuple(ends[:count])
    return 1, ()
