"""Keeps the score of a comparison."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tpu_compat.parity.report import NO_PATTERN, STAGES, Difference, Report
from tpu_compat.parity.tolerance import Gap

# Gives the cause, or (name, cause) where it can name a better place. Asked at most once.
Explain = Callable[[], "str | tuple[str, str] | None"]


class Ledger:
    """Counts each comparison in the report, and keeps the earliest difference."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.step = 0
        self.global_step = 0
        self.paired_outputs: set[str] = set()  # the candidate's, once they have agreed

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
        if first is None or (self.step, STAGES.index(stage)) < (
            first.step,
            STAGES.index(first.stage),
        ):
            cause = "a value is NaN" if "nan" in gap.detail.split() else explain and explain()
            if isinstance(cause, tuple):
                gap, (name, cause) = Gap(0, 0, f"{name}: {gap.detail}"), cause
            self.report.first_difference = Difference(
                self.step, stage, name, gap.detail, cause or NO_PATTERN, self.global_step
            )
        return False

    def fail(self, stage: str, name: str, detail: str, cause: str | None = None) -> None:
        self.enter(stage, name, Gap(math.inf, math.inf, detail), lambda: cause)

    def skip_stages(self, stages: Sequence[str], why: str) -> None:
        names = " and ".join(filter(None, [", ".join(stages[:-1]), stages[-1]]))
        self.skip(f"{names}: {why}")
        for name in stages:
            stage = self.report.stages[name]
            stage.reason = stage.reason or why

    def note(self, what: str) -> None:
        if what not in self.report.notes:
            self.report.notes.append(what)

    def skip(self, what: str) -> None:
        if what not in self.report.not_compared:
            self.report.not_compared.append(what)
