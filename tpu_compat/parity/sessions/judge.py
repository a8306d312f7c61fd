"""Judges each recorded run of a Session program from the reference's state, stage by stage."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np
import tensorflow as tf

from tpu_compat import log
from tpu_compat.checkpoints.counters import is_beta_power
from tpu_compat.errors import abbreviate, brief
from tpu_compat.parity.candidate.protocol import dense
from tpu_compat.parity.draws.drawn import Drawn
from tpu_compat.parity.judge import causes, reruns, round_off, start
from tpu_compat.parity.judge.compared_step import Pairs, gradient_gaps
from tpu_compat.parity.judge.draws import Draws
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.reference import initialisers, late
from tpu_compat.parity.reference.messages import Arrays, Facts
from tpu_compat.parity.report import Report
from tpu_compat.parity.sessions import recorder
from tpu_compat.parity.sessions.following import Message, news_in
from tpu_compat.parity.sessions.machines import Outcome
from tpu_compat.parity.tolerance import Gap, measure, other_form, peak

if TYPE_CHECKING:
    from tpu_compat.parity.draws.sites import Choice
    from tpu_compat.parity.sessions.taps import Taken

_PAIRING_ROUNDS = 6
# Seeds, each with how many units in the last place it moves a weight at most.
_NUDGES = [(sign * seed, ulps) for seed, ulps in enumerate((4, 16), 1) for sign in (1, -1)]
_FOLLOWED = "A ReLU or a maximum lay within round-off of its switch, and was set as the reference's"
_FELL_OTHERWISE = (
    "In one run the gradients agreed only after a change of the weights' last bits, as where "
    "two values in a pooling window all but tie"
)
_TRAINED = ("forward", "loss", "gradients", "update", "state", "late steps")
_NOTHING = {
    "inputs": "the script feeds both sides",
    "forward": "the training runs fetch none",
    "loss": "the training runs fetch none",
    "update": "no run changes a weight",
    "state": "no run changes any",
    "late steps": "the graph counts no steps",
    "predictions": "no other run fetches any",
}


class Start(NamedTuple):
    """Where a side would begin by itself."""

    keyed: Arrays  # what its initialisers give from fixed draws
    drawn: Arrays  # and from their own
    stored: Arrays  # what it holds before its first run


class Side(Protocol):
    """The candidate, for one of the reference's runs."""

    def state(self) -> Arrays: ...

    def load(self, values: Arrays) -> None: ...

    def start(self, names: Sequence[str]) -> Start: ...

    def take(self, trial: Message, choices: Mapping[int, Choice], imposed: Taken) -> Outcome: ...

    def hidden_draws(self, trial: Message) -> list[str]: ...


@dataclasses.dataclass
class _Distinct:
    """What is kept of one distinct run."""

    where: str
    stage: str
    draws: Draws
    real: dict[int, Drawn] = dataclasses.field(default_factory=dict)  # the candidate's


