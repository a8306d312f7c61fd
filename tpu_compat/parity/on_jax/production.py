"""Runs a port for JAX as its train.py does: with its own Steps, on its own batches."""

from __future__ import annotations

import itertools

import numpy as np

from tpu_compat.parity.candidate.production import Result, by_batch
from tpu_compat.parity.draws.sites import Sites
from tpu_compat.parity.on_jax.loaded import LoadedPort
from tpu_compat.parity.reference.messages import Arrays


class JaxProduction:
    """As candidate.production.Production. A call of the loop takes at most `most_steps`."""

    def __init__(self, port: LoadedPort, mode: str, most_steps: int) -> None:
        self._port, self._most, self.draws = port, most_steps, Sites()
        self._dataset = port.dataset(mode)[0]

    def _begin(self, start: Arrays) -> None:
        port = self._port
        port.interception.sites = self.draws
        port.loop.assign_all(port.state, port.first)
        port.load(start)

    def train(self, start: Arrays, steps: int, advance: int, last_step: int) -> Result:
        port, taken, calls = self._port, 0, 0
        self._begin(start)
        training = port.loop.Steps(port.devices, port.trainer)
        for at, each in enumerate(training.compiled, 1):
            each.function = port.keyed(each.function, at % len(training.compiled))
        training.begin(self._dataset)
        while taken < (2 if advance else 1) * steps:
            left = last_step - int(port.trainer.global_step.value) if advance else steps - taken
            more = training.take(min(left, self._most))[0] if left > 0 else 0
            if not more:
                break
            taken, calls = taken + more, calls + 1
        values = {name: np.array(each) for name, each in port.built.variables.items()}
        return Result(
            values, taken, f"{steps} steps in {calls} call{'s' * (calls != 1)} of the training loop"
        )

    def evaluate(self, start: Arrays, steps: int) -> Result:
        port = self._port
        self._begin(start)
        evaluator, forward = port.task.loop.evaluator(port.model), port.compiled["eval"]
        count = port.keyed(port.loop.count_batches, 256)(
            evaluator, forward, self._dataset.take(steps)
        )
        metrics = {name: np.asarray(each)[()] for name, each in evaluator.results().items()}
        return Result(metrics, count, f"{steps} batches in the evaluation loop")

    def predict(self, start: Arrays, steps: int) -> Result:
        port = self._port
        self._begin(start)
        outputs = itertools.islice(
            port.loop.predictions_of(port.compiled["infer"], self._dataset), steps
        )
        batches = [*map(port.predictions_in, outputs)]
        return Result(by_batch(batches), len(batches), f"{steps} batches in the predictor")
