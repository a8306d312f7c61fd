"""The record of a script's Estimator calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from tpu_compat.capture.modes import ModelSource
from tpu_compat.parity.reference.messages import Message
from tpu_compat.porting.rehearsal.inputs import Input
from tpu_compat.porting.rehearsal.reach import Reach
from tpu_compat.porting.rehearsal.short_calls import Outcome
from tpu_compat.porting.rehearsal.sites import Site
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
