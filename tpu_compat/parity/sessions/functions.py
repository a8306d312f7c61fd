"""Runs a Session program's graph without a Session: each of its runs becomes a `tf.function`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tpu_compat import internals, scopes
from tpu_compat.graph import ordering
from tpu_compat.graph.variable_uses import VariableNotes
from tpu_compat.modern import GraphRuntime
from tpu_compat.parity.reference.messages import Arrays
from tpu_compat.parity.sessions import runs
from tpu_compat.parity.sessions.machines import Machine
from tpu_compat.parity.sessions.runs import Run
from tpu_compat.types import Element, Graph, Tensor


def is_read_last(run: Run, element: Element) -> bool:
    """A reference variable hands out its own buffer, so it is fetched as the run leaves it."""
    name = run.variable_at(element)
    return bool(
        name and VariableNotes.of(run.graph.get_operation_by_name(name)).stands_for_reference
    )


class FunctionMachine(Machine):
    """For a graph that was built under `for_functions`."""

    has_races = False

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        with scopes.eager():
            self._runtime = GraphRuntime(
                graph, tf2.distribute.OneDeviceStrategy("CPU:0"), pinning=False
            )
        self._traced: set[tuple[str, ...]] = set()

    def execute(
        self, elements: Sequence[Element], feeds: Sequence[tuple[Tensor, Any]] = ()
    ) -> list[Any]:
        values = {tensor.name: value for tensor, value in feeds}
        wanted = [*{e.name: e for e in elements if e.name not in values}.values()]
        key = *(each.name for each in wanted), "", *values
        if wanted:
            is_new = key not in self._traced
            with ordering.for_one_run(wanted) if is_new else contextlib.nullcontext():
                found = self._runtime.run(wanted, values)
            self._traced.add(key)
            tensors = (each.name for each in wanted if not isinstance(each, tf.Operation))
            values |= {name: value.numpy() for name, value in zip(tensors, found)}
        return [values.get(each.name) for each in elements]

    def state(self) -> dict[str, np.ndarray]:
        found = {}
        with scopes.eager():
            for name, variable in runs.variables_of(self.graph).items():
                with contextlib.suppress(
                    tf.errors.FailedPreconditionError, tf.errors.NotFoundError
                ):
                    found[name] = np.array(self._runtime.read(variable.op).numpy())
        return found

    def load(self, values: Arrays) -> None:
        for name, variable in runs.variables_of(self.graph).items():
            if name in values:
                self._runtime.write(variable.op, values[name])

    def compute(
        self, run: Run, elements: Sequence[Element], given: Sequence[np.ndarray]
    ) -> list[Any]:
        """A variable that is fed has that value for this one run."""
        variables, pairs = runs.variables_of(self.graph), zip(run.feeds, given)
        fed = {name: value for tensor, value in pairs if (name := run.variable_at(tensor))}
        reads = {
            n: internals.graphs.as_element(variables[n])
            for n in {*fed, *run.touches}.intersection(variables)
        }
        kept = dict(zip(fed, self.execute([reads[name] for name in fed])))
        self.load(fed)
        own = [reads.get(run.variable_at(each) or "", each) for each in elements]
        values = super().compute(run, own, given)
        last = [
            at
            for at, each in enumerate(elements)
            if runs.is_among(each, run.fetches) and is_read_last(run, each)
        ]
        for at, value in zip(last, self.execute([own[at] for at in last])):
            values[at] = value
        self.load(kept)
        return values
