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
from tpu_compat.parity import arrays
from tpu_compat.parity.candidate.offloading import Offloader
from tpu_compat.parity.candidate.production import Result
from tpu_compat.parity.candidate.protocol import Candidate, Given
from tpu_compat.parity.draws.drawn import Drawn
from tpu_compat.parity.judge import beyond, causes, update_causes
from tpu_compat.parity.judge.compared_step import ComparedStep
from tpu_compat.parity.judge.gradients import GradientCheck
from tpu_compat.parity.judge.late_steps import LateSteps
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.judge.outputs import judge_outputs
from tpu_compat.parity.judge.phase import RECORD_AGAIN, Phase, Replicas, Settings, step_alone
from tpu_compat.parity.judge.round_off import Nudge
from tpu_compat.parity.judge.start import StartCheck
from tpu_compat.parity.layouts import relaid
from tpu_compat.parity.reference import curves
from tpu_compat.parity.reference.messages import Arrays, Message
from tpu_compat.parity.tolerance import Gap, measure, other_form, peak


class TrainingPhase(Phase):
    """Runs the candidate twice: once reset to the reference's state at each step, once free."""

    def __init__(
        self, ledger: Ledger, message: Message, make: Callable[[], Candidate], settings: Settings
    ) -> None:
        super().__init__(ledger, message, make, settings)
        self._offloader = Offloader(self.candidate)
        self._offloader.offload(self.variables.pairs)
        self._free = make()
        # Estimator would end a training to the present global step after this many steps.
        self._steps_to_get_here = 0
        self._before, self.first_values = self.first_values, {}
        self._clipping_seen = False
        self._free.load(self.translate(self._before))
        self._free_offloader = Offloader(self._free)
        self._free_offloader.offload()
        self._coarsest = self.facts.get("coarsest", "")
        self._gradients = GradientCheck(self, self._before)
        self.late_steps = LateSteps(ledger, self.facts)
        report = ledger.report
        report.first_step = self.facts["first_step"]
        report.losses = {"reference": [], "candidate": [], "free_running": []}

    def before_loading(self) -> None:
        self._start_check: StartCheck | None = None
        if "restored_step" in self.facts:
            self._start_check = StartCheck(
                self.candidate, self.variables, self.facts, self.first_values
            )

    def initialisers(self, message: Message) -> None:
        check, self._start_check = self._start_check, None
        if check:
            self.ledger.global_step = self.facts["first_step"]
            check.judge(self.ledger, message)

    def step(self, message: Message) -> None:
        message = relaid(message, self.variables.view)
        replicas, after = message["replicas"], message["variables"]
        # A graph's hooks run as it takes its batch, and may read and change variables.
        self._begin_step(message, self.steps, self._before, loads=self.candidate.is_graph)
        own = self.inputs.own_batches(replicas)
        self._offloader.offload()
        if own is None:
            return
        self._free_offloader.reload()
        self._free.draws.use(self.draws.choices)
        again = self._free.next_inputs()
        repeatable = all(np.array_equal(own[0][path], again[0][path]) for path in own[0])
        self.inputs.judge(replicas, own, repeatable)
        if not self.steps:
            self.inputs.judge_shuffling()
            self.judge_variables()
        free_loss = self.keyed_step(
            self._free,
            lambda: [*map(self.given, replicas)],
            lambda: self._free.load(self.translate(self._before)),
        )[0]["loss"]
        self.draws.extend_script(self._free.drawn())
        self._free_offloader.offload()
        self._offloader.reload()
        if not self.candidate.is_graph:
            self.candidate.load(self.translate(self._before))
        step = self._compare(message, self._before, is_late=False)
        self._note_progress(step, float(np.reshape(free_loss, ())))
        self.steps += 1
        if after["global_step"] != self._before["global_step"]:
            self._steps_to_get_here = self.steps
        self._before = after

    def late_step(self, message: Message) -> None:
        """One step from the end of the ordinary ones, with the counters set to a later step."""
        message, counters = relaid(message, self.variables.view), message["counters"]
        at = int(counters["global_step"])
        if not self.steps or self.ledger.has_parted:
            return
        if not all(map(_has_no_nan, message["variables"].values())):
            return self.late_steps.failed(at, "a variable is NaN")
        before = arrays.Computed(self._before, lambda n: counters.get(n, self._before[n]))
        self._begin_step(message, at - self.facts["first_step"], before)
        with contextlib.suppress(tf.errors.OutOfRangeError, StopIteration):
            self.candidate.next_inputs()  # for its hooks. The batch is the reference's.
        self._compare(message, before, is_late=True)
        self.late_steps.took(at, agreed=not self.ledger.has_parted)

    def _begin_step(
        self, message: Message, number: int, before: Arrays, loads: bool = True
    ) -> None:
        self.ledger.step, self.ledger.global_step = number, int(before["global_step"])
        if loads:
            self._offloader.reload()
            self.candidate.load(self.translate(before))
        self.draws.expect(message)
        self.candidate.draws.use(self.draws.choices)

    def _given_with_gradients(self, replicas: Replicas) -> list[Given]:
        """An optimizer that magnifies round-off, as Adam does near zero, then raises no alarm."""
        handed = self._gradients.handed_over
        return [self.given(each)._replace(gradients=handed(each)) for each in replicas]

    def _compare(self, message: Message, before: Arrays, is_late: bool) -> ComparedStep:
        replicas, after = message["replicas"], message["variables"]
        given = functools.partial(self._given_with_gradients, replicas)
        self.candidate.draws.rekey(self.draws.choices)
        results = self.keyed_step(
            self.candidate, given, lambda: self.candidate.load(self.translate(before))
        )
        self.check_draws(len(replicas))
        own = self.read_back(self.candidate, after)
        step = ComparedStep(replicas, results, given(), before, after, own)
        if self.draws_pair:
            self._judge_forward(step)
            self.draws.judge_loops(self.ledger, len(replicas))
            self._judge_loss(step)
            self._gradients.judge(step)
        self._offloader.offload(self.variables.pairs)
        self._judge_variables_after(step, is_late)
        self._clipping_seen |= all(map(update_causes.has_clipped, step.sides))
        return step

    def large_step(self, message: Message) -> None:
        """One more update, from gradients that are large enough for any clipping to act."""
        if not self.steps or self.ledger.has_parted:
            return
        message = relaid(message, self.variables.view)
        [replica], after = message["replicas"], message["variables"]
        self._begin_step(message, self.steps, self._before)
        if not self.candidate.step_again(self._given_with_gradients([replica]))[0]["gradients"]:
            return
        own = self.read_back(self.candidate, after)
        self._offloader.offload(self.variables.pairs)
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
        if not self.ledger.has_parted:
            self.ledger.note(f"The updates also agree for a gradient norm of {raw:.2g}")

    def served(self) -> beyond.Served:
        return beyond.Served(self.variables, self._before)

    def finish(self) -> None:
        ledger = self.ledger
        ledger.step, ledger.global_step = 0, self.facts["first_step"]
        self.finish_steps()
        if "restored_step" not in self.facts:
            ledger.leave_out(["start", "late steps"], RECORD_AGAIN)
        elif not ledger.has_parted:
            ordinary = range(self.facts["first_step"], int(self._before["global_step"]))
            self.late_steps.finish(ordinary, self.candidate.facts["turns"])
        if "state" not in map(self.variables.group_of, self.variables.pairs.values()):
            ledger.waive("state", "the model has none")
        if self.steps:
            self._note_path()
            self._judge_beyond()
        self._judge_schedule()
        if self.steps and not ledger.has_parted:
            self._judge_production()

    def _judge_production(self) -> None:
        candidate, last = self.candidate, int(self._before["global_step"])
        advance = last - self.facts["first_step"]
        steps = self._steps_to_get_here or self.steps
        names = [each["name"] for each in candidate.facts["variables"]]
        stepwise = arrays.stored(
            arrays.Computed(names * (steps == self.steps), self._free_offloader.read)
        )
        self._before = {}
        self._free_offloader.close()
        candidate.close()
        self._free.close()

        def train(twin: Candidate, nudge: Nudge) -> Arrays:
            for _ in range(steps):
                nudge(twin)
                step_alone(twin)
            return {name: twin.read(name) for name in names}

        # Stacks of a third of the run, so that a call goes from one to the next.
        stack = max(2, steps // 3 + 1)
        drawn: list[Drawn] = []

        def produce() -> Result:
            production = self.production(stack)
            result = production.train(self.start, steps, advance, last)
            drawn.extend(production.draws.drawn())
            return result

        self.production_check("the training loop", steps, train).run(produce, stepwise)
        if not self.ledger.has_parted:
            self.draws.judge_independence(self.ledger, drawn)
        if self.draws.script and candidate.facts.get("compiles_draws"):
            self.ledger.skip("how independent the real draws are, since XLA makes them unseen")

    def _judge_beyond(self) -> None:
        if self._settings.one_model_fn or self.ledger.has_parted:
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

    def _judge_forward(self, step: ComparedStep) -> None:
        def explain(replica: int) -> str | tuple[str, str] | None:
            layer = None
            with contextlib.suppress(tf.errors.OpError):
                prints = self._fingerprints(step, replica)
                layer = causes.first_layer(
                    self.facts["layers"], step.reference[replica]["layers"], prints
                )
            if layer and (doubt := self._doubt_about(layer[0])):
                layer = layer[0], f"{layer[1]}; {doubt}"
            if not (cause := self.draws.cause()):
                if layer and self.draws.expects_any:
                    hint = "If it has dropout or noise, look at its rate and place"
                    return layer[0], f"{layer[1]}. {hint}"
                return layer
            return (layer[0], f"{cause}; {layer[1]}") if layer else cause

        if len(errors := self.facts.get("guide_errors", [])) == 1:
            self.ledger.note(f"The model's end was found in EVAL, since {errors[0]}")
        expected, actual = (np.mean([each["loss"] for each in side]) for side in step.sides)
        agree = measure(expected, actual, coarsest=self._coarsest).ok
        for index, pair in enumerate(zip(*step.sides)):
            if not index or "tail" in pair[0]:  # a MirroredStrategy shows its first replica's only
                explained = functools.partial(explain, index)
                judge_outputs(self.ledger, "forward", *pair, self.sides, explained, agree)
        if not self.steps and not self.ledger.report.stages["forward"].compared:
            self._judge_layers(step)

    def _fingerprints(self, step: ComparedStep, replica: int) -> list[np.ndarray]:
        self.candidate.load(self.translate(step.before))
        return self.candidate.fingerprints(step.given[replica])

    def _judge_layers(self, step: ComparedStep) -> None:
        """Where no output of the model can be found, its layers' are looked for in the candidate."""
        errors = "; ".join(self.facts.get("guide_errors", [])) or "the outputs do not pair up"
        if not (expected := step.reference[0]["layers"]):
            return self.ledger.waive("forward", "the model ends at its loss")
        actual = self._fingerprints(step, 0)
        for each in expected:
            if causes.is_among(each, actual):
                self.ledger.enter("forward", "a layer", Gap(0, 0))
        if not self.ledger.report.stages["forward"].compared:
            return self.ledger.leave_out(["forward"], f"the model's end cannot be found: {errors}")
        self.ledger.note(f"The forward pass was compared by its layers' sums, since {errors}")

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
            "loss",
            "loss",
            gap,
            lambda: self.draws.cause() or causes.of_loss(reference, candidate, step.factors()),
        )

    def _judge_variables_after(self, step: ComparedStep, is_late: bool) -> None:
        variables, ledger = self.variables, self.ledger
        partners = {reference: candidate for candidate, reference in variables.pairs.items()}
        changes = arrays.Computed(
            partners,
            lambda name: causes.Change(
                step.before[name], step.reference_after[name], step.candidate_after[partners[name]]
            ),
        )
        exact = self._gradients.were_handed_over(step)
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
                gaps[name] = _measure_change(
                    changes[name], name in variables.reference.model, *rounded
                )
                if not is_late:
                    ledger.report.errors.setdefault(name, []).append(gaps[name].excess)
            elif groups[name] == "state":
                ledger.leave_out(["state"], ledger.report.stages["loss"].reason)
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
                step.reference_after[reference_name], self._free_offloader.read(candidate_name)
            ).largest
            for candidate_name, reference_name in weights
        )
        report.drift.append(max(gaps, default=0.0))


def _has_no_nan(value: np.ndarray) -> bool:
    return np.asarray(value).dtype.kind != "f" or not np.isnan(value).any()


def _measure_change(
    change: causes.Change, is_typed: bool, stage_peak: float = 0.0, coarsest: str = ""
) -> Gap:
    form = other_form(change.reference, change.candidate, exact=False) if is_typed else None
    return form or measure(change.reference, change.candidate, change.before, stage_peak, coarsest)


def _state_cause(changes: Mapping[str, causes.Change], name: str) -> str | None:
    return causes.of_state(name, changes[name])
