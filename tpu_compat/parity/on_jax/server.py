"""The process in which a port for JAX is judged. remote.JaxProcess starts it."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import jax

from tpu_compat.checkpoints import mappings
from tpu_compat.errors import TpuCompatError, brief
from tpu_compat.parity.candidate.protocol import Candidate
from tpu_compat.parity.judge.comparison import Comparison
from tpu_compat.parity.judge.ledger import Ledger
from tpu_compat.parity.on_jax import padding
from tpu_compat.parity.on_jax.candidate import JaxCandidate
from tpu_compat.parity.on_jax.loaded import LoadedPort
from tpu_compat.parity.reference import recording
from tpu_compat.parity.reference.messages import Message
from tpu_compat.parity.report import Report, Stage
from tpu_compat.parity.tolerance import Gap
from tpu_compat.task import custom_loop

_FOR_TPU, _PADDING = "TPU lowering", "padding"
# Takes the port and the first message, and gives the answer to that.
Beginning = Callable[[LoadedPort, Any], object]


def main(begin: Beginning | None = None) -> None:
    job = json.loads(sys.argv[1])
    sys.path[:] = [*job["path"], *sys.path[1:]]
    answers, folder = os.fdopen(os.dup(1), "w"), Path(job["folder"]).resolve()
    os.dup2(2, 1)
    jax.config.update("jax_num_cpu_devices", job["replicas"])

    def answer(**content: object) -> None:
        print(json.dumps(content, default=lambda each: each.item()), file=answers, flush=True)

    try:
        messages, port = recording.read(sys.stdin.buffer, "of the reference"), LoadedPort(folder)
        if begin:
            answer(result=begin(port, next(messages)))
        _serve(port, messages, answer)
    except Exception as error:
        traceback.print_exc()
        answer(error=_described(error, folder))
    os._exit(0)


def _described(error: Exception, folder: Path) -> str:
    frames = [
        each
        for each in traceback.extract_tb(error.__traceback__)
        if Path(each.filename).parent == folder
    ]
    own = [
        each for each in frames if Path(each.filename).stem in ("model", "train", "inputs")
    ] or frames
    if isinstance(error, TpuCompatError) or not own:
        return str(error) if isinstance(error, TpuCompatError) else brief(error)
    return f"the written code fails at {Path(own[-1].filename).name}:{own[-1].lineno} with {brief(error)}"


def _serve(port: LoadedPort, messages: Iterator[Message], answer: Callable[..., None]) -> None:
    mapping = mappings.read(custom_loop.unnamed(port.task))
    comparison = Comparison(
        lambda mode: cast(Candidate, JaxCandidate(port, mode)), mapping, False, True, False
    )
    for message in messages:
        turns = comparison(message)
        if message["kind"] == "late":
            answer(result=turns)
    report = comparison.report()
    report.candidate = f"the port on JAX {jax.__version__}"
    if not report.first_difference:
        _judge_rest(port, report)
    answer(result=dataclasses.asdict(report))


def _judge_rest(port: LoadedPort, report: Report) -> None:
    ledger = Ledger(report)
    ledger.step = ledger.global_step = report.steps
    for mode in port.padded:
        report.stages.setdefault(_PADDING, Stage())
        if changed := padding.what_it_changes(port, mode):
            cause = (
                f"padding is not invisible to this model. Take {mode!r} out of `padded` in train.py"
            )
            ledger.fail(
                _PADDING, changed, "it changes when the sequences are padded further", cause
            )
        else:
            ledger.enter(_PADDING, mode, Gap(0, 0))
    if report.stages["update"].compared:
        report.stages[_FOR_TPU] = Stage()
        try:
            cores = port.lower_for_tpu()
        except Exception as error:
            return ledger.fail(_FOR_TPU, "train_step", f"jax.export fails with {brief(error)}")
        ledger.enter(_FOR_TPU, "train_step", Gap(0, 0))
        ledger.note(
            f"jax.export lowered the step for {cores} TPU cores. It was not compiled or run there"
        )
