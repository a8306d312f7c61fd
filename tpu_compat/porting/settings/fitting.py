"""Finds the expression of the settings that gives a literal its value in every port that was written."""

from __future__ import annotations

import ast
import glob
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tpu_compat.porting.rehearsal.formulas import settings_in, value_of

Settings = Mapping[str, Any]
_OF_ONE = ("{0}", "float({0})", "1 - {0}", "int({0})")
_OF_TWO = ("{0} * {1}", "{0} + {1}", "{0} - {1}", "{0} // {1}", "{0} / {1}", "math.ceil({0} / {1})")


def fit(values: Sequence[Any], runs: Sequence[Settings], authors: Sequence[str]) -> str | None:
    """`values` has the literal's in each of the `runs`. `authors` are the script's own formulas."""
    changed = [name for name in runs[0] if any(run[name] != runs[0][name] for run in runs)]
    if all(isinstance(each, str) for each in values):
        return _path(values, runs, changed)
    if not all(type(each) in (int, float) for each in values):
        return None
    numbers = [name for name in changed if not isinstance(runs[0][name], str)]
    own = [f"({each})" for each in authors if settings_in(_parsed(each)) & {*numbers}]
    is_whole = all(type(each) is int for each in values)
    for text in _guesses(numbers, own, values[0], runs[0]):
        results = [value_of(_parsed(text), run) for run in runs]
        if all(type(each) is (int if is_whole else float) for each in results):
            # A graph holds float32.
            if all(
                a == b or not is_whole and math.isclose(a, b, rel_tol=3e-7)
                for a, b in zip(results, values)
            ):
                return ast.unparse(_parsed(text))
    return None


def _guesses(
    names: Sequence[str], own: Sequence[str], value: float, first: Settings
) -> Iterator[str]:
    """The simplest first. Each has at most one free number, which the first run decides."""
    terms, pairs = [*names, *own], [*itertools.product(names, repeat=2)]
    yield from (form.format(each) for form in _OF_ONE for each in terms)
    for each in [*terms, *(f"{a} * {b}" for a, b in pairs)]:
        if not (term := value_of(_parsed(each), first)):
            continue
        yield from (f"{factor} * {each}" for factor in _roundings(value / term, value))
        if each in terms:
            yield f"{each} {'+' if value > term else '-'} {_roundings(abs(value - term), value)[0]}"
            yield from (
                (
                    f"{each} // {round(term / value)}",
                    f"{_roundings(value * term, value)[0]} / {each}",
                )
                if value
                else ()
            )
    yield from (form.format(*pair) for form in _OF_TWO for pair in itertools.permutations(names, 2))


def _roundings(number: float, like: float) -> list[float]:
    return [round(number)] if type(like) is int else [float(f"{number:.7g}"), number]


def _path(values: Sequence[str], runs: Sequence[Settings], changed: Sequence[str]) -> str | None:
    for name in (each for each in changed if isinstance(runs[0][each], str)):
        for spelled, text in ((str, name), (glob.escape, f"glob.escape({name})")):
            rest = values[0].removeprefix(spelled(runs[0][name]))
            fits = all(value == spelled(run[name]) + rest for value, run in zip(values, runs))
            # In a pattern, the folder's own brackets must stay text.
            if (
                fits
                and rest[:1] in ("", os.sep)
                and (spelled is not str or glob.escape(rest) == rest)
            ):
                return f"os.path.join({text}, {rest[1:]!r})" if rest else text
    return None


def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body
