"""Reads the statement that makes a run: to name its method, and to say what replaces it."""

from __future__ import annotations

import ast
import collections
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tpu_compat.parity.sessions.lines import Line
from tpu_compat.porting.ir import naming
from tpu_compat.porting.tracing import statements

_NO_NAME = ("<module>", "<lambda>", "<listcomp>", "main", "train", "run", "fit", "__init__")


class Replacement(NamedTuple):
    """For a port's README."""

    where: str
    old: str
    new: str  # "" if the statement goes
    remark: str = ""


class Wording:
    """Of one statement. It may leave the run to a library, and then has no `call`."""

    def __init__(self, line: Line) -> None:
        self.line, self.statement = line, line.statement
        own = statements.own_expressions(self.statement) if self.statement else []
        self._calls = [e for each in own for e in ast.walk(each) if isinstance(e, ast.Call)]
        runs = [each for each in self._calls if _method_of(each) in ("run", "eval")]
        self.call = runs[0] if len(runs) == 1 else None
        self.fetches = self._feeds = None
        # A library's function that gives just what its one run does.
        self._whole = next(
            (e for e in self._calls if _method_of(e) in ("global_step", "save")), None
        )
        if self.call:
            assert isinstance(self.call.func, ast.Attribute)
            given, args = {each.arg: each.value for each in self.call.keywords}, [*self.call.args]
            is_on_session = (
                self.call.func.attr == "run" and "sess" in _name_of(self.call.func.value).lower()
            )
            self.fetches = given.get("fetches") or (
                args.pop(0) if is_on_session and args else self.call.func.value
            )
            self._feeds = given.get("feed_dict") or next(iter(args), None)

    @property
    def is_replaceable(self) -> bool:
        return bool(self.call or self._whole)

    @property
    def discards(self) -> bool:
        return isinstance(self.statement, ast.Expr) and self.statement.value is self.call

    def unpacks(self, count: int) -> bool:
        """Whether it is `a, b = sess.run(...)`, with so many names."""
        node = self.statement
        is_ours = isinstance(node, ast.Assign) and node.value is self.call and not node.targets[1:]
        parts = getattr(node.targets[0], "elts", ()) if is_ours else ()  # type: ignore[union-attr]
        return len(parts) == count and not any(isinstance(each, ast.Starred) for each in parts)

    def fetch_names(self) -> list[str]:
        """For each item of a list of fetches, or for the one fetch. Some may be empty."""
        return [*map(_name_of, getattr(self.fetches, "elts", [self.fetches]))]

    def fed_text(self, index: int) -> str | None:
        """The value of the feed_dict's entry, where the source shows it."""
        return (entry := self._entry(index)) and ast.unparse(entry[1])

    def fed_name(self, index: int) -> str:
        return naming.snake(name) if (e := self._entry(index)) and (name := _name_of(e[0])) else ""

    def _entry(self, index: int) -> tuple[ast.expr | None, ast.expr] | None:
        feeds = self._feeds
        if isinstance(feeds, ast.Name):
            nodes = ast.walk(statements.tree_of(self.line.path))
            earlier = [
                each
                for each in nodes
                if isinstance(each, ast.Assign) and each.lineno < self.line.number
                if _name_of(each.targets[0]) == feeds.id
            ]
            feeds = max(earlier, key=lambda each: each.lineno).value if earlier else None
        if not isinstance(feeds, ast.Dict) or None in feeds.keys or index >= len(feeds.values):
            return None
        return feeds.keys[index], feeds.values[index]

    def assigned_text(self) -> str | None:
        """The value in `tf.assign(v, value)`, `v.assign(value)` or `v.load(value, sess)`."""
        for call in (each for each in self._calls if each.args):
            if _method_of(call).startswith("assign") or _method_of(call) == "load":
                return ast.unparse(call.args[0 if _method_of(call) == "load" else -1])
        return None

    @property
    def old(self) -> str:
        is_simple = self.statement and not hasattr(self.statement, "body")
        return ast.unparse(self.statement) if self.statement and is_simple else self.line.text

    def with_call(self, new: str, kept: Sequence[bool] | None) -> str:
        """The statement with `new` for its call. `kept` says which unpacked names stay."""
        call = self.call or self._whole
        if not self.statement or not call or hasattr(self.statement, "body"):
            return new
        statement = copy.deepcopy(self.statement)
        if kept is not None and isinstance(statement, ast.Assign):
            names = [e for e, stays in zip(statement.targets[0].elts, kept) if stays]  # type: ignore[attr-defined]
            return f"{', '.join(map(ast.unparse, names))} = {new}" if names else new
        return ast.unparse(statement).replace(ast.unparse(call), new, 1)


def _method_of(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else ""


def _name_of(node: ast.AST | None) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


class Purpose(NamedTuple):
    """What a method is named after."""

    line: Line
    trains: bool
    effect: str  # the author's name for the op that it runs, or `set_rate` and the like
    result: str  # and for the first value that it fetches


def method_names(purposes: Sequence[Purpose], taken: Sequence[str]) -> list[str]:
    """Each gets its first wish that no other has."""
    wishes = [[*dict.fromkeys(filter(None, _wishes(each)))] for each in purposes]
    counts: Mapping[str, int] = collections.Counter(name for each in wishes for name in each)
    names: list[str] = []
    for own in wishes:
        wish = next((name for name in own if counts[name] == 1), own[-1])
        names.append(naming.fresh(wish, [*taken, *names]))
    return names


def _wishes(purpose: Purpose) -> Iterator[str]:
    line, trains, effect, result = purpose
    function = "" if line.function in _NO_NAME else naming.snake(line.function)
    yield "train_step" * trains
    yield effect and naming.snake(effect)
    yield function
    if line.owner and (effect or function):
        is_generic = trains and function and effect in ("train_op", "train", "optimizer", "")
        yield naming.snake(f"{line.owner}_{function if is_generic else effect or function}")
    yield (
        naming.snake(effect)
        if effect
        else "train_step"
        if trains
        else f"get_{naming.snake(result)}"
    )
