"""What one `Session.run` is fed, takes from an input, writes and fetches.

The graph may have TF 1.15's reference variables or resource variables. The answers are the same.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching
from tpu_compat.errors import UnsupportedError
from tpu_compat.graph import walk
from tpu_compat.internals.graphs import position
from tpu_compat.internals.sessions import Request
from tpu_compat.parity.sessions import lines
from tpu_compat.parity.sessions.lines import Line
from tpu_compat.types import Element, Graph, Op, Session, Tensor, Variable

_ASSIGNS = re.compile(r"Assign(Add|Sub)?(VariableOp)?$")
_PASSES_ON = ("RefSwitch", "RefEnter", "RefIdentity", "IsVariableInitialized")
_SETS_UP = re.compile(
    r"MakeIterator|InitializeTable|LookupTableImport|IteratorToStringHandle|QueueClose"
)
_OTHER_STATE = re.compile(
    r"PyFunc|Enqueue|Dequeue|Iterator|Reader|LookupTable(Insert|Remove)|Accumulator|Stage|^Write|^Save"
)
_EPOCHS = re.compile(r"limit_epochs(_\d+)?/epochs$")
_OURS = re.compile(r"keyed_draw|gradient_tap|switch_tap")
_GRADIENTS = re.compile(r"/grad_ys_\d")  # where each backward pass begins


def variables_of(graph: Graph) -> dict[str, Variable]:
    """Without those in which a queue's thread counts its epochs."""
    keys = (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.LOCAL_VARIABLES)
    found = {each.op.name: each for key in keys for each in graph.get_collection(key)}
    return {name: each for name, each in found.items() if not _EPOCHS.search(name)}


def local_names(graph: Graph) -> set[str]:
    return {each.op.name for each in graph.get_collection(tf.GraphKeys.LOCAL_VARIABLES)}


def written_by(ops: Iterable[Op]) -> list[str]:
    """The names of the variables, of either kind, that `ops` change."""
    names: list[str | None] = []
    for op in (each for each in ops if each.type not in _PASSES_ON):
        names += map(walk.variable_name, walk.written_by([op]))
        for tensor in internals.graphs.references_taken(op):
            while tensor.op.type not in walk.VARIABLE_OPS and tensor.op.inputs:
                tensor = tensor.op.inputs[0]
            names.append(walk.variable_name(tensor.op))
    return [name for name in dict.fromkeys(names) if name]


def has_other_state(ops: Iterable[Op]) -> bool:
    """Whether running them twice does what loading the variables cannot undo."""
    nodes = (node for op in ops if op.type != "Const" for node in walk.nodes_of(op))
    return any(_OTHER_STATE.search(node.op) and not _OURS.search(node.name) for node in nodes)


def is_among(element: Element, others: Iterable[Element]) -> bool:
    """`in` would compare the values of two tensors."""
    return any(element is each for each in others)


def is_summary(element: Element) -> bool:
    return not isinstance(element, tf.Operation) and "Summary" in element.op.type


