"""Where in a script its Estimator calls stand: in which loops, and among which other Python."""

from __future__ import annotations

import ast
import bisect
import collections
import dataclasses
import inspect
import itertools
import os
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from tpu_compat.porting.ir.shared import Unported
from tpu_compat.porting.rehearsal import formulas
from tpu_compat.porting.tracing import statements
from tpu_compat.porting.tracing.tracer import is_projects

_CALLS = {
    "train",
    "evaluate",
    "predict",
    "train_and_evaluate",
    "export_savedmodel",
    "export_saved_model",
}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
# What only sets the calls up, by how its name begins or by the method that it is.
_SETTING_UP = (
    "tf.",
    "flags.",
    "absl.",
    "argparse.",
    "functools.",
    "os.path.",
    "tempfile.",
    "logging.",
)
_HARMLESS = {
    "add_argument",
    "parse_args",
    "parse_known_args",
    "format",
    "dict",
    "int",
    "len",
    "str",
    "range",
}


@dataclasses.dataclass(frozen=True)
class Level:
    """One function on the stack of a call: its syntax, and the statements around its current line."""

    file: str
    scope: ast.AST
    path: tuple[ast.stmt, ...]

    def where(self, node: ast.stmt) -> str:
        return f"{os.path.basename(self.file)}:{node.lineno}"


@dataclasses.dataclass(frozen=True)
class Site:
    """The place of one call."""

    levels: tuple[Level, ...] = ()
    # The outermost loop around it. If that goes over a range or a list: its length, and the passes begun.
    loop: ast.stmt | None = None
    bound: int | None = dataclasses.field(default=None, compare=False)
    passes: int | None = dataclasses.field(default=None, compare=False)

    @property
    def where(self) -> str:
        return self.levels[-1].where(self.levels[-1].path[-1]) if self.levels else ""


class Source:
    """Collects what the script's source says about its calls. `top` is the frame that runs it."""

    def __init__(self, top: FrameType | None, settings: Mapping[str, Any]) -> None:
        self._top, self._settings = top, settings
        self._kinds: dict[Level, set[str]] = {}
        self._made: collections.Counter[tuple[Level, ...]] = collections.Counter()
        self.formulas: dict[str, ast.expr] = {}

    def frames(self) -> list[tuple[FrameType, Level]]:
        found, frame = [], inspect.currentframe()
        while frame and frame is not self._top:
            if is_projects(frame.f_globals) and (
                level := _level(frame.f_code.co_filename, frame.f_lineno)
            ):
                found.append((frame, level))
            frame = frame.f_back
        return found[::-1]

    def so_far(self) -> Iterator[ast.AST]:
        """The syntax above the current line, of each function on the stack."""
        for _, level in self.frames():
            yield from (
                e for e in own_nodes(level.scope) if getattr(e, "lineno", 0) < level.path[-1].lineno
            )

    def site(self, kind: str) -> Site:
        """Of the call that is being made."""
        frames, loop = self.frames(), Site()
        levels = tuple(level for _, level in frames)
        for frame, level in frames:
            reader = formulas.Reader(frame, own_nodes(level.scope), self._settings)
            if level not in self._kinds:
                self._note_formulas(reader, level)
            self._kinds.setdefault(level, set()).add(kind)
            for each in level.path[:-1]:
                if isinstance(each, ast.For | ast.While) and not loop.loop:
                    progress = self._progress(reader, each) or self._count(frame, each, levels)
                    loop = Site((), each, *progress)
        return dataclasses.replace(loop, levels=levels)

    def _count(self, frame: FrameType, loop: ast.stmt, call: tuple[Level, ...]) -> tuple[int, ...]:
        """For a loop over a list: its length, and how often this call was made in it."""
        over = getattr(loop, "iter", None)
        over = over.args[0] if isinstance(over, ast.Call) and _is_enumerate(over) else over
        items = frame.f_locals.get(over.id) if isinstance(over, ast.Name) else None
        self._made[call] += 1
        return (len(items), self._made[call]) if isinstance(items, list | tuple) else ()

    def _note_formulas(self, reader: formulas.Reader, level: Level) -> None:
        for node in own_nodes(level.scope):
            formula = reader.formula(node) if isinstance(node, ast.BinOp | ast.Call) else None
            if formula and formulas.settings_in(formula):
                self.formulas.setdefault(ast.unparse(formula), formula)

    def _progress(self, reader: formulas.Reader, loop: ast.stmt) -> tuple[int, ...]:
        over = getattr(loop, "iter", None)
        if not (isinstance(over, ast.Call) and ast.unparse(over.func).endswith("range")):
            return ()
        parts = [reader.formula(each) for each in (loop.target, *over.args)]  # type: ignore[attr-defined]
        values: list[Any] = [each and formulas.value_of(each, self._settings) for each in parts]
        now, *limits = values
        if not all(type(each) is int for each in (now, *limits)) or now not in range(*limits):
            return ()
        return len(range(*limits)), range(*limits).index(now) + 1

    def conditions(self) -> Iterator[tuple[Level, ast.stmt, bool]]:
        """The tests of a call's result that steer the calls: whether each only ends a loop."""
        for levels in self._by_scope():
            made = {each.path[-1] for each in levels}
            around = {each for level in levels for each in level.path[:-1]}
            results = {e.path[-1] for e in levels if self._kinds[e] & {"evaluate", "predict"}}
            # A break in another loop, such as one over predictions, steers no call.
            loops = (e for e in own_nodes(levels[0].scope) if isinstance(e, ast.For | ast.While))
            idle = {each for loop in loops if loop not in around for each in ast.walk(loop)}
            for test in _depending_on(results, levels[0].scope):
                if not isinstance(test, ast.If | ast.While):
                    continue
                inner = [each for part in (*test.body, *test.orelse) for each in ast.walk(part)]
                if any(each in made or _is_call(each) for each in inner):
                    yield levels[0], test, isinstance(test, ast.While)
                elif any(_leaves(each) and each not in idle for each in inner):
                    yield levels[0], test, True

    def around(self) -> Iterator[Unported]:
        """The lines that do something else than to set the calls up and to make them."""
        lines: dict[str, list[tuple[int, str]]] = {}
        for levels in self._by_scope():
            leading = {each for level in levels for each in level.path}
            calls = sorted(level.path[-1].lineno for level in levels)
            others = _others(levels[0].scope, leading)
            for _, run in itertools.groupby(others, lambda each: bisect.bisect(calls, each.lineno)):  # noqa: B023
                first, *_, last = [line for each in run for line in (each.lineno, each.end_lineno)]
                span = f"{first}-{last}" if last != first else str(first)
                lines.setdefault(os.path.basename(levels[0].file), []).append((first or 0, span))
        what = (
            "Python around the calls, such as preparing data or formatting results, is not ported"
        )
        for file, spans in lines.items():
            yield Unported(f"{file}:{', '.join(span for _, span in sorted(spans))}", what)

    def has_more_calls(self, error: BaseException) -> bool:
        """Whether the script might have made further calls, had it not failed."""
        made = {each for level in self._kinds for each in level.path}
        for frame, line in traceback.walk_tb(error.__traceback__):
            level = is_projects(frame.f_globals) and _level(frame.f_code.co_filename, line)
            if not level:
                continue
            if any(isinstance(each, ast.For | ast.While) and each in made for each in level.path):
                return True
            last = {each for known in self._kinds for each in ast.walk(known.path[-1])}
            if any(
                _is_call(each) and each not in last
                for each in ast.walk(statements.tree_of(level.file))
            ):
                return True
        return False

    def _by_scope(self) -> list[list[Level]]:
        scopes: dict[ast.AST, list[Level]] = {}
        for level in self._kinds:
            scopes.setdefault(level.scope, []).append(level)
        return [*scopes.values()]


