"""How long a training is, how it is cut into calls, and what is written on the way."""

from __future__ import annotations

import dataclasses

from tpu_compat.options import whole_steps

# Long enough to hide Python's share of a call, short enough for Ctrl-C and timed checkpoints.
_CALL_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class StepsPerCall:
    """How many steps a call takes, unless a callback shortens it."""

    steps: int | None = None  # None: as many as fit into `seconds`
    seconds: float = _CALL_SECONDS
    fixed: bool = False  # as on a TPU: no callback may change the length


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """The part of a RunConfig that modern acts on, and the length of this train call."""

    model_dir: str
    steps: int | None = None
    max_steps: int | None = None
    save_checkpoints_steps: int | None = None
    save_checkpoints_secs: float | None = 600
    keep_checkpoint_max: int | None = 5
    keep_checkpoint_every_n_hours: float = 10000
    save_graph: bool = False
    save_summary_steps: int | None = 100
    log_step_count_steps: int | None = 100
    batch_size: int | None = None
    steps_per_call: StepsPerCall = StepsPerCall()
    is_chief: bool = True  # only the chief writes to the model_dir, and runs the chief's hooks

    def __post_init__(self) -> None:
        """A count may come from a true division. Estimator goes on until it has reached it."""
        counts = ("steps", "max_steps", "save_checkpoints_steps", "save_summary_steps")
        for name in (*counts, "log_step_count_steps"):
            object.__setattr__(self, name, whole_steps(getattr(self, name)))

    @property
    def saves(self) -> bool:
        return bool(self.save_checkpoints_steps or self.save_checkpoints_secs)
