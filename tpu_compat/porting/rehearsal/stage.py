"""The model_dir of a rehearsal, which the script sees in place of its own."""

from __future__ import annotations

import glob
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tpu_compat.checkpoints import counters, state
from tpu_compat.keeping.guard import Guard
from tpu_compat.options import whole_steps
from tpu_compat.types import RunConfig, StrPath

_MOST_SHOWN = 200
_MOST_SKETCHED = 1 << 24  # elements


class Stage:
    """Its global step is where the whole calls would have ended. Its weights took only a few steps."""

    def __init__(
        self, folder: str, model_dir: str, start: str | None, is_sketch: bool = False
    ) -> None:
        """`is_sketch`: nothing will run, so a large model's checkpoints need only their counters."""
        self._is_sketch = is_sketch
        self.folder, self.model_dir, self.start = folder, _normal(model_dir), start
        self.weights, self.step = start, state.global_step(start)
        self._steps = {start: self.step}  # of each checkpoint that the script may have seen
        self._newest = start
        self._links: dict[str, str] = {}
        self._shown: list[str] = []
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
            sizes = {name: math.prod(shape) for name, shape in state.shapes(self.weights).items()}
            is_whole = not self._is_sketch or sum(sizes.values()) <= _MOST_SKETCHED
            values = state.read(self.weights, [n for n in sizes if is_whole or sizes[n] == 1])
            taken = int(values.get("global_step", self.step))
            for name in filter(counters.is_beta_power, values):  # Adam's own count of steps
                values[name] = values[name] ** np.float32((self.step + 1) / (taken + 1))
            if "global_step" in values:
                values["global_step"] = np.asarray(self.step, values["global_step"].dtype)
            state.write(self._newest, values)
            Path(f"{self._newest}.meta").touch()  # a script that keeps its best copies all three
            self._steps[self._newest] = self.step
        if self._newest:
            state.write_state(
                self.folder,
                [self._newest if "://" in self._newest else os.path.abspath(self._newest)],
            )
        return self._newest

    def show(self, before: int, config: RunConfig, is_real: bool) -> None:
        """For a script that lists its model_dir: link the checkpoints that a training from `before` leaves.

        They have the weights of the last training that was really made.
        """
        if not Guard.current or "://" in self.model_dir or not os.path.isdir(self.model_dir):
            return
        earlier = None if is_real else next(reversed(self._links.values()), None)
        if not (weights := earlier or self.newest()):
            return
        every = whole_steps(config.save_checkpoints_steps) or self.step + 1
        steps = [*range(before, self.step, every)[-_MOST_SHOWN:], self.step]
        kept = config.keep_checkpoint_max or 0
        for step in steps[-kept:]:
            prefix = os.path.join(self.model_dir, f"model.ckpt-{step}")
            if not _parts(prefix):
                for file in _parts(weights):
                    Guard.current.before_writing(link := prefix + file.removeprefix(weights))
                    os.symlink(file, link)
                self._steps[prefix], self._links[prefix] = step, weights
                self._shown.append(prefix)
        while kept and len(self._shown) > kept:
            _unlink(self._shown.pop(0))

    def hide(self) -> None:
        """Remove the links, which a later look at the model_dir would take for trained weights."""
        while self._shown:
            _unlink(self._shown.pop())

    def behind(self, checkpoint: str) -> str:
        """The checkpoint itself, where this one is a link of `show`'s."""
        return self._links.get(_normal(checkpoint), checkpoint)

    def read_state(self, read: Callable[..., Any], folder: StrPath, name: str | None = None) -> Any:
        """In place of state.poll_state, through which tf.train.latest_checkpoint goes."""
        if not self.is_for(folder) or name:
            return read(folder, name)
        self.newest()
        return read(self.folder)


def _normal(path: StrPath) -> str:
    text = os.fsdecode(path)
    return text.rstrip("/") if "://" in text else os.path.realpath(text)


def _parts(prefix: str) -> list[str]:
    return glob.glob(f"{glob.escape(prefix)}.*")


def _unlink(prefix: str) -> None:
    for link in filter(os.path.islink, _parts(prefix)):
        os.unlink(link)
