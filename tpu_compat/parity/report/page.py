"""The report as one self-contained HTML page."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2

from tpu_compat.parity.report import terminal
from tpu_compat.parity.report.findings import Findings

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 480, 12, 200
_MAX_COLUMNS, _MAX_ROWS = 100, 400


@dataclasses.dataclass(frozen=True)
class Chart:
    """Lines and ticks, in the page's own coordinates."""

    lines: dict[str, str]  # name: SVG points
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def render(report: Findings) -> str:
    source = resources.files("tpu_compat.parity.report").joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    losses = {
        name: list(enumerate(values, report.first_step)) for name, values in report.losses.items()
    }
    width = math.ceil(max(report.steps, 1) / _MAX_COLUMNS)
    rows = sorted(report.errors.items(), key=lambda row: max(row[1]) <= 1)
    return environment.from_string(source).render(
        report=report,
        headline=terminal.headline(report),
        left_out=terminal.left_out_line(report),
        scope=terminal.scope_line(report),
        method=terminal.method_lines(report),
        charts={"Loss": _chart(losses), "Learning rate": _chart(report.rates)},
        errors=[(name, _cells(values, width)) for name, values in rows[:_MAX_ROWS]],
        step_labels=_step_labels(report, width),
        more_rows=max(len(rows) - _MAX_ROWS, 0),
        box=(_LEFT, _RIGHT, _TOP, _BOTTOM),
    )


def _chart(series: Mapping[str, Sequence[Sequence[float]]]) -> Chart | None:
    series = {
        name: [(x, y) for x, y in points if math.isfinite(y)] for name, points in series.items()
    }
    points = [point for each in series.values() for point in each]
    if not points:
        return None
    (x0, x1), (y0, y1) = ((min(axis), max(axis)) for axis in zip(*points))
    x1 = max(x1, x0 + 1)
    y0, y1 = (y0, y1) if y1 > y0 else (0, 2 * y1 or 1)

    def across(x: float) -> float:
        return _LEFT + (x - x0) / (x1 - x0) * (_RIGHT - _LEFT)

    def down(y: float) -> float:
        return _BOTTOM - (y - y0) / (y1 - y0) * (_BOTTOM - _TOP)

    xs = sorted({round(x0 + (x1 - x0) * k / 4) for k in range(5)})
    return Chart(
        {
            name: " ".join(f"{across(x):.1f},{down(y):.1f}" for x, y in each)
            for name, each in series.items()
        },
        [(across(x), f"{x:,}") for x in xs],
        [(down(y), f"{y:.3g}") for y in (y0 + (y1 - y0) * k / 4 for k in range(5))],
    )


def _step_labels(report: Findings, width: int) -> list[tuple[str, int]]:
    """Over every fifth column of the errors: its global step, and the columns up to the next."""
    columns = range(report.first_step, report.first_step + report.steps, width)
    return [(f"{columns[at]:,}", len(columns[at : at + 5])) for at in range(0, len(columns), 5)]


def _cells(errors: Sequence[float], width: int) -> list[tuple[str, str]]:
    """(CSS class, tooltip) for each step, or for each run of `width` steps."""
    cells = []
    for step in range(0, len(errors), width):
        worst = max(errors[step : step + width])
        level = (
            "exact" if worst == 0 else "close" if worst <= 1 else "off" if worst < 100 else "far"
        )
        cells.append((level, f"step {step}: {worst:.3g} times the tolerance"))
    return cells
