"""Keeps the score of a comparison."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tpu_compat.parity.report import NO_PATTERN, STAGES, Difference, Report
from tpu_compat.parity.report.findings import FOLDER_STAGES
from tpu_compat.parity.tolerance import Gap

# Gives the cause, or (name, cause) where it can name a better place. Asked at most once.
Explain = Callable[[], "str | tuple[str, str] | None"]
_PLAIN_CAUSES = {"nan": "a value is NaN", "dtype": "another type: a cast is missing or added"}


class Ledger:
    """Counts each comparison in the report, and keeps the earliest difference."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.step = 0
        self.global_step = 0
        self.paired_outputs: set[str] = set()  # the candidate's, once they have agreed

    @property
    def has_parted(self) -> bool:
        """Whether the steps differ, so that what builds on them says nothing."""
        first = self.report.first_difference
        return first is not None and first.stage != "start"

    def enter(self, stage: str, name: str, gap: Gap, explain: Explain | None = None) -> bool:
        """Count one comparison. Returns whether the two agreed."""
        tally = self.report.stages[stage]
        tally.compared += 1
        if math.isfinite(gap.largest):
            tally.largest = max(tally.largest, gap.largest)
        if gap.ok:
            return True
        tally.different += 1
        first = self.report.first_difference
        if first is None or _rank(self.step, stage) < _rank(first.step, first.stage):
            plain = (cause for word, cause in _PLAIN_CAUSES.items() if word in gap.detail.split())
            cause = next(plain, None) or (explain and explain())
            if isinstance(cause, tuple):
                gap, (name, cause) = Gap(0, 0, f"{name}: {gap.detail}"), cause
            self.report.first_difference = Difference(
                self.step, stage, name, gap.detail, cause or NO_PATTERN, self.global_step
            )
        return False

    def fail(self, stage: str, name: str, detail: str, cause: str | None = None) -> None:
        self.enter(stage, name, Gap(math.inf, math.inf, detail), lambda: cause)

    def leave_out(self, stages: Sequence[str], why: str) -> None:
        """Note stages that were compared in part, or not at all. The verdict is then never SAME."""
        for stage in map(self.report.stages.__getitem__, stages):
            if not stage.is_left_out or not stage.reason:
                stage.reason, stage.required = why, True

    def waive(self, name: str, why: str) -> None:
        """The reference has nothing of this stage."""
        stage = self.report.stages[name]
        if not stage.reason:
            stage.reason, stage.required = why, False

    def note(self, what: str) -> None:
        if what not in self.report.notes:
            self.report.notes.append(what)

    def skip(self, what: str) -> None:
        """A detail that lies outside what the stages promise."""
        if what not in self.report.not_compared:
            self.report.not_compared.append(what)


def _rank(step: int, stage: str) -> tuple[bool, int, int]:
    """Another start comes last: the steps are taken from the reference's, and show other faults."""
    return stage == "start", step, (*STAGES, *FOLDER_STAGES).index(stage)
