"""A Lifter for one of several runs of a graph. It cuts the graph where any of them does."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import TensorKey
from tpu_compat.porting.ir.shared import SharedState
from tpu_compat.porting.ir.types import SWITCH
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.values import type_of
from tpu_compat.porting.tracing.functions import GRADIENTS
from tpu_compat.porting.tracing.records import Call, Trace, key_of
from tpu_compat.types import Element, Graph, Op, Tensor


@dataclasses.dataclass
class Cuts:
    """What holds for all runs of a graph."""

    trace: Trace
    graph: Graph
    fed: dict[TensorKey, Tensor]
    fetched: set[TensorKey]
    backward: set[Op] = dataclasses.field(
        default_factory=set
    )  # what follows the weights' gradients

    def __post_init__(self) -> None:
        for op in self.trace.ops:
            call = self.trace.call_around(op, GRADIENTS)
            follows = any(tensor.op in self.backward for tensor in op.inputs)
            if follows or call and call.arguments["are_weights"]:
                self.backward.add(op)


class RunLifter(Lifter):
    """Bind what the run is given first, then call `cut_elsewhere`, and then lift."""

    def __init__(self, cuts: Cuts, shared: SharedState, opened: Collection[Call]) -> None:
        super().__init__(cuts.trace, shared, "train", cuts.graph, opened)
        self._cuts = cuts
        self._switches: dict[TensorKey, bool] = {}
        self.bound_elsewhere: set[Op] = set()  # ops for which the caller adds a statement

    @property
    def losses(self) -> list[Element]:
        return []

    def is_backward(self, op: Op) -> bool:
        return op in self._cuts.backward

    def is_result(self, tensor: Tensor) -> bool:
        return key_of(tensor) in self._cuts.fetched or key_of(tensor) in self._cuts.fed

    def static(self, tensor: Tensor) -> np.ndarray | None:
        is_cut = tf.is_symbolic_tensor(tensor) and key_of(tensor) in self.known
        return None if is_cut and key_of(tensor) in self._cuts.fed else super().static(tensor)

    def switch(self, value: object) -> tuple[ir.Expr, bool] | None:
        key = (
            key_of(value) if isinstance(value, tf.Tensor) and tf.is_symbolic_tensor(value) else None
        )
        return (self.known[key], self._switches[key]) if key in self._switches else None

    def value(self, tensor: Tensor, hint: str = "") -> ir.Expr:
        found = super().value(tensor, hint)
        return ir.invoke("tf.constant", found) if self.switch(tensor) else found

    def give(self, tensor: Tensor, value: ir.Expr, name: str) -> ir.Node:
        """A statement that stands for the tensor, and that no other run shares."""
        node = self.add(value, name, -1)
        node.type, node.names = type_of(tensor, is_input=True), [((), self.trace.root, name)]
        self.known[key_of(tensor)] = ir.Ref(node)
        return node

    def give_switch(self, tensor: Tensor, value: bool, name: str) -> None:
        self.give(tensor, ir.Const(value), name).type = SWITCH
        self._switches[key_of(tensor)] = value

    def cut_elsewhere(self, names: dict[TensorKey, str]) -> None:
        """A constant that another run feeds must stay a value of its own."""
        for key, tensor in self._cuts.fed.items():
            is_default = tensor.op.type == "PlaceholderWithDefault"
            source = tensor.op.inputs[0] if is_default else tensor
            if key in self.known or (fixed := self.static(source)) is None:
                continue
            if tensor.dtype == tf.bool and not fixed.ndim:
                self.give_switch(tensor, bool(fixed), names[key])
            else:
                self.give(tensor, self.value(source), names[key])

    def fed_values(self) -> dict[ir.Ref, Hashable]:
        found = ((self.known.get(key), key) for key in self._cuts.fed)
        return {value: key for value, key in found if isinstance(value, ir.Ref)}

    def _lift_op(self, op: Op) -> None:
        if op not in self.bound_elsewhere:
            super()._lift_op(op)
