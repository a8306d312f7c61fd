"""Lifts each call's input as the script makes the call, and gives it a name in the port."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import scopes
from tpu_compat.capture.modes import ModelSource
from tpu_compat.errors import ConversionError
from tpu_compat.porting import capturing
from tpu_compat.porting.data_files import Copies
from tpu_compat.porting.emit import inputs_file, modules
from tpu_compat.porting.ir import naming
from tpu_compat.porting.ir.plan import Pipeline
from tpu_compat.porting.ir.shared import SharedState
from tpu_compat.porting.rehearsal.reach import Reach
from tpu_compat.types import Hook, Nest

MOST_INPUTS = 20
_NAMES = {"train": "train_input", "eval": "eval_input", "infer": "predict_input"}


@dataclasses.dataclass
class Input:
    """One of the port's input functions. Without a `pipeline`, the `refusal` says why."""

    name: str
    pipeline: Pipeline | None = None
    features: Nest = None
    labels: Nest = None
    refusal: ConversionError | None = None
    files: Sequence[str] = ()


class Inputs:
    """`shared` gets their arrays and their Python, and `copies` the files that the script made."""

    def __init__(self, copies: Copies) -> None:
        self.shared = SharedState(reserved=modules.reserved(), place_file=copies.place)
        self.by_name: dict[str, Input] = {}
        self._by_text: dict[Hashable, Input] = {}
        self._by_reach: dict[Hashable, tuple[Input, object]] = {}

    def of(self, source: ModelSource, mode: str, hooks: Sequence[Hook] = ()) -> Input:
        """It is lifted again only if a value that it can see, or one of its files, has changed."""
        key = mode, Reach(source.input_fn, source.estimator._params).key
        known, versions = self._by_reach.get(key, (None, None))
        if known is None or versions != _versions(known.files):
            known = self._lifted(source, mode, hooks)
            self._by_reach[key] = known, _versions(known.files)
        return known

    def _lifted(self, source: ModelSource, mode: str, hooks: Sequence[Hook]) -> Input:
        shared, new = self.shared, Input(naming.fresh(_NAMES[mode], self.by_name))
        shared.carried_objects = {(key,): each for key, each in shared.carried_objects.items()}
        earlier, shared.files = shared.files, {}
        try:
            with scopes.detached(), scopes.tf2_behavior(), scopes.building(tf.Graph()):
                new.pipeline, new.features, new.labels = capturing.lift_input(
                    source, mode, hooks, shared
                )
            settings = modules.Constants(())
            text: Hashable = (
                *inputs_file.body(new.pipeline.block, settings, shared),
                *settings.lines(),
            )
        except ConversionError as refusal:
            new.refusal, text = refusal, str(refusal)
        new.files, shared.files = [*shared.files], earlier | shared.files
        known = self._by_text.setdefault((mode, text), new)
        return self.by_name.setdefault(known.name, known)

    def state(self, counters: Mapping[str, float], uses_keras: bool) -> SharedState:
        """A copy to compile the model into."""
        parts: dict[str, Any] = {
            k: copy.copy(v) for k, v in vars(self.shared).items() if isinstance(v, dict | list)
        }
        parts.update(counters=counters, uses_keras=uses_keras)
        return dataclasses.replace(self.shared, **parts)


def _versions(files: Sequence[str]) -> list[int]:
    found = []
    for each in files:
        with contextlib.suppress(OSError):
            found.append(os.stat(each).st_mtime_ns)
    return found
