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
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

# Steps that take a few seconds: for training on legacy, on modern and in a port, and for the other modes.
STEPS = {
    "mlp": (2000, 40000, 4000, 3000),
    "cnn": (100, 200, 100, 300),
    "bert": (100, 100, 20, 100),
    "lstm": (200, 300, 200, 500),
    "wide": (500, 500, 10, 1000),
    "mlp-plain": (2000, 20000, 0, 0),
}
Results = dict[tuple[str, str], list[dict[str, float]]]


def measure(*call: Any) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(
            [sys.executable, Path(__file__).with_name("measure.py"), json.dumps(call)],
            env={**os.environ, "TMPDIR": scratch},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(f"{call} failed:\n{done.stderr[-3000:]}")
    print(call, done.stdout.splitlines()[-1], file=sys.stderr, flush=True)
    return json.loads(done.stdout.splitlines()[-1])


def best_keras_setting(workload: str) -> tuple[int, bool]:
    steps = STEPS[workload][2]
    settings = [(size, jit) for size in (1, min(steps // 2, 100)) for jit in (False, True)]
    return max(settings, key=lambda s: measure("port", "fit", workload, steps // 2, *s)["train"])


def compare(workloads: Sequence[str], rounds: int, scratch: Path) -> None:
    for name in (each for each in workloads if STEPS[each][2]):
        measure("write_port", name, str(scratch / name))
    settings = {name: best_keras_setting(name) for name in workloads if STEPS[name][2]}
    results: Results = collections.defaultdict(list)
    for _ in range(rounds):
        for name in workloads:
            legacy, modern, port, other = STEPS[name]
            results[name, "legacy"].append(measure("backend", name, "legacy", legacy, other))
            results[name, "modern"].append(measure("backend", name, "modern", modern, other))
            if port:
                results[name, "port"].append(measure("generated", str(scratch / name), legacy))
                results[name, "keras"].append(measure("port", "fit", name, port, *settings[name]))
                results[name, "tape"].append(measure("port", "tape_loop", name, port))
            if name == "bert":
                results[name, "floor"].append(measure("port", "bert_floor", 50))
    everyone = ("legacy", "modern", "port", "keras", "tape")
    for title, key, columns in (
        ("Training, steps a second", "train", everyone),
        ("evaluate, batches a second", "evaluate", everyone[:2]),
        ("predict, batches a second", "predict", everyone[:2]),
        (
            "Single-example predict with `reuse_model=True`, calls a second",
            "predict_one",
            everyone[:2],
        ),
        ("Seconds to the first step", "first_step", everyone),
        ("Seconds for 101 steps, from the start of the process", "short_run", everyone[:2]),
        ("Seconds for 101 steps, in train() alone", "train_call", everyone[:2]),
        ("Peak memory in training, MiB", "peak", everyone),
    ):
        rows = (_row(results, name, key, columns) for name in workloads)
        print_table([title, *columns, "modern / legacy"], filter(None, rows))
    print("Keras's best (steps_per_execution, jit_compile):", settings)
    if "bert" in workloads:
        floor, modern = (_median(results["bert", who], "train") for who in ("floor", "modern"))
        print(
            f"BERT's step on modern takes {floor / modern:.1f} times as long as its matrix products."
        )


def scaling(workloads: Sequence[str]) -> None:
    """Single runs: memory over ten times the steps, start-up by depth, and --help."""
    lengths = {name: STEPS[name][1] // 2 for name in workloads if STEPS[name][2]}
    print_table(
        ["Modern's peak memory, MiB", "N", "N steps", "10 N steps"],
        (
            [name, n, *(f"{measure('memory', name, k * n)['peak']:.0f}" for k in (1, 10))]
            for name, n in lengths.items()
        ),
    )
    depths = (2, 6, 12, 24) if "bert" in workloads else ()
    print_table(
        ["Seconds to the first step, by BERT's layers", *depths],
        (
            [who, *(f"{measure('start_up', who, d)['first_step']:.1f}" for d in depths)]
            for who in ("legacy", "modern")
        ),
    )
    began = time.perf_counter()
    subprocess.run(
        [Path(sys.executable).with_name("tpu-compat"), "--help"], capture_output=True, check=True
    )
    print(f"tpu-compat --help takes {time.perf_counter() - began:.2f} s.")


def print_table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(
        "", *("| " + " | ".join(map(str, line)) + " |" for line in lines), "", sep="\n", flush=True
    )


def _row(results: Results, name: str, key: str, columns: Sequence[str]) -> list[str] | None:
    """Medians, each with half the range of its rounds."""
    if key not in results[name, "legacy"][0]:
        return None
    cells = []
    for who in columns:
        values = [found[key] for found in results[name, who]]
        middle = statistics.median(values or [1])
        cells.append(
            f"{_short(middle)} ±{(max(values) - min(values)) / 2 / middle:.0%}" if values else ""
        )
    ratio = _median(results[name, "modern"], key) / _median(results[name, "legacy"], key)
    return [name, *cells, _short(ratio)]


def _median(rounds: Sequence[dict[str, float]], key: str) -> float:
    return statistics.median(found[key] for found in rounds)


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["compare", "scaling"], help="default: both")
    arguments = parser.parse_args()
    if arguments.only != "scaling":
        with tempfile.TemporaryDirectory() as folder:
            compare(arguments.workloads, arguments.rounds, Path(folder))
    if arguments.only != "compare":
        scaling(arguments.workloads)
