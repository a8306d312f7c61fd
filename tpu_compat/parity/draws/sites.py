"""Puts a switch behind each random op, which gives either its real numbers or those of a key.

The op still runs, so one run also shows whether its real numbers repeat or are shared with another.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import re
import threading
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals, scopes
from tpu_compat.graph import random_ops, walk
from tpu_compat.parity.draws import numbers
from tpu_compat.parity.draws.numbers import Key
from tpu_compat.types import NodeDef, Op, Tensor, Variable

if TYPE_CHECKING:
    from tpu_compat.parity.draws.drawn import Drawn

    # A key, or the numbers themselves, as a recording of version 1 holds them.
    Choice = Key | np.ndarray | None

# Every turn of a loop gets the same numbers, so one that draws until it succeeds may never end.
MOST_CALLS = 20_000
_KEPT_DIGESTS = 256
_SCOPE = "keyed_draw"
_OF_DATASET = re.compile("Dataset_|tf_data")  # the names of the functions that a dataset calls


class _Building(threading.local):
    """Whose ops this thread is building, innermost last."""

    def __init__(self) -> None:
        self.owners: list[Sites | None] = []


_building = _Building()


@dataclasses.dataclass(eq=False)
class Site:
    """One random op."""

    index: int  # in the order of building
    ordinal: int  # among those of its kind
    kind: str
    node: NodeDef


class Sites:
    """The random ops of one model or input. Each gives its real numbers until it has a key."""

    in_input = False

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._choices: dict[int, Iterator[Choice]] = {}
        self._log: dict[int, Drawn] = {}
        self.built: list[Site] = []
        self._by_token: dict[bytes, Site] = {}
        self._most_calls = math.inf

    @property
    def is_building(self) -> bool:
        """In this thread, and not suspended."""
        return self in itertools.takewhile(
            lambda each: each is not None, reversed(_building.owners)
        )

    @contextlib.contextmanager
    def building(self, initialisers: bool = False) -> Iterator[None]:
        """Take over the random ops that this thread builds. Each such scope counts them from 0."""
        built: list[Site] = []
        self.built = built

        def take(op: Op) -> Sequence[Tensor] | None:
            return self.with_switch(op, built) if _building.owners[-1] is self else None

        def create(make: Callable[..., Variable], **keywords: Any) -> Variable:
            with scopes.pushed(_building.owners, self if initialisers else None):
                return make(**keywords)

        with scopes.pushed(_building.owners, self), internals.graphs.replacing_outputs(take):
            with tf.variable_creator_scope(create):
                yield

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Inside its `building`, take the ops back from another's that began later."""
        with scopes.pushed(_building.owners, self):
            yield

    def adopt(self, ops: Iterable[Op]) -> None:
        """Take over those that were imported or copied, by rewiring what reads them."""
        for op in sorted(filter(_lacks_switch, ops), key=internals.graphs.position):
            readers = [(each, out) for out in op.outputs for each in out.consumers()]
            with op.graph.as_default(), tf.control_dependencies(None):
                switched = self.with_switch(op, self.built)
            for reader, out in readers if switched else ():
                for at in (at for at, taken in enumerate(reader.inputs) if taken is out):
                    internals.graphs.replace_input(reader, at, switched[out.value_index])  # type: ignore[index]

    def renumber(self, ops: Sequence[Op], first: int) -> None:
        """Count only those among `ops`. Keras builds further ones in some traces, to infer shapes."""
        ranks = {token: rank for rank, token in enumerate(self._by_token)}
        tokens: list[bytes] = []
        for op in (op for op in ops if op.type != "Const"):
            found = {node.attr["token"].s for node in walk.nodes_of(op) if is_switch(node)}
            tokens += sorted(found & ranks.keys(), key=ranks.__getitem__)
        for index, token in enumerate(dict.fromkeys(tokens), first):
            self._by_token[token].index = index

    def use(self, choices: Mapping[int, Choice]) -> None:
        """Begin a step, in which the site of each index gives these numbers."""
        self._log, self._most_calls = {}, MOST_CALLS
        self.rekey(choices)

    def rekey(self, choices: Mapping[int, Choice]) -> None:
        """For the rest of a step that has begun."""
        self._choices = {index: itertools.repeat(choice) for index, choice in choices.items()}

    def follow(self, script: Mapping[int, Sequence[tuple[Choice, int]]]) -> None:
        """Begin many steps. Each site gives each choice so many times, and then keeps to its last."""
        self._log, self._most_calls = {}, math.inf
        self._choices = {
            index: itertools.chain(
                *itertools.starmap(itertools.repeat, parts), itertools.repeat(parts[-1][0])
            )
            for index, parts in script.items()
        }

    def key_by_step(self, step: int) -> None:
        """Begin a step of the reference. An op that is handed its seed already has fixed numbers."""
        own = (site.index for site in self.built if not site.node.op.startswith("Stateless"))
        self.use({index: Key(index, step) for index in own})

    def drawn(self) -> list[Drawn]:
        """What was drawn since the step began."""
        with self._lock:
            return [self._log[index].copy() for index in sorted(self._log)]

    def _choose(self, site: Site, entry: Drawn) -> Choice:
        choices = self._choices.get(site.index)
        return next(choices) if choices else None

    def with_switch(self, op: Op, built: list[Site]) -> list[Tensor] | None:
        kind = _kind_of(op)
        if kind is None:
            return None
        ordinal = sum(each.kind == kind for each in built)
        built.append(Site(len(built), ordinal, kind, op.node_def))
        named = {argument.name: t for argument, t in zip(op.op_def.input_arg, op.inputs)}
        wanted = named if numbers.is_sampler(kind) else numbers.ARGUMENTS.get(kind, ())
        with tf.name_scope(_SCOPE):
            # In a model it has no state, so that it is pruned along with a draw that nothing reads.
            outputs = tf.py_func(
                _Switch(functools.partial(self.draw_at, built[-1]), len(op.outputs)),
                [*op.outputs, *(named[name] for name in wanted)],
                [out.dtype for out in op.outputs],
                stateful=self.in_input,
                name=_SCOPE,
            )
            self._by_token[outputs[0].op.get_attr("token")] = built[-1]
            # No constant, which would lie outside an imported loop.
            shapes = [tf.raw_ops.Shape(input=old) for old in op.outputs]
            shaped = [*map(tf.reshape, outputs, shapes)]
        for new, old in zip(shaped, op.outputs):
            new.set_shape(old.shape)
        return shaped

    def draw_at(self, site: Site, real: list[np.ndarray], given: list[np.ndarray]) -> list[Any]:
        first = real[0]
        with self._lock:
            if site.index not in self._log:
                self._log[site.index] = entry_for(site.index, site.node.name, site.kind, first)
            entry = self._log[site.index]
            choice = self._choose(site, entry)
            entry["calls"] += 1
            entry["shape"] = min(entry["shape"], list(first.shape))
            entry["key"] = list(choice) if isinstance(choice, Key) else None
            if site.kind in numbers.FLOAT_KINDS and first.size:
                if len(entry["real"]) < _KEPT_DIGESTS:
                    entry["real"].append(zlib.crc32(first.reshape(-1)[:2].tobytes()))
            if choice is None or entry["calls"] > self._most_calls:
                return real
        if not isinstance(choice, Key):
            fits = choice.size == first.size
            return [choice.astype(first.dtype).reshape(first.shape) if fits else first]
        if numbers.is_sampler(site.kind):
            with suspended():
                return numbers.sampled(site.node, choice, given)
        return [numbers.like(first, site.kind, choice, given)]