def _level(file: str, line: int) -> Level | None:
    scope: ast.AST = statements.tree_of(file)
    path: list[ast.stmt] = []
    for node in ast.walk(scope):
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            scope, path = (
                (node, []) if isinstance(node, ast.FunctionDef) else (scope, [*path, node])
            )
    return Level(file, scope, tuple(path)) if path else None


def own_nodes(scope: ast.AST) -> list[ast.AST]:
    """In the order of the source, without what lies in inner functions."""
    children = (each for each in ast.iter_child_nodes(scope) if not isinstance(each, _FUNCTIONS))
    return [each for child in children for each in (child, *own_nodes(child))]


def _is_enumerate(call: ast.Call) -> bool:
    return ast.unparse(call.func) == "enumerate" and bool(call.args)


def _is_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _CALLS


def _leaves(node: ast.AST) -> bool:
    exits = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("exit")
    return exits or isinstance(node, ast.Break | ast.Return)


def _depending_on(results: set[ast.stmt], scope: ast.AST) -> list[ast.stmt]:
    """Those statements, and all that use what they gave. The global step is no result."""
    found: list[ast.stmt] = []
    names: set[str] = set()
    own = [each for each in own_nodes(scope) if isinstance(each, ast.stmt)]
    for statement in own * 2:  # the second pass sees what a loop carries back
        parts = [n for each in statements.own_expressions(statement) for n in ast.walk(each)]
        steps = {
            n.value
            for n in parts
            if isinstance(n, ast.Subscript) and "global_step" in ast.unparse(n.slice).lower()
        }
        used = [n for n in parts if isinstance(n, ast.Name) and n not in steps]
        takes_result = statement in results and not any(map(_is_call, steps))
        if takes_result or any(n.id in names for n in used):
            found.append(statement)
            stored = (n.id for n in used if isinstance(n.ctx, ast.Store))
            names.update(each for each in stored if each != "global_step")
            lists = (n.value for n in parts if isinstance(n, ast.Attribute) and n.attr == "append")
            names.update(map(ast.unparse, lists))
    return [*dict.fromkeys(found)]


def _others(scope: ast.AST, leading: set[ast.stmt]) -> Iterator[ast.stmt]:
    for each in (e for e in ast.iter_child_nodes(scope) if isinstance(e, ast.stmt)):
        if each in leading:
            yield from _others(each, leading)
        elif not isinstance(each, _FUNCTIONS):
            called = (ast.unparse(e.func) for e in own_nodes(each) if isinstance(e, ast.Call))
            if any(
                not e.startswith(_SETTING_UP) and e.split(".")[-1] not in _HARMLESS for e in called
            ):
                yield each
