"""The model_dir of a rehearsal, which the script sees in place of its own."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from tpu_compat.checkpoints import counters, state
from tpu_compat.types import StrPath


class Stage:
    """Its global step is where the whole calls would have ended. Its weights took only a few steps."""

    def __init__(self, folder: str, model_dir: str, start: str | None) -> None:
        self.folder, self.model_dir, self.start = folder, _normal(model_dir), start
        self.weights, self.step = start, state.global_step(start)
        self._steps = {start: self.step}  # of each checkpoint that the script may have seen
        self._newest = start
        os.makedirs(folder)

    def is_for(self, model_dir: StrPath) -> bool:
        return _normal(model_dir) in (self.model_dir, _normal(self.folder))

    def advance(self, step: int, weights: str | None = None) -> None:
        self.step, self.weights, self._newest = step, weights or self.weights, None

    def step_of(self, checkpoint: str) -> int | None:
        """None for one that is not of this run."""
        return next(
            (
                s
                for known, s in self._steps.items()
                if known and _normal(known) == _normal(checkpoint)
            ),
            None,
        )

    def newest(self) -> str | None:
        """It is written only when it is asked for, since most calls of a long loop are not made."""
        if self.weights and not self._newest:
            self._newest = os.path.join(self.folder, f"model.ckpt-{self.step}")
            values = state.read(self.weights, state.shapes(self.weights))
            taken = int(values.get("global_step", self.step))
            for name in filter(counters.is_beta_power, values):  # Adam's own count of steps
                values[name] = values[name] ** np.float32((self.step + 1) / (taken + 1))
            if "global_step" in values:
                values["global_step"] = np.asarray(self.step, values["global_step"].dtype)
            state.write(self._newest, values)
            self._steps[self._newest] = self.step
        if self._newest:
            state.write_state(
                self.folder,
                [self._newest if "://" in self._newest else os.path.abspath(self._newest)],
            )
        return self._newest

    def read_state(self, read: Callable[..., Any], folder: StrPath, name: str | None = None) -> Any:
        """In place of state.poll_state, through which tf.train.latest_checkpoint goes."""
        if not self.is_for(folder) or name:
            return read(folder, name)
        self.newest()
        return read(self.folder)


def _normal(path: StrPath) -> str:
    text = os.fsdecode(path)
    return text.rstrip("/") if "://" in text else os.path.realpath(text)