class InputSites(Sites):
    """A pipeline works ahead of the steps, so each op is keyed by the count of its own draws."""

    in_input = True

    def _choose(self, site: Site, entry: Drawn) -> Choice:
        return Key(site.ordinal, entry["calls"])


class ScriptSites(Sites):
    """Those of a whole script, which builds its model and its datasets as it likes."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs = InputSites()
        self._functions: collections.Counter[tuple[object, str]] = collections.Counter()
        self._ops: dict[int, Op] = {}
        self._moved: dict[int, Site] = {}

    def move_to_input(self, examples: Sequence[Tensor]) -> None:
        """Those that lead to a queue are known to be an input's only when that is built."""
        above, kinds = walk.data_ancestors(examples), collections.Counter()  # type: ignore[var-annotated]
        for index in [index for index, op in self._ops.items() if op in above]:
            site, inputs = self.built[index], self.inputs.built
            self._moved[index] = Site(len(inputs), kinds[site.kind], site.kind, site.node)
            inputs.append(self._moved[index])
            kinds[site.kind] += 1
            del self._ops[index]

    def draw_at(self, site: Site, real: list[np.ndarray], given: list[np.ndarray]) -> list[Any]:
        if site.index in self._moved:
            return self.inputs.draw_at(self._moved[site.index], real, given)
        return super().draw_at(site, real, given)

    def among(self, ops: Collection[Op]) -> set[int]:
        """The indices of those that run with `ops`, or may, since they lie in a function."""
        return {at for at, op in self._ops.items() if op in ops or op.graph.building_function}

    def with_switch(self, op: Op, built: list[Site]) -> list[Tensor] | None:
        function = op.graph
        while hasattr(function, "outer_graph") and not _OF_DATASET.match(function.name):
            function = function.outer_graph
        if not function.building_function:
            switched = super().with_switch(op, built)
            self._ops.update({len(built) - 1: op} if switched else {})
            return switched
        switched = self.inputs.with_switch(op, self.inputs.built)
        if switched:  # counted within its function, since a port builds each dataset by itself
            site = self.inputs.built[-1]
            site.ordinal = self._functions[function, site.kind]
            self._functions[function, site.kind] += 1
        return switched


