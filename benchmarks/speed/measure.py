"""One measurement, in a process of its own, which run.py starts. See turns.py."""

from __future__ import annotations

import json
import resource
import sys
from types import SimpleNamespace


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def backend(model: SimpleNamespace, name: str) -> dict[str, float]:
    import estimators

    contestant = estimators.Contestant(model, name)
    found = {**contestant.train(), "peak": peak_mib()}
    return {**found, "predict": contestant.predict()} if name in ("legacy", "modern") else found


def floor(model: SimpleNamespace) -> dict[str, float]:
    import floors

    return {"rate": floors.steps_a_second(model)}


def write_port(model: SimpleNamespace, folder: str, target: str) -> dict[str, float]:
    import estimators

    estimators.Contestant(model, "modern").write_port(folder, target)
    return {}


def generated(_: SimpleNamespace, folder: str) -> dict[str, float]:
    import generated_port

    return generated_port.train(folder)


if __name__ == "__main__":
    function, settings, *given = json.loads(sys.argv[1])
    measure = {f.__name__: f for f in (backend, floor, write_port, generated)}[function]
    sys.stdout = sys.stderr
    print(json.dumps(measure(SimpleNamespace(**settings), *given)), file=sys.__stdout__, flush=True)
