"""Judges each training step from the same state, stage by stage."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat.errors import abbreviate
from tpu_compat.modern import XlaMode
from tpu_compat.parity import arrays
from tpu_compat.parity.candidate.parking import Parking
from tpu_compat.parity.candidate.protocol import Candidate
from tpu_compat.parity.judge import beyond, causes, update_causes
from tpu_compat.parity.judge.compared_step import ComparedStep, Pairs, gradient_gaps, total_gradient
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.judge.outputs import judge_outputs
from tpu_compat.parity.judge.phase import Phase, Replicas, Settings, step_alone
from tpu_compat.parity.judge.reruns import Reruns
from tpu_compat.parity.judge.round_off import Nudge
from tpu_compat.parity.layouts import relaid
from tpu_compat.parity.reference import curves
from tpu_compat.parity.reference.messages import Arrays, Message, ReplicaStep
from tpu_compat.parity.tolerance import Gap, measure, peak


class TrainingPhase(Phase):
    """Runs the candidate twice: once reset to the reference's state at each step, once free."""

    def __init__(
        self, ledger: Ledger, message: Message, make: Callable[[], Candidate], settings: Settings
    ) -> None:
        super().__init__(ledger, message, make, settings)
        self._parking = Parking(self.candidate)
        self._parking.park()
        self._free = make()
        # Estimator would end a training to the present global step after this many steps.
        self._steps_to_get_here = 0
        self._before, self.first_values = self.first_values, {}
        self._clipping_seen = False
        self._forms = {  # a zero of each variable's type, and its shape
            name: (np.zeros([], np.asarray(value).dtype), np.shape(value))
            for name, value in self._before.items()
        }
        self._free.load(self.translate(self._before))
        self._free_parking = Parking(self._free)
        self._free_parking.park()
        self._coarsest = self.facts.get("coarsest", "")
        self._reruns = Reruns(self.candidate, self.translate, self._coarsest)
        report = ledger.report
        report.first_step = self.facts["first_step"]
        report.losses = {"reference": [], "candidate": [], "free_running": []}

    def step(self, message: Message) -> None:
        message = relaid(message, self.variables.view)
        replicas, after = message["replicas"], message["variables"]
        ledger = self.ledger
        ledger.step, ledger.global_step = self.steps, int(self._before["global_step"])
        self._parking.resume()
        self.candidate.load(self.translate(self._before))
        own = self.candidate_inputs(replicas)
        self._parking.park()
        if own is None:
            return
        self._free_parking.resume()
        again = self._free.next_inputs()
        repeatable = all(np.array_equal(own[0][path], again[0][path]) for path in own[0])
        self.inputs_repeat &= repeatable
        self.judge_inputs(replicas, own, repeatable)
        free_loss = self._free.step([self.given(replica) for replica in replicas])[0]["loss"]
        self._free_parking.park()
        self._parking.resume()
        # With the reference's gradients in the update, an optimizer that magnifies round-off
        # (Adam, on a gradient that is zero in exact arithmetic) raises no false alarm.
        given = [
            self.given(each)._replace(gradients=self._gradients_for(each)) for each in replicas
        ]
        results = self.candidate.step(given)
        self.check_draws(replicas[0], results[0])
        step = ComparedStep(
            replicas, results, given, self._before, after, self.read_back(self.candidate, after)
        )
        if self.draws_pair:
            self._judge_forward(step)
            self._judge_loss(step)
            self._judge_gradients(step)
        self._parking.park()
        self._judge_variables_after(step)
        self._note_progress(step, float(np.reshape(free_loss, ())))
        self._clipping_seen |= all(map(update_causes.has_clipped, step.sides))
        self.steps += 1
        if after["global_step"] != self._before["global_step"]:
            self._steps_to_get_here = self.steps
        self._before = after

    def large_step(self, message: Message) -> None:
        """One more update, from gradients that are large enough for any clipping to act."""
        if not self.steps or self.ledger.report.first_difference:
            return
        message = relaid(message, self.variables.view)
        [replica], after = message["replicas"], message["variables"]
        self.ledger.step, self.ledger.global_step = self.steps, int(self._before["global_step"])
        self._parking.resume()
        self.candidate.load(self.translate(self._before))
        given = self.given(replica)._replace(gradients=self._gradients_for(replica))
        if not self.candidate.step_again([given])[0]["gradients"]:
            return
        own = self.read_back(self.candidate, after)
        self._parking.park()
        self._clipping_seen = True
        raw, kept = replica["norms"]
        clips = "does not clip" if kept > 0.999 * raw else f"clips to {kept:.4g}"
        cause = (
            f"clipping, which the compared steps never reached: the updates part for a gradient "
            f"norm of {raw:.4g}, which the reference {clips}"
        )
        for name, source in self.variables.pairs.items():
            if self.variables.group_of(source) not in ("state", "counters"):
                gap = measure(after[source], own[name], self._before[source])
                if not gap.ok:
                    self.ledger.enter("update", source, gap, lambda: cause)
        if not self.ledger.report.first_difference:
            self.ledger.note(f"The updates also agree for a gradient norm of {raw:.2g}")

    def served(self) -> beyond.Served:
        return beyond.Served(self.variables, self._before)

    def finish(self) -> None:
        if self.steps:
            self._note_path()
            self._judge_beyond()
        self._judge_schedule()
        if self.steps and not self.ledger.report.first_difference:
            self._judge_production()

    def _judge_production(self) -> None:
        candidate, last = self.candidate, int(self._before["global_step"])
        advance = last - self.facts["first_step"]
        steps = self._steps_to_get_here or self.steps
        names = [each["name"] for each in candidate.facts["variables"]]
        stepwise = arrays.stored(
            arrays.Computed(names * (steps == self.steps), self._free_parking.read)
        )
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

    def _judge_beyond(self) -> None:
        if self._settings.one_model_fn or self.ledger.report.first_difference:
            return
        self.ledger.step, self.ledger.global_step = 0, self.facts["first_step"]
        beyond.gelu(self.ledger, self.facts, self.candidate.facts)
        clips = self.facts.get("clips", True) or self.candidate.facts.get("clips")
        if clips and not self._clipping_seen:
            self.ledger.skip("clipping: no gradient of these steps was large enough to show it")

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

    def _gradients_for(self, replica: ReplicaStep) -> Mapping[str, list[np.ndarray]]:
        gradients = replica["gradients"]
        sources = {
            candidate_name + again: reference_name + again
            for candidate_name, reference_name in self.variables.pairs.items()
            for again in ("", " (again)")
            if reference_name + again in gradients
        }
        return arrays.Computed(sources, lambda name: gradients[sources[name]])

    def _judge_forward(self, step: ComparedStep) -> None:
        def explain(replica: int) -> str | tuple[str, str] | None:
            counts = [len(side[replica]["draws"]) for side in step.sides]
            layer = None
            with contextlib.suppress(tf.errors.OpError):
                self.candidate.load(self.translate(self._before))
                prints = self.candidate.fingerprints(step.given[replica])
                layer = causes.first_layer(
                    self.facts["layers"], step.reference[replica]["layers"], prints
                )
            if layer and (doubt := self._doubt_about(layer[0])):
                layer = layer[0], f"{layer[1]}; {doubt}"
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
                explained = functools.partial(explain, index)
                judge_outputs(self.ledger, "forward", *pair, self.sides, explained, agree)

    def _doubt_about(self, layer: str) -> str | None:
        for weight, options in self.variables.pairing.ambiguous.items():
            if self.variables.pairing.layouts[weight].names[0].startswith(f"{layer}/"):
                return f"{weight} was paired by order, among {abbreviate(options, 3)}"
        return None

    def _judge_loss(self, step: ComparedStep) -> None:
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
            "loss", "loss", gap, lambda: causes.of_loss(reference, candidate, step.factors())
        )

    def _judge_gradients(self, step: ComparedStep) -> None:
        """The sums over the replicas, before any clipping."""
        if not step.reference[0]["gradients"] or not step.candidate[0]["gradients"]:
            why = "the train_op rests on no plain tf.gradients call outside a cond or loop"
            self.ledger.skip_stages(["gradients"], why)
            return
        names = {
            candidate_name + again: reference_name + again
            for candidate_name, reference_name in self.variables.view.by_weight.items()
            for again in ("", " (again)")
        }

        def paired(candidate: Replicas) -> Pairs:
            partners = {
                reference_name: candidate_name
                for candidate_name, reference_name in names.items()
                if reference_name in step.reference[0]["gradients"]
                or candidate_name in candidate[0]["gradients"]
            }

            def pair(name: str) -> tuple[np.ndarray, np.ndarray]:
                like = np.broadcast_to(*self._forms[name.removesuffix(" (again)")])
                own = total_gradient(candidate, partners[name], like)
                return total_gradient(step.reference, name, like), own

            return arrays.Computed(partners, pair)

        pairs = paired(step.candidate)
        if _is_passed_over(step, pairs):
            self.ledger.note("Gradients overflowed on both sides in a step that loss scaling skips")
            return
        gaps, by_xla = gradient_gaps(pairs, self._coarsest), False
        noise = self._reruns.only_noise(step, pairs, gaps, paired)
        if noise:
            self.ledger.note(
                f"The gradient of {noise[0]} is round-off on both sides: a change of the "
                "weights' last bits moves it as far"
            )
            pairs = arrays.Computed(
                [name for name in pairs if name not in noise], pairs.__getitem__
            )
            names = {own: name for own, name in names.items() if name not in noise}
            gaps = {name: gaps[name] for name in pairs}
        if self.candidate.xla.mode is not XlaMode.PLAIN and not all(
            gap.ok for gap in gaps.values()
        ):
            plain = gradient_gaps(paired(self._reruns.again(step)), self._coarsest)
            by_xla = all(gap.ok for gap in plain.values())
            if by_xla and self._reruns.only_switches_differ(step, pairs, paired):
                gaps = plain
                self.ledger.report.gradients_without_xla.append(self.steps)

        def explain(name: str) -> str | None:
            if by_xla:
                return "XLA: without it the gradients agree. Train with jit=False"
            cause = causes.of_gradients(pairs, name, step.factors())
            clipping = update_causes.clipping(self, step) if len(step.reference) > 1 else None
            return "; and ".join(filter(None, [cause, clipping])) or None

        for name, gap in gaps.items():
            self.ledger.enter("gradients", name, gap, functools.partial(explain, name))

    def _judge_variables_after(self, step: ComparedStep) -> None:
        variables, ledger = self.variables, self.ledger
        partners = {reference: candidate for candidate, reference in variables.pairs.items()}
        changes = arrays.Computed(
            partners,
            lambda name: causes.Change(
                step.before[name], step.reference_after[name], step.candidate_after[partners[name]]
            ),
        )
        exact = bool(step.reference[0]["gradients"] and step.candidate[0]["gradients"])
        # Unless the gradients were handed over, their round-off reaches the weights and slots.
        groups = {name: variables.group_of(name) for name in changes}
        peaks: dict[str, float] = {}
        for name in changes:
            if (groups[name] == "state" or not exact) and (change := changes[name]).is_numeric():
                moved = peak(change.reference - change.before)
                peaks[groups[name]] = max(moved, peaks.get(groups[name], 0.0))
        gaps = {}
        for name in changes:
            if self.draws_pair or (exact and groups[name] != "state"):
                rounded = (peaks[groups[name]], self._coarsest) if groups[name] in peaks else ()
                gaps[name] = _measure_change(changes[name], *rounded)
                ledger.report.errors.setdefault(name, []).append(gaps[name].excess)
        for name, gap in gaps.items():
            if groups[name] == "state":
                ledger.enter("state", name, gap, functools.partial(_state_cause, changes, name))
            else:
                ledger.enter(
                    "update",
                    name,
                    gap,
                    functools.partial(update_causes.explain, self, step, changes, gaps, name),
                )
        for name in variables.unpaired_slots():
            slot = variables.reference.slots[name].slot
            if slot in self.candidate.facts.get("needless_slots", ()):
                ledger.skip(f"the {slot} slots: the candidate's optimizer has no use for them")
            else:
                cause = f"another optimizer: the candidate keeps no {slot} slots"
                ledger.fail("update", name, "the candidate has no such slot", cause)

    def _note_progress(self, step: ComparedStep, free_loss: float) -> None:
        report = self.ledger.report
        report.steps, report.replicas = self.steps + 1, len(step.reference)
        for key, side in (("reference", step.reference), ("candidate", step.candidate)):
            report.losses[key].append(float(np.reshape(side[0]["loss"], ())))
        report.losses["free_running"].append(free_loss)
        weights = self.variables.view.by_weight.items()
        gaps = (
            measure(
                step.reference_after[reference_name], self._free_parking.read(candidate_name)
            ).largest
            for candidate_name, reference_name in weights
        )
        report.drift.append(max(gaps, default=0.0))


def _is_passed_over(step: ComparedStep, pairs: Pairs) -> bool:
    """Dynamic loss scaling lets gradients overflow on purpose, and then leaves the weights alone."""
    if not any("loss_scale" in name for name in step.reference_after):
        return False
    overflows = [[not np.isfinite(side).all() for side in pair] for pair in pairs.values()]
    values = map(np.asarray, step.reference_after.values())
    is_whole = all(np.isfinite(each).all() for each in values if each.dtype.kind == "f")
    return is_whole and all(map(any, zip(*overflows))) and bool(overflows)


def _measure_change(change: causes.Change, stage_peak: float = 0.0, coarsest: str = "") -> Gap:
    return measure(change.reference, change.candidate, change.before, stage_peak, coarsest)


def _state_cause(changes: Mapping[str, causes.Change], name: str) -> str | None:
    return causes.of_state(name, changes[name])
