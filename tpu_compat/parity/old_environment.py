"""Records a script's reference run in the user's old environment: TF 1.15 to 2.15.

    PYTHONPATH=FOLDER python -m tpu_compat.parity.old_environment --out FILE SCRIPT ...

FOLDER holds a copy of this package. Nothing needs installing, and Python 3.7 will do.
"""

from __future__ import annotations

import argparse
import inspect
import os
import runpy
import sys
from typing import Any

from tpu_compat.cli.interception import first_request
from tpu_compat.estimator.tpu_use import runs_on_tpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", required=True)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpoint")
    parser.add_argument("--start-step", type=int)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER)
    parser.add_argument("script", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    sys.argv = (arguments.module or []) + arguments.script
    if not sys.argv:
        parser.error("name a script, or -m and a module")
    try:
        import tensorflow.compat.v1 as tf

        estimator_class = tf.estimator.Estimator
    except (ImportError, AttributeError) as error:
        sys.exit(
            f"{sys.executable} needs a TensorFlow from 1.15 to 2.15, with tf.estimator: {error}"
        )
    from tpu_compat.parity import recorder, recording

    def run_script() -> None:
        sys.path[0] = (
            os.getcwd() if arguments.module else os.path.dirname(os.path.realpath(sys.argv[0]))
        )
        if arguments.module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")

    def record(request: tuple[str, dict[str, Any]]) -> None:
        mode, given = request
        estimator = given["self"]
        if runs_on_tpu(estimator, mode):
            sys.exit("A recording is made on the CPU. Run the script with use_tpu=False.")
        checkpoint = (
            arguments.checkpoint or given.get("checkpoint_path") or estimator.latest_checkpoint()
        )
        plan = recorder.Plan.for_call(
            mode, given, arguments.steps, checkpoint, arguments.start_step
        )
        with open(arguments.out, "wb") as file:
            recorder.record(estimator, given["input_fn"], plan, recording.Writer(file))

    first_request(run_script, lambda interceptor: _arm(estimator_class, interceptor), record)


def _arm(cls: Any, interceptor: Any) -> None:
    modes = {"train": "train", "evaluate": "eval", "predict": "infer"}
    originals = {name: getattr(cls, name) for name in modes}

    def stand_in(name: str) -> Any:
        def method(*args: Any, **kwargs: Any) -> None:
            for each, original in originals.items():
                setattr(cls, each, original)
            given = inspect.signature(originals[name]).bind(*args, **kwargs).arguments
            interceptor((modes[name], dict(given)))

        return method

    for name in modes:
        setattr(cls, name, stand_in(name))


if __name__ == "__main__":
    main()
