"""Writes a Session program as Keras 3 source, and compares that with a recording of it."""

from __future__ import annotations

import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import tensorflow as tf

from tpu_compat import log, scopes
from tpu_compat.errors import brief
from tpu_compat.keeping import guard
from tpu_compat.parity.sessions import runs
from tpu_compat.porting import attempts, crashes, folders, keras_model, passes, port_state
from tpu_compat.porting.compiler import Draft
from tpu_compat.porting.data_files import Copies
from tpu_compat.porting.emit import inputs_file, modules
from tpu_compat.porting.emit.session_files import SessionModelFile, SessionTrainFile
from tpu_compat.porting.ir.naming import as_markdown
from tpu_compat.porting.ir.shared import SharedState, Unported, refusal
from tpu_compat.porting.job import Port
from tpu_compat.porting.sessions import pipelines, proof, replacements, watching
from tpu_compat.porting.sessions.reading import Reader
from tpu_compat.porting.sessions.signatures import Signature
from tpu_compat.porting.sessions.watching import Seen
from tpu_compat.porting.tracing.records import Call


@dataclasses.dataclass(frozen=True)
class Job:
    """One port, with what its README says of the original."""

    script: Callable[[], object]
    recording: Path  # of that script
    origin: str
    command: str
    shown: str  # the folder, as the user named it


@dataclasses.dataclass
class _Attempt:
    """A port, with what its README needs."""

    port: Port
    facts: dict[str, object]


