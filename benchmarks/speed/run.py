"""The speed benchmark: prints the tables of docs/performance.md.

Each measurement is a fresh process. Within a round the contestants take turns, so that a slow
spell of the machine falls on all of them.
"""

from __future__ import annotations

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Length(NamedTuple):
    """What takes a few seconds."""

    steps: int  # under a Session
    modern_steps: int
    batches: int  # to predict


WORKLOADS = {
    "mlp": Length(3000, 60000, 5000),
    "cnn": Length(400, 600, 600),
    "bert": Length(100, 100, 100),
    "lstm": Length(300, 600, 600),
    "wide": Length(600, 1200, 1500),
    "conv1d": Length(200, 200, 400),
    "attention": Length(200, 300, 400),
    "softmax": Length(200, 300, 400),
    "depthwise": Length(100, 100, 200),
    "mlp-plain": Length(3000, 40000, 5000),
}
CONTESTANTS = ("tf1", "legacy", "modern", "jit=False", "port", "floor")
HAND_PORTED = ("mlp", "cnn", "bert", "lstm", "wide")
DEPTHS = (2, 24)
TF1 = os.environ.get("TF1_PYTHON", Path(__file__).parents[2] / ".venv-tf1" / "bin" / "python")
Figures = dict[str, float]
Results = dict[tuple[str, str], list[Figures]]


def measure(*call: Any) -> Figures:
    python = TF1 if "tf1" in call else sys.executable
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(
            [python, Path(__file__).with_name("measure.py"), json.dumps(call)],
            env={**os.environ, "TMPDIR": scratch},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(f"{call} failed:\n{done.stderr[-3000:]}")
    print(call, done.stdout.splitlines()[-1], file=sys.stderr, flush=True)
    return json.loads(done.stdout.splitlines()[-1])


def take_turn(workload: str, who: str, ports: Path, more: bool) -> Figures:
    length = WORKLOADS[workload]
    if who == "keras":
        return _best_fit(workload) if workload in HAND_PORTED else {}
    if who in ("port", "floor") and workload.endswith("-plain"):
        return {}
    if who == "floor":
        return measure("floor", workload)
    if who == "port":
        if not (ports / workload).exists():
            measure("write_port", workload, str(ports / workload))
        return measure("generated", str(ports / workload), length.steps)
    if who == "jit=False":
        return measure("backend", workload, who, min(length.modern_steps, 3 * length.steps), 0)
    steps = length.modern_steps if who == "modern" else length.steps
    return measure("backend", workload, who, steps, length.batches, more and who != "tf1")


def _best_fit(workload: str) -> Figures:
    """Keras's fit goes over a whole embedding table at each step."""
    steps = 10 if workload == "wide" else WORKLOADS[workload].steps
    settings = [(size, jit) for size in (1, min(steps, 100)) for jit in (False, True)]
    found = (measure("keras_fit", workload, steps, *each) for each in settings)
    return max(found, key=lambda figures: figures["train"])


def run(arguments: argparse.Namespace, ports: Path) -> Results:
    results: Results = collections.defaultdict(list)
    for _ in range(arguments.rounds):
        for name in arguments.workloads:
            for who in arguments.contestants:
                results[name, who].append(take_turn(name, who, ports, arguments.more))
        for depth in arguments.depths:
            for who in {*CONTESTANTS[:3]} & {*arguments.contestants}:
                results[f"bert, {depth} layers", who].append(measure("start_up", who, depth))
    return results


def report(results: Results) -> None:
    def over(*others: str) -> Callable[[Figures], float]:
        return lambda row: row["modern"] / max(row[each] for each in others)

    sessions, ratio = ("tf1", "legacy", "modern"), {"modern / legacy": over("legacy")}
    faster = {"modern / the faster": over("tf1", "legacy")}
    print_table(results, "Training, steps a second", "train", sessions, faster)
    choices = {
        "modern / jit=False": over("jit=False"),
        "floor / modern": lambda r: r["floor"] / r["modern"],
    }
    print_table(results, "Training, steps a second", "train", ("jit=False", "floor"), choices)
    ported = {"port / legacy": lambda row: row["port"] / row["legacy"]}
    print_table(results, "Training, steps a second", "train", ("port", "keras"), ported)
    for title, key in (
        ("Seconds to the first step", "first_step"),
        ("predict, batches a second", "predict"),
        ("Peak memory in training, MiB", "peak"),
        ("evaluate, batches a second", "evaluate"),
        ("Single-example predict with `reuse_model=True`, calls a second", "predict_one"),
    ):
        print_table(results, title, key, sessions, ratio)


def print_table(
    results: Results,
    title: str,
    key: str,
    columns: Sequence[str],
    ratios: dict[str, Callable[[Figures], float]],
) -> None:
    """Medians, each with half the range of its rounds."""
    rounds: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)
    for (name, who), found in results.items():
        if key in found[0]:
            rounds[name][who] = [each[key] for each in found]
    columns = [who for who in columns if any(who in row for row in rounds.values())]
    rows = [name for name, row in rounds.items() if row.keys() & columns]
    header = [title, *(who.replace("tf1", "TF 1.15") for who in columns), *ratios]
    lines = [header, ["---"] * len(header)]
    for name in rows:
        medians = {who: statistics.median(values) for who, values in rounds[name].items()}
        cells = [_cell(rounds[name].get(who, [])) for who in columns]
        lines.append([name, *cells, *(_ratio(each, medians) for each in ratios.values())])
    if rows:
        print(*("| " + " | ".join(line) + " |" for line in lines), "", sep="\n")


def _cell(values: Sequence[float]) -> str:
    middle = statistics.median(values or [1])
    return f"{_short(middle)} ±{(max(values) - min(values)) / 2 / middle:.0%}" if values else ""


def _ratio(formula: Callable[[Figures], float], medians: Figures) -> str:
    try:
        return _short(formula(medians))
    except KeyError:
        return ""


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--contestants", nargs="+", choices=[*CONTESTANTS, "keras"], default=CONTESTANTS
    )
    parser.add_argument(
        "--depths", nargs="*", type=int, default=DEPTHS, help="of BERT, for start-up"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--more", action="store_true", help="also evaluate, and single examples")
    with tempfile.TemporaryDirectory() as folder:
        report(run(parser.parse_args(), Path(folder)))
