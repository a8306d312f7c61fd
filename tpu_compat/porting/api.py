"""port(): writes a project as Keras 3 source, and compares that with the original."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import gc
import tempfile
from pathlib import Path

from tpu_compat import devices, log, malloc
from tpu_compat.checkpoints import state
from tpu_compat.frontend.install import ensure_installed
from tpu_compat.keeping import guard
from tpu_compat.options import Options
from tpu_compat.parity import elsewhere
from tpu_compat.parity.on_jax.remote import require_jax
from tpu_compat.parity.report import Report
from tpu_compat.porting import attempts, folders
from tpu_compat.porting.emit import modules
from tpu_compat.porting.folder_proof import judging
from tpu_compat.porting.ir.naming import as_markdown
from tpu_compat.porting.ir.plan import Invocation, Loop
from tpu_compat.porting.job import Job, Port, rehearsed
from tpu_compat.porting.rehearsal.calls import Directions
from tpu_compat.porting.rehearsal.planning import Original
from tpu_compat.task.definition import Task
from tpu_compat.task.model_fns import as_input_fn
from tpu_compat.types import StrPath

DEFAULT_STEPS = 20
_EVALUATED_BATCHES = 100  # of a Task, whose input may be endless


def port(
    task: Task,
    out: StrPath,
    *,
    checkpoint: StrPath | None = None,
    steps: int = DEFAULT_STEPS,
    replicas: int | None = None,
    overwrite: bool = False,
    tf1: bool = False,
    target: str = "tensorflow",
) -> Port:
    """Write a TF1 task as Keras 3 source with its own training loop, and compare the two.

    Args:
      task: from Task.from_model_fn, from_computation or from_script.
      out: the folder to write.
      checkpoint: the state that the port starts from. Default: the task's initial values.
      steps: how many steps to compare.
      replicas: compare on so many CPU replicas, with the arithmetic of a TPU.
      overwrite: write into a folder that has files in it.
      tf1: prove it against real TF 1.15, as `compare` does.
      target: what its train.py trains under, "tensorflow" or "jax".

    Raises:
      ConversionError: if it cannot be written. A difference is no error; see the result's `ok`.
      CompilerCrashError: for a bug of ours.
    """
    if not isinstance(task, Task) or not all(map(task.keeps, ("model", "loss", "optimizer"))):
        raise TypeError(
            f"port takes a Task whose parts are all TF1's, got {task!r:.60}. See Task.from_model_fn."
        )
    if steps < 1:
        raise ValueError(f"steps must be at least 1, got {steps}.")
    if target not in ("tensorflow", "jax"):
        raise ValueError(f'target must be "tensorflow" or "jax", got {target!r}.')
    if target == "jax":
        require_jax()
    folder = folders.checked_folder(out, overwrite, "overwrite=True")
    old = elsewhere.on_tf1(task, replicas) if tf1 else None
    ensure_installed()
    from tpu_compat.frontend.task_estimator import as_estimator

    options = Options("modern", replicas, None, False).resolved()
    devices.reserve(options.replicas or 1)
    prefix = state.locate(checkpoint) if checkpoint else None
    with tempfile.TemporaryDirectory() as unused:
        estimator = as_estimator(task, options, prefix, model_dir=unused)

        def script() -> None:
            estimator.train(as_input_fn(task.input_fn))
            with contextlib.suppress(Exception):  # the port then lists EVAL, with its error
                estimator.evaluate(as_input_fn(task.input_fn), _EVALUATED_BATCHES)

        return run(
            Job(script, Directions(prefix), steps, elsewhere=old, for_jax=target == "jax"), folder
        )


def run(job: Job, folder: Path) -> Port:
    """Nothing in `folder` changes until a whole port is ready."""
    if job.origin:
        log.logger.info(
            "running the script with its calls cut short. What it prints comes of a few steps"
        )
    with contextlib.ExitStack() as stack:
        with malloc.reusing_memory():
            original, scratch = stack.enter_context(rehearsed(job.script, job.directions))
            original.require_leading_input()
            attempt = attempts.best_of(
                functools.partial(attempts.write_and_compare, job, original), scratch
            )
            gc.collect()  # train.py runs next, and needs the room
        guard.leave_no_trace(str(scratch))
        result = attempt.port
        if result.ok and result.report is not None:
            result.report = _judge_folder(
                original, result.folder, result.report, attempt.statements
            )
        _write_readme(job, original, attempt)
        with guard.paused():
            folders.replace(folder, result.folder)
    return dataclasses.replace(result, folder=folder)


def _judge_folder(
    original: Original, folder: Path, steps: Report, planned: list[Invocation | Loop]
) -> Report:
    """`steps` with the folder's stages. A step that fails them under XLA is written to run without it."""
    report = copy.deepcopy(steps)
    if not (judging.judge(original, folder, report, planned) and report.first_difference):
        return report
    log.logger.info("that differs, so it is tried again without XLA")
    script = folder / "train.py"
    text = script.read_text("utf-8").replace("compiles=not FLAGS.no_jit", "compiles=False")
    script.write_text(text, "utf-8")
    judging.judge(original, folder, steps, planned)
    steps.notes.append("train.py has compiles=False, since its step was not proven under XLA")
    return steps


def _write_readme(job: Job, original: Original, attempt: attempts.Attempt) -> None:
    result = attempt.port
    text = modules.render(
        "README.md",
        origin=as_markdown(job.origin),
        jax=job.for_jax,
        start="the original's state" if original.checkpoint else "the original's initial values",
        data=[name for name in folders.DATA if (result.folder / name).exists()],
        proven=result.ok,
        verdict=as_markdown(result.verdict()),
        table=result.report.summary() if result.report is not None else "",
        command=job.command,
        leftovers=map(as_markdown, result.leftovers),
        replicas=attempt.replicas,
        flags=result.flags,
        unwired=attempt.offered.unwired,
        modules=[each.stem for each in result.folder.glob("*.py")],
        files=map(as_markdown, attempt.files),
    )
    (result.folder / "README.md").write_text(text, "utf-8")
