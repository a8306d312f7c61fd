"""Trains a run in a model_dir, with checkpoints, summaries and progress on Estimator's schedule."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from tpu_compat.modern import model_dir, services, strategies
from tpu_compat.modern.controller import Pace, Run, Service
from tpu_compat.modern.progress import Progress
from tpu_compat.modern.saving import Checkpoints, Signals


@dataclasses.dataclass(frozen=True)
class Schedule:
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
    pace: Pace = Pace()

    @property
    def saves(self) -> bool:
        return bool(self.save_checkpoints_steps or self.save_checkpoints_secs)


@contextlib.contextmanager
def claimed(folder: str, strategy: Any) -> Iterator[None]:
    """The chief locks the model_dir and tidies it. Other workers only ever read it."""
    if not strategies.is_chief(strategy):
        yield
        return
    with model_dir.locked(folder):
        model_dir.recover(folder)
        yield


def training_services(
    run: Run,
    schedule: Schedule,
    *,
    summary_op: Any = None,
    listeners: Sequence[Any] = (),
    chief_hooks: Sequence[Service] = (),
    hooks: Sequence[Service] = (),
    spec_hooks: Sequence[Service] = (),
    save_otherwise: Any = None,
) -> list[Service]:
    """Everything that acts between calls, in the order of Estimator's hooks.

    `save_otherwise(step)` saves after a signal, where the user's own hook does the saving.
    """
    stop = services.StopAtStep(schedule.steps, schedule.max_steps)
    found: list[Service] = []
    save = None
    if strategies.is_chief(run.strategy):
        save = save_otherwise
        if schedule.saves:
            folder = model_dir.CheckpointFolder(
                schedule.model_dir,
                schedule.keep_checkpoint_max,
                schedule.keep_checkpoint_every_n_hours,
            )
            cadence = schedule.save_checkpoints_steps, schedule.save_checkpoints_secs
            saver = Checkpoints(run, folder, *cadence, schedule.save_graph, listeners)
            found.append(saver)
            save = saver.save_if_needed
        found += chief_hooks
        events = services.Events(schedule.model_dir)
        if schedule.log_step_count_steps:
            found.append(
                services.StepRate(events, schedule.log_step_count_steps, schedule.batch_size)
            )
        if schedule.save_summary_steps:
            found.append(services.Summaries(events, schedule.save_summary_steps, summary_op))
    elif schedule.save_summary_steps:
        # Unwritten, but computed: every task must run the same step function.
        found.append(
            services.Summaries(services.Events(None), schedule.save_summary_steps, summary_op)
        )

    def save_for_signal(step: int) -> bool:
        if save:
            save(step)
        return save is not None

    progress = Progress(stop, schedule.batch_size)
    return [
        *found,
        *hooks,
        stop,
        services.Watchdog(),
        progress,
        *spec_hooks,
        Signals(save_for_signal),
    ]
