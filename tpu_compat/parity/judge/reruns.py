"""Takes a step again, to tell whether gradients differ only by round-off or at a ReLU's switch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from tpu_compat.parity.candidate.protocol import Candidate
from tpu_compat.parity.candidate.switches import Switches
from tpu_compat.parity.candidate.xla_probe import Trace
from tpu_compat.parity.judge import round_off
from tpu_compat.parity.judge.compared_step import ComparedStep, Pairs, gradient_gaps
from tpu_compat.parity.judge.phase import Replicas
from tpu_compat.parity.judge.round_off import Nudge
from tpu_compat.parity.reference.messages import Arrays
from tpu_compat.parity.tolerance import Gap, measure, peak

# Only a gradient below this share of the step's largest may be nothing but round-off.
_FAINT = 1e-4

# Pairs the gradients of a candidate's step with the reference's.
Pairing = Callable[[Replicas], Pairs]
# Gives the candidate's gradients again, after a nudge.
Rerun = Callable[[Nudge], Arrays]
NOISE = "The gradient of {} is round-off on both sides: a change of the weights' last bits moves it as far"
SET_AS_THE_REFERENCE = (
    "A ReLU or a max pool lay within round-off of its switch, and was set as the reference's"
)
TOO_SENSITIVE = (
    "perhaps round-off: a change of the weights' last bits moves this gradient further, so this "
    "step cannot tell. Try a larger batch or input, or a trained checkpoint"
)


def only_noise(pairs: Pairs, gaps: Mapping[str, Gap], rerun: Rerun) -> list[str]:
    """Gradients that differ, but are zero in exact arithmetic, as a bias's before batch norm is."""
    top = max((peak(reference) for reference, _ in pairs.values()), default=0.0)
    faint = {
        name: own
        for name, (reference, own) in pairs.items()
        if not gaps[name].ok and max(peak(reference), peak(own)) <= _FAINT * top
    }
    reached = round_off.within_reach(faint, {name: pairs[name][0] for name in faint}, rerun)
    return [name for name, reach in reached.items() if math.isfinite(reach)]


def is_too_sensitive(pairs: Pairs, name: str, rerun: Rerun) -> bool:
    """Whether the weights' last bits move this gradient further than the two sides differ."""
    expected, own = pairs[name]
    reached = round_off.within_reach({name: own}, {name: expected}, rerun, margin=1)
    return math.isfinite(reached.get(name, math.inf))


class Reruns:
    """Of one candidate. `translate` gives it the reference's variables."""

    def __init__(
        self, candidate: Candidate, translate: Callable[[Arrays], Arrays], coarsest: str
    ) -> None:
        self._candidate, self._translate, self._coarsest = candidate, translate, coarsest
        self._switches = Switches(candidate.xla)

    def again(
        self, step: ComparedStep, trace: Trace | None = None, nudge: Nudge | None = None
    ) -> Replicas:
        """The same step from the same state, without XLA."""
        self._candidate.load(self._translate(step.before))
        if nudge:
            nudge(self._candidate)
        return self._candidate.step_again(step.given, trace)

    def nudged(self, step: ComparedStep, paired: Pairing) -> Rerun:
        def rerun(nudge: Nudge) -> Arrays:
            again = paired(self.again(step, nudge=nudge))
            return {name: own for name, (_, own) in again.items()}

        return rerun

    def with_references_switches(self, step: ComparedStep) -> Replicas | None:
        trace = self._candidate.with_switches_of(step.reference)
        return self.again(step, trace) if trace else None

    def only_switches_differ(self, step: ComparedStep, compiled: Pairs, paired: Pairing) -> bool:
        """Whether the plain step gives XLA's gradients, once its ReLUs and maxima fall as XLA's did."""
        self.again(step, self._switches.watching)
        imposed = paired(self.again(step, self._switches.imposing))
        near = all(measure(*pair).ok for pair in self._switches.take_values())
        gaps = gradient_gaps(
            {name: (imposed[name][1], own) for name, (_, own) in compiled.items()}, self._coarsest
        )
        return near and all(gap.ok for gap in gaps.values())
