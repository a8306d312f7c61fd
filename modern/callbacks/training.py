"""Everything that acts between the calls of a training, in the order of Estimator's hooks."""

from __future__ import annotations

from tpu_compat.modern.callbacks.checkpoints import Checkpoints
from tpu_compat.modern.callbacks.progress import Progress
from tpu_compat.modern.callbacks.signals import Signals
from tpu_compat.modern.callbacks.stopping import StopAtStep, Watchdog
from tpu_compat.modern.callbacks.summaries import Events, StepRate, Summaries
from tpu_compat.modern.controller import Callback
from tpu_compat.modern.run import Run, TrainingPlan


def training_callbacks(run: Run, plan: TrainingPlan) -> list[Callback]:
    config, is_chief = plan.config, plan.config.is_chief
    writers: list[Callback] = []
    save = plan.save_by_hook if is_chief else None
    if is_chief and config.saves:
        checkpoints = Checkpoints(run, plan)
        writers.append(checkpoints)
        save = checkpoints.save_if_needed
    events = Events(config.model_dir if is_chief else None)
    if is_chief:
        writers += run.hooks.chief
        if config.log_step_count_steps:
            writers.append(StepRate(events, config.log_step_count_steps, config.batch_size))
    # Other tasks compute them too, unwritten: every task must run the same step function.
    if config.save_summary_steps:
        writers.append(Summaries(events, config.save_summary_steps, plan.find_summary_op))
    stop = StopAtStep(config.steps, config.max_steps)
    return [
        *writers,
        *run.hooks.given,
        stop,
        Watchdog(),
        Progress(stop, config.batch_size),
        *run.hooks.from_spec,
        Signals(save),
    ]
