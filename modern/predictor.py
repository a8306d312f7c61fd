"""Calls a function on one batch after another, where no loop can do it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tpu_compat import internals, log, malloc, scopes
from tpu_compat.modern import read_ahead
from tpu_compat.modern.xla import large_results, rebuild, tuning
from tpu_compat.modern.xla.compiled_step import CompiledStep, XlaMode
from tpu_compat.types import ConcreteFunction, Dataset, Jit, Nest, Strategy, Tensor

_FEW_ROWS = 32
_SMALL_AHEAD = 16  # batches


def xla_mode(strategy: Strategy, jit: Jit, spec: Nest) -> XlaMode:
    """A prediction is fetched after each batch, so there is never a whole loop to compile."""
    return tuning.mode_for(jit) if tuning.is_tunable(strategy, spec) else XlaMode.PLAIN


class _Tuned(NamedTuple):
    """The function for batches of the usual shapes, which takes flat tensors."""

    shapes: list[tuple[int, ...]]
    function: ConcreteFunction
    run: Callable[[list[Tensor]], list[Tensor]]
    is_small: bool
    large: dict[int, Tensor]  # the shape of each large result, by its place

    def tensors(self, batch: list[Tensor]) -> Nest:
        return rebuild.structured(self.function, self._results(batch))

    def arrays(self, batch: list[Tensor]) -> list[np.ndarray]:
        return [
            internals.eager.numpy_view(value) if at in self.large else value.numpy()
            for at, value in enumerate(self._results(batch))
        ]

    def _results(self, batch: list[Tensor]) -> list[Tensor]:
        # Large results that the caller holds on to would keep the heap growing.
        if not self.is_small and not self.large:
            malloc.keep_freed()
        return self.run([*batch, *self.large.values()])


class Predictor:
    """A function of a batch, tuned for the shape of the first one."""

    def __init__(
        self,
        function: Callable[[Nest], Nest],
        spec: Nest,
        strategy: Strategy,
        jit: Jit,
        has_few_ops: bool = False,
    ) -> None:
        """Only with `has_few_ops` is it worth a trace to find out whether the model is small."""
        self._has_few_ops = has_few_ops
        self._mode = xla_mode(strategy, jit, spec)
        self._tuner = tuning.ShapeTuner(function, spec)
        self._steps: dict[tuple[tf.TensorSpec, ...], CompiledStep] = {}
        self._usual: _Tuned | None = None
        if self._mode is XlaMode.PLAIN:
            log.once(f"predict with jit={jit}: {tuning.describe_untuned(strategy, jit)}")

    def on_next(self, batches: Iterator[Nest]) -> Nest:
        """Raises StopIteration at the end of input."""
        with scopes.eager():
            return self._job_for(next(batches), False)()

    def on_each(self, batches: Iterator[Nest], ahead: bool) -> Iterator[list[np.ndarray]]:
        """With `ahead`, later batches are computed meanwhile. The first never waits for them."""
        jobs = self._jobs(batches)
        for job in jobs:
            yield job()
            # A small model is done before another thread has woken.
            if ahead and not (self._usual and self._usual.is_small):
                yield from read_ahead.results_of(jobs)

    def ahead_in(self, dataset: Dataset) -> Iterator[list[np.ndarray]]:
        """A small model runs inside the pipeline: a call from Python would take longer than it does."""
        with scopes.eager():
            is_small = self._is_small_on(dataset.element_spec)
            if is_small:
                log.once("predict with jit=auto: no XLA")
                step = self._tuner.general.traced
                dataset = dataset.map(lambda *batch: tuple(step(batch)), 2, deterministic=True)
            batches = internals.datasets.flat_batches(
                dataset.prefetch(_SMALL_AHEAD if is_small else 2)
            )
        if not is_small:
            yield from self.on_each(batches, True)
        while is_small:
            with scopes.eager():
                if (values := next(batches, None)) is None:
                    return
            yield [value.numpy() for value in values]

    def _is_small_on(self, spec: Sequence[tf.TensorSpec]) -> bool:
        """Whether the step is small, judged by a batch of a few rows if their number is open."""
        if self._mode is XlaMode.PLAIN or not self._has_few_ops:
            return False
        shapes = [[_FEW_ROWS if size is None else size for size in each.shape] for each in spec]
        fixed = tuple(tf.TensorSpec(shape, each.dtype) for shape, each in zip(shapes, spec))
        try:
            return _is_small(self._step_for(fixed))
        except ValueError:  # the model takes only batches of another size
            return False

    def _step_for(self, spec: Nest) -> CompiledStep:
        leaves = tuple(tf.nest.flatten(spec))
        if leaves not in self._steps:
            self._steps[leaves] = self._tuner.tuned_for(spec, self._mode)
        return self._steps[leaves]

    def _jobs(self, batches: Iterator[Nest]) -> Iterator[Callable[[], Nest]]:
        while True:
            with scopes.eager():
                if (batch := next(batches, None)) is None:
                    return
                job = self._job_for(batch, True)
            yield job

    def _job_for(self, batch: Nest, as_arrays: bool) -> Callable[[], Nest]:
        """Whatever must be traced is traced now, so any thread may do the rest."""
        if self._mode is not XlaMode.PLAIN:
            tensors = tf.nest.flatten(batch)
            shapes = [internals.eager.shape_tuple(tensor) for tensor in tensors]
            self._usual = self._usual or self._tuned_for(batch, shapes, as_arrays)
            if shapes == (usual := self._usual).shapes:
                return functools.partial(usual.arrays if as_arrays else usual.tensors, tensors)
        job = functools.partial(_eagerly, self._tuner.general.traced, batch)
        return (lambda: [value.numpy() for value in job()]) if as_arrays else job

    def _tuned_for(self, batch: Nest, shapes: list[tuple[int, ...]], as_arrays: bool) -> _Tuned:
        spec = tf.nest.map_structure(tf.type_spec_from_value, batch)
        tuned = self._step_for(spec)
        log.once(f"predict with jit=auto: {tuned.describe()}")
        function = tuned.traced
        # A trace that serves other shapes too is not wrapped: its seeded kernels would start again.
        sizes = large_results.shapes_in(function) if as_arrays and tuned.has_fixed_shapes else {}
        if tuned.regions or sizes:
            function = large_results.handing_over(tuned, spec, sizes)
        is_small = _is_small(tuned)
        # Waking the thread pool takes longer than a small model, too.
        run = internals.eager.flat_caller(function, "SINGLE_THREADED_EXECUTOR" if is_small else "")
        return _Tuned(shapes, function, run, is_small, sizes)


def _is_small(step: CompiledStep) -> bool:
    return step.is_small() and not any(map(large_results.is_large, step.traced.outputs))


def _eagerly(function: Callable[[Nest], Nest], batch: Nest) -> Nest:
    with scopes.eager():
        return function(batch)
