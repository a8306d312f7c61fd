"""One measurement, in a process of its own. Prints JSON. run.py calls it."""

from __future__ import annotations

import json
import resource
import sys
from typing import Any


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def backend(
    workload: str, name: str, steps: int, batches: int, more: bool = False
) -> dict[str, float]:
    """Trains from a cold start, and then predicts so many batches."""
    import estimators

    contestant = estimators.Contestant(workload, name)
    found = {**contestant.train(1 + steps), "peak": peak_mib()}
    if batches:
        found["predict"] = contestant.predict(batches)
    if more:
        found["evaluate"] = contestant.evaluate(batches)
        found["predict_one"] = contestant.predict_one(3 if name == "legacy" else 30)
    return found


def floor(workload: str) -> dict[str, float]:
    import floors

    return {"train": floors.steps_a_second(workload)}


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


def keras_fit(*arguments: Any) -> dict[str, float]:
    import ports

    return {**ports.fit(*arguments), "peak": peak_mib()}


if __name__ == "__main__":
    function, *given = json.loads(sys.argv[1])
    measures = (backend, floor, start_up, write_port, generated, keras_fit)
    print(json.dumps({f.__name__: f for f in measures}[function](*given)))
