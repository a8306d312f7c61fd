"""port(): writes a project as Keras 3 source, and compares that with the original."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import gc
import os
import re
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

from tpu_compat import devices, internals, log, malloc, scopes
from tpu_compat.checkpoints import state
from tpu_compat.errors import ConversionError, brief
from tpu_compat.frontend.dispatch import options_of
from tpu_compat.frontend.install import ensure_installed
from tpu_compat.keeping import guard
from tpu_compat.options import Options
from tpu_compat.parity import elsewhere
from tpu_compat.parity.elsewhere import Elsewhere
from tpu_compat.parity.on_jax.remote import JaxPort, JaxProcess, require_jax
from tpu_compat.parity.reference import recording
from tpu_compat.parity.report import STAGES, Report, terminal
from tpu_compat.porting import (
    compiler,
    crashes,
    data_files,
    folders,
    keras_model,
    port_state,
    proof,
)
from tpu_compat.porting.emit import modules
from tpu_compat.porting.folder_proof import judging
from tpu_compat.porting.ir.plan import Invocation, Loop
from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.ir.shared import Unported
from tpu_compat.porting.rehearsal.calls import Directions
from tpu_compat.porting.rehearsal.planning import Original
from tpu_compat.porting.rehearsal.running import rehearse
from tpu_compat.porting.settings.search import OTHER_DATA, Offered, Search
from tpu_compat.task.definition import Task
from tpu_compat.task.model_fns import as_input_fn
from tpu_compat.task.requests import batch_size_of
from tpu_compat.types import StrPath

DEFAULT_STEPS = 20
_EVALUATED_BATCHES = 100  # of a Task, whose input may be endless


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
            attempt = best_of(functools.partial(_attempt, job, original), scratch)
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
    if judging.judge(original, folder, report, planned) and not report.ok:
        log.logger.info("it fails that under XLA, and so will not compile its step")
        script = folder / "train.py"
        text = script.read_text("utf-8").replace("compiles=not FLAGS.no_jit", "compiles=False")
        script.write_text(text, "utf-8")
        judging.judge(original, folder, report := steps, planned)
    return report


def redraft(
    script: Callable[[], object], directions: Directions, wanted: Mapping[str, Any]
) -> dict[str, Any]:
    """Write the source that the script gives with other settings. Returns those that are plain values.

    It writes none if the script prepares other data than the first draft has, or if only that is asked.
    """
    with open(wanted["results"], "rb") as file:
        message: Any = next(recording.read(file, "of the rehearsal"))
    directions = dataclasses.replace(
        directions, changes=wanted["changes"], results=message["results"]
    )
    folder = Path(wanted["folder"])
    with rehearsed(script, directions) as (original, _), guard.paused():
        if not data_files.is_among(original.rehearsal.copies.folder, Path(wanted["data"])):
            (folder / OTHER_DATA).touch()
        elif not wanted["only_data"]:
            compiler.write_sources(
                original, folder, wanted["plain"], wanted["origin"], wanted["for_jax"]
            )
    return {
        k: v for k, v in original.rehearsal.settings.values.items() if type(v) in (int, float, str)
    }


@dataclasses.dataclass
class _Attempt:
    """A port, with what its README and the proof of its folder need."""

    port: Port
    statements: list[Invocation | Loop]
    offered: Offered
    replicas: str
    files: list[str]


class _HasPort(Protocol):
    """An attempt, of an Estimator's port or a Session program's."""

    port: Port


_Tried = TypeVar("_Tried", bound=_HasPort)


def best_of(attempt: Callable[[Path, str], _Tried], scratch: Path) -> _Tried:
    """Stock layers and an open batch size rest on more assumptions than the bare ops do.

    `attempt` is given a new folder, and the reason to write the plain version, if there is one.
    """
    first: _Tried | ConversionError
    try:
        first = attempt(scratch / "readable", "")
        if first.port.report is not None and not first.port.report.first_difference:
            return first
        log.logger.debug(first.port.report.summary() if first.port.report else "")
        why = f"failed its proof ({'; '.join(first.port.faults())})"
    except ConversionError as refusal:
        first, why = refusal, f"could not be written ({str(refusal).rstrip('.')})"
    log.logger.info(f"trying again without stock layers, since the readable version {why}")
    try:
        second = attempt(scratch / "plain", why)
        if second.port.ok or isinstance(first, ConversionError):
            return second
    except ConversionError as refusal:
        log.logger.info(f"that cannot be written either: {refusal}")
    if isinstance(first, ConversionError):
        raise first
    return first


def _attempt(job: Job, original: Original, draft: Path, fallback: str = "") -> _Attempt:
    """With `fallback`, the reason for it, the plain version is written."""
    with contextlib.ExitStack() as stack:
        return _attempt_within(stack, job, original, draft, fallback)


def _attempt_within(
    stack: contextlib.ExitStack, job: Job, original: Original, draft: Path, fallback: str
) -> _Attempt:
    draft.mkdir()
    failures = []
    options = dataclasses.replace(
        options_of(original.source.estimator), backend="modern", jit=False
    )
    with crashes.reported(draft):
        log.logger.info("reading the model_fn and its inputs, and writing the port")
        read = compiler.write_sources(original, draft, bool(fallback), job.origin, job.for_jax)
        program, shared = read.program, read.program.shared
        offered = _offer_settings(job, original, draft, [*shared.files], bool(fallback))
    try:
        with crashes.reported(draft):
            task: Task | JaxPort
            if job.for_jax:
                process = JaxProcess(draft, options.replicas, f"{__package__}.jax_start")
                task = JaxPort(draft, stack.enter_context(contextlib.closing(process)))
                model = port_state.write_checkpoint_on_jax(read, original, process, draft)
            else:
                task = port_state.load_task(draft, batch_size_of(original.request))
                model = port_state.write_checkpoint(read, original, task, draft)
            if why := keras_model.why_not_kept(model):
                shared.gap(Unported("", why))
            elif not job.for_jax and (why := keras_model.why_not_exported(model)):
                shared.leave(None, f"{why}. `train.py --mode export` goes another way")
            del model
    except crashes.WrittenCodeError as error:
        failures.append(str(error))
    gaps = [*map(str, shared.gaps)]
    leftovers = [*gaps, *map(str, shared.unported)]
    result = Port(draft, None, [*failures, *gaps], leftovers, flags=[*offered.defaults])
    result.declined = [*shared.declined]
    if fallback:
        result.fallback = (
            f"{cost_of_plain(draft)} and a fixed batch size, because the readable one {fallback}"
        )
    elif read.needs_batch_size:
        result.fallback = f"Its batch size is fixed, because without one {read.needs_batch_size}"
    outside = [each for each in shared.files if each not in original.rehearsal.copies.sources]
    attempt = _Attempt(result, program.plan.statements, offered, _on_replicas(program), outside)
    del read, program, shared  # a large model is about to be loaded several times more
    gc.collect()
    if failures:
        return attempt
    try:
        result.report = proof.compare(original, task, job.steps, options, job.elsewhere)
    except Exception as error:
        log.logger.debug(f"the comparison failed: {traceback.format_exc()}")
        result.doubts.append(
            str(crashes.marked(error, draft) or f"it could not be compared: {brief(error)}")
        )
    return attempt


def _offer_settings(
    job: Job, original: Original, draft: Path, files: list[str], plain: bool
) -> Offered:
    rehearsal, results = original.rehearsal, draft.with_suffix(".results")
    settings, stage = rehearsal.settings, rehearsal.stage
    with open(results, "wb") as file:
        message: Any = {"kind": "end", "results": rehearsal.results}
        recording.Writer(file)(message)

    def again(
        changes: Mapping[str, Any], folder: Path, only_data: bool
    ) -> Mapping[str, Any] | None:
        assert job.in_new_process
        wanted = {"changes": changes, "folder": str(folder), "plain": plain, "origin": job.origin}
        wanted |= {"data": str(draft / "data"), "only_data": only_data}
        return job.in_new_process({**wanted, "results": str(results), "for_jax": job.for_jax})

    assert stage
    flags = {name: each for name, each in settings.values.items() if name not in settings.params}
    model_dir = [
        name
        for name, each in flags.items()
        if each and isinstance(each, str) and stage.is_for(each)
    ]
    names = [name for name in settings.variable if job.in_new_process and name not in model_dir]
    search = Search(
        draft, settings, [*rehearsal.source.formulas], files, again, draft.with_suffix(".others")
    )
    return search.wire(names, model_dir, rehearsal.copies.sources)


def _on_replicas(program: Program) -> str:
    if program.shared.for_jax and (
        program.fixed_batch or not (program.plan.by_cores or program.sums_by_itself)
    ):
        return "Several devices share each batch, and take the steps that the proof compared."
    if program.needs_one_replica:
        return f"{program.needs_one_replica}, so it runs on one replica."
    if not (program.plan.by_cores or program.sums_by_itself):
        return "Several replicas take the steps of one device: the loss is computed on all their shares."
    how = "added up where the original's graph does that" if program.sums_by_itself else "averaged"
    return (
        f"Several replicas work as a TPU's cores do: each has its own loss and batch statistics, "
        f"gradients are {how}, and the first one's statistics are saved."
    )


def cost_of_plain(draft: Path) -> str:
    raw = sum(path.read_text("utf-8").count("tf.raw_ops.") for path in draft.glob("*.py"))
    return f"This is the plain version, with no stock layers or optimizer, {raw} calls of raw ops"


def as_text(text: str) -> str:
    """Markdown shows it as it is."""
    return re.sub(r"([\\`*<>\[\]|#&])", r"\\\1", " ".join(text.split()))


def _write_readme(job: Job, original: Original, attempt: _Attempt) -> None:
    result = attempt.port
    text = modules.render(
        "README.md",
        origin=as_text(job.origin),
        jax=job.for_jax,
        start="the original's state" if original.checkpoint else "the original's initial values",
        data=[name for name in folders.DATA if (result.folder / name).exists()],
        proven=result.ok,
        verdict=as_text(result.verdict()),
        table=result.report.summary() if result.report is not None else "",
        command=job.command,
        leftovers=map(as_text, result.leftovers),
        replicas=attempt.replicas,
        flags=result.flags,
        unwired=attempt.offered.unwired,
        modules=[each.stem for each in result.folder.glob("*.py")],
        files=map(as_text, attempt.files),
    )
    (result.folder / "README.md").write_text(text, "utf-8")
