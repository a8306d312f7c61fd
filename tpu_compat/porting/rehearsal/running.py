"""Runs a script to its end, with a stand-in for its Estimator."""

from __future__ import annotations

import inspect
from collections.abc import Callable

from tpu_compat import scripts
from tpu_compat.errors import InputFileError
from tpu_compat.keeping import guard
from tpu_compat.parity.reference import model_end
from tpu_compat.porting.ir.shared import Unported
from tpu_compat.porting.rehearsal.calls import Directions, Rehearsal
from tpu_compat.porting.rehearsal.stand_in import Enough, StandIn


def rehearse(script: Callable[[], object], directions: Directions, folder: str) -> Rehearsal:
    """`folder` gets the calls' checkpoints, exports and data."""
    run = Rehearsal(directions, folder, inspect.currentframe())
    stand_in = StandIn(run)
    try:
        with stand_in.in_place(), run.settings.watching(run.source.so_far), scripts.unattended():
            script()
    except Enough as reason:
        run.was_cut_short = True
        run.shared.leave(None, f"the script was stopped, since {reason}")
    except SystemExit as stop:
        if stop.code and not run.calls:
            raise InputFileError(f"The script ended early, with status {stop.code!r}.") from None
    except Exception as error:
        if not run.calls and not stand_in.passed:
            raise
        what = f"with its calls cut short, the script fails with {model_end.located(error)}"
        run.was_cut_short = run.source.has_more_calls(error)
        (run.shared.gaps if run.was_cut_short else run.shared.unported).append(Unported("", what))
    if run.stage:
        run.stage.hide()
        guard.script_has_stopped(run.stage.model_dir)
    run.statements = [each for each in run.statements if each.calls]
    if stand_in.passed and not run.calls:
        raise scripts.no_such_call("ended", directions.at, stand_in.passed)
    if not run.calls:
        raise scripts.no_call()
    return run
