"""Ports the script again with other values of its settings, and learns from what changes.

A setting is offered only if that accounts for all the difference: the port with the setting at
another value is then, letter for letter, the port of the script at that value.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import glob
import itertools
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tpu_compat import log
from tpu_compat.errors import abbreviate
from tpu_compat.porting.rehearsal.flags import ScriptSettings
from tpu_compat.porting.rehearsal.formulas import settings_in, value_of
from tpu_compat.porting.settings import fitting, wiring
from tpu_compat.porting.settings.literals import Draft

# Writes the port for these changes into that folder, and returns the settings that the script then had.
# It leaves only OTHER_DATA if the script prepares other data, and can be told to look no further.
Redraft = Callable[[Mapping[str, Any], Path, bool], Mapping[str, Any] | None]
OTHER_DATA = "other-data"
_LARGEST_COPY = 64 << 20


@dataclasses.dataclass
class Offered:
    """What train.py takes of the script's settings."""

    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)
    unwired: list[str] = dataclasses.field(default_factory=list)  # they change more than numbers


@dataclasses.dataclass
class _Run:
    """One more port of the script."""

    changes: Mapping[str, Any]
    values: list[Any]  # of the literals


def _expanded(patterns: Collection[str]) -> list[str]:
    return [
        path for each in patterns for path in ([each] if os.path.exists(each) else glob.glob(each))
    ]


