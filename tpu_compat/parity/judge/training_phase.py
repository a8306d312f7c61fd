"""Judges each training step from the same state, stage by stage."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat.modern import XlaMode
from tpu_compat.optimizers import table
from tpu_compat.parity.candidate.protocol import Candidate, Given, dense
from tpu_compat.parity.candidate.switches import Switches
from tpu_compat.parity.candidate.xla_probe import Trace
from tpu_compat.parity.judge import causes, round_off
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.judge.phase import Phase, Replicas, Settings, step_alone
from tpu_compat.parity.judge.round_off import Nudge
from tpu_compat.parity.judge.tolerance import Gap, measure, peak
from tpu_compat.parity.reference import curves
from tpu_compat.parity.reference.messages import Arrays, Message, ReplicaStep

Pairs = dict[str, tuple[np.ndarray, np.ndarray]]
# Only a gradient below this share of the step's largest may be nothing but round-off.
_FAINT = 1e-4


class TrainingPhase(Phase):
    """Runs the candidate twice: once reset to the reference's state at each step, once free."""

    def __init__(
        self, ledger: Ledger, message: Message, make: Callable[[], Candidate], settings: Settings
    ) -> None:
        super().__init__(ledger, message, make, settings)
        self._free = make()
        self._switches = Switches(self.candidate.xla)
        # Estimator would end a training to the present global step after this many steps.
        self._steps_to_get_here = 0
        self._before = message["variables"]
        self._free.load(self.translate(self._before))
        self._coarsest = self.facts.get("coarsest", "")
        report = ledger.report
        report.first_step = self.facts["first_step"]
        report.losses = {"reference": [], "candidate": [], "free_running": []}

    def step(self, message: Message) -> None:
        replicas, after = message["replicas"], message["variables"]
        ledger = self.ledger
        ledger.step, ledger.global_step = self.steps, int(self._before["global_step"])
        self.candidate.load(self.translate(self._before))
        own = self.candidate_inputs(replicas)
        if own is None:
            return
        again = self._free.next_inputs()
        repeatable = all(np.array_equal(own[0][path], again[0][path]) for path in own[0])
        self.inputs_repeat &= repeatable
        self.judge_inputs(replicas, own, repeatable)
        free, *_ = self._free.step([self.given(replica) for replica in replicas])
        # With the reference's gradients in the update, an optimizer that magnifies round-off
        # (Adam, on a gradient that is zero in exact arithmetic) raises no false alarm.
        given = [
            self.given(each)._replace(gradients=self._gradients_for(each)) for each in replicas
        ]
        results = self.candidate.step(given)
        self.check_draws(replicas[0], results[0])
        step = _ComparedStep(replicas, results, given, after, self.read_back(self.candidate, after))
        if self.draws_pair:
            self._judge_forward(step)
            self._judge_loss(step)
            self._judge_gradients(step)
        self._judge_variables_after(step)
        self._note_progress(step, float(np.reshape(free["loss"], ())))
        self.steps += 1
        if after["global_step"] != self._before["global_step"]:
            self._steps_to_get_here = self.steps
        self._before = after

    def finish(self) -> None:
        if self.steps:
            self._note_path()
        self._judge_schedule()
        if self.steps and not self.ledger.report.first_difference:
            self._judge_production()

    def _judge_production(self) -> None:
        candidate, last = self.candidate, int(self._before["global_step"])
        advance = last - self.facts["first_step"]
        steps = self._steps_to_get_here or self.steps
        names = [each["name"] for each in candidate.facts["variables"]]
        stepwise = {name: self._free.read(name) for name in names if steps == self.steps}
        self._before = {}
        candidate.close()
        self._free.close()

        def train(twin: Candidate, nudge: Nudge) -> Arrays:
            for _ in range(steps):
                nudge(twin)
                step_alone(twin)
            return {name: twin.read(name) for name in names}

        # Stacks of a third of the run, so that a call goes from one to the next.
        stack = max(2, steps // 3 + 1)
        self.production_check("the training loop", steps, train).run(
            lambda: candidate.production(stack).train(self.start, steps, advance, last), stepwise
        )

    def _note_path(self) -> None:
        self.ledger.report.path = self.candidate.xla.describe_training()
        if missed := self.candidate.xla.missed_types():
            self.ledger.skip(
                f"XLA's version of {', '.join(sorted(missed))}: training compiles these ops, but "
                "the compared steps ran them without it"
            )

    def _judge_schedule(self) -> None:
        """Compare the learning rates over the whole planned run."""
        ledger, curve = self.ledger, self.facts["rate"]
        first = self.facts["first_step"]
        if not curve or self.candidate.rate(first) is None:
            ledger.skip(
                "the learning rate after these steps: the "
                + ("candidate's" if curve else "reference's")
                + " could not be read as a function of the global step alone"
            )
            return
        rate: Any = functools.cache(self.candidate.rate)
        parting = curves.first_parting(curve, rate)
        last, _ = curve[-1]
        candidate_curve = curves.sample(rate, first, int(last)) if parting else curve
        ledger.report.rates = {"reference": curve, "candidate": candidate_curve}
        if parting is None:
            ledger.enter("update", "learning_rate", Gap(0, 0))
        elif (
            parting.step >= int(self._before["global_step"])
            or ledger.report.stages["update"].different
        ):
            ledger.step, ledger.global_step = parting.step - first, parting.step
            detail = f"{parting.reference:.6g} against {parting.candidate:.6g}"
            ledger.fail("update", "learning_rate", detail, causes.of_rates(*parting))
        else:
            ledger.skip(
                "the learning rate after these steps: the two optimizers define it differently"
            )
        ledger.step, ledger.global_step = max(self.steps - 1, 0), int(self._before["global_step"])

    def close(self) -> None:
        super().close()
        self._free.close()

    def _gradients_for(self, replica: ReplicaStep) -> dict[str, list[np.ndarray]]:
        gradients = replica["gradients"]
        return {
            candidate_name + again: gradients[reference_name + again]
            for candidate_name, reference_name in self.variables.pairs.items()
            for again in ("", " (again)")
            if reference_name + again in gradients
        }

    def _judge_forward(self, step: _ComparedStep) -> None:
        def explain(replica: int) -> str | tuple[str, str] | None:
            counts = [len(side[replica]["draws"]) for side in step.sides]
            layer = None
            with contextlib.suppress(tf.errors.OpError):
                self.candidate.load(self.translate(self._before))
                prints = self.candidate.fingerprints(step.given[replica])
                layer = causes.first_layer(
                    self.facts["layers"], step.reference[replica]["layers"], prints
                )
            if counts[0] == counts[1]:
                return layer
            cause = f"dropout or noise: the reference makes {counts[0]} random draws and the candidate {counts[1]}"
            return (layer[0], f"{cause}; {layer[1]}") if layer else cause

        if len(errors := self.facts.get("guide_errors", [])) == 1:
            self.ledger.note(f"The model's end was found in EVAL, since {errors[0]}")
        expected, actual = (np.mean([each["loss"] for each in side]) for side in step.sides)
        agree = measure(expected, actual, coarsest=self._coarsest).ok
        for index, pair in enumerate(zip(*step.sides)):
            if not index or "tail" in pair[0]:  # a MirroredStrategy shows its first replica's only
                self.judge_outputs("forward", *pair, functools.partial(explain, index), agree)

    def _judge_loss(self, step: _ComparedStep) -> None:
        reference, candidate = (
            causes.Losses(
                np.mean([each["loss"] for each in side]),
                np.mean([each["penalty"] for each in side]),
            )
            for side in step.sides
        )
        gap = measure(reference.total, candidate.total, coarsest=self._coarsest)
        if gap.ok and not self._coarsest and (reference.penalty or candidate.penalty):
            # A small regulariser hides inside the tolerance of the whole loss.
            shift = candidate.total - reference.total
            if abs(shift) > 4e-6 * abs(reference.total) and causes.of_loss(
                reference, candidate, {}
            ):
                gap = dataclasses.replace(gap, excess=np.inf)
        self.ledger.enter(
            "loss", "loss", gap, lambda: causes.of_loss(reference, candidate, self._sizes(step))
        )

    def _judge_gradients(self, step: _ComparedStep) -> None:
        """The sums over the replicas, before any clipping."""
        if not step.reference[0]["gradients"] or not step.candidate[0]["gradients"]:
            why = "the train_op rests on no plain tf.gradients call outside a cond or loop"
            self.ledger.skip_stages(["gradients"], why)
            return
        names = {
            candidate_name + again: reference_name + again
            for candidate_name, reference_name in self.variables.pairing.pairs.items()
            for again in ("", " (again)")
        }

        def paired(candidate: Replicas) -> Pairs:
            totals = {}
            for candidate_name, reference_name in names.items():
                if (
                    reference_name in step.reference[0]["gradients"]
                    or candidate_name in candidate[0]["gradients"]
                ):
                    like = self._before[reference_name.split(" ")[0]]
                    totals[reference_name] = (
                        _total(step.reference, reference_name, like),
                        _total(candidate, candidate_name, like),
                    )
            return totals

        pairs = paired(step.candidate)
        gaps, by_xla = self._gaps(pairs), False
        noise = self._only_noise(step, pairs, gaps, paired)
        if noise:
            self.ledger.note(
                f"The gradient of {noise[0]} is round-off on both sides: a change of the "
                "weights' last bits moves it as far"
            )
            pairs = {name: pair for name, pair in pairs.items() if name not in noise}
            names = {own: name for own, name in names.items() if name not in noise}
            gaps = {name: gaps[name] for name in pairs}
        if self.candidate.xla.mode is not XlaMode.PLAIN and not all(
            gap.ok for gap in gaps.values()
        ):
            plain = self._gaps(paired(self._again(step)))
            by_xla = all(gap.ok for gap in plain.values())
            if by_xla and self._only_switches_differ(step, pairs, paired):
                gaps = plain
                self.ledger.report.gradients_without_xla.append(self.steps)

        def explain(name: str) -> str | None:
            if by_xla:
                return "XLA: without it the gradients agree. Train with jit=False"
            cause = causes.of_gradients(pairs, name, self._sizes(step))
            clipping = self._clipping(step) if len(step.reference) > 1 else None
            return "; and ".join(filter(None, [cause, clipping])) or None

        for name, gap in gaps.items():
            self.ledger.enter("gradients", name, gap, functools.partial(explain, name))

    def _again(
        self, step: _ComparedStep, trace: Trace | None = None, nudge: Nudge | None = None
    ) -> Replicas:
        self.candidate.load(self.translate(self._before))
        if nudge:
            nudge(self.candidate)
        return self.candidate.step_again(step.given, trace)

    def _only_noise(
        self,
        step: _ComparedStep,
        pairs: Pairs,
        gaps: Mapping[str, Gap],
        paired: Callable[[Replicas], Pairs],
    ) -> list[str]:
        """Gradients that differ, but are zero in exact arithmetic, as a bias's before batch norm is."""
        top = max((peak(reference) for reference, _ in pairs.values()), default=0.0)
        faint = {
            name: own
            for name, (reference, own) in pairs.items()
            if not gaps[name].ok and max(peak(reference), peak(own)) <= _FAINT * top
        }

        def rerun(nudge: Nudge) -> Arrays:
            again = paired(self._again(step, nudge=nudge))
            return {name: own for name, (_, own) in again.items()}

        reached = round_off.within_reach(faint, {name: pairs[name][0] for name in faint}, rerun)
        return [name for name, reach in reached.items() if math.isfinite(reach)]

    def _only_switches_differ(
        self, step: _ComparedStep, compiled: Pairs, paired: Callable[[Replicas], Pairs]
    ) -> bool:
        """Whether the plain step gives XLA's gradients, once its ReLUs and maxima fall as XLA's did."""
        self._again(step, self._switches.watching)
        imposed = paired(self._again(step, self._switches.imposing))
        near = all(measure(*pair).ok for pair in self._switches.take_values())
        gaps = self._gaps({name: (imposed[name][1], own) for name, (_, own) in compiled.items()})
        return near and all(gap.ok for gap in gaps.values())

    def _gaps(self, pairs: Pairs) -> dict[str, Gap]:
        top = max((peak(reference) for reference, _ in pairs.values()), default=0.0)
        return {
            name: measure(*pair, stage_peak=top, coarsest=self._coarsest)
            for name, pair in pairs.items()
        }

    def _judge_variables_after(self, step: _ComparedStep) -> None:
        variables, ledger = self.variables, self.ledger
        changes = {
            reference_name: causes.Change(
                self._before[reference_name],
                step.reference_after[reference_name],
                step.candidate_after[candidate_name],
            )
            for candidate_name, reference_name in variables.pairs.items()
        }
        exact = bool(step.reference[0]["gradients"] and step.candidate[0]["gradients"])
        # Unless the gradients were handed over, their round-off reaches the weights and slots.
        groups = {name: variables.group_of(name) for name in changes}
        peaks: dict[str, float] = {}
        for name, change in changes.items():
            if (groups[name] == "state" or not exact) and change.is_numeric():
                moved = peak(change.reference - change.before)
                peaks[groups[name]] = max(moved, peaks.get(groups[name], 0.0))
        gaps = {}
        for name, change in changes.items():
            if self.draws_pair or (exact and groups[name] != "state"):
                rounded = (peaks[groups[name]], self._coarsest) if groups[name] in peaks else ()
                gaps[name] = measure(change.reference, change.candidate, change.before, *rounded)
                ledger.report.errors.setdefault(name, []).append(gaps[name].excess)
        for name, gap in gaps.items():
            if groups[name] == "state":
                ledger.enter(
                    "state", name, gap, functools.partial(causes.of_state, name, changes[name])
                )
            else:
                ledger.enter(
                    "update",
                    name,
                    gap,
                    functools.partial(self._explain_update, step, changes, gaps, name),
                )
        for name in variables.unpaired_slots():
            slot = variables.reference.slots[name].slot
            if slot in self.candidate.facts.get("needless_slots", ()):
                ledger.skip(f"the {slot} slots: the candidate's optimizer has no use for them")
            else:
                cause = f"another optimizer: the candidate keeps no {slot} slots"
                ledger.fail("update", name, "the candidate has no such slot", cause)

    def _explain_update(
        self,
        step: _ComparedStep,
        changes: Mapping[str, causes.Change],
        gaps: Mapping[str, Gap],
        name: str,
    ) -> str | None:
        inventory, at = self.variables.reference, self.ledger.global_step
        lacking = self.variables.unpaired_slots()
        if kinds := {inventory.slots[n].slot for n in lacking} - {
            *self.candidate.facts.get("needless_slots", ())
        }:
            return f"another optimizer: the candidate keeps no {', '.join(sorted(kinds))} slots"
        curve = self.facts["rate"]
        rates = (
            float(np.interp(at, *np.transpose(curve))) if curve else None,
            self.candidate.rate(at),
        )
        if cause := causes.of_rates(at, *rates) or self._clipping(step):
            return cause
        if curve and (
            cause := causes.of_momentum(at, curve, inventory.slot_kinds, self.candidate.facts)
        ):
            return cause
        if name not in inventory.trainable:
            return None
        moments = [
            n
            for n, (_, slot) in inventory.slots.items()
            if n in gaps and not table.follows_update(slot)
        ]
        if not all(gaps[n].ok for n in moments):
            return None
        weights = {n: change for n, change in changes.items() if n in inventory.trainable}
        drivers = [changes[n].reference for n in moments if inventory.slots[n].variable == name][:1]
        if drivers and name in step.reference[0]["gradients"]:
            drivers.append(_total(step.reference, name, self._before[name]))
        return causes.of_weights(at, weights, {name: drivers}, name)

    def _clipping(self, step: _ComparedStep) -> str | None:
        after_sum = [
            facts.get("clips_after_sum", False) for facts in (self.facts, self.candidate.facts)
        ]
        return causes.of_clipping(step.reference, step.candidate, after_sum)

    def _sizes(self, step: _ComparedStep) -> dict[str, int]:
        first = step.reference[0]
        shapes = [np.shape(v) for v in [*first["outputs"].values(), *first["inputs"].values()]]
        shape = next((shape for shape in shapes if shape), (1,))
        replicas = len(step.reference)
        return {
            f"the replica count ({replicas}): a sum against a mean over replicas": replicas,
            f"a sum against a mean over the batch of {shape[0]}": shape[0],
            f"a sum against a mean over the global batch of {shape[0] * replicas}": shape[0]
            * replicas,
            f"a sum against a mean over the {shape[-1]} outputs": shape[-1],
            "a sum against a mean over all elements": int(np.prod(shape)),
            "a sum against a mean over all positions": int(np.prod(shape[:-1])),
            "L2's half: tf.nn.l2_loss halves the sum of squares": 2,
        }

    def _note_progress(self, step: _ComparedStep, free_loss: float) -> None:
        report = self.ledger.report
        report.steps, report.replicas = self.steps + 1, len(step.reference)
        for key, side in (("reference", step.reference), ("candidate", step.candidate)):
            report.losses[key].append(float(np.reshape(side[0]["loss"], ())))
        report.losses["free_running"].append(free_loss)
        weights = self.variables.pairing.pairs.items()
        gaps = (
            measure(step.reference_after[reference_name], self._free.read(candidate_name)).largest
            for candidate_name, reference_name in weights
        )
        report.drift.append(max(gaps, default=0.0))


@dataclasses.dataclass(frozen=True)
class _ComparedStep:
    """One step as both sides took it, and the variables afterwards."""

    reference: Replicas
    candidate: Replicas
    given: Sequence[Given]
    reference_after: Arrays
    candidate_after: Arrays

    @property
    def sides(self) -> tuple[Replicas, Replicas]:
        return self.reference, self.candidate


def _total(replicas: Replicas, name: str, like: np.ndarray) -> np.ndarray:
    if name not in replicas[0]["gradients"]:
        return np.zeros_like(like)
    parts = [dense(replica["gradients"][name], np.shape(like)) for replica in replicas]
    return functools.reduce(np.add, parts)
