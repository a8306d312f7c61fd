"""The outer loop: decides how long each call is, and lets services act between calls."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tpu_compat.modern import memory
from tpu_compat.modern.loop import NEVER

# Long enough to hide Python's share of a call, short enough for Ctrl-C and timed checkpoints.
_CALL_SECONDS = 0.5


@dataclasses.dataclass
class Call:
    """One call into the inner loop: first the request, then what came of it."""

    first_step: int
    count: int
    stop_at: int = NEVER
    fixed: bool = False  # a TPU loop, whose length no service may change
    fetches: dict[Any, Any] = dataclasses.field(default_factory=dict)
    feeds: dict[Any, Any] = dataclasses.field(default_factory=dict)

    steps: int = 0
    loss: float = 0.0
    step: int = 0  # the global step afterwards
    results: Mapping[Any, Any] = dataclasses.field(default_factory=dict)
    stop_requested: bool = False

    def end_at(self, step: int) -> None:
        if not self.fixed:
            self.stop_at = min(self.stop_at, step)

    def single(self) -> None:
        if not self.fixed:
            self.count = 1


class Run(Protocol):
    """A model that is ready to step: a captured graph, or a native Task."""

    strategy: Any

    def global_step(self) -> int: ...

    def advance(self, call: Call) -> None: ...

    def write_checkpoint(self, prefix: str, with_graph: bool) -> None: ...

    def trainable_values(self) -> Mapping[str, Any]: ...


class Service:
    """Work between calls. Services are asked in list order in every phase, as hooks are."""

    def begin(self) -> None:
        """The graph can still be changed."""

    def start(self, step: int) -> None:
        """The variables hold their starting values."""

    def before(self, call: Call) -> None:
        """May shorten the call, and add fetches and feeds to it."""

    def after(self, call: Call) -> None:
        """Not reached for a call in which the input ends."""

    def end(self, step: int) -> None:
        """Not reached after an error."""

    def close(self) -> None:
        """Always reached."""


@dataclasses.dataclass(frozen=True)
class Pace:
    """How many steps a call takes, unless a service shortens it."""

    steps: int | None = None  # None: as many as fit into `seconds`
    seconds: float = _CALL_SECONDS
    fixed: bool = False


def drive(run: Run, services: Sequence[Service], pace: Pace) -> bool:
    """Step until a service asks to stop or the input ends. Returns whether the input ended."""
    step = run.global_step()
    for service in services:
        service.start(step)
    count, ended = pace.steps or 1, False
    while True:
        call = Call(first_step=run.global_step(), count=count, fixed=pace.fixed)
        began = time.monotonic()
        try:
            for service in services:
                service.before(call)
            run.advance(call)
            seconds = time.monotonic() - began
            call.step = run.global_step()
            for service in services:
                service.after(call)
        except (tf.errors.OutOfRangeError, StopIteration):
            ended = True
        if ended or call.stop_requested:
            break
        if pace.steps is None:
            fitting = int(call.steps * pace.seconds / max(seconds, 1e-6))
            count = max(1, min(fitting, 16 * count))
    step = run.global_step()
    for service in services:
        service.end(step)
    return ended


@contextlib.contextmanager
def closing(services: Sequence[Service]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(memory.release)
        for service in services:
            stack.callback(service.close)
        yield
