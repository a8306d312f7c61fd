"""Runs a Session program in step with a recording of it, and gives it the reference's results.

Its Python then takes the reference's path, whatever that depends on.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat.internals.sessions import Request
from tpu_compat.parity.draws import sites
from tpu_compat.parity.sessions import recorder, runs
from tpu_compat.parity.sessions.machines import Machine
from tpu_compat.parity.sessions.recorder import Stopped
from tpu_compat.parity.sessions.runs import Run
from tpu_compat.types import Graph

Message = Any  # recorder.py lists the kinds
_PAUSE = 0.01  # seconds, in place of filling a queue that nobody reads


class Listener(Protocol):
    """What is done with the script's runs."""

    def hear(self, message: Message, step: Step | None) -> None:
        """Any message, with the script's run if it is about one. May raise Stopped."""

    def chore(self, run: Run, request: Request) -> None:
        """A run that only sets up or saves."""

    def lose(self, why: str) -> None:
        """The script has left the recording's path."""


class Step:
    """The script's own side of a recorded run."""

    def __init__(self, follower: Follower, run: Run, request: Request) -> None:
        self.run, self.request = run, request
        self.machine, self.own_start = follower.machine_for(request), follower.own_start


class Follower:
    """The handler of all runs."""

    def __init__(
        self, messages: Iterator[Message], listener: Listener, machine: Callable[[Graph], Machine]
    ) -> None:
        self._messages, self._listener, self._make_machine = messages, listener, machine
        self._next = next(messages)
        self._machines: dict[Graph, Machine] = {}
        self._values: dict[str, np.ndarray] = {}  # the reference's
        # What each variable held before it was first given the reference's value.
        self.own_start: dict[str, np.ndarray] = {}
        self._numbered: dict[int, Message] = {}  # the runs whose results skipped ones get
        self._is_over = False
        self._error: Exception | None = None
        # Entered around all that is done for a run.
        self.aside: Callable[[], contextlib.AbstractContextManager[None]] = sites.suspended

    def follow(
        self, script: Callable[[], object], conditions: contextlib.AbstractContextManager[None]
    ) -> None:
        @contextlib.contextmanager
        def attached() -> Iterator[None]:
            with conditions, runs.Runs().handled_by(self._handle):
                yield

        recorder.run_until_stopped(script, attached())
        if self._error:
            raise self._error
        if not self._is_over:
            self._pass_states()
            if self._next["kind"] == "end":
                return self._listener.hear(self._next, None)
            self._listener.lose(f"the script ends before the reference's run at {self._where()}")
        return None

    def machine_for(self, request: Request) -> Machine:
        if request.graph not in self._machines:
            self._machines[request.graph] = self._make_machine(request.graph)
        self._machines[request.graph].session = request.session
        return self._machines[request.graph]

    def _handle(self, run: Run, request: Request) -> list[Any]:
        is_main = threading.current_thread() is threading.main_thread()
        with self.aside():
            if not (is_main and run.is_the_scripts):
                return self._chore(run, request, is_main)
            try:
                message = self._advance(run, request)
            except Exception as error:  # which the script must not swallow
                self._error, self._is_over = error, True
                raise Stopped from None
            except Stopped:
                self._is_over = True
                raise
        if "error" in message:
            name, text = message["error"]
            raise getattr(tf.errors, name, tf.errors.UnknownError)(None, None, text)
        return _as_fetched(run, request, message)

    def _chore(self, run: Run, request: Request, is_main: bool) -> list[Any]:
        if any("Enqueue" in op.type for op in run.ops):  # the recording has the batches
            if not run.line or run.line.by_tensorflow:
                raise tf.errors.OutOfRangeError(None, None, "The recording has the batches.")
            time.sleep(_PAUSE * (not is_main))
            return [*map(_blank, request.fetches)]
        if not runs.variables_of(run.graph):
            return request.execute()
        machine = self.machine_for(request)
        if is_main and not self._is_over:
            self._listener.chore(run, request)
            for name in run.writes:
                self.own_start.pop(name, None)
            if run.only_reads and self._pass_states():
                self._note_own_start(machine)
                machine.load(self._values)
        elements = [*request.fetches, *request.targets]
        return machine.execute(elements, request.feeds)[: len(request.fetches)]

    def _note_own_start(self, machine: Machine) -> None:
        if runs.variables_of(machine.graph).keys() - self.own_start.keys():
            self.own_start.update({**machine.state(), **self.own_start})

    def _pop(self) -> Message:
        message = self._next
        self._next = message if message["kind"] == "end" else next(self._messages)
        self._values |= news_in(message)
        return message

    def _pass_states(self) -> bool:
        found = self._next["kind"] == "state"
        while self._next["kind"] == "state":
            self._listener.hear(self._pop(), None)
        return found

    def _where(self) -> str:
        return self._next.get("where", "its next line")

    def _advance(self, run: Run, request: Request) -> Message:
        if self._is_over:
            raise Stopped
        assert run.line
        step = Step(self, run, request)
        while True:
            if self._next["kind"] == "end":
                if self._next["has_ended"]:
                    self._listener.lose(f"the reference ends before the run at {run.line.where}")
                self._listener.hear(self._next, None)
                raise Stopped
            if not self._next.get("key", run.line.text).startswith(run.line.text):
                why = f"the script goes to {run.line.where}, and the reference to {self._where()}"
                self._listener.lose(why)
                raise Stopped
            if self._next["kind"] in ("variables", "trial"):
                self._note_own_start(step.machine)
            self._listener.hear(message := self._pop(), step)
            if message["kind"] == "run":
                return self._with_results(message)

    def _with_results(self, message: Message) -> Message:
        if self._next.get("has_skipped"):  # the reference got no further
            self._listener.hear(self._next, None)
            raise Stopped
        if message.get("number") is None or "error" in message:
            return message
        return self._numbered.setdefault(message["number"], message)


def news_in(message: Message) -> dict[str, np.ndarray]:
    """The reference's variables that a message changes for good."""
    if message["kind"] == "trial":
        return message["after"] if message["purpose"] == recorder.ORDINARY else {}
    return message.get("variables", {})


def _blank(tensor: tf.Tensor) -> Any:
    dtype = tensor.dtype.base_dtype
    return b"" if dtype == tf.string else np.zeros([], dtype.as_numpy_dtype)[()]


def _as_fetched(run: Run, request: Request, message: Message) -> list[Any]:
    """A hook may go by the clock, and so ask for more here than it did there."""
    own = {each.name: value for each, value in zip(run.fetches, message["results"])}
    others, values = [*message["hooks"]], []
    for tensor in request.fetches:
        value = own.get(tensor.name)
        if tensor.name not in own:
            alike = (
                at for at, (dtype, _) in enumerate(others) if dtype == tensor.dtype.base_dtype.name
            )
            value = None if (at := next(alike, None)) is None else others.pop(at)[1]
        values.append(_blank(tensor) if value is None else np.array(value)[()])
    return values
