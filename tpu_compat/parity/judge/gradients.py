"""Judges a step's gradients: the sums over the replicas, before any clipping."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

import numpy as np

from tpu_compat.graph.gradients import variable_of
from tpu_compat.modern import XlaMode
from tpu_compat.parity import arrays
from tpu_compat.parity.judge import causes, reruns, update_causes
from tpu_compat.parity.judge.compared_step import ComparedStep, Pairs, gradient_gaps, total_gradient
from tpu_compat.parity.judge.phase import Phase, Replicas
from tpu_compat.parity.judge.reruns import Reruns
from tpu_compat.parity.reference.messages import Arrays, ReplicaStep
from tpu_compat.parity.tolerance import Gap


class GradientCheck:
    """Of one training. A variable's gradients pair up in the order in which they are taken."""

    def __init__(self, phase: Phase, variables: Arrays) -> None:
        self._phase, self._coarsest = phase, phase.facts.get("coarsest", "")
        self._reruns = Reruns(phase.candidate, phase.translate, self._coarsest)
        self._forms = {  # a zero of each variable's type, and its shape
            name: (np.zeros([], np.asarray(value).dtype), np.shape(value))
            for name, value in variables.items()
        }
        self._sources = dict(phase.variables.view.by_weight)
        self._own = {source: name for name, source in self._sources.items()}
        inner = set(phase.facts.get("inner_gradients", ()))
        # Theirs are taken in a cond or loop, so not in every step, and cannot be handed over.
        self._inner = {s for s in self._own if inner & {*phase.variables.view.layout(s).names}}

    def handed_over(self, replica: ReplicaStep) -> Mapping[str, list[np.ndarray]]:
        """The reference's gradients, under the candidate's names."""
        found = replica["gradients"]
        sources = {
            own: name
            for name, own in self._partners(found, ()).items()
            if variable_of(name) not in self._inner
        }
        return arrays.Computed(sources, lambda name: found[sources[name]])

    def were_handed_over(self, step: ComparedStep) -> bool:
        return all(side[0]["gradients"] for side in step.sides) and not self._inner

    def _partners(self, reference: Collection[str], candidate: Collection[str]) -> dict[str, str]:
        """The candidate's name for each gradient that either side has, by the reference's."""

        def renamed(name: str, names: Mapping[str, str]) -> str:
            return names[variable_of(name)] + name.removeprefix(variable_of(name))

        partners = {n: renamed(n, self._own) for n in reference if variable_of(n) in self._own}
        for name in candidate:
            source = self._sources.get(variable_of(name))
            if source and source not in self._inner:
                partners[renamed(name, self._sources)] = name
        return partners

    def judge(self, step: ComparedStep) -> None:
        phase, ledger = self._phase, self._phase.ledger
        expected, actual = (side[0]["gradients"] for side in step.sides)
        if not expected:
            if not phase.facts.get("takes_gradients", True):
                ledger.waive("gradients", "the reference takes none")
            elif not self._inner:
                why = "the reference's come with an imported graph, or are in an old recording"
                ledger.leave_out(["gradients"], why)
            return
        if not actual and not phase.candidate.facts.get("inner_gradients"):
            why = "the candidate's come from no tape or tf.gradients call that can be seen"
            return ledger.leave_out(["gradients"], why)
        noise: list[str] = []

        def paired(candidate: Replicas) -> Pairs:
            partners = self._partners(step.reference[0]["gradients"], candidate[0]["gradients"])

            def pair(name: str) -> tuple[np.ndarray, np.ndarray]:
                like = np.broadcast_to(*self._forms[variable_of(name)])
                own = total_gradient(candidate, partners[name], like)
                return total_gradient(step.reference, name, like), own

            return arrays.Computed([name for name in partners if name not in noise], pair)

        pairs = paired(step.candidate)
        if _is_passed_over(step, pairs):
            ledger.note("Gradients overflowed on both sides in a step that loss scaling skips")
            return
        gaps, by_xla = gradient_gaps(pairs, self._coarsest), False
        rerun = self._reruns.nudged(step, paired)
        noise += [] if _agree(gaps) else reruns.only_noise(pairs, gaps, rerun)
        if noise:
            ledger.note(reruns.NOISE.format(noise[0]))
            pairs = arrays.Computed(
                [name for name in pairs if name not in noise], pairs.__getitem__
            )
            gaps = {name: gaps[name] for name in pairs}
        if not _agree(gaps):
            is_compiled = phase.candidate.xla.mode is not XlaMode.PLAIN
            plain, was_set = gaps, False
            if is_compiled:
                plain = gradient_gaps(paired(self._reruns.again(step)), self._coarsest)
            if not _agree(plain) and (again := self._reruns.with_references_switches(step)):
                plain, was_set = gradient_gaps(paired(again), self._coarsest), True
            by_xla = is_compiled and _agree(plain)
            if _agree(plain) and (
                not is_compiled or self._reruns.only_switches_differ(step, pairs, paired)
            ):
                gaps = plain
                if is_compiled:
                    ledger.report.gradients_without_xla.append(ledger.step)
                if was_set:
                    ledger.note(reruns.SET_AS_THE_REFERENCE)

        def explain(name: str) -> str | None:
            if by_xla:
                return "XLA: without it the gradients agree. Train with jit=False"
            cause = causes.of_gradients(pairs, name, step.factors())
            clipping = update_causes.clipping(phase, step) if len(step.reference) > 1 else None
            if not (cause or clipping) and reruns.is_too_sensitive(pairs, name, rerun):
                return reruns.TOO_SENSITIVE
            if not (cause or clipping) and (weight := phase.facts.get("overtaken")):
                return (
                    f"a race in TF 1.15, which may update {weight} before the backward pass has "
                    "read it. Pass the gradients through tf.tuple to settle it"
                )
            return "; and ".join(filter(None, [cause, clipping])) or None

        for name, gap in gaps.items():
            ledger.enter("gradients", name, gap, functools.partial(explain, name))


def _agree(gaps: Mapping[str, Gap]) -> bool:
    return all(gap.ok for gap in gaps.values())


def _is_passed_over(step: ComparedStep, pairs: Pairs) -> bool:
    """Dynamic loss scaling lets gradients overflow on purpose, and then leaves the weights alone."""
    if not any("loss_scale" in name for name in step.reference_after):
        return False
    overflows = [[not np.isfinite(side).all() for side in pair] for pair in pairs.values()]
    values = map(np.asarray, step.reference_after.values())
    is_whole = all(np.isfinite(each).all() for each in values if each.dtype.kind == "f")
    return is_whole and all(map(any, zip(*overflows))) and bool(overflows)
