"""Run, which takes an Estimator's steps on JAX."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf
from jax.experimental import multihost_utils

from tpu_compat.porting.runtime.loop.calls import Calls, RunConfig
from tpu_compat.porting.runtime.loop.devices import features_and_labels
from tpu_compat.porting.runtime.on_jax.checkpoints import Checkpoints
from tpu_compat.porting.runtime.on_jax.devices import Compiled, Devices, Steps
from tpu_compat.porting.runtime.on_jax.hosts import (
    SHUFFLING,
    as_tensor,
    export_on_tensorflow,
    for_jax,
    numbers_of,
)
from tpu_compat.types import Dataset, Nest


def count_batch(evaluator: Any, batch: Nest, outputs: Nest) -> None:
    given = tf.nest.map_structure(lambda each: for_jax(as_tensor(each)), (*batch, outputs))
    evaluator.update(*given)


def count_batches(evaluator: Any, forward: Compiled, dataset: Dataset) -> int:
    state, count = forward.state(), 0
    for batch in forward.devices.batches(dataset, "eval"):
        count_batch(evaluator, batch, forward.outputs(state, batch))
        count += 1
    return count


def predict_batch(forward: Compiled, state: list[Any], batch: Nest, longer: Nest) -> Nest:
    """The outputs for `batch`. They are computed on `longer`, which may be padded further."""
    outputs = forward.outputs(state, longer)
    if "infer" in forward.devices.padded:
        _, (shapes, _) = jax.eval_shape(forward.pure, state, numbers_of(batch))
        outputs = jax.tree.map(lambda x, own: x[tuple(map(slice, own.shape[1:]))], outputs, shapes)
    return forward.devices.host.finished(batch[0], outputs)


def predictor(devices: Devices, trainer: Any) -> Compiled:
    return Compiled(devices, lambda x, _: trainer.model(x, training=False), trainer, writes=False)


def predictions_of(forward: Compiled, dataset: Dataset, adapt: Any = None) -> Iterator[Nest]:
    """`adapt` gives the features the structure that the model takes."""
    devices, state = forward.devices, forward.state()

    def both(batch: Nest) -> Nest:
        features = features_and_labels(batch)[0]
        batch = adapt(features) if adapt else features, None
        return [
            devices.host.prepared(batch, "infer", pads)
            for pads in (False, "infer" in devices.padded)
        ]

    for pair in devices.host.batches(dataset, lambda batch: tuple(both(batch))):
        yield predict_batch(forward, state, *pair)


class Run(Calls):
    """An Estimator's calls on all of JAX's devices. Further options are those of Calls.

    Of several hosts, the first evaluates, predicts, exports and reports. A run that was cut short
    resumes in the same call of its plan, and at the same batch.
    """

    def __init__(
        self,
        devices: Devices,
        trainer: Any,
        flags: argparse.Namespace,
        config: RunConfig,
        **options: Any,
    ) -> None:
        super().__init__(trainer, Checkpoints, flags, config, **options)
        self.devices, self.training, self.calls = devices, Steps(devices, trainer), 0
        self.is_first, devices.most_shapes = jax.process_index() == 0, flags.max_shapes
        self.progress, self.forward = self.checkpoints.progress, functools.cache(self.compiled)
        if tf.io.gfile.exists(self.ending()):
            self.progress["call"] = 0
        if flags.restart_input:
            self.progress.update(batches=0, seed=self.progress["seed"] + 1)

    def ending(self) -> str:
        """A file that says that the plan was done at this step. Another run then begins it anew."""
        return os.path.join(self.checkpoints.folder, f"finished-{self.step}")

    def makes(self, kind: str) -> bool:
        is_past = self.calls < self.progress["call"] and not self.flags.mode
        return (
            kind == "train"
            and super().makes(kind)
            or self.is_first
            and not is_past
            and super().makes(kind)
        )

    def agreed(self, *values: Any) -> Sequence[Any]:
        if jax.process_count() == 1:
            return values
        return multihost_utils.process_allgather(np.array(values, "int32")).max(0).tolist()

    def train(
        self,
        input_fn: Callable[[], Dataset],
        steps: int | None = None,
        max_steps: int | None = None,
        hooks: Sequence[Any] = (),
        after_save: Callable[[], None] | None = None,
    ) -> None:
        self.calls += 1
        if self.calls > self.progress["call"]:
            began = [*self.progress["began"][: self.calls], self.step]
            self.progress.update(call=self.calls, began=began, batches=0)
        if self.calls == self.progress["call"]:
            super().train(input_fn, steps, max_steps, hooks, after_save)
        elif self.first_step() < self.end_of(steps, max_steps):
            for each in hooks:  # a later call may share one, which still counts from here
                each.next_look(self)

    def first_step(self) -> int:
        return self.progress["began"][self.calls]

    def batches(self, input_fn: Callable[[], Dataset]) -> int:
        """Gives the number of those that were used before."""
        SHUFFLING.append(
            np.random.default_rng([self.progress["seed"], self.calls, self.first_step()])
        )
        try:
            self.training.begin(
                input_fn().skip(used) if (used := self.progress["batches"]) else input_fn()
            )
        finally:
            SHUFFLING.pop()
        return used

    def steps(self, batches: int, count: int, summarises: bool) -> tuple[int, float]:
        try:
            taken, loss = self.training.take(count)
        except SystemExit:  # a batch was refused, and the steps before it are sound
            self.progress["batches"] = batches + self.training.used
            self.checkpoints.save(self.step)
            raise
        self.progress["batches"] = batches + self.training.used
        if summarises and taken and self.is_first:
            self.summarise(jax.device_get(self.training.summaries))
        return taken, loss

    def summarise(self, summaries: dict[Any, Any]) -> None:
        with self.writer().as_default(self.step):
            for (kind, tag, most), (value, *_) in summaries.items():
                if kind == "log":
                    print(f"{tag} = {value}")
                else:
                    getattr(tf.summary, kind)(tag, value, **{"max_outputs": most} if most else {})

    def report(self, loss: float, is_last: object) -> None:
        if self.is_first:
            super().report(loss, is_last)

    def compiled(self, mode: str) -> Compiled:
        if mode == "infer":
            return predictor(self.devices, self.trainer)
        assert self.evaluator
        forward = self.evaluator(self.trainer.model).forward
        return Compiled(self.devices, forward, self.trainer, writes=False)

    def count(self, evaluator: Any, dataset: Dataset) -> None:
        count_batches(evaluator, self.forward("eval"), dataset)

    def predicted(
        self, dataset: Dataset, keys: Sequence[str], prepare: Callable[[Nest], Nest] | None
    ) -> Iterator[Nest]:
        batches = predictions_of(self.forward("infer"), dataset, prepare)
        return ({key: outputs[key] for key in keys} for outputs in batches)

    def save_model(self, serving: Callable[[], Any], path: str) -> None:
        export_on_tensorflow(self.trainer.model, serving, self.devices.make_host, path)

    def finish(self) -> None:
        if self.is_first:
            super().finish()
            if self.made.get("train") and self.flags.last_step is None:
                tf.io.write_file(self.ending(), "")
        self.agreed(0)  # the others wait for the first