class FixedSites(Sites):
    """The sites of initialisers, where all draws of floats have one key."""

    def _choose(self, site: Site, entry: Drawn) -> Choice:
        return numbers.FIXED if site.kind in numbers.FLOAT_KINDS else None


class SameSites(Sites):
    """Once they `are_fixed`, all draws have one key, so two programs draw alike with nothing handed over."""

    are_fixed = False

    def _choose(self, site: Site, entry: Drawn) -> Choice:
        return numbers.FIXED if self.are_fixed and entry["calls"] < MOST_CALLS else None


@dataclasses.dataclass(eq=False)
class _Switch:
    """What a py_func calls: first come the op's real outputs, and then its arguments."""

    draw: Callable[[list[np.ndarray], list[np.ndarray]], list[Any]]
    outputs: int

    def __call__(self, *values: Any) -> list[Any]:
        arrays = [np.asarray(value) for value in values]
        return self.draw(arrays[: self.outputs], arrays[self.outputs :])


def entry_for(index: int, name: str, kind: str, drawn: np.ndarray, calls: int = 0) -> Drawn:
    return {
        "site": index,
        "name": name,
        "kind": kind,
        "shape": list(np.shape(drawn)),
        "dtype": np.asarray(drawn).dtype.name,
        "calls": calls,
        "key": None,
        "real": [],
    }


def suspended() -> contextlib.AbstractContextManager[None]:
    """Meanwhile, this thread's random ops stay as they are."""
    return scopes.pushed(_building.owners, None)


def unkeyed(ops: Sequence[Op]) -> list[str]:
    """Names of the ops with a stream of their own that no switch follows, or that hold such a one."""

    def is_unkeyed(op: Op) -> bool:
        inner = list(walk.inner_nodes(op))
        switched = {
            ref.partition(":")[0] for node in inner if is_switch(node) for ref in node.input
        }
        if any(_draws(node) and node.name not in switched for node in inner):
            return True
        return op.type != "Const" and _draws(op.node_def) and not _has_switch(op)

    return [op.name for op in ops if is_unkeyed(op)]


def _draws(node: NodeDef) -> bool:
    """Some ops have a seed and no use for it. Queues and datasets belong to the input."""
    if node.op in ("FractionalAvgPool", "FractionalMaxPool"):
        return not node.attr["deterministic"].b
    is_input = node.op.endswith("Dataset") or "Queue" in node.op
    return random_ops.has_stream(node) and random_ops.is_random(node.op) and not is_input


def is_switch(node: NodeDef) -> bool:
    return node.op.startswith("PyFunc") and _SCOPE in node.name


def _has_switch(op: Op) -> bool:
    return any(is_switch(reader.node_def) for reader in op.outputs[0].consumers())


def _lacks_switch(op: Op) -> bool:
    return bool(_kind_of(op)) and not (_has_switch(op) or internals.graphs.in_tf1_loop(op))


def _kind_of(op: Op) -> str | None:
    """A switch passes no gradient, and one does flow back into a gamma's learned shape."""
    if op.type == "RandomGamma" and any(
        map(walk.variable_name, walk.data_ancestors(op.inputs[1:]))
    ):
        return None
    return numbers.kind_of(op.type)
