"""What a comparison found, as plain data."""

from __future__ import annotations

import dataclasses

STAGES = (
    "inputs",
    "variables",
    "start",
    "forward",
    "loss",
    "gradients",
    "update",
    "state",
    "late steps",
    "production",
    "metrics",
    "predictions",
)
# A written port has those of these that its script gives rise to.
FOLDER_STAGES = ("calls", "trained weights", "evaluations", "predicted rows", "served answers")
NO_PATTERN = "no known pattern"


@dataclasses.dataclass(frozen=True)
class Difference:
    """One place at which the two sides part."""

    step: int  # 0 is the first step of the comparison
    stage: str
    name: str
    detail: str  # the reference's value against the candidate's
    cause: str = NO_PATTERN
    global_step: int = 0


@dataclasses.dataclass
class Stage:
    """The tally of one stage, over all steps."""

    compared: int = 0
    different: int = 0
    largest: float = 0.0
    reason: str = ""  # why it was not compared, or only in part
    required: bool = True  # False only if the reference has nothing of the kind

    @property
    def is_left_out(self) -> bool:
        return self.required and bool(self.reason or not self.compared)

    @property
    def result(self) -> str:
        if self.different or self.is_left_out:
            return "DIFFERENT" if self.different else "NOT COMPARED"
        return "does not apply" if not self.compared else "same in part" if self.reason else "same"


@dataclasses.dataclass
class Findings:
    """`ok` says whether the trainings are the same; `first_difference` says where they part."""

    reference: str = "legacy"
    candidate: str = "modern"
    script: str = ""  # with its arguments
    checkpoint: str = ""  # where the reference started, if not from initial values
    steps: int = 0
    first_step: int = 0
    replicas: int = 1
    # How the candidate's training step ran, as the log line of a training run says it.
    path: str = ""
    # Whether the reference too ran current TensorFlow, and so shares its changes since TF 1.15.
    both_current: bool = False
    # What ran as train, evaluate and predict run it.
    production: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    # The steps at which XLA put a ReLU or maximum on its other side, and the plain step was judged.
    gradients_without_xla: list[int] = dataclasses.field(default_factory=list)
    first_difference: Difference | None = None
    stages: dict[str, Stage] = dataclasses.field(
        default_factory=lambda: {name: Stage() for name in STAGES}
    )
    # The reference's variable for each of the candidate's, and how the two were matched.
    pairing: list[dict[str, str]] = dataclasses.field(default_factory=list)
    not_compared: list[str] = dataclasses.field(default_factory=list)
    # Loss by step: "reference", "candidate", and the candidate "free_running" on its own weights.
    losses: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    # The largest weight difference of the free-running candidate. It is reported, never judged.
    drift: list[float] = dataclasses.field(default_factory=list)
    rates: dict[str, list[list[float]]] = dataclasses.field(default_factory=dict)
    # For each variable and step: the error as a multiple of the tolerance.
    errors: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    @property
    def left_out(self) -> dict[str, str]:
        """The required stages that were not compared, each with its reason."""
        return {name: stage.reason for name, stage in self.stages.items() if stage.is_left_out}

    @property
    def ok(self) -> bool:
        """Whether every required stage was compared, and agreed."""
        return self.first_difference is None and not self.left_out

    def __bool__(self) -> bool:
        return self.ok