def run(job: Job, folder: Path) -> Port:
    """Call it under the guard. Nothing in `folder` changes until a whole port is ready."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            log.logger.info("running the script again, to read its graph")
            seen = watching.watch(job.script, job.recording)
            with proof.as_tf2():
                attempt = attempts.best_of(functools.partial(_attempt, job, seen), Path(scratch))
        finally:
            guard.leave_no_trace(scratch)
        result = attempt.port
        with guard.paused():
            if result.ok and attempt.facts["has_plan"]:
                result.doubts += _why_not_alone(result.folder, Path(scratch))
            _write_readme(job, attempt)
            folders.replace(folder, result.folder)
    return dataclasses.replace(result, folder=folder)


def _attempt(job: Job, seen: Seen, draft: Path, fallback: str) -> _Attempt:
    """With `fallback`, the reason for it, the plain version is written."""
    draft.mkdir()
    copies = Copies(str(draft.with_suffix(".data")), [])
    shared = SharedState(
        uses_keras=not fallback, reserved=modules.reserved(), place_file=copies.place
    )
    failures = []
    with crashes.reported(draft):
        log.logger.info("writing the port")
        facts = _write_sources(job, seen, shared, draft, copies)
    try:
        with crashes.reported(draft):
            port = proof.Port(draft)
            port_state.write_values(built := port.build(0), seen.first, draft)
            model = built.model
            if why := keras_model.why_not_kept(model):
                shared.gap(Unported("", why))
            del model, built, port
    except crashes.WrittenCodeError as error:
        failures.append(str(error))
    gaps = [*map(str, shared.gaps)]
    result = Port(draft, None, [*failures, *gaps], [*gaps, *map(str, shared.unported)])
    result.declined, result.runs_alone = [*shared.declined], bool(facts["has_plan"])
    if fallback:
        result.fallback = f"{attempts.cost_of_plain(draft)}, because the readable one {fallback}"
    try:
        result.report = None if failures else proof.compare(job.recording, draft)
    except Exception as error:
        log.logger.debug("the comparison failed", exc_info=True)
        result.doubts.append(
            str(crashes.marked(error, draft) or f"it could not be compared: {brief(error)}")
        )
    files = [as_markdown(each) for each in shared.files if each not in copies.sources]
    return _Attempt(result, {**facts, "files": files})


def _write_sources(
    job: Job, seen: Seen, shared: SharedState, folder: Path, copies: Copies
) -> dict[str, object]:
    """Returns what the README says of them."""
    with scopes.building(tf.Graph()):
        reader = Reader(seen, shared)
        program = reader.read()
        inputs = pipelines.lift_inputs(seen, reader, shared)
        plan = pipelines.plan_of(seen, reader, inputs)
    reader.leave_unseen()
    shared.unported += dict.fromkeys(pipelines.left_out(seen, reader, plan))
    seen.chores.leave(shared, bool(plan.lines))
    program.plan.origin = job.origin
    counts = {len(each.arguments) for each in seen.devices.computations.values()}
    if len(counts) > 1:
        raise refusal(None, "the TPU computations run on different numbers of cores")
    replicas = max(counts, default=0)
    draft = Draft(program, folder, copies.folder, runs.variables_of(seen.graph))
    draft.compile(passes.for_runs, lambda: SessionModelFile(program).whole_text())
    queued = [
        n
        for k, n in inputs.items()
        if isinstance(k, int) and isinstance(seen.sources[k].dataset, Call)
    ]
    train_file = SessionTrainFile(program)
    texts = {"train": train_file.whole_text(plan.lines, plan.has_end, replicas)}
    texts |= {"inputs": inputs_file.text(program)} if inputs else {}
    draft.finish(
        texts,
        train_file.whole_parity(_tables(reader.signatures, inputs, plan, queued), bool(inputs)),
    )
    return {
        "has_plan": bool(plan.lines),
        "has_end": plan.has_end,
        "has_inputs": bool(inputs),
        "replicas": replicas,
        "replacements": replacements.of_script(seen, reader.signatures, inputs),
        "names": [
            f"In {as_markdown(', '.join(files))}, {advice}."
            for advice, files in replacements.names_that_stay(seen).items()
        ],
    }


def _tables(
    signatures: Mapping[str, Signature],
    inputs: Mapping[pipelines.Key, str],
    plan: pipelines.Plan,
    queued: list[str],
) -> str:
    """The end of parity.py."""
    entries = {
        key: {"method": each.method, "takes": each.takes, "gives": each.gives}
        | ({"times": each.times} if each.times > 1 else {})
        for key, each in signatures.items()
    }
    lines = [
        "# Each of the script's runs, by the first line of its statement. A number in `takes` is a place",
        "# among its feeds, in the order in which they were built. One in `gives` is among its fetches.",
        f"RUNS = {entries!r}",
    ]
    lines += [
        "# By the order in which the script first reads them.",
        f"INPUTS = {inputs!r}",
    ] * bool(inputs)
    lines += [
        "# The methods whose calls train.plan repeats.",
        f"PLANNED = {plan.methods!r}",
    ] * bool(plan.lines)
    lines += [
        "# They were queues, and so are compared without their shuffles.",
        f"QUEUED = {queued!r}",
    ] * bool(queued)
    return "\n".join(lines)


def _why_not_alone(folder: Path, scratch: Path) -> list[str]:
    """How train.py fails in a process of its own, if it does."""
    words = ["train.py", "--model_dir", str(scratch / "alone"), "--max_steps", "2"]
    environment = {
        k: v for k, v in os.environ.items() if k not in ("TF_USE_LEGACY_KERAS", "PYTHONPATH")
    }
    done = subprocess.run(
        [sys.executable, "-B", *words],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        errors="replace",
    )
    last = (done.stderr.strip().splitlines() or [""])[-1]
    return [f"train.py fails by itself with {last[:300]}"] * bool(done.returncode)


def _write_readme(job: Job, attempt: _Attempt) -> None:
    result = attempt.port
    text = modules.render(
        "session_README.md",
        **attempt.facts,
        origin=as_markdown(job.origin),
        folder=repr(job.shown),
        data=[name for name in folders.DATA if (result.folder / name).exists()],
        modules=[each.stem for each in result.folder.glob("*.py")],
        proven=result.ok,
        verdict=as_markdown(result.verdict()),
        table=result.report.summary() if result.report is not None else "",
        command=job.command,
        leftovers=map(as_markdown, result.leftovers),
    )
    (result.folder / "README.md").write_text(text, "utf-8")
