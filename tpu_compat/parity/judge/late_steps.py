"""Keeps count of the steps that were taken at later global steps, and of those that are owed."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from tpu_compat.errors import abbreviate
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.reference import late
from tpu_compat.parity.reference.messages import Facts
from tpu_compat.parity.tolerance import Gap

_STAGE = "late steps"


class LateSteps:
    """Of one training."""

    def __init__(self, ledger: Ledger, facts: Facts) -> None:
        self._ledger, self._facts = ledger, facts
        self._taken: list[int] = []

    def took(self, step: int, agreed: bool) -> None:
        self._taken.append(step)
        tally = self._ledger.report.stages[_STAGE]
        tally.different += not agreed
        self._ledger.enter(_STAGE, f"global step {step}", Gap(0, 0))

    def failed(self, step: int, why: str) -> None:
        said = f"the reference fails at global step {step}: {why}"
        if self._facts["end_is_planned"] or step != self._facts["last_step"]:
            self._ledger.leave_out([_STAGE], said)
        else:  # nothing says that the run gets so far
            self._ledger.skip(f"the last step, since {said}")
            self._ledger.waive(_STAGE, "the run has no planned end")

    def finish(self, ordinary: range, candidate_turns: Sequence[late.Turn]) -> None:
        """A reference that runs elsewhere was not told where the candidate's behaviour changes."""
        last = self._facts["last_step"]
        if self._taken:
            listed = abbreviate(map(str, self._taken), 8)
            self._ledger.note(f"Late steps were taken at global steps {listed}")
        elif not ordinary or last < ordinary.stop:
            self._ledger.waive(_STAGE, "the compared steps reach the run's end")
        seen = sorted([*ordinary, *self._taken])
        turns = late.within(candidate_turns, ordinary.stop, last) if self._taken else []
        for low, high in zip(turns, turns[1:]):
            if high - low > 1 and bisect.bisect_left(seen, low) == bisect.bisect_right(seen, high):
                why = (
                    f"only the candidate changes its behaviour at global steps {low:g} and {high:g}, "
                    "and the reference took none between. Compare with legacy too, which does"
                )
                self._ledger.leave_out([_STAGE], why)
