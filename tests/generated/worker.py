"""A process that runs one program after another: `python -m generated.worker tf1|legacy|modern|port`.

A request is a line of JSON with a program's path and that of the .npz file to write, and for a port
the step to train it to. The answer is a line of JSON with the error, if any, and the CPU time.
"""

import contextlib
import gc
import glob
import io
import json
import os
import runpy
import sys
import tempfile
import time
import traceback

import numpy as np


def on_tf1(program, model_dir):
    from . import reruns

    with reruns.recording() as trainings:
        sys.argv = [program, model_dir]
        runpy.run_path(program, run_name="__main__")
    return reruns.rerun(trainings)


def on_backend(backend, program, model_dir):
    from tpu_compat.cli.main import main

    with contextlib.redirect_stderr(io.StringIO()) as said:
        status = main(["run", "--backend", backend, program, model_dir])
    if status:
        raise RuntimeError(said.getvalue()[-550:])
    return {}


def ported(program, step):
    """What `tpu-compat port` said, and if it is proven, where its train.py is at that step."""
    from tpu_compat.cli.main import main

    said = io.StringIO()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(said):
        out, old, new = (os.path.join(scratch, name) for name in ("port", "old", "new"))
        with contextlib.redirect_stderr(said):
            status = main(["port", "--out", out, "--steps", "4", program, old])
        found = {"port|status": status, "port|said": said.getvalue()[-600:]}
        trained = {} if status else train_port(out, new, step)
    return {**found, **{f"trained|{name}": value for name, value in trained.items()}}


def train_port(folder, model_dir, step):
    """The variables by their TF1 names."""
    from pathlib import Path

    import tensorflow as tf

    import tpu_compat
    from tpu_compat import scopes
    from tpu_compat.porting.writing import load_task
    from tpu_compat.task import custom_loop

    [train] = tpu_compat.import_port(folder, ["train"])
    with scopes.eager(), scopes.tf2_behavior():
        built = custom_loop.build(load_task(Path(folder), 1), seed=0)
        train.train(tf.distribute.get_strategy(), built.trainer, model_dir, step)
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
        found = (
            on_tf1(program, model_dir) if side == "tf1" else on_backend(side, program, model_dir)
        )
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
            program = request["program"]
            found = ported(program, request["step"]) if side == "port" else run(side, program)
            np.savez(request["outcome"], **found)
        except Exception as raised:
            error = described(raised, request["program"])
        gc.collect()
        if count % 10 == 0:
            gc.freeze()  # Each collection would otherwise walk all of TensorFlow's modules.
        answer = {"error": error, "seconds": time.process_time() - started}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
