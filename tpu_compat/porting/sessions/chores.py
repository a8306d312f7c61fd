"""What a Session program does between its runs: saving, restoring, starting afresh, and hooks."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import patching
from tpu_compat.graph import walk
from tpu_compat.graph.hooks import is_stock
from tpu_compat.internals.sessions import Request
from tpu_compat.parity.sessions import lines, runs
from tpu_compat.parity.sessions.lines import Line
from tpu_compat.parity.sessions.runs import Run
from tpu_compat.porting.ir.shared import SharedState, Unported
from tpu_compat.types import Hook

_OWN_SAVING = "train.py saves in --model_dir every ten minutes and at its end"


class Chores:
    """The proof starts each run from the reference's variables, and so is blind to all of these.

    Attributes:
      by_line: each statement's chore.
      setbacks: the statements that undo some training, by restoring or initialising.
    """

    def __init__(self) -> None:
        self.by_line: dict[Line, Run] = {}
        self.setbacks: list[Line] = []
        self._gaps: dict[Unported, None] = {}
        self._services: list[Unported] = []
        self._has_run = False  # on the model, and not only on local variables
        self._written: set[str] = set()
        self._changes = 0  # how many runs have written
        self._saved: dict[str, int] = {}  # by a checkpoint's path: `_changes` at that time
        self._settled = 0  # how many of the setbacks some run has met

    def note_run(self, run: Run, request: Request) -> None:
        self._has_run |= not runs.local_names(run.graph).issuperset(run.touches)
        self._settled = len(self.setbacks)
        self._written.update(run.writes)
        self._changes += bool(run.writes)
        extra = [
            each
            for each in (*request.fetches, *request.targets)
            if not runs.is_among(each, run.fetches)
        ]
        if written := run.written_besides(map(walk.op_of, extra)):
            self._gap(run, f"a hook adds an op that changes {written[0]}, which is not ported")

    def note(self, run: Run, request: Request) -> None:
        if not run.line:
            return
        if run.line not in self.by_line or run.writes:
            self.by_line[run.line] = run
        if run.saves:
            self._saved[_path_in(request)] = self._changes
        elif run.restores and self._has_run:
            self._note_restoring(run, run.line, _path_in(request))
        elif not self._written.isdisjoint(run.writes):
            self.setbacks.append(run.line)

    def _note_restoring(self, run: Run, line: Line, path: str) -> None:
        is_whole = self._written <= {*run.writes} | runs.local_names(run.graph)
        if path not in self._saved:
            what = "it restores a checkpoint from elsewhere after its first run"
            self._gap(run, f"{what}, and the port lacks those values. Restore before any run")
        elif self._saved[path] == self._changes and (is_whole or not self.setbacks):
            del self.setbacks[self._settled :]  # all is as the last run left it
            return
        elif not is_whole:
            self._gap(run, "it restores only some variables, and the port's checkpoint reads all")
        self.setbacks.append(line)

    def _gap(self, run: Run, what: str) -> None:
        self._gaps[Unported(run.line.where if run.line else "", what)] = None

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        def note(what: str) -> None:
            line = lines.current()
            self._services.append(Unported(line.where if line else "", what))

        def monitored(at: int, make: Callable[..., None], *args: Any, **keywords: Any) -> None:
            hooks = list((args[at] if args[at:] else keywords.get("hooks")) or ())
            make(*args, **keywords)
            if hooks:
                note(f"these hooks are not ported: {', '.join(map(_name_of, hooks))}")

        def supervised(start: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
            if threads := start(*args, **keywords):
                note("the Supervisor's checkpoints and summaries are not ported")
            return threads

        train = tf.train
        with (
            patching.intercepted(
                train.MonitoredSession, "__init__", functools.partial(monitored, 2)
            ),
            patching.intercepted(
                train.SingularMonitoredSession, "__init__", functools.partial(monitored, 1)
            ),
            patching.intercepted(train.Supervisor, "start_standard_services", supervised),
        ):
            yield

    def leave(self, shared: SharedState, has_plan: bool) -> None:
        for each in self._gaps:
            shared.gap(each)
        shared.unported += dict.fromkeys(self._services)
        saving = (line.where for line, run in self.by_line.items() if run.saves)
        if has_plan and (where := ", ".join(dict.fromkeys(saving))):
            shared.unported.append(Unported(where, f"in place of this saving, {_OWN_SAVING}"))


def _path_in(request: Request) -> str:
    """A Saver feeds its checkpoint's path."""
    fed = (value.item() for tensor, value in request.feeds if tensor.dtype == tf.string)
    return os.path.abspath(os.fsdecode(next(fed, "")))


def _name_of(hook: Hook) -> str:
    return type(hook).__name__ + ("" if is_stock(hook) else " (yours)")
