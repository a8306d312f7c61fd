"""Starts the harness, and judges its report."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tpu_compat
from tpu_compat import log
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.judge.survey import SurveyCheck
from tpu_compat.parity.on_jax import remote
from tpu_compat.parity.reference import recording
from tpu_compat.parity.report import Report, Stage
from tpu_compat.porting.folder_proof import describing, results
from tpu_compat.porting.ir.plan import Code, Invocation, calls_in
from tpu_compat.porting.rehearsal import hooks, short_calls
from tpu_compat.porting.rehearsal.calls import Call
from tpu_compat.porting.rehearsal.planning import Original
from tpu_compat.porting.runtime.loop import calls, exporting, speed, stopping

_CALLS = "calls"


def judge(
    original: Original, folder: Path, report: Report, planned: Sequence[Any] | None = None
) -> bool:
    """Adds the folder's stages to the report, and returns whether XLA compiled its training step.

    `planned` are the statements, if not the original's.
    """
    log.logger.info("running the port's train.py on a shortened plan")
    expected = [*calls_in([*(planned or original.statements)])]
    statements = original.rehearsal.statements
    real = {
        f"{at}/{part}": call
        for at, each in zip(original.turns, statements)
        for part, call in enumerate(each.calls)
        if call.outcome
    }
    for name in (
        _CALLS,
        *(
            stage
            for kind, stage in results.STAGES.items()
            if any(c.kind == kind for c in real.values())
        ),
    ):
        report.stages[name] = Stage()
    ledger, jobs = Ledger(report), {place: _job(call) for place, call in real.items()}
    ledger.step = ledger.global_step = report.steps
    for gap in () if planned else original.rehearsal.shared.gaps:
        ledger.leave_out([_CALLS], str(gap))
    if planned and len(planned) > len(original.statements):
        jobs[f"{len(expected) - 1}/0"] = {"kind": "export"}  # a Task has none to compare it with
    with tempfile.TemporaryDirectory() as scratch:
        done = _run(folder, jobs, Path(scratch))
        if compiles := speed.COMPILING in done.stderr:
            ledger.note("XLA compiles train.py's step. Only its trained weights were compared so")
        if done.returncode:
            failure = f"it fails with {_error_of(done)}"
            ledger.fail(_CALLS, "train.py", failure, "it does not run by itself")
            return compiles
        made, places = [], set()
        with open(Path(scratch, "report"), "rb") as file:
            message: Any
            for message in recording.read(file, "of the port's train.py"):
                if message["kind"] == "call":
                    made.append(message)
                    _judge_call(
                        ledger, len(made), next(iter(expected[len(made) - 1 :]), None), message
                    )
                elif message.get("place") in real and not report.first_difference:
                    places.add(message["place"])
                    _judge_input(ledger, real[message["place"]], message)
                    results.judge(ledger, real[message["place"]], message)
        if len(made) < len(expected):
            ledger.fail(_CALLS, f"call {len(made) + 1}", f"{expected[len(made)].name} against none")
        for place in () if report.first_difference else real.keys() - places:
            ledger.fail(
                _CALLS, real[place].site.where, f"the port does not make this {real[place].kind}"
            )
        _judge_setup(ledger, original, made[:1])
        if (
            original.leading.kind == "train"
            and not Path(scratch, "run", "final.weights.h5").exists()
        ):
            ledger.fail(_CALLS, "final.weights.h5", "the port does not write it")
    return compiles


def _job(call: Call) -> dict[str, Any]:
    assert call.outcome
    survey = call.survey.get("survey") if call.survey else None
    # One batch more, to see whether it ends where the original's does.
    count = survey["batches"] + survey["ended"] if survey else 0
    return {
        "kind": call.kind,
        "start": call.outcome.start and _absolute(call.outcome.start),
        "max_steps": call.outcome.max_steps,
        "surveyed": count,
    }


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)


def _run(folder: Path, jobs: Mapping[str, Any], scratch: Path) -> subprocess.CompletedProcess[str]:
    job = {
        "calls": jobs,
        "batches": short_calls.BATCHES,
        "path": [os.path.abspath(each) for each in sys.path],
    }
    (scratch / "job.json").write_text(json.dumps(job), "utf-8")
    (scratch / "tpu_compat").symlink_to(Path(tpu_compat.__file__).parent)
    is_for_jax = b"\ndef on_jax(" in (folder / "parity.py").read_bytes()
    environment = remote.environment("jax" if is_for_jax else "tensorflow")
    environment["PYTHONPATH"] = str(scratch)
    # Not with -m, under which the port's modules would hide others while the harness is imported.
    start = f"import sys; sys.path[0] = sys.path[1]; from {__package__}.harness import main; main()"
    words = [
        sys.executable,
        "-B",
        "-c",
        start,
        *(str(scratch / name) for name in ("job.json", "report", "run")),
    ]
    done = subprocess.run(
        words, cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
    )
    log.logger.debug(done.stderr)
    return done


def _error_of(done: subprocess.CompletedProcess[str]) -> str:
    lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
    return next((line.strip() for line in reversed(lines) if "Error" in line), lines[-1])[:300]


def _made(value: Any) -> Any:
    """An argument as loop.py's own classes would have it."""
    if isinstance(value, Invocation):
        cls = next(
            getattr(each, value.name)
            for each in (calls, stopping, exporting)
            if hasattr(each, value.name)
        )
        return cls(
            *map(_made, value.args), **{key: _made(each) for key, each in value.keywords.items()}
        )
    return (
        [*map(_made, value)]
        if isinstance(value, list)
        else _made
        if isinstance(value, Code)
        else value
    )


