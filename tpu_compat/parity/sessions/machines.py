"""Takes one run of a script's graph from a given state, with keyed draws and tapped gradients.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.parity.reference import initialisers
from tpu_compat.parity.reference.input_conditions import ScriptConditions
from tpu_compat.parity.sessions import runs
from tpu_compat.parity.sessions.runs import Run
from tpu_compat.parity.sessions.switches import SwitchTaps
from tpu_compat.parity.sessions.taps import GradientTaps
from tpu_compat.types import Element, Graph, Op, Session, Tensor

if TYPE_CHECKING:
    from tpu_compat.parity.draws.drawn import Drawn
    from tpu_compat.parity.draws.sites import Choice
    from tpu_compat.parity.reference.messages import Arrays
    from tpu_compat.parity.sessions.taps import Taken


@dataclasses.dataclass
class Outcome:
    """What one side gave in one run."""

    results: list[Any]  # for each fetch. None for an op, a summary, or what is not returned
    scalars: dict[str, np.ndarray]
    gradients: Taken
    drawn: list[Drawn]
    extras: list[Any] = dataclasses.field(default_factory=list)
    replicas: int = 1
    has_flipped: bool = False  # a switch was set as the reference's


class Probes:
    """What goes into a script's graphs as it builds them."""

    def __init__(self) -> None:
        self.conditions, self.gradients = ScriptConditions(), GradientTaps()
        self.draws, self.switches = self.conditions.draws, SwitchTaps()

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        def name_of(source: Any) -> str | None:
            return source.op.name if isinstance(source, tf2.Variable) else None

        with self.conditions.building(), self.gradients.building(name_of), self.switches.building():
            yield


