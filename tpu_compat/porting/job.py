"""What a port is asked for, and what comes of it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tpu_compat import internals, scopes
from tpu_compat.keeping import guard
from tpu_compat.parity.elsewhere import Elsewhere
from tpu_compat.parity.report import STAGES, Report, terminal
from tpu_compat.porting.rehearsal.calls import Directions
from tpu_compat.porting.rehearsal.planning import Original
from tpu_compat.porting.rehearsal.running import rehearse


@dataclasses.dataclass(frozen=True)
class Job:
    """One port, with how it is to be proven and what its README says of the original."""

    script: Callable[[], object]  # makes the original's calls
    directions: Directions
    steps: int
    origin: str = ""  # the script's name, unless it is a Task
    command: str = 'tpu_compat.compare(original, runpy.run_path("parity.py")["port"](original))'
    elsewhere: Elsewhere | None = None  # where the original runs, if not on legacy
    # Has `redraft` called in a fresh process, with these arguments. None leaves all settings fixed.
    in_new_process: Callable[[Mapping[str, Any]], Mapping[str, Any] | None] | None = None
    for_jax: bool = False


@dataclasses.dataclass
class Port:
    """What `port` wrote, and what it found.

    Attributes:
      folder: where the files are.
      report: the comparison with the original, unless that could not be run.
      doubts: why it is unproven, where the report does not say.
      leftovers: what the original does and the port does not, each with its file and line.
      fallback: what it lacks of the most readable port, and why.
      declined: why a call was opened, or an op left raw, each with its file and line.
      flags: those of the script's flags and params that train.py takes.
      runs_alone: whether train.py has the loop. A Session program may keep its own.
    """

    folder: Path
    report: Report | None
    doubts: list[str]
    leftovers: list[str]
    fallback: str = ""
    declined: list[str] = dataclasses.field(default_factory=list)
    flags: list[str] = dataclasses.field(default_factory=list)
    runs_alone: bool = True

    @property
    def ok(self) -> bool:
        """Whether the port is proven to train as the original does."""
        return self.report is not None and self.report.ok and not self.doubts

    def faults(self) -> list[str]:
        """Why it is unproven."""
        found = []
        if self.report is not None and (first := self.report.first_difference):
            at = f" at step {first.step}," * (first.stage in STAGES)
            found.append(f"it first differs{at} in {first.stage}: {first.name}")
        elif self.report is not None and self.report.left_out:
            found.append(f"could not compare {terminal.left_out_line(self.report)}")
        return [*found, *self.doubts]

    def verdict(self) -> str:
        proven = (
            "It trains as the original does, and train.py runs without tpu_compat."
            if self.runs_alone
            else "Its Trainer does what the original's runs do. README.md says how your loop calls it."
        )
        said = proven if self.ok else f"It is UNPROVEN: {'; '.join(self.faults())}."
        return f"{said} {self.fallback}." if self.fallback else said


@contextlib.contextmanager
def rehearsed(
    script: Callable[[], object], directions: Directions
) -> Iterator[tuple[Original, Path]]:
    """Yields the script's record and a scratch folder. Afterwards, nothing is left of its run."""
    with tempfile.TemporaryDirectory() as scratch, scopes.rare_collections():
        try:
            rehearsal = rehearse(script, directions, os.path.join(scratch, "rehearsal"))
            with scopes.detached(), scopes.tf2_behavior(), internals.graphs.with_tf2_tensors():
                yield Original(rehearsal), Path(scratch)
        finally:
            guard.leave_no_trace(scratch)
