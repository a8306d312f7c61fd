"""Lets a Session program run as the reference, and reports its runs to a sink.

    start      the TensorFlow version, and that this is a Session program
    variables  new ones, with what their initialisers give
    state      what has changed since the last message, before a Saver or the like reads it
    trial      a run that is to be compared: all that it was given, and all that it gave
    run        each run of the script's, with what the script got back. It follows its trials.
               One that was skipped has only the `number` of an earlier one, whose results it got
    end        why it ended, and what it never saw

This module also runs on Python 3.7 with TF 1.15, and needs only TensorFlow and NumPy there.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import log, patching
from tpu_compat.errors import InputFileError, UnsupportedError
from tpu_compat.graph import walk
from tpu_compat.graph.blame import is_users_file
from tpu_compat.internals.sessions import Request
from tpu_compat.parity.draws import sites
from tpu_compat.parity.draws.numbers import Key
from tpu_compat.parity.reference import late, recording
from tpu_compat.parity.sessions import lines, machines, runs
from tpu_compat.parity.sessions.fast_forward import FastForward
from tpu_compat.parity.sessions.inputs import Inputs
from tpu_compat.parity.sessions.machines import Machine, Outcome, Probes
from tpu_compat.parity.sessions.runs import Run
from tpu_compat.scripts import unattended
from tpu_compat.types import Op, StrPath

if TYPE_CHECKING:
    from tpu_compat.parity.reference.messages import Arrays

PROGRAM = "session"
ORDINARY, LATE, LARGE = "ordinary", "late", "large"
# For each step that is asked for, so many runs may train while others are waited for.
TRAINING_PER_STEP = 50
MOST_RUNS, MOST_DISTINCT = 100_000, 100
_EACH_AT_LEAST = 3
_FAR_STEPS, _MOST_LATE = (1000, 100_000), 24
_LARGE_NORM = 1e4
_SECONDS_BETWEEN_LINES = 10


class Stopped(BaseException):
    """Ends a script. It is no Exception, so that the script's own handlers let it pass."""


def record(script: Callable[[], object], steps: int, sink: Callable[[Any], object]) -> None:
    recorder = _Recorder(steps, sink)
    sink({"kind": "start", "tensorflow": tf.__version__, "program": PROGRAM})
    try:
        has_ended = run_until_stopped(script, recorder.attached())
    except Exception:
        if not recorder.fast.has_skipped:  # after that, it may choke on results that never change
            raise
        has_ended = False
    if recorder.error:
        raise recorder.error
    if not recorder.counts:
        raise InputFileError(
            "The script ended without running a graph that has variables. Pass the flags that "
            "make it train or predict."
        )
    unseen = {"train_ops": recorder.unseen_train_ops(), "lines": recorder.unseen_lines()}
    skipped = recorder.fast.has_skipped
    how = {"has_ended": has_ended and not skipped, "has_skipped": skipped}
    sink({"kind": "end", **how, "runs": sum(recorder.counts.values()), **unseen})


@contextlib.contextmanager
def opened(path: StrPath) -> Iterator[Iterator[Any]]:
    """Yields a recording's messages."""
    with open(path, "rb") as file:
        messages = recording.read(file, str(path))
        first: Any = next(messages)
        if first.get("program") != PROGRAM:
            raise InputFileError(
                f"{path} is of an Estimator, and this is a Session program. Record it again."
            )
        yield itertools.chain([first], messages)


