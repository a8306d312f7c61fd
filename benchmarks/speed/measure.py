"""One measurement, in a process of its own. Prints JSON. run.py calls it."""

from __future__ import annotations

import json
import resource
import sys
import time
from typing import Any

BEGAN = time.perf_counter()


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def backend(workload: str, name: str, steps: int, other_steps: int) -> dict[str, float]:
    """A short run from a cold start, then the steady rates."""
    import estimators

    contestant = estimators.Contestant(workload.removesuffix("-plain"), name, "-plain" in workload)
    found = contestant.train(101)
    found.update(short_run=time.perf_counter() - BEGAN, peak=peak_mib())
    if steps > 100:
        found["train"] = contestant.train(1 + steps)["train"]
    if other_steps:
        found["evaluate"] = contestant.evaluate(max(steps, other_steps))
        found["predict"] = contestant.predict(other_steps)
        found["predict_one"] = contestant.predict_one(3 if name == "legacy" else 30)
    return found


def memory(workload: str, steps: int) -> dict[str, float]:
    import estimators

    estimators.Contestant(workload, "modern").train(steps)
    return {"peak": peak_mib()}


def start_up(name: str, layers: int) -> dict[str, float]:
    import estimators

    estimators.data.BERT["layers"] = layers
    return estimators.Contestant("bert", name).train(1)


def write_port(workload: str, folder: str) -> dict[str, float]:
    import estimators

    estimators.Contestant(workload, "modern").write_port(folder)
    return {}


def generated(folder: str, steps: int) -> dict[str, float]:
    import generated_port

    return {**generated_port.train(folder, steps), "peak": peak_mib()}


def port(kind: str, *arguments: Any) -> dict[str, float]:
    import ports

    found = getattr(ports, kind)(*arguments)
    return {**(found if isinstance(found, dict) else {"train": found}), "peak": peak_mib()}


if __name__ == "__main__":
    function, *given = json.loads(sys.argv[1])
    measures = (backend, memory, start_up, write_port, generated, port)
    print(json.dumps({f.__name__: f for f in measures}[function](*given)))
