"""Makes an input pipeline give the same batches wherever it is built, and notes how it was built.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching
from tpu_compat.graph import walk
from tpu_compat.parity.draws import sites
from tpu_compat.types import Dataset, Tensor

if TYPE_CHECKING:
    from tpu_compat.parity.reference.messages import InputStage

# More elements than any input has. Taking so many keeps a shuffle from being fused with a repeat,
# which gives another order in each release of TensorFlow.
ENDLESS = 1 << 40
# What each parallel transformation gets instead. Threads would decide which element gets which draw.
_ONE_AT_A_TIME = {"num_parallel_calls": None, "deterministic": None, "sloppy": False}


class _Shuffle(NamedTuple):
    """One that was given a fixed order."""

    result: Dataset
    own_seed: str | None
    seed: int


class InputConditions:
    """How one pipeline is built: with keyed draws, no races, and shuffles that are off or fixed."""

    def __init__(self, shuffling: bool = False) -> None:
        self.draws = sites.InputSites()
        self.stages: list[InputStage] = []  # its shuffles, repeats, takes and skips
        self._shuffling = shuffling
        self._shuffles: list[_Shuffle] = []

    @property
    def shuffles(self) -> int:
        return sum(each["name"] == "shuffle" for each in self.stages)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        dataset = internals.dataset_ops.DatasetV2
        handlers: list[tuple[object, str, Callable[..., Any]]] = [
            (dataset, "shuffle", self._shuffle),
            *((dataset, name, self._counted) for name in ("repeat", "take", "skip")),
            *((owner, name, _sequential) for owner, name in internals.datasets.parallel_calls()),
            (*internals.datasets.fused_shuffle(), _unfused),
        ]

        def unless_suspended(handler: Callable[..., Any], call: Any, *args: Any, **kw: Any) -> Any:
            return handler(call, *args, **kw) if self.draws.is_building else call(*args, **kw)

        with contextlib.ExitStack() as stack:
            for owner, name, handler in handlers:
                guarded = functools.partial(unless_suspended, handler)
                stack.enter_context(patching.intercepted(owner, name, guarded))
            stack.enter_context(self.draws.building())
            yield

    def _counted(self, method: Callable[..., Dataset], *args: Any, **kwargs: Any) -> Dataset:
        function = _innermost(method)
        count = _number(_bound(function, args, kwargs).arguments.get("count"))
        if count != ENDLESS:
            self.stages.append({"name": function.__name__, "count": count})
        return method(*args, **kwargs)

    def _shuffle(self, shuffle: Callable[..., Dataset], *args: Any, **kwargs: Any) -> Dataset:
        given = _bound(_innermost(shuffle), args, kwargs).arguments
        dataset, size, own_seed = args[0], given["buffer_size"], given.get("seed")
        once = given.get("reshuffle_each_iteration") is False
        self.stages.append({"name": "shuffle", "count": _number(size), "once": once})
        if not self._shuffling:
            return dataset
        # Shuffles that lie side by side keep their rows together only if they share a seed.
        beside = [e for e in self._shuffles if not internals.datasets.feeds(e.result, dataset)]
        label = None if own_seed is None else str(own_seed)
        seed = next((e.seed for e in beside if label and e.own_seed == label), len(beside) + 1)
        with internals.datasets.seeded_with(seed):
            result = shuffle(dataset, size, seed, False)
        self._shuffles.append(_Shuffle(result, label, seed))
        return result.take(ENDLESS)


class ScriptConditions(InputConditions):
    """For all the datasets of a script. Each shuffles as it would if it were built alone."""

    draws: sites.ScriptSites  # type: ignore[assignment]

    def __init__(self, shuffling: bool = True) -> None:
        super().__init__(shuffling)
        self.draws = sites.ScriptSites()

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Queues get one thread and no shuffle, since no seed would make them repeat."""
        producing, batching, shuffling = internals.datasets.queue_calls()

        def produce(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return call(**{**_bound(_innermost(call), args, kwargs).arguments, "shuffle": False})

        def batch(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            given = _bound(_innermost(call), args, kwargs).arguments
            self.draws.move_to_input(walk.elements(given["tensors"]))
            return call(**{**given, "num_threads": 1})

        def shuffle(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            given = _bound(_innermost(call), args, kwargs).arguments
            kept = {k: v for k, v in given.items() if k not in ("min_after_dequeue", "seed")}
            return getattr(*batching)(**{**kept, "name": given.get("name") or "shuffle_batch"})

        with super().building(), patching.intercepted(*producing, produce):
            with patching.intercepted(*batching, batch), patching.intercepted(*shuffling, shuffle):
                yield

    def _shuffle(self, shuffle: Callable[..., Dataset], *args: Any, **kwargs: Any) -> Dataset:
        self._shuffles.clear()
        return super()._shuffle(shuffle, *args, **kwargs)


def is_unruly(inputs: Mapping[str, Tensor], python_is: bool) -> bool:
    """Whether queues or threads decide what the current graph's pipeline gives, or Python does."""
    graph = walk.outermost(tf.get_default_graph())
    pipeline = [op for op in graph.get_operations() if "Dataset" in op.type]
    if graph.get_collection(tf.GraphKeys.QUEUE_RUNNERS):
        return True
    for node in walk.all_nodes({*pipeline, *walk.ancestors([*inputs.values(), *pipeline])}):
        racing = "deterministic" in node.attr and node.attr["deterministic"].s == b"false"
        if racing or (python_is and "PyFunc" in node.op and not sites.is_switch(node)):
            return True
    return False


@contextlib.contextmanager
def seeded_python() -> Iterator[Callable[[], None]]:
    """Yields what gives all of Python's and NumPy's generators one state. They get theirs back."""
    kinds = (random.Random, np.random.RandomState, *_bit_generators())
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    own = [each for each in found if type(each) is not random.SystemRandom]
    generators: list[Any] = [random, np.random, *own]
    states = [_state_of(each) for each in generators]

    def reseed() -> None:
        for each in generators:
            if hasattr(each, "state"):
                each.state = type(each)(1).state
            else:
                each.seed(1)

    try:
        yield reseed
    finally:
        for each, state in zip(generators, states):
            if hasattr(each, "state"):
                each.state = state
            else:
                getattr(each, "setstate" if hasattr(each, "setstate") else "set_state")(state)


def _bit_generators() -> list[type]:
    """What the Generator of NumPy 1.17 and later keeps its state in."""
    return [getattr(np.random, name) for name in ("PCG64", "Philox") if hasattr(np.random, name)]


def _state_of(generator: Any) -> Any:
    if hasattr(generator, "state"):
        return generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _innermost(function: Callable[..., Any]) -> Callable[..., Any]:
    """An interception inside another is handed a partial of the outer handler."""
    while hasattr(function, "func"):
        function = function.args[-1]  # type: ignore[attr-defined]
    return function


def _bound(function: Callable[..., Any], args: Any, kwargs: Any) -> inspect.BoundArguments:
    return inspect.signature(function).bind(*args, **kwargs)


def _sequential(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    function = _innermost(build)
    bound = _bound(function, args, kwargs)
    for name in bound.arguments.keys() & _ONE_AT_A_TIME.keys():
        is_needed = name == "num_parallel_calls" and function.__name__ == "__init__"
        bound.arguments[name] = 1 if is_needed else _ONE_AT_A_TIME[name]
    return build(*bound.args, **bound.kwargs)


def _unfused(
    _: object, dataset: Dataset, size: Any, count: Any = None, seed: Any = None
) -> Dataset:
    return dataset.shuffle(size, seed).repeat(count)


def _number(value: Any) -> int | None:
    """-1 for None, as tf.data reads it, and None for a tensor whose value is not known yet."""
    value = tf.get_static_value(value) if tf.is_tensor(value) else -1 if value is None else value
    return None if value is None else int(value)
