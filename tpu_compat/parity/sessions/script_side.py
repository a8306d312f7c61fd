"""The script itself as the candidate: in a Session of current TensorFlow, or as functions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow.compat.v1 as tf

from tpu_compat import devices
from tpu_compat.capture import function_graphs
from tpu_compat.errors import brief
from tpu_compat.internals.sessions import Request
from tpu_compat.parity.draws import sites
from tpu_compat.parity.report import Report
from tpu_compat.parity.sessions import recorder
from tpu_compat.parity.sessions.following import Follower, Message, Step
from tpu_compat.parity.sessions.functions import FunctionMachine
from tpu_compat.parity.sessions.judge import Judge, Start, judge_batch
from tpu_compat.parity.sessions.machines import Machine, Outcome, Probes
from tpu_compat.parity.sessions.runs import Run, is_among
from tpu_compat.parity.tolerance import measure

if TYPE_CHECKING:
    from tpu_compat.parity.draws.sites import Choice
    from tpu_compat.parity.sessions.taps import Taken


def compare(script: Callable[[], object], messages: Iterator[Message]) -> Report:
    """Against this TensorFlow's own Session the candidate is functions, and otherwise a Session."""
    version = next(messages)["tensorflow"]
    as_functions = version == tf.__version__
    own = "its runs as tf.functions" if as_functions else "a Session"
    judge = Judge(f"a Session (TF {version})", f"{own} (TF {tf.__version__})", is_port=False)
    judge.ledger.report.both_current = as_functions
    listener = _Comparing(judge)

    @contextlib.contextmanager
    def conditions() -> Iterator[None]:
        with function_graphs.for_functions() if as_functions else contextlib.nullcontext():
            with listener.probes.building(), devices.full_float32():
                yield

    machine = FunctionMachine if as_functions else Machine
    Follower(messages, listener, machine).follow(script, conditions())
    return judge.report()


class _Side:
    """One call of the script's."""

    def __init__(self, step: Step, probes: Probes) -> None:
        self._step, self._probes = step, probes
        self.state, self.load = step.machine.state, step.machine.load

    def start(self, names: Sequence[str]) -> Start:
        own = self._step.own_start
        keyed, _ = self._step.machine.initial_values([name for name in names if name in own])
        return Start(keyed, own, own)

    def take(self, trial: Message, choices: Mapping[int, Choice], imposed: Taken) -> Outcome:
        run, machine = self._step.run, self._step.machine
        if len(trial["given"]) != len(run.feeds) + len(run.pulled):
            raise ValueError("the two sides' runs are fed other numbers of tensors")
        is_ordinary = trial["purpose"] == recorder.ORDINARY
        of_hooks = [
            e for e in self._step.request.targets if is_ordinary and not is_among(e, run.fetches)
        ]
        given, scale = trial["given"], trial["scale"]
        with self._probes.switches.following(trial["switches"]):
            outcome = machine.take(run, self._probes, given, choices, imposed, scale, of_hooks)
        outcome.has_flipped = self._probes.switches.has_flipped
        return outcome

    def hidden_draws(self, trial: Message) -> list[str]:
        return sites.unkeyed(self._step.run.ops)


class _Comparing:
    """The Follower's listener. It also judges what the script itself would have fed and pulled."""

    def __init__(self, judge: Judge) -> None:
        self._judge, self._ledger, self.probes = judge, judge.ledger, Probes()
        self.lose = judge.lose
        self._given: list[Any] | None = None  # in the trial of this call, if it had one

    def chore(self, run: Run, request: Request) -> None:
        pass

    def hear(self, message: Message, step: Step | None) -> None:
        if message["kind"] == "trial":
            self._given = message["given"]
        elif message["kind"] == "run":
            assert step
            self._judge_inputs(message, step)
            self._given = None
        side: Any = step and _Side(step, self.probes)
        self._judge.hear(message, side)
        if message["kind"] == "run" and self._ledger.has_parted:
            raise recorder.Stopped

    def _judge_inputs(self, message: Message, step: Step) -> None:
        run, ledger, where = step.run, self._ledger, message["where"]
        fed = run.values_in(step.request)
        for tensor, own, expected in zip(run.feeds, fed, self._given or ()):
            if run.uses(tensor) and (gap := measure(expected, own)).ok:
                ledger.enter("inputs", tensor.name, gap)
            elif run.uses(tensor):
                self.lose(
                    f"the script's Python feeds {tensor.name} at {where} otherwise in each process "
                    f"({gap.detail}). Seed its random numbers, and sort its sets"
                )
        if any("Queue" in op.type or "Reader" in op.type for op in run.pulls):
            ledger.skip(f"the batches at {where}: queues and threads decide them")
            step.machine.execute(run.set_up, step.request.feeds)
            return
        ended = message.get("error", [""])[0] == "OutOfRangeError"
        try:
            pulled = step.machine.pull(run, step.request.feeds)
        except tf.errors.OpError as error:
            if "error" not in message:
                ledger.fail("inputs", where, f"the candidate's input fails with {brief(error)}")
            return
        if ended and run.pulls:
            ledger.fail("inputs", where, "only the reference's input has ended")
        elif self._given is None and not run.is_repeatable and "error" not in message:
            step.machine.compute(run, run.fetches, [*fed, *pulled])  # for its queues and tables
        elif self._given is not None and not self._has_drawn_ahead(message):
            judge_batch(ledger, where, self._given[len(fed) :], pulled)

    def _has_drawn_ahead(self, message: Message) -> bool:
        """A pipeline that begins again has by then made a number of draws that its threads decide."""
        again = any(source and source[1] > 1 for source in message["sources"])
        return again and bool(self.probes.draws.inputs.built)
