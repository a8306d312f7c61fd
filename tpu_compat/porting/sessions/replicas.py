"""Builds a TPU computation once, in the script's own graph, and notes what each replica is given.

The graph is only read, so a single op stands for the whole computation.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching
from tpu_compat.graph import walk
from tpu_compat.legacy.stand_in import queues, replication
from tpu_compat.porting.ir.shared import refusal
from tpu_compat.porting.tracing.tracer import Tracer, name_of
from tpu_compat.types import Element, Nest, Op, Tensor


@dataclasses.dataclass(eq=False)
class Computation:
    """One call of tpu.rewrite, replicate, shard or batch_parallel."""

    name: str
    arguments: list[list[Tensor]]  # each replica's
    params: list[Tensor] = dataclasses.field(default_factory=list)
    infeed: list[Tensor] = dataclasses.field(default_factory=list)  # further parameters
    times: int = 1  # how often tpu.repeat has it run
    results: list[Tensor] = dataclasses.field(default_factory=list)
    effects: list[Element] = dataclasses.field(default_factory=list)
    stand_in: Op = None  # gives each replica's results, and then its token


class Devices:
    """All that a script builds for a TPU."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.computations: dict[Op, Computation] = {}
        self.enqueued: dict[int, list[Tensor]] = {}  # by core
        self._building: Computation | None = None

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        handlers: list[tuple[object, str, Callable[..., Any]]] = [
            (internals.tpu, "split_compile_and_replicate", self._replicate),
            (internals.training_loop, "while_loop", self._loop),
            (internals.tpu_ops, "infeed_dequeue_tuple", self._dequeue),
            (internals.gen_tpu_ops, "infeed_dequeue_tuple", self._dequeue),
            (internals.gen_tpu_ops, "infeed_dequeue", self._dequeue_one),
            (queues, "put", self._enqueue),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, handler in handlers:
                stack.enter_context(patching.intercepted(owner, name, handler))
            yield

    def among(self, ops: Sequence[Op]) -> list[Computation]:
        return [self.computations[op] for op in ops if op in self.computations]

    def _refuse(self, what: str) -> NoReturn:
        raise refusal(self._tracer.trace.place_of(tf.no_op()), what)

    def _replicate(
        self,
        _: object,
        computation: Callable[..., Nest],
        inputs: Nest = None,
        infeed_queue: Any = None,
        *unused: Any,
        **options: Any,
    ) -> list[Nest]:
        inputs = [[]] if inputs is None else inputs
        given = [[*map(tf.convert_to_tensor, tf.nest.flatten(each))] for each in inputs]
        self._building = made = Computation(name_of(computation), given)
        made.params = [tf.placeholder(each.dtype, each.shape, "argument") for each in given[0]]
        with internals.tpu_function.tpu_shard_context(len(inputs)), replication.device_code():
            arguments = [*tf.nest.pack_sequence_as(inputs[0], made.params)]
            if infeed_queue is not None:
                infeed_queue.set_number_of_shards(len(inputs))
                arguments += infeed_queue.generate_dequeue_op()
            outputs = computation(*arguments)
            leaves = [each for each in tf.nest.flatten(outputs) if each is not None]
            made.results = [
                tf.convert_to_tensor(e) for e in leaves if not isinstance(e, tf.Operation)
            ]
        made.effects += [each for each in leaves if isinstance(each, tf.Operation)]
        self._building = None
        own = {each.name for each in (*made.params, *made.infeed)}
        ops = walk.ancestors([*made.results, *made.effects], own)
        for op in ops:
            if op.type == "Placeholder" or op.type.startswith(walk.INPUT_OPS):  # all get the same
                for each in (made.params, *given):
                    each += op.outputs
        kinds = [*(each.dtype for each in made.results), tf.int32] * len(given)
        with tf.control_dependencies([op for op in ops if op.type == "VarHandleOp"]):
            flat = tf.py_func(_never_run, [e for own in given for e in own], kinds, name="replicas")
        made.stand_in, self.computations[flat[0].op] = flat[0].op, made
        count = len(made.results) + 1
        shares = [flat[at : at + count] for at in range(0, len(flat), count)]
        for tensor, like in (pair for each in shares for pair in zip(each, made.results)):
            with self._tracer.paused():
                tensor.set_shape(like.shape)
        return [tf.constant(b""), [replication.pack(outputs, e[:-1], e[-1]) for e in shares]]

    def _loop(
        self,
        _: object,
        condition: Callable[..., Tensor],
        body: Callable[..., Nest],
        inputs: Nest = None,
        infeed_queue: Any = None,
        name: str | None = None,
    ) -> Nest:
        """tpu.repeat's own, whose first value counts. The port has the host repeat the step."""
        made, times = self._building, internals.strategies.repeats_in(condition)
        if made is None or times is None or made.times > 1:
            self._refuse("the TPU runs a loop other than one tpu.repeat of a fixed number")
        made.times, made.name = times, name_of(internals.strategies.repeated_by(body)) or made.name
        starts = [tf.convert_to_tensor(each) for each in inputs]
        batch = infeed_queue.generate_dequeue_op() if infeed_queue else []
        with tf.name_scope(None):
            outputs = tf.nest.flatten(body(*starts, *batch))
        if times > 1 and walk.uses(walk.ancestors(walk.elements(outputs[1:])), [], starts[1:]):
            self._refuse("tpu.repeat carries a value from one step to the next")
        made.effects += [each for each in outputs if isinstance(each, tf.Operation)]
        return [each for each in outputs if not isinstance(each, tf.Operation)]

    def _dequeue(
        self, _: object, dtypes: Any, shapes: Any, name: str | None = None
    ) -> list[Tensor]:
        if self._building is None or self._building.infeed:
            self._refuse("the TPU reads its infeed twice in a step")
        self._building.infeed = [tf.placeholder(*each, "infeed") for each in zip(dtypes, shapes)]
        return [*self._building.infeed]

    def _dequeue_one(self, _: object, dtype: Any, shape: Any, name: str | None = None) -> Tensor:
        return self._dequeue(_, [dtype], [shape])[0]

    def _enqueue(self, _: object, direction: str, core: int, tensors: Sequence[Tensor]) -> Op:
        if direction != "infeed" or core in self.enqueued:
            self._refuse("the program uses the outfeed, or fills one core's infeed in two places")
        self.enqueued[core] = [*map(tf.convert_to_tensor, tensors)]
        return tf.no_op()


def _never_run(*values: Any) -> NoReturn:
    raise RuntimeError("The recording answers this run.")
