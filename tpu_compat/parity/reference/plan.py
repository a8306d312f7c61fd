"""What the recorder is to record.

This module also runs on Python 3.7, for the recorder.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tpu_compat.errors import ComparisonError
from tpu_compat.scripts import Request
from tpu_compat.types import Hook


@dataclasses.dataclass(frozen=True)
class Plan:
    """The reference's run."""

    mode: str = "train"  # the first phase; those after it follow
    steps: int = 20
    checkpoint: str | None = None
    start_step: int | None = None
    planned_steps: int | None = None  # where the whole run would end
    added_steps: int | None = None  # or how many steps it would add
    hooks: Sequence[Hook] = ()
    # (key, name) of further tensors to report. The draws are then the real ones.
    tensors: Sequence[tuple[str, str]] = ()
    # The other side may be other code, or run on another TensorFlow.
    for_port: bool = False
    is_native: bool = False  # Keras draws its initial values, outside the graph

    @classmethod
    def for_request(
        cls,
        request: Request,
        steps: int,
        checkpoint: str | None,
        start_step: int | None,
        for_port: bool = False,
    ) -> Plan:
        mode, given = request.mode, request.arguments
        if start_step is not None and mode != "train":
            raise ComparisonError(
                "--start-step is for training, and the script's first call is not."
            )
        limits = given.get("max_steps"), given.get("steps")
        hooks = given.get("hooks") or ()
        return cls(mode, steps, checkpoint, start_step, *limits, hooks, for_port=for_port)
