"""The record of a script's Estimator calls."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from tpu_compat.capture.modes import ModelSource
from tpu_compat.parity.reference.messages import Message
from tpu_compat.porting.data_files import Copies
from tpu_compat.porting.rehearsal.flags import ScriptSettings
from tpu_compat.porting.rehearsal.inputs import Input, Inputs
from tpu_compat.porting.rehearsal.reach import Reach
from tpu_compat.porting.rehearsal.short_calls import Outcome
from tpu_compat.porting.rehearsal.sites import Site, Source
from tpu_compat.porting.rehearsal.stage import Stage
from tpu_compat.porting.serving import Receiver
from tpu_compat.types import Hook, Listener

MODES = {"train": "train", "evaluate": "eval", "predict": "infer", "export": "infer"}


@dataclasses.dataclass
class Call:
    """One train, evaluate, predict or export."""

    kind: str
    source: ModelSource
    site: Site
    reach: Reach  # of the model_fn
    params: Any
    input: Input | None = None
    receiver: Receiver | None = None
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)  # as Run's method takes them
    hooks: Sequence[Hook | Listener] = ()
    # Unless it was only noted, as the later passes of a loop are.
    outcome: Outcome | None = None
    survey: Message | None = None
    # Of a prediction: how many rows the script took, if it did not ask for all.
    taken: int | None = None
    # Of a training in a `while` loop: that it has no limit, and its input was too long to count.
    has_unknown_end: bool = False

    @property
    def function(self) -> str:
        """The port's input function or signatures."""
        return (
            f"inputs.{self.input.name}"
            if self.input
            else f"serving.{self.receiver and self.receiver.name}"
        )


@dataclasses.dataclass
class Statement:
    """What the script asked for: one call, or those of a train_and_evaluate with its EvalSpec."""

    site: Site
    calls: list[Call] = dataclasses.field(default_factory=list)
    eval_spec: Any = None
    # The exporters that were written, each with its export.
    exporters: list[tuple[Any, Receiver]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Directions:
    """How a script is to be rehearsed.

    Attributes:
      checkpoint: where it starts. Default: its model_dir's newest.
      at: the kind of call at which the plan begins. Earlier ones are passed over.
      params: entries to add to the estimator's.
      changes: other values for its flags and params.
      results: those of an earlier rehearsal. With them, no call is really made.
    """

    checkpoint: str | None = None
    at: str | None = None
    params: Mapping[str, Any] | None = None
    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    results: Mapping[str, Any] | None = None


class Rehearsal:
    """The calls of one run of a script. `top` is the frame that runs it."""

    def __init__(self, directions: Directions, folder: str, top: FrameType | None) -> None:
        self.directions, self.folder = directions, folder
        self.statements: list[Statement] = []
        # What the real calls gave, by the port's function, and the files that the script prepared.
        self.results: dict[str, Any] = dict(directions.results or {})
        self.copies = Copies(os.path.join(folder, "data"), self.results.setdefault("prepared", []))
        self.inputs = Inputs(self.copies)
        self.shared = self.inputs.shared
        self.receivers: dict[object, Receiver] = {}
        self.settings = ScriptSettings(directions.changes)
        self.source = Source(top, self.settings.values)
        self.stage: Stage | None = None
        self.was_cut_short = False

    @property
    def calls(self) -> list[Call]:
        return [call for each in self.statements for call in each.calls]
