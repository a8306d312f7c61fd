"""The result of a comparison, and its forms: text, JSON and HTML."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any

from tpu_compat.parity.report import page, terminal
from tpu_compat.parity.report.findings import NO_PATTERN, STAGES, Difference, Findings, Stage

__all__ = ["NO_PATTERN", "STAGES", "Difference", "Report", "Stage"]
FORMAT_VERSION = 1


class Report(Findings):
    """What compare() returns. `ok` says whether the trainings are the same."""

    def __str__(self) -> str:
        return self.summary()

    def summary(self) -> str:
        """The terminal report, as plain text."""
        return terminal.as_text(self)

    def to_json(self) -> str:
        content = {"format_version": FORMAT_VERSION, "ok": self.ok, "left_out": self.left_out}
        content.update(dataclasses.asdict(self))
        return json.dumps(_finite(content), indent=1, allow_nan=False)

    def to_html(self) -> str:
        return page.render(self)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
