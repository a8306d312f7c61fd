"""Writes a port and compares its steps: first the readable version, and then the plain one."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from tpu_compat import log
from tpu_compat.errors import ConversionError, brief
from tpu_compat.frontend.dispatch import options_of
from tpu_compat.parity.on_jax.remote import JaxPort, JaxProcess
from tpu_compat.porting import compiler, crashes, keras_model, port_state, proof, redrafting
from tpu_compat.porting.ir.plan import Invocation, Loop
from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.ir.shared import Unported
from tpu_compat.porting.job import Job, Port
from tpu_compat.porting.rehearsal.planning import Original
from tpu_compat.porting.settings.search import Offered
from tpu_compat.task.definition import Task
from tpu_compat.task.requests import batch_size_of


@dataclasses.dataclass
class Attempt:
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


def write_and_compare(job: Job, original: Original, draft: Path, fallback: str = "") -> Attempt:
    """With `fallback`, the reason for it, the plain version is written."""
    with contextlib.ExitStack() as stack:
        return _attempt_within(stack, job, original, draft, fallback)


def _attempt_within(
    stack: contextlib.ExitStack, job: Job, original: Original, draft: Path, fallback: str
) -> Attempt:
    draft.mkdir()
    failures = []
    options = dataclasses.replace(
        options_of(original.source.estimator), backend="modern", jit=False
    )
    with crashes.reported(draft):
        log.logger.info("reading the model_fn and its inputs, and writing the port")
        read = compiler.write_sources(original, draft, bool(fallback), job.origin, job.for_jax)
        program, shared = read.program, read.program.shared
        offered = redrafting.offer_settings(job, original, draft, [*shared.files], bool(fallback))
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
    attempt = Attempt(result, program.plan.statements, offered, _on_replicas(program), outside)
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
