"""When to save: at the start, on cadence, and at the end."""

from __future__ import annotations

import math
import time

import tensorflow as tf

from tpu_compat import internals, scopes, storage
from tpu_compat.checkpoints import state
from tpu_compat.errors import CheckpointError
from tpu_compat.modern.callbacks.model_dir import CheckpointFolder
from tpu_compat.modern.callbacks.stopping import NanLossError
from tpu_compat.modern.controller import Callback, LoopCall
from tpu_compat.modern.run import Run, TrainingPlan


class Checkpoints(Callback):
    """Estimator's cadence, counted from the last save. Weights with a NaN are never written."""

    def __init__(self, run: Run, plan: TrainingPlan) -> None:
        config = plan.config
        self._run = run
        self._folder = CheckpointFolder(
            config.model_dir, config.keep_checkpoint_max, config.keep_checkpoint_every_n_hours
        )
        self._every_steps = config.save_checkpoints_steps
        self._every_seconds = config.save_checkpoints_secs
        self._with_graph = config.save_graph
        self._tell = plan.tell_listeners
        self._saved_step, self._saved_at = 0, 0.0
        self._unsaved = False

    def begin(self) -> None:
        self._tell("begin")

    def start(self, step: int) -> None:
        # Writing the restored step again could only put that checkpoint at risk.
        self._save(step, write=state.latest(self._folder.folder) != self._folder.prefix(step))
        self._folder.touch(step)

    def before(self, call: LoopCall) -> None:
        if self._every_steps:
            call.end_at(self._saved_step + self._every_steps)

    def after(self, call: LoopCall) -> None:
        self._unsaved = True
        due = self._every_steps and call.step >= self._saved_step + self._every_steps
        late = self._every_seconds and time.time() >= self._saved_at + self._every_seconds
        if (due or late) and not math.isnan(call.loss):
            call.stop_requested |= self._save(call.step)

    def end(self, step: int) -> None:
        self.save_if_needed(step)
        self._tell("end", step)

    def save_if_needed(self, step: int) -> None:
        if self._unsaved or step != self._saved_step:
            self._save(step)

    def _save(self, step: int, write: bool = True) -> bool:
        """Returns whether a listener asks to stop."""
        self._tell("before_save", step)
        if write:
            self._refuse_nan_weights(step)
            try:
                self._folder.save(step, lambda p: self._run.write_checkpoint(p, self._with_graph))
            except storage.TRANSIENT:
                raise  # perhaps a lost worker, from which the engine recovers
            except (tf.errors.OpError, OSError) as error:
                raise self._unwritten(step, error) from error
        self._saved_step, self._saved_at, self._unsaved = step, time.time(), False
        return any(self._tell("after_save", step))

    def _unwritten(self, step: int, error: Exception) -> CheckpointError:
        cause = str(getattr(error, "message", error)).strip().partition("\n")[0]
        remedy = "mend that"
        if isinstance(error, tf.errors.PermissionDeniedError | tf.errors.UnauthenticatedError):
            remedy = "get the right to write there"
        elif isinstance(error, tf.errors.ResourceExhaustedError) and "OOM" not in cause:
            remedy = "free some space"
        good = state.poll_state(self._folder.folder)
        return CheckpointError(
            f"Could not write {self._folder.prefix(step)}: {cause}. The last good checkpoint is "
            f"{good and good.model_checkpoint_path}; {remedy}, and run again to resume from it."
        )

    def _refuse_nan_weights(self, step: int) -> None:
        with scopes.eager():
            for name, value in self._run.trainable_values().items():
                # A maximum is NaN if any element is, and needs no temporary of the same size.
                if value.dtype.is_floating and math.isnan(
                    internals.eager.numpy_view(value).max(initial=0)
                ):
                    raise NanLossError(
                        f"{name} holds NaN at step {step}, so no checkpoint was written and the "
                        "last one is untouched. Lower the learning rate, or look for bad values."
                    )