class Judge:
    """`is_port`: the candidate is other code, which needs only the variables that the runs use."""

    def __init__(self, reference: str, candidate: str, is_port: bool) -> None:
        report = Report(reference, candidate)
        del report.stages["production"], report.stages["metrics"]
        report.losses = {"reference": [], "candidate": []}
        self.ledger, self._is_port = Ledger(report), is_port
        self._state: dict[str, np.ndarray] = {}
        self._before: Arrays = {}  # the last ordinary trial
        self._trainable: set[str] = set()
        self._runs: dict[str, _Distinct] = {}
        self._steps = 0

    def hear(self, message: Message, side: Side | None) -> None:
        if message["kind"] == "variables":
            assert side
            self._trainable.update(message["trainable"])
            self._judge_start(message, side)
        elif message["kind"] == "trial":
            assert side
            self._judge_trial(message, side)
        elif message["kind"] == "run":
            self._steps += message["trains"]
            self.ledger.step = self.ledger.global_step = self._steps
        elif message["kind"] == "end":
            self._judge_end(message)
        self._state |= news_in(message)

    def pass_over(self, message: Message) -> None:
        """For a run that the candidate lacks."""
        self._state |= news_in(message)

    def require_turns(self, trial: Message, own: Mapping[str, Sequence[late.Turn]]) -> None:
        """The recording has late steps only where the reference changes its behaviour."""
        for name, turns in own.items():
            known = [step for step, _ in trial["turns"][name]]
            for step, _ in turns:
                if step > self._state[name] and not any(abs(step - each) <= 1 for each in known):
                    why = f"only the candidate changes its behaviour where {name} reaches {step:g}"
                    self.ledger.fail("late steps", trial["where"], why, "a branch or a schedule")

    def lose(self, why: str) -> None:
        self.ledger.leave_out(["inputs"], why)

    def report(self) -> Report:
        ledger, report = self.ledger, self.ledger.report
        for run in () if ledger.has_parted else self._runs.values():
            run.draws.judge_unpaired(ledger, run.stage)
            run.draws.judge_independence(ledger, [*run.real.values()])
        for name, stage in report.stages.items():
            if stage.compared or stage.reason:
                continue
            if ledger.has_parted:
                stage.reason = "they had parted"
            elif name in _TRAINED and not report.steps:
                ledger.waive(name, "the script does not train")
            elif name in _NOTHING:
                ledger.waive(name, _NOTHING[name])
            else:
                stage.reason = "no run gave it anything"
        places = dict.fromkeys(each.where for each in self._runs.values())
        report.notes.insert(0, f"Compared the runs at {', '.join(places)}")
        return report

    def _judge_end(self, message: Message) -> None:
        ledger, unseen = self.ledger, abbreviate(message["train_ops"])
        stopped = f"in the script's first {message['runs']:,} runs"
        if unseen and not message["has_ended"]:
            why = f"the train op of {unseen} was never run {stopped}. More --steps wait longer"
            ledger.leave_out(["update"], why)
        elif unseen:
            ledger.note(f"The script never runs the train op of {unseen}")
        if message["lines"]:
            when = "by the script" if message["has_ended"] else stopped
            ledger.skip(f"the runs at {abbreviate(message['lines'])}: not reached {when}")

    def _judge_start(self, message: Message, side: Side) -> None:
        ledger, first, origins = self.ledger, message["variables"], message["origins"]
        own = side.start([*first])
        for name, value in first.items():
            if name not in own.stored:
                if not self._is_port or name in self._trainable:
                    ledger.fail("variables", name, "the candidate has no such variable")
                continue
            form = other_form(value, own.stored[name])
            if not ledger.enter("variables", name, form or Gap(0, 0)):
                continue
            origin = origins.get(name)
            if name in message["loaded"] or origin != initialisers.DRAWN:
                cause = "another first value, or weights that only one side loads"
                ledger.enter("start", name, start.value_gap(value, own.stored[name]), lambda: cause)  # noqa: B023
            if origin and name in own.keyed and name not in message["loaded"]:
                expected = message["initial"][name]
                gap = (
                    start.distribution_gap(expected, own.keyed[name], expected)
                    if origin == initialisers.DRAWN
                    else start.value_gap(expected, own.keyed[name])
                )
                ledger.enter("start", name, gap, lambda: "another initialiser")
        drawn = [n for n in first if origins.get(n) == initialisers.DRAWN and n in own.drawn]
        names = {name: name for name in drawn if name not in message["loaded"]}
        start.judge_twins(ledger, names, first, own.drawn)

    def _judge_trial(self, trial: Message, side: Side) -> None:
        ledger, purpose = self.ledger, trial["purpose"]
        if purpose == recorder.ORDINARY:
            self._before = dict(self._state)
        if ledger.has_parted:
            return
        if trial["key"] not in self._runs:
            log.logger.info(f"comparing the run at {trial['where']}")
            draws = Draws({"hidden_draws": trial["hidden_draws"]}, by_order=not self._is_port)
            stage = "forward" if trial["trains"] else "predictions"
            self._runs[trial["key"]] = _Distinct(trial["where"], stage, draws)
        run, before = self._runs[trial["key"]], {**self._before, **trial["counters"]}
        for step in trial["counters"].values():
            ledger.global_step = int(step)
        take = functools.partial(self._take, trial, side, run.draws, before)
        try:
            outcome = take()
        except (tf.errors.OpError, ValueError, TypeError) as error:
            detail = f"the reference runs, and the candidate fails with {brief(error)}"
            return ledger.fail(run.stage, trial["where"], detail)
        after = side.state()
        for name in (each for each in trial["touches"] if each in before and each not in after):
            ledger.fail("variables", name, "the candidate has no such variable")
        run.draws.note(outcome.drawn)
        facts: Facts = {"hidden_draws": side.hidden_draws(trial)}
        if why := run.draws.obstacle(facts, same_streams=False, replicas=1):
            return ledger.leave_out([run.stage], why)
        if purpose != recorder.LARGE:
            self._judge_results(trial, outcome, run)
            run.draws.judge_loops(ledger, 1)
            self._judge_gradients(trial, outcome, before, take)
        self._judge_writes(trial, outcome, before, after)
        if purpose == recorder.LATE:
            ledger.enter("late steps", trial["where"], Gap(0, 0))
        elif purpose == recorder.ORDINARY:
            self._note_progress(trial, outcome, run)
        ledger.global_step = self._steps
        return None

    def _take(
        self,
        trial: Message,
        side: Side,
        draws: Draws,
        before: Arrays,
        nudge: round_off.Nudge | None = None,
    ) -> Outcome:
        """Again and again, until each of its draws has had its partner's key."""
        draws.expect(trial)
        for _ in range(_PAIRING_ROUNDS):
            side.load(before)
            if nudge:
                nudge(cast(Any, _Nudged(side, before, self._trainable)))
            outcome = side.take(trial, draws.choices, trial["gradients"])
            if not draws.learn(outcome.drawn):
                break
        return outcome

    def _note_progress(self, trial: Message, outcome: Outcome, run: _Distinct) -> None:
        ledger, report = self.ledger, self.ledger.report
        report.steps += trial["trains"]
        report.replicas = max(report.replicas, outcome.replicas)
        run.draws.extend_script(outcome.drawn)
        for each in outcome.drawn:
            run.real.setdefault(each["site"], {**each, "real": []})["real"] += each["real"]
        if not trial["is_repeatable"] and trial["trains"]:
            why = (
                f"the run at {trial['where']} cannot be repeated, since it uses an input or Python"
            )
            ledger.skip(f"clipping that these steps did not reach: {why}")
            if any(trial["turns"].values()):
                ledger.leave_out(["late steps"], why)

    def _judge_results(self, trial: Message, outcome: Outcome, run: _Distinct) -> None:
        pairs = [*zip(trial["names"], trial["results"], outcome.results)]
        pairs += [(tag, value, outcome.scalars.get(tag)) for tag, value in trial["scalars"].items()]
        known = [
            (name, one, other)
            for name, one, other in pairs
            if one is not None and other is not None
        ]
        losses = [(one, other) for _, one, other in known if trial["trains"] and _is_loss(one)]
        for name, expected, actual in known:
            stage = "loss" if trial["trains"] and _is_loss(expected) else run.stage
            gap = other_form(expected, actual) or measure(expected, actual)
            explain = functools.partial(_cause_of_result, run.draws, expected, actual)
            self.ledger.enter(stage, f"{name} at {trial['where']}", gap, explain)
        for key, value in zip(("reference", "candidate"), losses[0] if losses else ()):
            self.ledger.report.losses[key] += [float(value)] * (
                trial["purpose"] == recorder.ORDINARY
            )

    def _judge_gradients(
        self, trial: Message, outcome: Outcome, before: Arrays, take: Callable[..., Outcome]
    ) -> None:
        def paired(own: Taken) -> Pairs:
            return _paired(trial["gradients"], own, before)

        def rerun(nudge: round_off.Nudge) -> Arrays:
            return {name: own for name, (_, own) in paired(take(nudge).gradients).items()}

        ledger, pairs = self.ledger, paired(outcome.gradients)
        if trial["trains"] and not pairs and not ledger.report.stages["gradients"].compared:
            ledger.leave_out(["gradients"], "the reference's come with an imported graph")
        if outcome.has_flipped:
            ledger.note(_FOLLOWED)
        gaps = gradient_gaps(pairs, "")
        noise = reruns.only_noise(pairs, gaps, rerun)
        for name in noise[:1]:
            ledger.note(reruns.NOISE.format(name))
        for nudge in _NUDGES if not all(gaps[n].ok for n in gaps.keys() - {*noise}) else ():
            again = gradient_gaps(paired(take(round_off.nudging(*nudge)).gradients), "")
            if all(again[name].ok for name in again.keys() - {*noise}):
                ledger.note(_FELL_OTHERWISE)
                gaps = again
                break

        def explain(name: str) -> str | None:
            cause = self._runs[trial["key"]].draws.cause()
            cause = cause or causes.of_gradients(pairs, name, _factors(trial, outcome))
            is_touchy = not cause and reruns.is_too_sensitive(pairs, name, rerun)
            return reruns.TOO_SENSITIVE if is_touchy else cause

        for name in (each for each in gaps if each not in noise):
            ledger.enter("gradients", name, gaps[name], functools.partial(explain, name))

    def _judge_writes(self, trial: Message, outcome: Outcome, before: Arrays, own: Arrays) -> None:
        changes = {
            name: causes.Change(before[name], trial["after"].get(name, before[name]), own[name])
            for name in before.keys() & own.keys()
            if name in trial["after"] or not measure(before[name], own[name]).largest == 0
        }
        stages = {name: "update" if self._is_of_update(name) else "state" for name in changes}
        # Where the gradients were handed over, an update has no sum whose round-off could grow.
        is_exact = all(
            len(outcome.gradients.get(n, ())) == len(e) == 1 for n, e in trial["gradients"].items()
        )
        peaks: dict[str, float] = collections.defaultdict(float)
        for name, change in changes.items():
            if change.is_numeric() and not (is_exact and stages[name] == "update"):
                peaks[stages[name]] = max(
                    peaks[stages[name]], peak(change.reference - change.before)
                )
        for name in sorted(changes, key=lambda name: (name in self._trainable, name)):
            change = changes[name]
            gap = measure(change.reference, change.candidate, change.before, peaks[stages[name]])
            explain = functools.partial(self._cause_of_write, trial, changes, name)
            self.ledger.enter(stages[name], name, gap, explain)
            if trial["purpose"] == recorder.ORDINARY and trial["trains"]:
                self.ledger.report.errors.setdefault(name, []).append(gap.excess)

    def _is_of_update(self, name: str) -> bool:
        """A weight, its slot, or a counter."""
        owners = (name, name.rpartition("/")[0], name.rpartition("/")[0].partition("/")[2])
        is_count = is_beta_power(name) or self._state[name].dtype.kind == "i"
        return is_count or not self._trainable.isdisjoint(owners)

    def _cause_of_write(
        self, trial: Message, changes: Mapping[str, causes.Change], name: str
    ) -> str | None:
        if trial["purpose"] == recorder.LARGE:
            return "clipping, which the compared steps never reached: the updates part for large gradients"
        if trial["trains"] and not any(map(self._is_of_update, trial["after"])):
            return (
                "the reference's train op changes no weight at all. A Session silently skips one "
                "that waits for a cond's untaken branch, as a loop's gradient can"
            )
        if not changes[name].is_numeric():
            return None
        if name not in self._trainable:
            return causes.of_state(name, changes[name])
        if name not in trial["after"]:
            return f"the run at {trial['where']} leaves it alone in the reference"
        weights = {n: each for n, each in changes.items() if n in self._trainable}
        return causes.of_weights(self.ledger.global_step, weights, {}, name)


