"""port(): writes a project as Keras 3 source, and compares that with the original."""

from __future__ import annotations

import dataclasses
import re
import tempfile
from pathlib import Path

from tpu_compat import devices, log, scopes
from tpu_compat.capture.modes import ModelSource
from tpu_compat.checkpoints import state
from tpu_compat.errors import ConversionError, brief
from tpu_compat.frontend.install import ensure_installed
from tpu_compat.keeping import guard
from tpu_compat.options import Options
from tpu_compat.parity import elsewhere
from tpu_compat.parity.elsewhere import Elsewhere
from tpu_compat.parity.report import Report, terminal
from tpu_compat.porting import compiler, crashes, folders, port_state, proof
from tpu_compat.porting.emit import modules
from tpu_compat.porting.ir.program import EVALUATION
from tpu_compat.porting.reading import Original
from tpu_compat.task.definition import Task
from tpu_compat.task.model_fns import as_input_fn
from tpu_compat.types import StrPath

DEFAULT_STEPS = 20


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
    """

    folder: Path
    report: Report | None
    doubts: list[str]
    leftovers: list[str]
    fallback: str = ""
    declined: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the port is proven to train as the original does."""
        return self.report is not None and self.report.ok and not self.doubts

    def faults(self) -> list[str]:
        """Why it is unproven."""
        found = []
        if self.report is not None and (first := self.report.first_difference):
            found.append(f"it first differs at step {first.step}, in {first.stage}: {first.name}")
        elif self.report is not None and self.report.left_out:
            found.append(f"could not compare {terminal.left_out_line(self.report)}")
        return [*found, *self.doubts]

    def verdict(self) -> str:
        proven = "It trains as the original does, and train.py runs without tpu_compat."
        said = proven if self.ok else f"It is UNPROVEN: {'; '.join(self.faults())}."
        return f"{said} {self.fallback}." if self.fallback else said


@dataclasses.dataclass(frozen=True)
class Job:
    """One port, with how it is to be proven and what its README says of the original."""

    original: Original
    batch_size: int
    steps: int
    options: Options
    origin: str = ""
    command: str = 'tpu_compat.compare(original, runpy.run_path("parity.py")["port"](original))'
    elsewhere: Elsewhere | None = None  # where the original runs, if not on legacy


def port(
    task: Task,
    out: StrPath,
    *,
    checkpoint: StrPath | None = None,
    steps: int = DEFAULT_STEPS,
    replicas: int | None = None,
    overwrite: bool = False,
    tf1: bool = False,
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
    folder = folders.checked_folder(out, overwrite, "overwrite=True")
    old = elsewhere.on_tf1(task, replicas) if tf1 else None
    ensure_installed()
    from tpu_compat.frontend.task_estimator import as_estimator

    options = Options("modern", replicas, None, False).resolved()
    devices.reserve(options.replicas or 1)
    prefix = state.locate(checkpoint) if checkpoint else None
    with tempfile.TemporaryDirectory() as unused:
        source = ModelSource(
            as_estimator(task, options, prefix, model_dir=unused), as_input_fn(task.input_fn)
        )
        job = Job(Original(source, prefix), task.batch_size, steps, options, elsewhere=old)
        return run(job, folder)


def run(job: Job, folder: Path) -> Port:
    """Nothing in `folder` changes until a whole port is ready."""
    with tempfile.TemporaryDirectory() as scratch, scopes.detached(), scopes.tf2_behavior():
        result = _best_attempt(job, Path(scratch))
        guard.put_back()
        with guard.paused():
            folders.replace(folder, result.folder)
    return dataclasses.replace(result, folder=folder)


def _best_attempt(job: Job, scratch: Path) -> Port:
    """Stock layers and an open batch size rest on more assumptions than the bare ops do."""
    first: Port | ConversionError
    try:
        first = _attempt(job, scratch / "readable")
        if first.report is not None and not first.report.first_difference:
            return first
        why = f"failed its proof ({'; '.join(first.faults())})"
    except ConversionError as refusal:
        first, why = refusal, f"could not be written ({str(refusal).rstrip('.')})"
    log.logger.info(f"trying again without stock layers, since the readable version {why}")
    try:
        second = _attempt(job, scratch / "plain", fallback=why)
        if second.ok or not isinstance(first, Port):
            return second
    except ConversionError as refusal:
        log.logger.info(f"that cannot be written either: {refusal}")
    if isinstance(first, Port):
        return first
    raise first


def _attempt(job: Job, draft: Path, fallback: str = "") -> Port:
    """With `fallback`, the reason for it, the plain version is written."""
    draft.mkdir()
    with crashes.reported(draft):
        log.logger.info("reading the model_fn and its input, and writing the port")
        read = compiler.write_sources(job.original, draft, plain=bool(fallback))
        task = port_state.load_task(draft, job.batch_size)
        port_state.write_checkpoint(read, job.original, task, draft)
    program, shared = read.program, read.program.shared
    result = Port(draft, None, [*read.gaps], [*read.gaps, *map(str, shared.unported)])
    result.declined = [*shared.declined]
    if fallback:
        result.fallback = f"{_cost_of_plain(draft)}, because the readable one {fallback}"
    elif read.needs_batch_size:
        result.fallback = f"Its batch size is fixed, because without one {read.needs_batch_size}"
    files, evaluates = [*shared.files], EVALUATION in program.functions
    last_step = int(shared.counters.get("global_step", 0)) + 2
    sums_by_itself = program.sums_by_itself
    replicas = 1 if program.fixed_batch else job.options.replicas or 1
    del read, program, shared  # a large model is about to be loaded several times more
    try:
        result.report = proof.compare(job.original, task, job.steps, job.options, job.elsewhere)
    except Exception as error:
        result.doubts.append(f"it could not be compared: {brief(error)}")
    if result.ok:
        log.logger.info("running train.py, with nothing of TF1 to import")
        if error_line := proof.run_alone(draft, last_step, evaluates, replicas):
            result.doubts.append(f"train.py fails by itself, with {error_line}")
    _write_readme(job, result, sums_by_itself, files)
    return result


def _cost_of_plain(draft: Path) -> str:
    raw = sum(path.read_text("utf-8").count("tf.raw_ops.") for path in draft.glob("*.py"))
    return (
        f"This is the plain version, with no stock layers or optimizer, {raw} calls of raw ops and "
        "a fixed batch size"
    )


def _as_text(text: str) -> str:
    """Markdown shows it as it is."""
    return re.sub(r"([\\`*<>\[\]|#&])", r"\\\1", " ".join(text.split()))


def _write_readme(job: Job, result: Port, sums_by_itself: bool, files: list[str]) -> None:
    replicas = (
        "On several replicas, gradients are added up where the original's graph does that."
        if sums_by_itself
        else "On several replicas, gradients are averaged before anything else is done to them."
    )
    text = modules.render(
        "README.md",
        origin=_as_text(job.origin),
        start="the original's state"
        if job.original.checkpoint
        else "the original's initial values",
        data=[name for name in folders.DATA if (result.folder / name).exists()],
        proven=result.ok,
        verdict=_as_text(result.verdict()),
        table=result.report.summary() if result.report is not None else "",
        command=job.command,
        leftovers=map(_as_text, result.leftovers),
        replicas=f"{replicas} Each keeps its own batch statistics, and the first one's are saved.",
        files=map(_as_text, files),
    )
    (result.folder / "README.md").write_text(text, "utf-8")
