"""What a trace holds."""

from __future__ import annotations

import dataclasses
from typing import Any

from tpu_compat.graph.variable_uses import DelayNotes
from tpu_compat.porting.ir.origins import Place, Scope, TensorKey
from tpu_compat.porting.tracing.authorship import AuthorsSource
from tpu_compat.porting.tracing.public_names import Public
from tpu_compat.types import Graph, Nest, Op, Tensor


def key_of(tensor: Tensor) -> TensorKey:
    return tensor.op, tensor.value_index


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a library's function, such as `rnn.dynamic_rnn`."""

    name: str
    arguments: dict[Any, Any]
    parent: Call | None
    place: Place
    graph: Graph
    first: int  # its ops are trace.ops[first:end]
    end: int = 0
    result: Nest = None
    # Its local variables as it returned.
    final: dict[str, Any] = dataclasses.field(default_factory=dict)
    public: Public | None = None
    # The Python functions that it had a Dataset trace.
    mapped: list[tuple[object, Body]] = dataclasses.field(default_factory=list)

    def chain(self) -> list[Call]:
        return [*(self.parent.chain() if self.parent else ()), self]


@dataclasses.dataclass(eq=False)
class Body:
    """A function that TensorFlow traced: a branch, a loop's body, or what a Dataset maps."""

    graph: Graph
    arguments: tuple[Nest, ...]
    result: Nest
    name: str = ""
    # In a graph that it shares with its caller, its ops are trace.ops[first:end].
    first: int = 0
    end: int = 0


@dataclasses.dataclass
class Trace:
    """Every op in the order of its making, with the call and the statement that made it."""

    root: Scope
    ops: list[Op] = dataclasses.field(default_factory=list)
    times: dict[Op, int] = dataclasses.field(default_factory=dict)
    calls: dict[Op, Call | None] = dataclasses.field(default_factory=dict)
    places: dict[Op, Place] = dataclasses.field(default_factory=dict)
    names: dict[TensorKey, list[tuple[Scope, str]]] = dataclasses.field(default_factory=dict)
    # The key that a tensor had in a dict of the author's, which names one of several results.
    keys: dict[TensorKey, tuple[Scope, str]] = dataclasses.field(default_factory=dict)
    # The set_shape calls that told TensorFlow something new.
    shaped: dict[TensorKey, Call] = dataclasses.field(default_factory=dict)
    # The calls that returned a function, as those for Dataset.apply do.
    factories: dict[object, Call] = dataclasses.field(default_factory=dict)
    # The watched constructors' calls, by the id of what they made.
    made: dict[int, Call] = dataclasses.field(default_factory=dict)
    # The turn of the first op that a tape replaces.
    first_gradient: int | None = None
    authors: AuthorsSource = dataclasses.field(default_factory=AuthorsSource)

    def place_of(self, op: Op) -> Place:
        return self.places.get(op) or Place(self.root, "", 0)

    def place_delayed_reads(self) -> None:
        """An op that was added to read a variable later takes the place and the turn of its model."""
        for op in self.ops:
            old = DelayNotes.of(op).instead_of
            pair = None if old is None else (op, old.op)
            while pair and pair[1] in self.times:
                new, model = pair
                self.places[new], self.times[new] = self.places[model], self.times[model]
                is_view = new.type != "ReadVariableOp"
                pair = (new.inputs[0].op, model.inputs[0].op) if is_view else None

    def calls_around(self, op: Op) -> list[Call]:
        call = self.calls.get(op)
        return call.chain() if call else []

    def call_around(self, op: Op, *names: str) -> Call | None:
        """The innermost of that name."""
        return next((c for c in reversed(self.calls_around(op)) if c.name in names), None)