class Search:
    """`files` are those that the port reads, and `authors` the script's formulas."""

    def __init__(
        self,
        folder: Path,
        settings: ScriptSettings,
        authors: Sequence[str],
        files: Collection[str],
        redraft: Redraft,
        scratch: Path,
    ) -> None:
        self._draft, self._settings, self._authors = Draft(folder), settings, authors
        self._files, self._redraft, self._scratch = _expanded(files), redraft, scratch
        self._first = {
            name: os.path.abspath(value) if isinstance(value, str) else value
            for name, value in settings.values.items()
            if type(value) in (int, float) or name in settings.variable
        }
        self._runs: list[_Run] = []
        self._unwired: list[str] = []
        self._derived: set[str] = set()  # the params that follow from a flag
        self._has_other_data = False  # the last draft
        self._seconds = 0.0  # that the slowest took
        self._numbers = itertools.count()

    def wire(self, names: Sequence[str], model_dir: Sequence[str], copied: set[str]) -> Offered:
        """Rewrite the draft, so that it takes those of `names` that it can."""
        params = self._settings.params
        paths = {
            name: self._read_below(each)
            for name in names
            if isinstance(each := self._first[name], str)
        }
        # The port has a copy of those files, to which its weights belong.
        self._unwired += [name for name, read in paths.items() if {*read} & {*_expanded(copied)}]
        names = [name for name in names if paths.get(name, True) and name not in self._unwired]
        self._try([name for name in names if name not in params], 1)
        self._try([name for name in names if name in params - self._derived], 1)
        self._try(self._used(self._fitted()), 2)
        for each in self._authors:
            self._move(ast.parse(each, mode="eval").body)
        while True:
            formulas = self._fitted()
            defaults = {name: self._first[name] for name in self._used(formulas)}
            fixed = [
                name
                for name in self._settings.values
                if name not in {*defaults, *model_dir, "model_dir"}
            ]
            try:
                constants = {n: value for n, value in self._first.items() if n not in defaults}
                wiring.wire(
                    self._draft, formulas, defaults, constants, self._unwired, model_dir, fixed
                )
                return Offered(defaults, self._unwired)
            except wiring.Unwireable as error:
                self._give_up(error.names)

    def _try(self, names: Sequence[str], turn: int, will_fail: bool = False) -> bool:
        """All at once, since most can be, and by halves where that fails. Returns whether all passed."""
        tries = [] if not names or (will_fail and names[1:]) else self._other_values(names, turn)
        if not names or any(map(self._passes, tries)):
            return True
        is_in_data = tries and names[1:] and self._has_other_data and not self._changes_data({})
        if is_in_data and (found := self._of_data(names, turn)):
            self._give_up(found)
            self._try([name for name in names if name not in found], turn)
        elif len(names) == 1 or not self._repeats:
            self._give_up(names)
        else:
            half = len(names) // 2
            self._try(names[half:], turn, will_fail=self._try(names[:half], turn))
        return False

    def _of_data(self, names: Sequence[str], turn: int) -> list[str]:
        """Those that change the prepared data, as they do together. That shows without the model."""
        if len(names) == 1:
            tries = [*self._other_values(names, turn)][1:]
            return [*names] if all(map(self._changes_data, tries)) else []
        halves = names[: len(names) // 2], names[len(names) // 2 :]
        guilty = (e for e in halves if self._changes_data(next(self._other_values(e, turn))))
        return [name for each in guilty for name in self._of_data(each, turn)]

    def _changes_data(self, changes: Mapping[str, Any]) -> bool:
        shutil.rmtree(self._write(changes, only_data=True)[0])
        return self._has_other_data

    def _write(
        self, changes: Mapping[str, Any], only_data: bool
    ) -> tuple[Path, Mapping[str, Any] | None]:
        """The folder, and the settings that the script had, unless it failed."""
        what = "running the script again" if only_data else "porting it again"
        other = f", with another {abbreviate(changes, 4)}" * bool(changes)
        is_long = self._seconds > 5 and not only_data
        log.logger.info(what + other + f" ({log.about(self._seconds)})" * is_long)
        folder, began = self._scratch / f"draft-{next(self._numbers)}", time.monotonic()
        folder.mkdir(parents=True)
        had = self._redraft(changes, folder, only_data)
        self._seconds = max(self._seconds, time.monotonic() - began)
        self._has_other_data = (folder / OTHER_DATA).exists()
        return folder, had

    def _move(self, formula: ast.expr) -> None:
        """One such as int(0.1 * steps) may have stood still so far, and with it a literal that it decides."""
        names = [name for name in self._used(self._fitted()) if name in settings_in(formula)]

        def moves(changes: Mapping[str, Any]) -> bool:
            return value_of(formula, self._first | {**changes}) not in (
                None,
                value_of(formula, self._first),
            )

        if names and not any(moves(run.changes) for run in self._runs):
            first: dict[str, Any] = self._first
            factors = itertools.product((4, 0.25, 40, 0.025, 1000), names)
            tries = ({name: type(first[name])(first[name] * each)} for each, name in factors)
            changes = next(filter(moves, tries), None)
            if changes and not self._passes(changes):
                self._give_up(names)

    @functools.cached_property
    def _repeats(self) -> bool:
        """Whether the same settings give the same port. If not, no other values can tell anything."""
        if self._runs or self._passes({}):
            return True
        log.logger.info("a second run of the script gives another port, so its settings stay fixed")
        return False

    def _passes(self, changes: Mapping[str, Any]) -> bool:
        (folder, had), own = self._write(changes, only_data=False), self._settings.values
        other = None if had is None or self._has_other_data else Draft(folder)
        run = _Run(changes, other.values) if other and other.is_like(self._draft) else None
        shutil.rmtree(folder)
        self._derived |= {
            n for n, each in (had or {}).items() if n not in changes and own.get(n) != each
        }
        if run is None or None in self._fit([*self._runs, run]).values():
            return False
        self._runs.append(run)
        return True

    def _other_values(self, names: Sequence[str], turn: int) -> Iterator[dict[str, Any]]:
        """No two change by the same factor. A size that must stay a multiple of something is multiplied."""
        changes = {name: self._other(name, at + 1, turn) for at, name in enumerate(names)}
        numbers = (name for name in names if not isinstance(changes[name], str))
        scaled = itertools.product((4, 40), sorted(numbers, key=lambda name: changes[name] < 1))
        larger = (changes | {name: changes[name] * factor} for factor, name in scaled)
        yield next(filter(self._keeps_counts, itertools.chain([changes], larger)), changes)
        if len(names) == 1 and type(value := self._first[names[0]]) is int and value:
            yield {names[0]: value * (turn + 1)}

    def _keeps_counts(self, changes: Mapping[str, Any]) -> bool:
        """Whether none of the script's counts falls to 1 or 0, for which other code is written."""
        formulas = [ast.parse(each, mode="eval").body for each in self._authors]
        pairs = ([value_of(e, self._first | {**c}) for c in ({}, changes)] for e in formulas)
        return not any(type(old) is int and old > 1 and (new or 0) <= 1 for old, new in pairs)

    def _other(self, name: str, rank: int, turn: int) -> Any:
        """In the second turn a count goes far, past any rounding. A model that large might not fit."""
        value = self._first[name]
        if isinstance(value, str):
            return self._mirrored(value)
        of_model = {
            at: each
            for at, each in self._fitted().items()
            if at < len(self._draft.modules["model"].literals)
        }
        is_far = turn == 2 and value >= 1 and name not in self._used(of_model)
        if type(value) is int or is_far:
            return value * (2 * rank + 5 if is_far else turn) + rank + turn - 1
        factor = 0.79 - 0.43 * rank / (rank + 5)
        larger = value + (1 - value) * factor / 2 if 0.3 < value < 1 else value * (1 + factor)
        return float(f"{(value * factor if turn == 1 else larger) or factor / (4 * turn):.4g}")

    def _read_below(self, top: str) -> list[str]:
        return [each for each in self._files if Path(each).is_relative_to(top)]

    def _mirrored(self, top: str) -> str:
        """The same data elsewhere, with more rows and files. A number that Python took from it then shows."""
        copy = self._scratch / f"data-{next(self._numbers)}" / os.path.basename(top)
        read = {Path(each) for each in self._read_below(top)}

        def mirror(source: Path, target: Path) -> None:
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir() and any(source in each.parents for each in read):
                target.mkdir()
                for each in source.iterdir():
                    mirror(each, target / each.name)
            elif source in read and source.is_file() and source.stat().st_size < _LARGEST_COPY:
                target.write_bytes(2 * source.read_bytes())
            else:
                target.symlink_to(source)

        mirror(Path(top), copy)
        for each in sorted(read)[-1:] if os.path.isdir(top) else ():
            twin = copy / each.relative_to(top).with_stem(each.stem[:-1] + "9")
            if each.is_file() and not os.path.lexists(twin):
                twin.symlink_to(each)
        return str(copy)

    def _fit(self, runs: Sequence[_Run]) -> dict[int, str | None]:
        """For each literal that differs, by its number."""
        settings = [self._first, *({**self._first, **each.changes} for each in runs)]
        columns = enumerate(zip(self._draft.values, *(each.values for each in runs)))
        return {
            at: fitting.fit(each, settings, self._authors)
            for at, each in columns
            if any(v != each[0] for v in each)
        }

    def _fitted(self) -> dict[int, str]:
        return {at: str(formula) for at, formula in self._fit(self._runs).items()}

    def _used(self, formulas: Mapping[int, str]) -> list[str]:
        named = {
            name
            for each in formulas.values()
            for name in settings_in(ast.parse(each, mode="eval").body)
        }
        return [
            name
            for name in self._first
            if name in named and any(name in run.changes for run in self._runs)
        ]

    def _give_up(self, names: Collection[str]) -> None:
        """The others that changed along with them are tried again."""
        self._unwired += [name for name in dict.fromkeys(names) if name not in self._unwired]
        dropped = [run for run in self._runs if not run.changes.keys().isdisjoint(names)]
        self._runs = [run for run in self._runs if run not in dropped]
        for turn, run in enumerate(dropped[:2], 1):
            self._try([name for name in run.changes if name not in self._unwired], turn)