class Run:
    """One statement's way of running the graph. Its calls differ only in the values that are fed.

    Attributes:
      fetches: the script's own, flat. A hook's come beside them.
      feeds: in the order of their building, which another TensorFlow keeps.
      pulls: the ops that take a batch from an iterator or a queue. What they give counts as fed.
    """

    def __init__(
        self, line: Line | None, request: Request, built_before: int, is_again: bool = False
    ) -> None:
        """Ops after `built_before` were made for this call, as in `sess.run(tf.assign(rate, 0.1))`.

        `is_again`: it initialises variables that earlier runs have changed.
        """
        self.line, self.request, self.graph = line, request, request.graph
        self.fetches = request.own_fetches
        variables = variables_of(self.graph)
        self._variables = {internals.graphs.as_element(v).name: n for n, v in variables.items()}  # type: ignore[union-attr]
        self._variables.update({walk.handle_of(v).name: n for n, v in variables.items()})
        given = [tensor for tensor, _ in request.feeds]
        everything = _ancestors(self.fetches, {tensor.name for tensor in given})
        starts = {walk.op_of(each.initializer): name for name, each in variables.items()}
        self._starts = starts.keys() & everything
        self.initialises = {starts[op] for op in self._starts}
        self.constants = [
            op.inputs[1]
            for op in everything
            if _ASSIGNS.match(op.type) and position(op) > built_before and op not in self._starts
            if op.inputs[1].op.type == "Const" and not any(op.inputs[1] is each for each in given)
            if len(written_by(everything)) == 1
        ]
        self.feeds = sorted([*given, *self.constants], key=lambda t: (self._turn(t), t.value_index))
        self.pulls = sorted(filter(_is_pull, everything), key=position)
        self.pulled = [tensor for op in self.pulls for tensor in op.outputs]
        self.set_up = [op for op in everything if _SETS_UP.match(op.type)]
        cut = {tensor.name for tensor in (*self.feeds, *self.pulled)}
        self.given = cut
        own = [each for each in self.fetches if walk.op_of(each) not in self.set_up]
        self.ops = [op for op in _ancestors(own, cut) if op not in self.pulls]
        self.writes = [name for name in written_by(self.ops) if name in variables]
        self.touches = sorted(variables.keys() & map(walk.variable_name, self.ops))
        self.is_repeatable = not has_other_state(self.ops)
        nodes = [node for op in self.ops if op.type != "Const" for node in walk.nodes_of(op)]
        self.takes_gradients = any(_GRADIENTS.search(node.name) for node in nodes)
        is_updating = any("Apply" in node.op or "gradient_tap" in node.name for node in nodes)
        self.trains = is_updating or self.takes_gradients and bool(self.writes)
        self.is_the_scripts = bool(
            line and not line.by_tensorflow and variables and self._computes(is_again)
        )
        self.only_reads = bool(self.touches and not self.writes)
        self.restores = any(op.type.startswith("Restore") for op in self.ops)
        self.saves = any(op.type.startswith("Save") for op in self.ops)

    def _computes(self, is_again: bool) -> bool:
        """Otherwise it only sets something up. Clearing the metrics or the slots is a run too."""
        if self._starts and not any(map(self.uses, (t for t, _ in self.request.feeds))):
            weights = {each.op.name for each in self.graph.get_collection("trainable_variables")}
            is_partial = is_again and not weights <= self.initialises
            is_local = self.initialises <= local_names(self.graph)
            return is_partial or is_local and all(op.type == "MakeIterator" for op in self.set_up)
        if self.pulls or self.writes or self.touches and not self._asks_what_has_a_value():
            return True
        has_result = any(
            not isinstance(e, tf.Operation) and e.dtype != tf.string for e in self.fetches
        )
        return has_result and not self.set_up and not self.touches

    def _asks_what_has_a_value(self) -> bool:
        return any("Initialized" in op.type for op in self.ops)

    def _turn(self, tensor: Tensor) -> int:
        name = self.variable_at(tensor)
        return position(self.graph.get_operation_by_name(name) if name else tensor.op)

    def variable_at(self, element: Element) -> str | None:
        """The variable that is meant, where a variable itself is fetched or fed."""
        return self._variables.get(element.name)

    def uses(self, tensor: Tensor) -> bool:
        """Of a feed. One that only chooses an iterator is not used."""
        return self.variable_at(tensor) in self.touches or walk.uses(
            self.ops, self.fetches, [tensor]
        )

    def values_in(self, request: Request) -> list[np.ndarray]:
        """For each of `feeds`."""
        fed = {tensor.name: value for tensor, value in request.feeds}
        return [
            fed[each.name] if each.name in fed else tf.make_ndarray(each.op.get_attr("value"))
            for each in self.feeds
        ]

    def flags_in(self, values: Sequence[np.ndarray]) -> list[bool | None]:
        """The value of each feed that is a switch such as `is_training`, and None for the others."""
        return [
            bool(value) if tensor.dtype == tf.bool and not np.ndim(value) else None
            for tensor, value in zip(self.feeds, values)
        ]

    def scalars(self, among: Iterable[Element] | None = None) -> dict[str, Tensor]:
        """What its summaries report as single numbers, by tag."""
        found, todo = {}, [each.op for each in among or self.fetches if is_summary(each)]
        for op in todo:
            if op.type == "MergeSummary":
                todo += [tensor.op for tensor in op.inputs]
            elif op.type == "ScalarSummary" and op.inputs[0].op.type == "Const":
                above = _ancestors([op.inputs[1]], self.given)
                if not any(_GRADIENTS.search(e.name) or "Queue" in e.type for e in above):
                    tag = tf.make_ndarray(op.inputs[0].op.get_attr("value")).item()
                    found[tf.compat.as_str(tag)] = op.inputs[1]
        return found

    def waits_for_a_write(self, element: Element) -> bool:
        return bool(written_by(_ancestors([element], self.given)))

    def written_besides(self, roots: Iterable[Op]) -> list[str]:
        """The variables that would be changed if these ran too."""
        own = set(self.ops)
        return written_by(op for op in _ancestors(roots, self.given) if op not in own)

    def racing_writes(self) -> dict[str, list[Op]]:
        """For each variable that several ops write, none of which waits for another: those ops."""
        writes: dict[str, list[Op]] = {}
        for op in sorted(self.ops, key=position):
            for name in written_by([op]):
                writes.setdefault(name, []).append(op)
        return {
            name: ops
            for name, ops in writes.items()
            if ops[1:] and not any(map(internals.graphs.in_tf1_control_flow, ops))
            if all(len(set(ops).intersection(_ancestors([op], self.given))) == 1 for op in ops)
        }

    def form(self, built_before: int) -> Hashable:
        """Equal for two runs whose ops are the same, or were built alike for each of them."""
        numbers: dict[Op, int] = {}

        def of(element: Element) -> Hashable:
            op = walk.op_of(element)
            return numbers.get(op, op.name), getattr(element, "value_index", None)

        fresh = []
        for op in [*(each.op for each in self.constants), *self.ops]:
            if position(op) > built_before and op not in numbers:
                numbers[op], is_fed = len(numbers), op.outputs and op.outputs[0].name in self.given
                value = (
                    op.type == "Const" and not is_fed and op.get_attr("value").SerializeToString()
                )
                fresh.append((op.type, value, *map(of, op.inputs)))
        return tuple(fresh), tuple(map(of, self.fetches)), tuple(map(of, self.feeds))


