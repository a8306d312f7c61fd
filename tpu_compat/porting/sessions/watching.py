"""Has a Session program build its graph under the tracer, while a recording answers its runs."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching
from tpu_compat.capture import function_graphs
from tpu_compat.errors import ConversionError
from tpu_compat.internals.sessions import Request
from tpu_compat.parity.sessions import recorder
from tpu_compat.parity.sessions.following import Follower, Message, Step
from tpu_compat.parity.sessions.functions import FunctionMachine
from tpu_compat.parity.sessions.lines import Line
from tpu_compat.parity.sessions.runs import Run
from tpu_compat.porting.lifting import table
from tpu_compat.porting.sessions import queues, replicas
from tpu_compat.porting.sessions.chores import Chores
from tpu_compat.porting.tracing import functions
from tpu_compat.porting.tracing.records import Call
from tpu_compat.porting.tracing.tracer import Tracer
from tpu_compat.types import Dataset, Graph, Nest, Op, StrPath, Tensor, Variable


@dataclasses.dataclass(eq=False)
class SeenRun:
    """One distinct run, as its first call had it."""

    key: str
    run: Run
    trial: Message
    trains: bool

    @property
    def line(self) -> Line:
        assert self.run.line
        return self.run.line


@dataclasses.dataclass
class Source:
    """A dataset that an iterator reads, with what was fed to start it."""

    dataset: Dataset | Call  # or the call of tf.train.batch, for a queue
    fed: list[tuple[Tensor, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Event:
    """One call of a run."""

    key: str
    sources: tuple[tuple[int, int] | None, ...]  # as the recording has them
    has_failed: bool


class Seen:
    """All that the script has shown. It is the Follower's listener."""

    def __init__(self) -> None:
        self.tracer = Tracer(table.FOR_CALLS, of_modules=True)
        self.devices = replicas.Devices(self.tracer)
        self.runs: dict[str, SeenRun] = {}
        self.events: list[Event] = []
        self.chores = Chores()
        self.starts: dict[str, Tensor] = {}  # each variable's initial value, as it was made
        self.first: dict[str, np.ndarray] = {}  # and what it held before its first run
        self.constant: dict[
            str, np.ndarray
        ] = {}  # what its initialiser gives, if that draws nothing
        self.batches: dict[Op, Nest] = {}  # what each get_next gave
        self.sources: dict[int, Source] = {}  # by the recording's number
        self.datasets: dict[Op, Dataset] = {}  # by the op that starts it
        self.reading: dict[Op, Source] = {}  # by iterator
        self.end: Message = None
        self.script = ""  # its file

    @property
    def graph(self) -> Graph:
        return next(iter(self.runs.values())).run.graph

    def hear(self, message: Message, step: Step | None) -> None:
        if message["kind"] == "variables":
            self.script = os.path.abspath(sys.argv[0])
            self.first |= message["variables"]
            fixed = (name for name, origin in message["origins"].items() if origin == "constant")
            self.constant |= {name: message["initial"][name] for name in fixed}
        elif message["kind"] == "trial" and step and message["key"] not in self.runs:
            kept = {name: message[name] for name in ("given", "flags", "scalars", "results")}
            self.runs[message["key"]] = SeenRun(message["key"], step.run, kept, message["trains"])
        elif message["kind"] == "run" and step:
            self._note_starts(step.run, step.request)
            self.chores.note_run(step.run, step.request)
            for pull, source in zip(step.run.pulls, message["sources"]):
                if batching := queues.batching_of(pull, self.tracer.trace):
                    self.reading.setdefault(pull.inputs[0].op, Source(batching, []))
                if source and (read := self.reading.get(pull.inputs[0].op)):
                    self.sources.setdefault(source[0], read)
            sources = tuple(each and tuple(each) for each in message["sources"])
            self.events.append(Event(message["key"], sources, "error" in message))
        elif message["kind"] == "end":
            self.end = message

    def chore(self, run: Run, request: Request) -> None:
        self._note_starts(run, request)
        self.chores.note(run, request)

    def lose(self, why: str) -> None:
        raise ConversionError(
            f"The script does not make the same runs twice: {why}. Seed its random numbers, and "
            "have it go by steps and not by the clock."
        )

    def _note_starts(self, run: Run, request: Request) -> None:
        for op in (each for each in run.set_up if each in self.datasets):
            self.reading[op.inputs[1].op] = Source(self.datasets[op], request.feeds)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        def note_start(create: Callable[..., Variable], **keywords: Any) -> Variable:
            variable = create(**keywords)
            if internals.variables.is_in_tf1_graph(variable):
                self.starts[variable.op.name] = variable.initial_value
            return variable

        def note_iterator(make: Callable[..., Any], dataset: Dataset, *args: Any, **kw: Any) -> Any:
            iterator = make(dataset, *args, **kw)
            handle = internals.datasets.resource_of(iterator).op
            if handle.type == "OneShotIterator":
                self.reading[handle] = Source(dataset, [])
            else:
                self.datasets[iterator.initializer] = dataset
            return iterator

        def note_start_op(
            make: Callable[..., Op], iterator: Any, dataset: Dataset, *args: Any, **kw: Any
        ) -> Op:
            op = make(iterator, dataset, *args, **kw)
            self.datasets[op] = dataset
            return op

        def note_batch(get_next: Callable[..., Nest], *args: Any, **kwargs: Any) -> Nest:
            batch = get_next(*args, **kwargs)
            leaves = tf.nest.flatten(batch)
            if all(isinstance(e, tf.Tensor) and e.op.type == "IteratorGetNext" for e in leaves):
                self.batches[leaves[0].op] = tf.nest.map_structure(lambda leaf: leaf, batch)
            return batch

        with (
            function_graphs.for_functions(lambda: tf.variable_creator_scope(note_start)),
            internals.datasets.intercept_iterators(note_iterator),
            patching.intercepted(tf.data.Iterator, "make_initializer", note_start_op),
            patching.intercepted(tf.data.Iterator, "get_next", note_batch),
            self.devices.building(),
            self.chores.building(),
            functions.recording(self.tracer),
        ):
            yield


def watch(script: Callable[[], object], recording: StrPath) -> Seen:
    seen = Seen()
    with recorder.opened(recording) as messages:
        next(messages)
        follower = Follower(messages, seen, FunctionMachine)
        follower.aside = seen.tracer.paused
        follower.follow(script, seen.building())
    return seen
