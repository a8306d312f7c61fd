"""Holds what the production path ends at against what single steps do.

Neither run is reset on the way, so round-off may grow. How far is measured, and only when needed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tpu_compat.errors import abbreviate, brief
from tpu_compat.parity import arrays
from tpu_compat.parity.candidate.production import Result
from tpu_compat.parity.candidate.protocol import Candidate
from tpu_compat.parity.judge import round_off
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.judge.round_off import Nudge
from tpu_compat.parity.reference.messages import Arrays
from tpu_compat.parity.tolerance import Gap, measure

_STAGE = "production"
# Where round-off reaches further than this share of the value, agreement says too little.
_TELLING = 0.1


@dataclasses.dataclass
class ProductionCheck:
    """One phase's check. `restep` takes single steps on the candidate's own input and draws."""

    ledger: Ledger
    path: str  # "the training loop", for messages
    steps: int
    make_candidate: Callable[[], Candidate]
    start: Arrays
    # Takes the steps with a loaded candidate, which it nudges wherever its weights are new.
    restep: Callable[[Candidate, Nudge], Arrays]
    coarsest: str
    doubt: str  # why two runs may not see the same numbers, if they may not
    judges_change: bool = False

    def run(self, produce: Callable[[], Result], stepwise: Arrays) -> None:
        """`stepwise` is what the compared steps ended at, on the reference's batches and draws."""
        try:
            result = produce()
        except Exception as error:
            return self._fail(self.path, f"single steps run, and it fails with {brief(error)}")
        if result.steps != self.steps:
            detail = f"{self.steps} single steps against {result.steps} in {self.path}"
            return self._fail("the step count", detail)
        self.ledger.enter(_STAGE, "the step count", Gap(0, 0))
        self.ledger.report.production.append(result.how)
        self._before = self.start if self.judges_change else {}
        gaps = self._gaps(stepwise, result.values)
        if not gaps or not all(gap.ok for gap in gaps.values()):
            gaps = self._second_look(result.values)
        cause = (
            f"{self.path} does not do what single steps do. Try jit=False, or the legacy backend"
        )
        for name, gap in gaps.items():
            self.ledger.enter(_STAGE, name, gap, lambda: cause)

    def _second_look(self, produced: Arrays) -> dict[str, Gap]:
        try:
            stepwise = self._stepped(lambda candidate: None)
            gaps = self._gaps(stepwise, produced)
            differing = [name for name, gap in gaps.items() if not gap.ok]
            apart = arrays.Computed(differing, stepwise.__getitem__)
            if apart and self.doubt:
                self._skip([*apart], self.doubt)
                self.ledger.waive(_STAGE, "two runs differ by themselves")
                return {name: gap for name, gap in gaps.items() if gap.ok}
            reached = round_off.within_reach(apart, produced, self._stepped)
        except (tf.errors.OutOfRangeError, StopIteration):
            self.ledger.skip(f"the results of {self.path}: the input ends earlier on another pass")
            return {}
        unsteady = []
        for name, reach in reached.items():
            before = self._before.get(name, np.zeros_like(stepwise[name]))
            if reach <= _TELLING * round_off.distance(before, stepwise[name]) < math.inf:
                gaps[name] = dataclasses.replace(gaps[name], excess=1)
            else:
                unsteady.append(name)
                del gaps[name]
        if unsteady:
            why = "single steps end as far apart when the weights' last bits are changed"
            self._skip(unsteady, why)
        return gaps

    def _stepped(self, nudge: Nudge) -> Arrays:
        with contextlib.closing(self.make_candidate()) as candidate:
            candidate.load(self.start)
            return arrays.stored(self.restep(candidate, nudge))

    def _gaps(self, stepwise: Arrays, produced: Arrays) -> dict[str, Gap]:
        return {
            name: measure(value, produced[name], self._before.get(name), coarsest=self.coarsest)
            if name in produced
            else Gap(math.inf, math.inf, f"{self.path} gives no such value")
            for name, value in stepwise.items()
        }

    def _fail(self, name: str, detail: str) -> None:
        if self.doubt:
            self.ledger.skip(f"{self.path}: {detail}, but {self.doubt}")
            self.ledger.waive(_STAGE, "two runs differ by themselves")
        else:
            cause = f"a fault in {self.path}. Try jit=False, or the legacy backend"
            self.ledger.fail(_STAGE, name, detail, cause)

    def _skip(self, names: list[str], why: str) -> None:
        self.ledger.skip(f"{abbreviate(names, 3)} after {self.path}: {why}")