def _is_pull(op: Op) -> bool:
    return op.type.startswith(walk.INPUT_OPS) and not internals.graphs.in_tf1_control_flow(op)


def _ancestors(roots: Iterable[Element], given: Collection[str]) -> list[Op]:
    """It ends at an iterator or a queue, whose own ops belong to the input."""
    wanted = [walk.op_of(each) for each in roots if each.name not in given]
    return walk.in_order(wanted, lambda op: [] if _is_pull(op) else walk.needs(op, given))


class Runs:
    """Shows a handler each run of every Session, with what is known of it."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Run] = {}
        self._first_sizes: dict[Graph, int] = {}
        self._written: set[str] = set()  # by the script's own runs

    def built_before(self, graph: Graph) -> int:
        """How many ops the graph had when it first ran."""
        return self._first_sizes.setdefault(graph, graph.version)

    @contextlib.contextmanager
    def handled_by(
        self, handler: Callable[[Run, Request], list[Any]], only_users: bool = False
    ) -> Iterator[None]:
        """`handler` returns a value for each of the request's `fetches`."""
        inside = threading.local()

        def handle(request: Request) -> list[Any]:
            if getattr(inside, "handler", False) or only_users and not lines.current():
                return request.execute()
            inside.handler = True
            try:
                return handler(self._run_of(request), request)
            finally:
                inside.handler = False

        with internals.sessions.intercept_runs(handle):
            yield

    def _run_of(self, request: Request) -> Run:
        line, built_before = lines.current(), self.built_before(request.graph)
        elements = (*request.own_fetches, None, *(tensor for tensor, _ in request.feeds))
        key = line, request.graph, tuple(each is not None and each.name for each in elements)
        if key not in self._known:
            self._known[key] = Run(line, request, built_before)
        run = self._known[key]
        if not (run.is_the_scripts or self._written.isdisjoint(run.initialises)):
            run = self._known[key] = Run(line, request, built_before, is_again=True)
        if run.is_the_scripts:
            self._written.update(run.writes)
        return run


@contextlib.contextmanager
def refusing_hidden_runs() -> Iterator[None]:
    """A graph that runs in these ways does not say what it is fed."""

    def refuse(what: str, call: Callable[..., Any], session: Session, *args: Any, **kw: Any) -> Any:
        line = lines.current()
        if line and not line.by_tensorflow and variables_of(session.graph):
            raise UnsupportedError(
                f"{line.where}: {what}, which cannot be compared or ported. `tpu-compat run` runs "
                "it. To go further, write that step with Session.run."
            )
        return call(session, *args, **kw)

    with contextlib.ExitStack() as stack:
        for name, what in internals.sessions.HIDDEN_RUNS.items():
            handler = functools.partial(refuse, what)
            stack.enter_context(patching.intercepted(internals.session.BaseSession, name, handler))
        yield
