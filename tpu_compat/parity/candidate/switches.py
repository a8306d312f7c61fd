"""Shows whether gradients differ only because a ReLU or a maximum fell the other way.

Among a million activations, some lie within round-off of such a switch, and each moves a gradient
by far more than round-off does. So the plain step is taken with every switch set as XLA set it,
or as the reference did.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tpu_compat import internals
from tpu_compat.graph.replay import Replay, copy_op
from tpu_compat.modern import CompiledStep, XlaMode
from tpu_compat.parity.candidate.xla_probe import Step, Trace, XlaProbe
from tpu_compat.parity.reference import near_switches
from tpu_compat.parity.reference.messages import ReplicaStep
from tpu_compat.parity.reference.near_switches import NEAR_A_SWITCH
from tpu_compat.types import Nest, Op, Tensor

# The inputs that choose a side, and have no other part in the result. The gradients of maximum,
# reduce_max and clip_by_value are built on comparisons, and that of abs on Sign.
_CHOOSING = {
    **dict.fromkeys(["ReluGrad", "Relu6Grad", "LeakyReluGrad"], (1,)),
    **dict.fromkeys(
        ["MaxPoolGrad", "Equal", "Greater", "GreaterEqual", "Less", "LessEqual"], (0, 1)
    ),
    "Sign": (0,),
}
# The input that switches at 0, also where a gradient reads it and not the op's result.
_AT_ZERO = {**dict.fromkeys([*near_switches.SWITCH_AT_ZERO, "Sign"], 0), "LeakyReluGrad": 1}
Choices = dict[str, list[Tensor]]  # by the name of the op


class Switches:
    """Two ways to trace a step. Take it with `watching` first, and then with `imposing`."""

    def __init__(self, xla: XlaProbe) -> None:
        self._xla = xla
        self._compiled: Choices = {}
        self._plain: Choices = {}

    def watching(self, step: Step) -> Step:
        """The compiled step, which notes what its switches go by."""
        function = self._xla.tracers[self._xla.mode](_with_choices(step))

        def take(*arguments: Nest) -> Nest:
            result, self._compiled = function(*arguments)
            return result

        return take

    def imposing(self, step: Step) -> Step:
        """The plain step, whose switches go by what the compiled one's did."""

        @internals.eager.retracing_function
        def function(choices: Choices, *arguments: Nest) -> Nest:
            def impose(op: Op, inputs: list[Tensor]) -> Sequence[Tensor] | None:
                if op.name not in choices:
                    return None
                imposed = dict(zip(_CHOOSING[op.type], choices[op.name]))
                return copy_op(op, [imposed.get(at, own) for at, own in enumerate(inputs)]).outputs

            return _replayed(_with_choices(step), arguments, impose)

        def take(*arguments: Nest) -> Nest:
            result, self._plain = function(self._compiled, *arguments)
            return result

        return take

    def take_values(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """What each switch would have gone by in the plain step, and did in the compiled one."""
        plain, compiled = self._plain, self._compiled
        self._plain, self._compiled = {}, {}
        for name, tensors in plain.items():
            yield from zip(map(np.asarray, tensors), map(np.asarray, compiled[name]))


class ReferenceSwitches:
    """Traces a step whose ReLUs and max pools fall as the reference's did, where round-off decides."""

    relus: Sequence[Sequence[np.ndarray]] = ()
    pools: Sequence[np.ndarray] = ()

    def of(self, reference: Sequence[ReplicaStep]) -> Trace | None:
        """None if the reference has none, or has several replicas."""
        self.relus, self.pools = reference[0].get("relus", ()), reference[0].get("pools", ())
        return self.imposing if len(reference) == 1 and (self.relus or self.pools) else None

    def imposing(self, step: Step) -> Step:
        @internals.eager.retracing_function
        def function(nearest: Sequence[Tensor], *arguments: Nest) -> Nest:
            def impose(op: Op, inputs: list[Tensor]) -> Sequence[Tensor] | None:
                at = _AT_ZERO.get(op.type, 0)
                if not inputs or inputs[at].dtype != tf.float32:
                    return None
                if op.type in _AT_ZERO and nearest:
                    aligned = _aligned(inputs[at], *nearest)
                elif op.type in ("MaxPool", "MaxPoolGrad") and near_switches.is_plain(op):
                    aligned = self._tipped(inputs[at], op)
                else:
                    return None
                return copy_op(op, [*inputs[:at], aligned, *inputs[at + 1 :]]).outputs

            return _replayed(step, arguments, impose)

        return lambda *arguments: function([*map(tf.stack, zip(*self.relus))], *arguments)

    def _tipped(self, x: Tensor, pool: Op) -> Tensor:
        """Moved by round-off's reach: up where the reference's won more windows, down where fewer."""

        def directions(own: np.ndarray) -> np.ndarray:
            alike = (each.reshape(own.shape) for each in self.pools if each.size == own.size)
            theirs = min(alike, key=lambda each: np.count_nonzero(each != own), default=own)
            return np.sign(theirs - own).astype(np.float32)

        signs = tf.numpy_function(directions, [near_switches.wins(x, pool)], tf.float32)
        return tf.ensure_shape(x + NEAR_A_SWITCH * tf.reduce_max(tf.abs(x)) * signs, x.shape)


def _aligned(x: Tensor, sizes: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """With the values of the first of the reference's ReLUs that has its size and all but these values."""
    flat = tf.reshape(x, [-1])
    own = tf.gather(flat, tf.minimum(places, tf.size(flat) - 1))
    is_near = tf.abs(own - values) <= NEAR_A_SWITCH * tf.reduce_max(tf.abs(flat))
    fits = tf.equal(sizes, tf.size(flat)) & tf.reduce_all(is_near, 1)
    rows = tf.where(fits)[:1, 0]
    chosen = (tf.reshape(tf.gather(each, rows), [-1]) for each in (places, values))
    aligned = tf.tensor_scatter_nd_update(flat, next(chosen)[:, None], next(chosen))
    return tf.ensure_shape(tf.reshape(aligned, tf.shape(x)), x.shape)


def _replayed(step: Step, arguments: Nest, impose: Callable[..., Sequence[Tensor] | None]) -> Nest:
    specs = tf.nest.map_structure(tf.type_spec_from_value, arguments)
    plain = CompiledStep(step, specs, XlaMode.PLAIN).traced
    captured = map(tf.compat.v1.get_default_graph().capture, plain.captured_inputs)
    values = [*tf.nest.flatten(arguments, expand_composites=True), *captured]
    replay = Replay({t.name: v for t, v in zip(plain.graph.inputs, values)}, impose)
    return tf.nest.pack_sequence_as(plain.structured_outputs, replay(plain.graph.outputs))


def _with_choices(step: Step) -> Step:
    def watched(*arguments: Nest) -> tuple[Nest, Choices]:
        result = step(*arguments)
        return result, {
            op.name: [op.inputs[at] for at in _CHOOSING[op.type]]
            for op in tf.compat.v1.get_default_graph().get_operations()
            if op.type in _CHOOSING and op.inputs[0].dtype.is_floating
        }

    return watched
