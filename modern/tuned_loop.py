"""The inner loop on one CPU device, with the parts of its step that gain by it compiled."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from tpu_compat.graph.walk import Tensor
from tpu_compat.modern import memory
from tpu_compat.modern.compiling.choice import PARTS, PLAIN, Choice
from tpu_compat.modern.feeding import Feed
from tpu_compat.modern.loop import Loop, Program

INDEX = tf.TensorSpec([], tf.int64)


class TunedLoop(Loop):
    """For batches of one fixed shape."""

    def __init__(
        self, strategy: Any, program: Program, feed: Feed, jit: bool | str, spec: Any
    ) -> None:
        super().__init__(strategy, program, feed, jit)
        self._spec = spec

    @functools.cached_property
    def choice(self) -> Choice:
        return Choice(self._step, [self._spec, INDEX], PARTS if self.jit == "auto" else PLAIN)

    def way(self, batch: Any) -> str:
        return self.choice.way

    def unprobed_types(self) -> set[str]:
        return self.choice.compiled_types - self._probed_types

    def describe(self) -> str:
        return super().describe() if self.jit != "auto" else self.choice.describe()

    def prepare(self) -> None:
        super().prepare()
        if self.choice.regions:
            memory.keep_freed()

    def one_step(self, index: Tensor) -> Tensor:
        return self.choice(self.feed.next(), index)

    def _step(self, batch: Any, index: Tensor) -> Tensor:
        return self.take_step(self.program.step, batch, index)[0][0]