class Machine:
    """Runs a graph in the script's own Session."""

    has_races = True

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.session: Session = None

    def execute(
        self, elements: Sequence[Element], feeds: Sequence[tuple[Tensor, Any]] = ()
    ) -> list[Any]:
        """A value for each element, which is None for an op."""
        return internals.sessions.execute(self.session, elements, feeds)

    def state(self) -> dict[str, np.ndarray]:
        """Of the variables that have a value."""
        wanted = {
            n: internals.graphs.as_element(v) for n, v in runs.variables_of(self.graph).items()
        }
        with contextlib.suppress(tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            return dict(zip(wanted, map(np.array, self.execute([*wanted.values()]))))
        found = {}
        for name, tensor in wanted.items():
            with contextlib.suppress(tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
                found[name] = np.array(self.execute([tensor])[0])
        return found

    def load(self, values: Arrays) -> None:
        """Through the initialisers, since the graph may be finalised."""
        variables = runs.variables_of(self.graph)
        todo = [name for name in values if name in variables]
        while todo:  # two variables may start from one tensor
            starts = {name: walk.op_of(variables[name].initializer) for name in todo}
            names = [*{op.inputs[1].name: name for name, op in starts.items()}.values()]
            ops = [starts[name] for name in names]
            self.execute(ops, [(op.inputs[1], values[name]) for op, name in zip(ops, names)])
            todo = [name for name in todo if name not in names]

    def initial_values(self, names: Sequence[str]) -> tuple[Arrays, dict[str, str]]:
        """What the initialisers give from fixed draws, and whether they draw at all."""
        variables = runs.variables_of(self.graph)
        with initialisers.of(self.graph, {name: variables[name] for name in names}) as found:
            return dict(found.values(keyed=True)), found.origins(None, None)

    def pull(self, run: Run, feeds: Sequence[tuple[Tensor, Any]]) -> list[np.ndarray]:
        """Start the run's iterators if it does so, and take its batches."""
        self.execute(run.set_up, feeds)
        return self.execute(run.pulled, feeds)

    def compute(
        self, run: Run, elements: Sequence[Element], given: Sequence[np.ndarray]
    ) -> list[Any]:
        """`given` has a value for each feed, and then for each tensor that the run pulls."""
        own = [each for each in elements if not runs.is_among(each, run.set_up)]
        values = self.execute(own, [*zip([*run.feeds, *run.pulled], given)])
        by_name = {each.name: value for each, value in zip(own, values)}
        return [by_name.get(each.name) for each in elements]

    def take(
        self,
        run: Run,
        probes: Probes,
        given: Sequence[np.ndarray],
        choices: Mapping[int, Choice],
        imposed: Taken | None = None,
        scale: float = 1.0,
        extras: Sequence[Element] = (),
    ) -> Outcome:
        scalars = run.scalars()
        wanted = [*run.fetches, *scalars.values()]
        own = probes.draws.among(set(run.ops))
        # A loss that is fetched beside its update may race with it. Such values are taken first.
        early = [
            each
            for each in wanted
            if run.writes and run.is_repeatable and not isinstance(each, tf.Operation)
            if not (runs.is_summary(each) or run.waits_for_a_write(each))
            if not (run.variable_at(each) and runs.is_among(each, run.fetches))
        ]
        racing = run.racing_writes() if self.has_races and run.is_repeatable else {}
        # A second write, such as WGAN's clip, would race with the backward pass too.
        apart = {
            each.name: name
            for name, ops in racing.items()
            for each in run.fetches
            if walk.op_of(each) in ops[1:] and runs.written_by(walk.ancestors([each])) == [name]
        }
        try:
            probes.draws.use(choices)
            with probes.gradients.noting(imposed, scale):
                one_by_one = self._after_racing_writes(run, racing, given)
            with probes.gradients.noting(imposed, scale):
                settled = dict(zip((e.name for e in early), self.compute(run, early, given)))
            probes.draws.use(choices)
            with probes.gradients.noting(imposed, scale) as taken:
                rest = [each for each in (*wanted, *extras) if each.name not in apart]
                by_name = dict(zip((e.name for e in rest), self.compute(run, rest, given)))
            drawn = [each for each in probes.draws.drawn() if each["site"] in own]
        finally:
            probes.draws.use({})
        self.load(one_by_one)
        by_name.update(settled)
        tensors = (each.name for each in wanted if not isinstance(each, tf.Operation))
        by_name.update({name: one_by_one[apart[name]] for name in tensors if name in apart})
        found: list[Any] = [by_name.get(each.name) for each in wanted]
        results, numbers = found[: len(run.fetches)], found[len(run.fetches) :]
        others = [by_name[each.name] for each in extras]
        return Outcome(results, dict(zip(scalars, numbers)), taken, drawn, others)

    def _after_racing_writes(
        self, run: Run, racing: Mapping[str, Sequence[Op]], given: Sequence[np.ndarray]
    ) -> Arrays:
        """What they leave if each ends before the next begins, as for a batch norm that runs twice."""
        before, found = self.state() if racing else {}, {}
        for turn in range(max(map(len, racing.values()), default=0)):
            writes = {name: ops[turn] for name, ops in racing.items() if ops[turn:]}
            self.compute(run, [*writes.values()], given)
            after = self.state()
            found.update({name: after[name] for name in writes})
            self.load({**{name: before[name] for name in changed(before, after)}, **found})
        self.load({name: before[name] for name in found})
        return found


def changed(before: Arrays, after: Arrays) -> dict[str, np.ndarray]:
    def is_same(one: np.ndarray, other: np.ndarray) -> bool:
        is_text = one.dtype.hasobject
        return one.shape == other.shape and bool(
            (one == other).all() if is_text else one.tobytes() == other.tobytes()
        )

    return {n: v for n, v in after.items() if n not in before or not is_same(before[n], v)}


def counters_in(run: Run, state: Arrays) -> list[str]:
    """The whole numbers that it reads, such as the global step."""
    return [
        n for n in run.touches if n in state and not state[n].ndim and state[n].dtype.kind == "i"
    ]


def op_named(run: Run, name: str) -> list[Any]:
    return [op for op in run.ops if walk.variable_name(op) == name]
