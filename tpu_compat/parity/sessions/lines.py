"""Finds the statement of the user's on whose behalf a Session is running.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import ast
import functools
import linecache
import os
import re
import sys
from types import FrameType
from typing import Any, NamedTuple

from tpu_compat.graph.blame import is_users_file

# What TensorFlow runs for its own ends. Much of it goes by the clock.
_OF_TENSORFLOW = re.compile(
    r"[/\\]training[/\\](saver|session_manager|supervisor|basic_session_run_hooks|queue_runner_impl)\.py$"
    r"|[/\\](saved_model|checkpoint|tracking)[/\\]|graph_util_impl|convert_to_constants"
)
_OF_AN_ESTIMATOR = re.compile(
    r"tensorflow_estimator|[/\\]learn[/\\]estimators[/\\]"
    r"|[/\\]tpu_compat[/\\](frontend|adapter|porting|parity(?![/\\]sessions))[/\\]"
)


class Line(NamedTuple):
    """A statement of the user's."""

    path: str
    number: int  # of its first line
    function: str
    owner: str  # the class, in a method
    by_tensorflow: bool  # it called a Saver or the like, which makes this run

    @property
    def where(self) -> str:
        return f"{os.path.basename(self.path)}:{self.number}"

    @property
    def text(self) -> str:
        return linecache.getline(self.path, self.number).strip()

    @property
    def statement(self) -> ast.stmt | None:
        return _statement_at(self.path, self.number)

    @property
    def is_in_loop(self) -> bool:
        loops = (e for e in ast.walk(_tree(self.path)) if isinstance(e, (ast.For, ast.While)))
        return any(node is self.statement for each in loops for node in ast.walk(each))


def current() -> Line | None:
    """None on a thread of TensorFlow's, and for all that an Estimator does."""
    frames: list[Any] = []
    frame: Any = sys._getframe(1)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    files = [each.f_code.co_filename for each in frames]
    own = [at for at, file in enumerate(files) if _is_the_scripts(file)]
    if not own:
        return None
    # Whoever started the script lies below its top level. A hook may run after the script has ended.
    first = next((at for at, each in enumerate(frames) if _is_top_level(each)), None)
    if any(map(_OF_AN_ESTIMATOR.search, files[:first])):
        return None
    frame, file = frames[own[0]], files[own[0]]
    statement = _statement_at(file, frame.f_lineno)
    is_method = frame.f_code.co_varnames[:1] == ("self",)
    return Line(
        file,
        statement.lineno if statement else frame.f_lineno,
        frame.f_code.co_name,
        type(frame.f_locals.get("self")).__name__ if is_method else "",
        any(map(_OF_TENSORFLOW.search, files[: own[0]])),
    )


def _is_top_level(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name == "<module>"


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _is_the_scripts(file: str) -> bool:
    is_between = re.search(r"[/\\](scipy|tqdm|wrapt|IPython|contrib)[/\\]|threading\.py$", file)
    return is_users_file(file) and not is_between


def running_in(path: str) -> list[Line]:
    """The statements of a file that look as if they run a Session, whether or not they ever do."""
    calls = (each for each in ast.walk(_tree(path)) if is_session_call(each))
    statements = filter(None, (_statement_at(path, each.lineno) for each in calls))  # type: ignore[attr-defined]
    return [Line(path, n, "", "", False) for n in sorted({each.lineno for each in statements})]


def is_session_call(node: ast.AST) -> bool:
    """`sess.run(...)`, `tensor.eval(...)`, or `op.run(...)` with a feed or a Session."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return False
    owner, given = node.func.value, {each.arg for each in node.keywords}
    name = getattr(owner, "id", None) or getattr(owner, "attr", "")
    if node.func.attr == "run" and "sess" in name.lower():
        return True
    is_fed = not node.args or isinstance(node.args[0], ast.Dict)
    if node.func.attr == "eval":
        return is_fed and given <= {"feed_dict", "session"}
    return (
        node.func.attr == "run" and is_fed and bool(node.args or given & {"feed_dict", "session"})
    )


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _tree(path: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return ast.parse("")


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _statement_at(path: str, number: int) -> ast.stmt | None:
    """Python 3.7 gives a call's last line where later ones give its first, and knows no ends."""
    earlier = [e for e in ast.walk(_tree(path)) if isinstance(e, ast.stmt) and e.lineno <= number]
    return max(earlier, key=lambda each: (each.lineno, each.col_offset), default=None)
