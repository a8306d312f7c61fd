"""The report on one screen."""

from __future__ import annotations

import collections
import io

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from tpu_compat.parity.report.findings import STAGES, Findings

WIDTH = 100
_LISTED = 4
_SHORT = 36
_COUNTED_ONLY = ("variables", "late steps", "calls")


def headline(report: Findings) -> str:
    verdict = "SAME" if report.ok else "DIFFERENT" if report.first_difference else "INCOMPLETE"
    cores = f" on {report.replicas} replicas" if report.replicas > 1 else ""
    steps = (
        f"{report.steps} steps from global step {report.first_step}"
        if report.steps
        else "no training"
    )
    return f"{verdict}: {report.reference} against {report.candidate}, {steps}{cores}"


def left_out_line(report: Findings) -> str:
    """What keeps a comparison that found no difference from being SAME."""
    by_reason = collections.defaultdict(list)
    for name, why in {} if report.first_difference else report.left_out.items():
        by_reason[why].append(name)
    return "; ".join(f"{', '.join(names)} ({why})" for why, names in by_reason.items())


def scope_line(report: Findings) -> str:
    if not report.both_current:
        return ""
    return (
        "Both sides ran current TensorFlow, so what they share is not checked. "
        "`parity --tf1` compares with real TF 1.15."
    )


def method_lines(report: Findings) -> list[str]:
    lines = []
    if report.path.startswith("XLA"):
        lines.append(
            f"Compared one step at a time, compiled by the rules of training, in which {report.path}"
        )
        if steps := len(report.gradients_without_xla):
            lines[0] += (
                f"; at {steps} of the steps it put a ReLU or maximum on the other side, and the "
                "gradients were judged without it"
            )
    if report.production:
        lines.append(f"Production path, against single steps: {'; '.join(report.production)}")
    return [*lines, *report.notes]


def renderable(report: Findings) -> Group:
    # Text, never markup: variable names are the user's.
    parts: list[Text | Table] = [Text(headline(report), "bold green" if report.ok else "bold red")]
    table = Table(
        "stage", "tensors", "largest difference", "result", box=box.SIMPLE_HEAD, show_edge=False
    )
    for name, stage in report.stages.items():
        largest = f"{stage.largest:.2g}" if stage.compared and name not in _COUNTED_ONLY else ""
        # A longer reason stands below the table.
        is_short = 0 < len(stage.reason) <= _SHORT and not stage.different
        result = stage.result + f": {stage.reason}" * is_short
        table.add_row(
            name,
            str(stage.compared or ""),
            largest,
            Text(result, "red" if stage.different else ""),
        )
    parts.append(table)
    if first := report.first_difference:
        at = f" (global step {first.global_step})" if first.global_step != first.step else ""
        step = f"step {first.step}{at}" if first.stage in STAGES else "the port's train.py"
        parts.append(Text(f"First difference: {step}, {first.stage}, {first.name}", "bold"))
        parts += [Text(f"  {first.detail}"), Text(f"Likely cause: {first.cause}")]
    if report.drift and not first:
        parts.append(
            Text(f"Free-running drift after {len(report.drift)} steps: {report.drift[-1]:.2g}")
        )
    parts += [] if first else map(Text, method_lines(report))
    renamed = [
        f"{p['reference']} = {p['candidate']}, by {p['matched_by']}"
        for p in report.pairing
        if p["reference"] != p["candidate"]
    ]
    for name, stage in report.stages.items():
        if len(stage.reason) > _SHORT and (report.first_difference or not stage.is_left_out):
            parts.append(Text(f"{stage.result.capitalize()}: {name}, since {stage.reason}"))
    parts += _listed("Paired", renamed) + _listed("Not compared", report.not_compared)
    if (scope := scope_line(report)) and not first:
        parts.append(Text(scope))
    if left_out := left_out_line(report):
        parts.append(Text(f"Could not compare: {left_out}.", "bold red"))
    return Group(*parts)


def as_text(report: Findings) -> str:
    text = io.StringIO()
    Console(file=text, width=WIDTH, color_system=None).print(renderable(report), soft_wrap=True)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _listed(title: str, items: list[str]) -> list[Text]:
    lines = [Text(f"{title}: {item}") for item in items[:_LISTED]]
    if items[_LISTED:]:
        lines[-1].append(f" (and {len(items) - _LISTED} more, in the JSON and HTML reports)")
    return lines