def _judge_call(
    ledger: Ledger, number: int, expected: Invocation | None, actual: Mapping[str, Any]
) -> None:
    if expected is None or expected.name != actual["name"]:
        return ledger.fail(
            _CALLS,
            f"call {number}",
            f"{expected.name if expected else 'none'} against {actual['name']}",
        )
    keywords = {key: _made(each) for key, each in expected.keywords.items()}
    wanted = describing.of_call(
        getattr(calls.Calls, expected.name), [*map(_made, expected.args)], keywords
    )
    _judge_entries(ledger, f"call {number}, {expected.name}", wanted, actual["given"])


def _judge_entries(
    ledger: Ledger, name: str, expected: Mapping[str, Any], actual: Mapping[str, Any]
) -> None:
    for key in (key for key in expected if expected[key] != actual.get(key)):
        return ledger.fail(
            _CALLS, name, f"{key}: {expected[key]} against {actual.get(key)}", "another plan"
        )
    ledger.report.stages[_CALLS].compared += 1


def _judge_setup(ledger: Ledger, original: Original, first: Sequence[Mapping[str, Any]]) -> None:
    """When checkpoints are saved decides when train_and_evaluate evaluates."""
    outcome = original.leading.outcome
    for message in first if original.leading.kind == "train" and outcome and outcome.spec else ():
        assert outcome and outcome.spec
        own = hooks.of_spec(outcome.spec)
        config = hooks.run_config(original.source.estimator, [*original.hooks, *own], outcome.spec)
        expected = {
            k: v for k, v in describing.of_value(_made(config)).items() if "checkpoint" in k
        }
        expected["hooks"] = describing.of_value(_made(hooks.stopping(own)))
        _judge_entries(
            ledger, "the RunConfig", expected, {**message["setup"][0], "hooks": message["setup"][1]}
        )


def _judge_input(ledger: Ledger, call: Call, found: Mapping[str, Any]) -> None:
    if call.survey is None:
        return
    name = " ".join(
        filter(None, [f"the input of the {call.kind}", call.site.where and f"at {call.site.where}"])
    )
    if "survey" not in call.survey:
        return ledger.leave_out(
            [_CALLS], f"{name} fails when it is read alone, with {call.survey['why']}"
        )
    own, expected, actual = Ledger(Report()), call.survey["survey"], found["survey"]
    pairs = {path: path for path in actual["summaries"]}
    if expected["batches"] and actual["batches"] and pairs.keys() != expected["summaries"].keys():
        return ledger.fail(_CALLS, name, f"{sorted(expected['summaries'])} against {sorted(pairs)}")
    SurveyCheck(own, expected, actual, pairs).judge(call.survey["planned"], one_input_fn=False)
    if first := own.report.first_difference:
        ledger.fail(_CALLS, name, f"{first.name}: {first.detail}", first.cause)
    elif why := own.report.stages["inputs"].reason:
        ledger.leave_out([_CALLS], f"{name}: {why}")
