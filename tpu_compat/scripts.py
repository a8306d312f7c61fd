"""Runs a script as `python` would, and can stop it at its first train, evaluate or predict call.

This module also runs on Python 3.7, for the parity recorder.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import io
import os
import random
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tpu_compat import patching
from tpu_compat.errors import InputFileError, NoEstimatorError, brief
from tpu_compat.types import Estimator, InputFn, Params

_Result = TypeVar("_Result")
CALLS, _MODES = ("train", "evaluate", "predict", "export"), ("train", "eval", "infer")
RUN = "run"  # for --at: the script's own calls of Session.run
_MOST_PASSED_OVER = 1000


@dataclasses.dataclass(frozen=True)
class Request:
    """A script's call of train, evaluate or predict. An export is "infer", with made-up input."""

    estimator: Estimator
    mode: str
    input_fn: InputFn
    arguments: dict[str, Any]  # the others, by name

    @property
    def call(self) -> str:
        """As `--at` names it."""
        return "export" if self.arguments.get("exports") else CALLS[_MODES.index(self.mode)]


@dataclasses.dataclass(frozen=True)
class Invocation:
    """How a script was started, so that another interpreter can start it too."""

    argv: Sequence[str]  # the script and its arguments, or "-m", a module and its arguments
    at: str | None = None
    params: Mapping[str, Any] | None = None
    # As they were before the script could change them.
    folder: str = dataclasses.field(default_factory=os.getcwd)
    environment: Mapping[str, str] = dataclasses.field(default_factory=lambda: dict(os.environ))


@dataclasses.dataclass
class ScriptWatch:
    """How the command line learns what a script does with the backends."""

    # Called in place of the script's next request. It ends the script by raising, or has the call
    # passed over by raising PassedOver.
    interceptor: Callable[[Request], None] | None = None
    used_a_backend: bool = False


watch = ScriptWatch()


class PassedOver(BaseException):
    """Raised by a handler that wants a later call. The script gets `result()` from this one."""

    @staticmethod
    def result(request: Request) -> Any:
        if request.mode == "eval":
            return collections.defaultdict(int)
        return {"train": request.estimator, "predict": iter(()), "export": b""}[request.call]


class _Intercepted(BaseException):
    """Ends a script. It is no Exception, so that the script's own handlers let it pass."""


def add_params(estimator: Estimator, entries: Mapping[str, Any] | None) -> None:
    if entries:
        estimator._params = with_entries(estimator._params, entries)


def with_entries(params: Params, entries: Mapping[str, Any]) -> Params:
    result = copy.deepcopy(params) if params is not None else {}
    for key, value in entries.items():
        if isinstance(result, dict):
            result[key] = value
        else:
            setattr(result, key, value)
    return result


def prepare_process(target: str, words: Sequence[str], by_module: bool) -> None:
    """Set sys.argv and sys.path for a script's path, or for a module's name."""
    sys.path[0] = os.getcwd() if by_module else os.path.dirname(os.path.realpath(target))
    sys.argv = [target, *words]


def seed_python() -> None:
    """Data or weights that a script draws without a seed are then the same in each process."""
    import numpy as np

    random.seed(0)
    np.random.seed(0)


def run_as_main(target: str, by_module: bool) -> None:
    if by_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


def first_request(
    run_script: Callable[[], object],
    arm: Callable[[Callable[[Request], None]], None],
    handle: Callable[[Request], _Result],
    at: str | None = None,
    otherwise: Callable[[], _Result] | None = None,
) -> _Result:
    """Return `handle(request)`. `arm` puts an interceptor in the way of the script's next call.

    Calls other than `at` are passed over. `otherwise` serves if `handle` passed over all the rest.
    """
    outcome: dict[str, Any] = {}
    passed: list[str] = []
    offered = []

    def interceptor(request: Request) -> None:
        try:
            if request.call != (at or request.call):
                raise PassedOver
            offered.append(request.call)
            outcome["value"] = handle(request)
        except PassedOver:
            passed.append(request.call)
            if len(passed) < _MOST_PASSED_OVER:
                arm(interceptor)
                raise
        except Exception as error:
            outcome["error"] = error
        raise _Intercepted

    arm(interceptor)
    ending = "ended"
    try:
        run_script()
    except _Intercepted:
        pass
    except SystemExit as stop:
        if stop.code and not (outcome or passed):
            raise InputFileError(f"The script ended early, with status {stop.code!r}.") from None
    except Exception as error:
        if not passed:
            raise
        ending = f"failed ({brief(error)})"  # it may have wanted what a call would have left
    finally:
        watch.interceptor = None
    if "error" in outcome:
        raise outcome["error"]
    if "value" in outcome:
        return outcome["value"]
    if offered and otherwise:
        return otherwise()
    if passed:
        raise no_such_call(ending, at, passed)
    raise no_call()


def no_such_call(ending: str, at: str | None, passed: Sequence[str]) -> InputFileError:
    return InputFileError(
        f"The script {ending} without calling {at}, after its {', '.join(dict.fromkeys(passed))} "
        "had been passed over. Pass the flags that take it straight there, or choose another call."
    )


def no_call() -> NoEstimatorError:
    return NoEstimatorError(
        "The script ended without calling an Estimator's train, evaluate or predict, and without "
        "running a model in a Session. Pass the "
        "flags that make it do so (such as --do_train), and iterate over what predict returns. If "
        "it has finished its training, give it an empty model directory, and give the finished one "
        "to --checkpoint."
    )


@contextlib.contextmanager
def unattended() -> Iterator[None]:
    """Nobody is there to answer a prompt, or to close a plot."""
    with patching.scoped(sys, "stdin", io.StringIO()), contextlib.ExitStack() as stack:
        if "MPLBACKEND" not in os.environ:
            os.environ["MPLBACKEND"] = "Agg"
            stack.callback(os.environ.pop, "MPLBACKEND", None)
        yield
