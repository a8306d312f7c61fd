"""The speed benchmark: prints the tables of docs/performance.md.

Each measurement is a fresh process. The contestants take turns on one variant of a workload, and each
ratio is taken within a variant.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import turns
import variants

CONTESTANTS = ("legacy", "tf1", "modern", "jit=False", "port", "jax")
TARGETS = {"port": "tensorflow", "jax": "jax"}
TF1 = os.environ.get("TF1_PYTHON", Path(__file__).parents[2] / ".venv-tf1" / "bin" / "python")
Figures = dict[str, float]
Variant = dict[str, Figures]  # by contestant
Ratio = Callable[[Variant], float]


def start(who: str, scratch: str, *call: Any) -> subprocess.Popen[str]:
    python, script = TF1 if who == "tf1" else sys.executable, Path(__file__).with_name("measure.py")
    with open(Path(scratch, f"{who}.log"), "w") as log:
        return subprocess.Popen(
            [python, script, json.dumps(call, default=vars)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**os.environ, "TMPDIR": scratch},
            text=True,
        )


def measure(calls: Mapping[str, Sequence[Any]]) -> Variant:
    """`calls` has a function of measure.py and its arguments, by contestant."""
    with tempfile.TemporaryDirectory() as scratch:
        found = turns.in_turn({who: start(who, scratch, *call) for who, call in calls.items()})
        for who in calls.keys() - found.keys():
            ending = Path(scratch, f"{who}.log").read_text(errors="replace")[-1000:]
            print(f"{calls[who]} failed, and is left out:\n{ending}", file=sys.stderr)
    return found


def run(arguments: argparse.Namespace, ports: Path) -> dict[str, list[Variant]]:
    chosen = [(name, seed) for seed in arguments.seeds for name in arguments.workloads]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:  # writing the ports is not timed
        for name, seed in chosen:
            for who, target in TARGETS.items():
                port, model = ports / f"{name}-{seed}-{who}", variants.variant(name, seed)
                if who in arguments.contestants and not port.exists():
                    pool.submit(measure, {who: ["write_port", model, str(port), target]})
    results: dict[str, list[Variant]] = {name: [] for name in arguments.workloads}
    for name, seed in chosen:
        model = variants.variant(name, seed)
        calls = {who: ["generated", model, str(ports / f"{name}-{seed}-{who}")] for who in TARGETS}
        calls["floor"] = ["floor", model]
        found = measure({w: calls.get(w, ["backend", model, w]) for w in arguments.contestants})
        print(json.dumps([seed, vars(model), found]), file=sys.stderr, flush=True)
        results[name].append(found)
    return results


def over(key: str, who: str, *others: str) -> Ratio:
    return lambda row: row[who][key] / max(row[each][key] for each in others)


def report(results: Mapping[str, Sequence[Variant]]) -> None:
    sessions = ("tf1", "legacy")
    training: dict[str, Ratio] = {
        "baseline, steps a second": lambda row: max(row[each]["rate"] for each in sessions),
        "modern": over("rate", "modern", *sessions),
        "modern / jit=False": over("rate", "modern", "jit=False"),
        "port": over("rate", "port", *sessions),
        "JAX port": over("rate", "jax", *sessions),
        "floor": over("rate", "floor", *sessions),
    }
    for column, medians in print_table(results, "Training", training, min).items():
        if column.endswith("port") and (others := [v for k, v in medians.items() if k != "mlp"]):
            mean = statistics.geometric_mean(others)
            print(f"{column}: geometric mean of {len(others)} medians {mean:.3g}\n")
    waiting: dict[str, Ratio] = {
        "legacy's first step, s": lambda row: row["legacy"]["first_step"],
        "modern's / legacy's": over("first_step", "modern", "legacy"),
        "modern's whole start-up, s": lambda row: row["modern"]["start_up"],
        "port's, s": lambda row: row["port"]["start_up"],
        "JAX port's, s": lambda row: row["jax"]["start_up"],
        "peak memory, modern / legacy": over("peak", "modern", "legacy"),
    }
    print_table(results, "Start-up and memory", waiting, max)
    print_table(results, "predict", {"modern / legacy": over("predict", "modern", "legacy")}, min)


def print_table(
    results: Mapping[str, Sequence[Variant]],
    title: str,
    columns: Mapping[str, Ratio],
    worst: Callable[[Sequence[float]], float],
) -> dict[str, Figures]:
    """A cell is the median of a workload's variants, and then the worst. Returns the medians."""
    cells = {
        column: {name: found for name, rows in results.items() if (found := _each(ratio, rows))}
        for column, ratio in columns.items()
    }
    cells = {column: by_name for column, by_name in cells.items() if by_name}
    lines = [[title, *cells], ["---"] * (1 + len(cells))]
    for name, rows in results.items():
        row = (by_name.get(name, []) for by_name in cells.values())
        lines.append([name, *(_cell(each, worst, len(rows)) for each in row)])
    if cells:
        print(*("| " + " | ".join(line) + " |" for line in lines), "", sep="\n")
    return {
        column: {name: statistics.median(each) for name, each in by_name.items()}
        for column, by_name in cells.items()
    }


def _each(ratio: Ratio, rows: Sequence[Variant]) -> list[float]:
    found = []
    for row in rows:
        try:
            found.append(ratio(row))
        except KeyError:  # a contestant that was not asked for, or that failed
            continue
    return found


def _cell(values: Sequence[float], worst: Callable[[Sequence[float]], float], asked: int) -> str:
    if not values:
        return ""
    middle, end = (
        f"{each:.0f}" if each >= 100 else f"{each:.3g}"
        for each in (statistics.median(values), worst(values))
    )
    return f"{middle} ({end})" + f", {len(values)} of {asked}" * (len(values) < asked)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=variants.CHOICES, default=[*variants.CHOICES])
    add("--contestants", nargs="+", choices=[*CONTESTANTS, "floor"], default=CONTESTANTS)
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="one for each variant")
    add("--ports", type=Path, help="a folder that keeps the ports for another run")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report(run(given, given.ports or Path(folder)))
