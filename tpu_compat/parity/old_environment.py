"""Records a script's reference run in the user's old environment: TF 1.15 to 2.15.

    PYTHONPATH=FOLDER python -m tpu_compat.parity.old_environment --out FILE SCRIPT ...

FOLDER holds a copy of this package. Nothing needs installing, and Python 3.7 will do.
"""

from __future__ import annotations

import argparse
import atexit
import contextlib
import functools
import inspect
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from tpu_compat import patching, scripts
from tpu_compat.capture.tpu_use import runs_on_tpu
from tpu_compat.errors import TpuCompatError
from tpu_compat.keeping import guard, watching
from tpu_compat.scripts import Request
from tpu_compat.types import Estimator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", required=True)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpoint")
    parser.add_argument("--start-step", type=int)
    for name in ("--planned-steps", "--seed"):
        parser.add_argument(name, type=int)
    parser.add_argument("--functions", type=json.loads, help="a Task's, in place of a script")
    parser.add_argument("--as-task", help="for compare(): keep only the model_fn and input_fn")
    parser.add_argument("--at", choices=[*scripts.CALLS[:3], scripts.RUN])
    parser.add_argument("--params", type=json.loads, default={})
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER)
    parser.add_argument("script", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not (arguments.module or arguments.script or arguments.functions):
        parser.error("name a script, or -m and a module")
    try:
        import tensorflow.compat.v1 as tf

        estimator_class = tf.estimator.Estimator
    except (ImportError, AttributeError) as error:
        sys.exit(
            f"{sys.executable} needs a TensorFlow from 1.15 to 2.15, with tf.estimator: {error}"
        )
    from tpu_compat.parity.reference import recorder, recording, task_functions
    from tpu_compat.parity.reference.plan import Plan
    from tpu_compat.parity.sessions import detection

    def run_script() -> None:
        scripts.seed_python()
        if arguments.functions:
            return task_functions.train(**arguments.functions)
        target, *words = (arguments.module or []) + arguments.script
        scripts.prepare_process(target, words, bool(arguments.module))
        scripts.run_as_main(target, bool(arguments.module))

    def record(request: Request) -> None:
        estimator = request.estimator
        if runs_on_tpu(estimator, request.mode):
            sys.exit("A recording is made on the CPU. Run the script with use_tpu=False.")
        scripts.add_params(estimator, arguments.params)
        guard.script_has_stopped(estimator.model_dir)
        given = arguments.checkpoint or request.arguments.get("checkpoint_path")
        checkpoint = given or estimator.latest_checkpoint()
        plan = Plan.for_request(
            request, arguments.steps, checkpoint, arguments.start_step, for_port=True
        )
        if arguments.as_task:  # which trains, and has no model_dir or end of its own
            estimator._config = estimator._config.replace(tf_random_seed=arguments.seed)
            estimator._warm_start_settings = None
            given = arguments.checkpoint, arguments.start_step, arguments.planned_steps
            hooks = plan.hooks if request.mode == "train" else ()
            plan = Plan("train", arguments.steps, *given, hooks=hooks, for_port=True)
        recorder.record(estimator, request.input_fn, plan, recording.Writer(file))

    arm = functools.partial(_arm, estimator_class)
    with open(arguments.out, "wb") as file, watching.protected():
        if arguments.at == scripts.RUN:
            _record_runs(run_script, arguments.steps, recording.Writer(file))
            return
        try:
            with (
                contextlib.nullcontext() if arguments.at else detection.stopping_session_programs()
            ):
                scripts.first_request(run_script, arm, record, arguments.at)
        except detection.SessionProgram:
            sys.exit("This is a Session program. To record it, pass --at run.")


def _record_runs(script: Callable[[], None], steps: int, sink: Callable[[Any], object]) -> None:
    from tpu_compat.parity.sessions import recorder

    tempfile.tempdir = generated = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, generated, ignore_errors=True)
    try:
        recorder.record(script, steps, sink)
    except TpuCompatError as error:
        sys.exit(f"tpu_compat: error: {error}")
    finally:
        # AutoGraph removes its own files at exit, and complains if they are gone.
        guard.leave_no_trace(generated)


def _arm(cls: type[Estimator], interceptor: Callable[[Request], None]) -> None:
    armed = contextlib.ExitStack()

    def in_place_of(method: Callable[..., object], mode: str) -> Callable[..., object]:
        def intercept(*args: object, **kwargs: object) -> object:
            armed.close()
            given = dict(inspect.signature(method).bind(*args, **kwargs).arguments)
            request = Request(given.pop("self"), mode, given.pop("input_fn"), given)
            try:
                interceptor(request)
            except scripts.PassedOver:
                pass
            return scripts.PassedOver.result(request)

        return intercept

    for name, mode in (("train", "train"), ("evaluate", "eval"), ("predict", "infer")):
        armed.enter_context(patching.scoped(cls, name, in_place_of(getattr(cls, name), mode)))


if __name__ == "__main__":
    main()
