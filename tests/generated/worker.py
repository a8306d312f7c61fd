"""A process that runs one program after another: `python -m generated.worker SIDE`.

The sides are tf1, plain (TF 1.15 without reruns), legacy, modern and port, and for mutants "confirm", on TF 1.15, and "proof".

A request is a line of JSON with a program's path and that of the .npz file to write, and whatever else
the side's function takes. The answer is a line of JSON with the error, if any, and the CPU time.
"""

import contextlib
import functools
import gc
import glob
import io
import itertools
import json
import os
import runpy
import sys
import tempfile
import time
import traceback
from unittest import mock

import numpy as np


def on_tf1(program, model_dir):
    from . import reruns

    with reruns.recording() as trainings:
        plainly(program, model_dir)
    return reruns.rerun(trainings)


def plainly(program, model_dir):
    sys.argv = [program, model_dir]
    runpy.run_path(program, run_name="__main__")
    return {}


def on_backend(backend, program, model_dir):
    """These programs are short, so modern changes over to XLA after two steps."""
    from tpu_compat.cli.main import main

    early = mock.patch("tpu_compat.modern.loop.PLAIN_STEPS", 2)
    with early, contextlib.redirect_stderr(io.StringIO()) as said:
        status = main(["run", "--backend", backend, program, model_dir])
    if status:
        raise RuntimeError(said.getvalue()[-550:])
    return {}


def commanded(program, words):
    """The status of `tpu-compat WORDS PROGRAM MODEL_DIR`, and what it said."""
    from tpu_compat.cli.main import main

    said, logged = io.StringIO(), io.StringIO()
    with tempfile.TemporaryDirectory() as model_dir:
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(logged):
            status = main([*words, program, model_dir])
    return {"port|status": status, "port|said": said.getvalue() or logged.getvalue()[-600:]}


def repeatably(program):
    """The variables at the end, on TF 1.15 in one thread.

    Random ops get their seeds by their order, and not by their ids, which any edit would shift.
    """
    import tensorflow as tf
    from tensorflow.python.framework import random_seed

    seeds, make_config = itertools.count(1), tf.estimator.RunConfig.__init__
    threads = tf.ConfigProto(inter_op_parallelism_threads=1, intra_op_parallelism_threads=1)
    threads.use_per_session_threads = True

    def configure(config, *args, **kwargs):
        make_config(config, *args, session_config=threads, **kwargs)

    with contextlib.ExitStack() as stack:
        model_dir = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.object(random_seed, "get_seed", lambda _: (1, next(seeds))))
        stack.enter_context(mock.patch.object(tf.estimator.RunConfig, "__init__", configure))
        sys.argv = [program, model_dir]
        with open(program) as file:
            text = file.read().replace(", num_parallel_calls=2", "")
        exec(compile(text, program, "exec"), {"__name__": "__main__"})
        return checkpoints(model_dir)


def ported(program, step):
    """What `tpu-compat port` said, and if it is proven, where its train.py is at that step."""
    with tempfile.TemporaryDirectory() as scratch:
        out, new = (os.path.join(scratch, name) for name in ("port", "new"))
        found = commanded(program, ["port", "--out", out, "--steps", "4"])
        trained = {} if found["port|status"] else train_port(out, new, step)
    return {**found, **{f"trained|{name}": value for name, value in trained.items()}}


def train_port(folder, model_dir, step):
    """The variables by their TF1 names."""
    from pathlib import Path

    import tpu_compat
    from tpu_compat import scopes
    from tpu_compat.porting.port_state import load_task
    from tpu_compat.task import custom_loop

    [train] = tpu_compat.import_port(folder, ["train"])
    with scopes.eager(), scopes.tf2_behavior():
        built = custom_loop.build(load_task(Path(folder), 1), seed=0)
        with mock.patch.object(
            sys,
            "argv",
            ["train.py", f"--model_dir={model_dir}", f"--max_steps={step}", "--mode=train"],
        ):
            with mock.patch.object(train, "Trainer", lambda model: built.trainer):
                train.main()
        return {name: variable.numpy() for name, variable in built.variables.items()}


def checkpoints(model_dir):
    import tensorflow.compat.v1 as tf

    found = {}
    for index in glob.glob(os.path.join(model_dir, "*.index")):
        prefix = index[: -len(".index")]
        reader = tf.train.load_checkpoint(prefix)
        for name in reader.get_variable_to_shape_map():
            found[f"step {prefix.rpartition('-')[2]}|{name}"] = reader.get_tensor(name)
    tf.summary.FileWriterCache.clear()
    return found


def run(side, program):
    """All that came of a program, by keys of the form "section|name"."""
    printed = io.StringIO()
    with tempfile.TemporaryDirectory() as model_dir, contextlib.redirect_stdout(printed):
        start = {"tf1": on_tf1, "plain": plainly}.get(side, functools.partial(on_backend, side))
        found = start(program, model_dir)
        found.update(checkpoints(model_dir))
    results = json.loads(printed.getvalue().splitlines()[-1])
    found.update({f"results|{name}": value for name, value in results.items()})
    return found


def described(error, program):
    *outer, last = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in outer if frame.filename == program] + [last]
    return "".join(traceback.format_list(frames)) + f"{type(error).__name__}: {error}"[:600]


def serve(side):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gc.disable()
    for count, line in enumerate(sys.stdin):
        request, started, error = json.loads(line), time.process_time(), None
        try:
            given = {key: value for key, value in request.items() if key != "outcome"}
            special = {"port": ported, "proof": commanded, "confirm": repeatably}
            np.savez(request["outcome"], **special.get(side, functools.partial(run, side))(**given))
        except Exception as raised:
            error = described(raised, request["program"])
        gc.collect()
        if count % 10 == 0:
            gc.freeze()  # Each collection would otherwise walk all of TensorFlow's modules.
        answer = {"error": error, "seconds": time.process_time() - started}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