class _Nudged:
    """As much of a Candidate as a Nudge needs."""

    def __init__(self, side: Side, values: Arrays, trainable: set[str]) -> None:
        self.facts = {"variables": [{"name": n, "trainable": n in trainable} for n in values]}
        self.read, self.load = values.__getitem__, side.load


def _is_loss(value: np.ndarray) -> bool:
    return not np.ndim(value) and np.asarray(value).dtype.kind == "f"


def _cause_of_result(draws: Draws, expected: np.ndarray, actual: np.ndarray) -> str | None:
    is_scaled = np.size(expected) > 1 and np.asarray(expected).dtype.kind == "f"
    factor = is_scaled and causes.constant_factor([(expected, actual)])
    return draws.cause() or (f"a constant factor of {factor:.4g}" if factor else None)


def _paired(reference: Taken, own: Taken, variables: Arrays) -> Pairs:
    """The sums over all times that each was taken: replicas, turns of a loop and train ops."""

    def total(taken: Taken, name: str) -> np.ndarray:
        parts = (dense(each, variables[name].shape) for each in taken.get(name, ()))
        return functools.reduce(np.add, parts, np.zeros_like(variables[name]))

    return {
        name: (total(reference, name), total(own, name)) for name in reference if name in variables
    }


def _factors(trial: Message, outcome: Outcome) -> dict[str, int]:
    rows = next((len(each) for each in trial["given"] if np.ndim(each)), 1)
    return {
        f"the replica count ({outcome.replicas}): a sum against a mean over replicas": outcome.replicas,
        f"a sum against a mean over the batch of {rows}": rows,
        "L2's half: tf.nn.l2_loss halves the sum of squares": 2,
    }


def judge_batch(
    ledger: Ledger, where: str, expected: Sequence[np.ndarray], own: Sequence[np.ndarray]
) -> None:
    if len(expected) != len(own):
        ledger.enter(
            "inputs", where, Gap(math.inf, math.inf, f"{len(expected)} tensors against {len(own)}")
        )
    for at, (one, other) in enumerate(zip(expected, own)):
        gap = other_form(one, other) or measure(one, other)
        explain = functools.partial(causes.of_inputs, one, other)
        ledger.enter("inputs", f"tensor {at} of the batch at {where}", gap, explain)