def run_until_stopped(
    script: Callable[[], object], conditions: contextlib.AbstractContextManager[None]
) -> bool:
    """Returns whether it came to its own end."""

    def start(plain: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        thread.daemon = True  # the script may not get to end it
        plain(thread)

    try:
        with conditions, unattended(), patching.intercepted(threading.Thread, "start", start):
            script()
    except Stopped:
        return False
    except SystemExit as stop:
        if stop.code:
            raise InputFileError(f"The script ended early, with status {stop.code!r}.") from None
    return True


class _Recorder:
    """The handler of all runs."""

    def __init__(self, steps: int, send: Callable[[Any], object]) -> None:
        self._steps, self._send = steps, send
        self._runs, self._probes, self._inputs = runs.Runs(), Probes(), Inputs()
        self.fast = FastForward()
        self._machine: Machine | None = None
        self._state: dict[str, np.ndarray] = {}
        self._described: set[str] = set()
        self._loaded: set[str] = set()
        self._keys: dict[tuple[Run, Hashable], str] = {}
        self._ordinals: dict[str, dict[Hashable, int]] = collections.defaultdict(dict)
        self.counts: collections.Counter[str] = collections.Counter()
        self._trained = self._trials = 0
        # How often the training has made way for each other run.
        self._interruptions: collections.Counter[str] = collections.Counter()
        self._last = ""
        self._seen_ops: set[Op] = set()
        self._seen_lines: set[tuple[str, int]] = set()
        self._files: set[str] = set()
        self._is_over, self._said_at = False, time.monotonic()
        self.error: Exception | None = None

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with self._probes.building(), self._inputs.tapping_infeed(), runs.refusing_hidden_runs():
            with self._runs.handled_by(self._handle):
                yield

    def _handle(self, run: Run, request: Request) -> list[Any]:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and run.line:
            self._seen_lines.add(run.line[:2])
            self._files.add(run.line.path)
        try:
            if not is_main and run.trains and run.is_the_scripts:
                raise _refusal(run, "several threads train", "Have the main thread train alone.")
            if is_main and run.is_the_scripts:
                with sites.suspended():
                    return self._take(run, request)
        except (UnsupportedError, OSError) as error:  # which the script must not swallow
            self.error, self._is_over = error, True
            raise Stopped from None
        if is_main and not self._is_over and runs.variables_of(run.graph):
            self._before_chore(run, request)
        return request.execute()

    def _before_chore(self, run: Run, request: Request) -> None:
        self._inputs.note_starts(run, request)
        if run.restores:
            self._loaded.update(run.writes)
        if run.only_reads and (
            not self.counts or self._machine and self._machine.graph is run.graph
        ):
            news = self._catch_up(self._machine_for(run, request))
            self._send({"kind": "state", "variables": news})

    def _machine_for(self, run: Run, request: Request) -> Machine:
        if self._machine is None or not self.counts:
            self._machine = Machine(run.graph)
        if self._machine.graph is not run.graph:
            raise _second_graph(run)
        self._machine.session = request.session
        return self._machine

    def _catch_up(self, machine: Machine) -> dict[str, np.ndarray]:
        """What has changed since the sink last heard of it."""
        new = machines.changed(self._state, machine.state())
        self._state.update(new)
        return new

    def _take(self, run: Run, request: Request) -> list[Any]:
        if self._is_over or self._has_seen_enough(run, request):
            self._is_over = True
            raise Stopped
        machine, fed = self._machine_for(run, request), run.values_in(request)
        key = self._key_of(run, fed)
        count = self.counts[key]
        # Later ones are compared ever more rarely, since the script's feeds may change.
        is_compared = count < _EACH_AT_LEAST or not count & count - 1
        is_compared = is_compared or run.trains and self._trained < self._steps
        self.counts[key] += 1
        self._trained += run.trains
        self._interruptions.update([key] * (self._trained and not run.trains and key != self._last))
        self._last = key
        self._inputs.note_starts(run, request)
        assert run.line
        head = {"key": key, "where": run.line.where, "trains": run.trains}
        message = {"kind": "run", **head, "sources": self._inputs.sources_of(run, request)}
        extras = [
            e for e in (*request.fetches, *request.targets) if not runs.is_among(e, run.fetches)
        ]
        may_skip = count >= _EACH_AT_LEAST and not extras
        number = message["number"] = self.fast.number_of(run, key, fed) if may_skip else None
        if number in self.fast.results:
            self.fast.has_skipped = True
            self._send(message)
            return self.fast.results[number]
        try:
            given = [*fed, *machine.pull(run, request.feeds)]
            if is_compared:
                outcome = self._compare(machine, run, given, extras, head)
                values = [*outcome.results, *outcome.extras]
            else:
                values = machine.compute(run, [*run.fetches, *extras], given)
        except tf.errors.OpError as error:
            self._send({**message, "error": [type(error).__name__, error.message]})
            raise
        results, others = values[: len(run.fetches)], values[len(run.fetches) :]
        hooks = [[e.dtype.base_dtype.name, v] for e, v in zip(extras, others) if v is not None]
        self._send({**message, "results": results, "hooks": hooks})
        by_name = {each.name: value for each, value in zip([*run.fetches, *extras], values)}
        answer = [by_name[each.name] for each in request.fetches]
        if number is not None:
            self.fast.results[number] = answer
        if self.fast.has_skipped and not self._is_waiting():
            self._is_over = True
            raise Stopped
        return answer

    def _key_of(self, run: Run, fed: Sequence[np.ndarray]) -> str:
        """By the statement's text and not its place, so that an edit above it changes nothing."""
        flags = tuple(run.flags_in(fed))
        if (run, flags) not in self._keys:
            assert run.line
            alike = self._ordinals[run.line.text]
            form = run.line[:2], run.form(self._runs.built_before(run.graph)), flags
            self._keys[run, flags] = f"{run.line.text} #{alike.setdefault(form, len(alike))}"
            self._seen_ops.update(run.ops)
            if sum(map(len, self._ordinals.values())) > MOST_DISTINCT:
                what = f"the script makes over {MOST_DISTINCT} different runs"
                raise _refusal(run, what, "Build the ops once, and feed what changes.")
        return self._keys[run, flags]

    def _has_seen_enough(self, run: Run, request: Request) -> bool:
        total = sum(self.counts.values())
        if time.monotonic() > self._said_at + _SECONDS_BETWEEN_LINES:
            self._said_at = time.monotonic()
            log.logger.info(f"the script has made {total} runs, of which {self._trained} train")
        if total >= MOST_RUNS or self._trained >= TRAINING_PER_STEP * self._steps:
            return total >= MOST_RUNS or not (self._is_waiting(run) and self.fast.goes_on(run))
        is_known = (run, tuple(run.flags_in(run.values_in(request)))) in self._keys
        if self._trained < self._steps or not (run.trains and is_known):
            return False
        # Where the graph holds the input, a port writes the loop, and so needs to see its cycle.
        if not run.feeds and 0 < min(self._interruptions.values(), default=0) < _EACH_AT_LEAST:
            return False
        return not self._is_waiting()

    def _is_waiting(self, coming: Run | None = None) -> bool:
        is_new = (
            self.fast.has_skipped and bool(coming) and all(e is not coming for e, _ in self._keys)
        )
        return is_new or bool(self.unseen_lines() or self.unseen_train_ops())

    def unseen_train_ops(self) -> list[str]:
        assert self._machine
        listed = self._machine.graph.get_collection(tf.GraphKeys.TRAIN_OP)
        own = (walk.op_of(each) for each in listed if each.graph is self._machine.graph)
        # One that was built in a cond or on a TPU is listed too, and only its taps tell.
        unseen = (op for op in own if op not in self._seen_ops)
        return self._probes.gradients.never_applied() or [op.name for op in unseen]

    def unseen_lines(self) -> list[str]:
        main = getattr(sys.modules["__main__"], "__file__", "")
        files = sorted(self._files | ({main} if is_users_file(main) else set()))
        found = (line for file in files for line in _running_in(file))
        return [line.where for line in found if line[:2] not in self._seen_lines]

    def _compare(
        self, machine: Machine, run: Run, given: list[np.ndarray], extras: list[Any], head: Any
    ) -> Outcome:
        news, is_first = self._catch_up(machine), self.counts[head["key"]] == 1
        self._describe_new(machine, news, run)
        before = dict(self._state)

        def trial(purpose: str, counters: Arrays, scale: float = 1.0) -> tuple[Outcome, Any]:
            self._trials += purpose == ORDINARY
            own = self._probes.draws.among(set(run.ops))
            choices = {index: Key(index, self._trials) for index in own}
            with self._inputs.noting_infeed() as infeed, self._probes.switches.noting() as switches:
                outcome = machine.take(
                    run, self._probes, given, choices, None, scale, extras * (purpose == ORDINARY)
                )
            return outcome, {
                "kind": "trial",
                **head,
                "purpose": purpose,
                "counters": counters,
                "scale": scale,
                "given": given,
                "flags": run.flags_in(given),
                "infeed": infeed,
                "results": [
                    None if runs.is_summary(e) or self._races(run, e) else value
                    for e, value in zip(run.fetches, outcome.results)
                ],
                "names": [each.name for each in run.fetches],
                "scalars": outcome.scalars,
                "gradients": outcome.gradients,
                "switches": switches,
                "drawn": outcome.drawn,
                "hidden_draws": sites.unkeyed(run.ops),
                "touches": run.touches,
                "after": machines.changed({**before, **counters}, machine.state()),
            }

        counters = machines.counters_in(run, before) if is_first and run.trains else []
        turns = {name: late.turns(run.ops, machines.op_named(run, name)) for name in counters}
        outcome, ordinary = trial(ORDINARY, {})
        self._send({**ordinary, "turns": turns, "is_repeatable": run.is_repeatable})
        if is_first and run.trains and run.is_repeatable:
            for purpose, changes, scale in _further_trials(before, turns, outcome):
                machine.load({**before, **changes})
                with contextlib.suppress(tf.errors.OpError):
                    message = trial(purpose, changes, scale)[1]
                    if all(map(_is_finite, message["after"].values())):
                        self._send(message)
            machine.load({**before, **ordinary["after"]})
        self._state.update(ordinary["after"])
        return outcome

    def _races(self, run: Run, element: Any) -> bool:
        """Beside its update, a resource variable is fetched before or after it, as it happens."""
        return run.variable_at(element) in run.writes and element.op.type != "VariableV2"

    def _describe_new(self, machine: Machine, news: Arrays, run: Run) -> None:
        """Until a run uses the model, the script may still restore it."""
        local = runs.local_names(run.graph)
        known = local.intersection(self._state) if local.issuperset(run.touches) else self._state
        names = [name for name in self._state if name in known and name not in self._described]
        if names:
            self._described.update(names)
            keyed, origins = machine.initial_values(names)
            trained = {v.op.name for v in machine.graph.get_collection("trainable_variables")}
            self._send(
                {
                    "kind": "variables",
                    "variables": {name: self._state[name] for name in names},
                    "initial": keyed,
                    "origins": origins,
                    "loaded": sorted(self._loaded.intersection(names)),
                    "trainable": sorted(trained.intersection(names)),
                }
            )
        self._send(
            {"kind": "state", "variables": {n: v for n, v in news.items() if n not in names}}
        )


def _further_trials(
    state: Arrays, turns: dict[str, list[late.Turn]], ordinary: Outcome
) -> Iterator[tuple[str, Arrays, float]]:
    """The same run with each counter set to later steps, and with gradients that any clipping meets."""
    for name, found in turns.items():
        now = int(state[name])
        near = late.steps_for(found, range(now, now + 1), np.iinfo(np.int32).max - 2)[:-1]
        for step in sorted({*near[:_MOST_LATE], *_FAR_STEPS}):
            yield LATE, {name: np.array(step, state[name].dtype)}, 1.0
    taken = [parts[0] for each in ordinary.gradients.values() for parts in each]
    norm = float(np.sqrt(sum(np.sum(np.square(each, dtype=float)) for each in taken)))
    if 0 < norm < _LARGE_NORM:
        yield LARGE, {}, _LARGE_NORM / norm


def _is_finite(value: np.ndarray) -> bool:
    return value.dtype.kind != "f" or bool(np.isfinite(value).all())


_running_in = functools.lru_cache(maxsize=None)(lines.running_in)


def _refusal(run: Run, what: str, advice: str) -> UnsupportedError:
    where = f"{run.line.where}: " if run.line else ""
    return UnsupportedError(f"{where}{what}, which cannot be compared or ported. {advice}")


def _second_graph(run: Run) -> UnsupportedError:
    return _refusal(
        run,
        "the script runs a second graph with variables, as where a checkpoint joins one for "
        "training and one for evaluation",
        "Pass the flags that make it use only one, or build both in one graph under reuse=True.",
    )
