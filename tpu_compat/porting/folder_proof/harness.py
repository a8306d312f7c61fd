"""Runs a port's train.py in this process, with short calls, and reports each of them.

    python -m tpu_compat.porting.folder_proof.harness JOB.json REPORT MODEL_DIR

It runs from the port's folder, on plain TensorFlow. The port itself can import nothing of TF1's or
of ours. The job says which calls are really made, by their places, and from which TF1 checkpoint.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import glob
import importlib
import inspect
import json
import math
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tpu_compat import patching
from tpu_compat.parity.candidate import datasets
from tpu_compat.parity.draws.sites import SameSites
from tpu_compat.parity.reference import input_survey, recording
from tpu_compat.parity.reference.input_conditions import InputConditions, seeded_python
from tpu_compat.porting.folder_proof import describing
from tpu_compat.types import Dataset

_FORBIDDEN = ("tpu_compat", "tf_keras", "tensorflow_estimator", "tf_slim")


class Harness:
    """Stands around the methods of the port's Run."""

    def __init__(self, job: Mapping[str, Any], send: Callable[[Any], None], loop: Any) -> None:
        self._job, self._send, self._loop = job, send, loop
        self._statement, self._part, self.is_inside = -1, 0, False
        self._draws = SameSites()
        self._draws.are_fixed = True
        self._events: set[tuple[str, int]] = set()

    def call(self, method: Callable[..., Any], run: Any, *args: Any, **kwargs: Any) -> Any:
        kind = method.__name__
        if not self.is_inside:
            self._statement, self._part = self._statement + 1, 0
            setup = describing.of_value([run.config, run.hooks])
            self._send(
                {
                    "kind": "call",
                    "name": kind,
                    "given": describing.of_call(method, args, kwargs),
                    "setup": setup,
                }
            )
        if kind == "train_and_evaluate":
            with patching.scoped(self, "is_inside", True):
                return method(run, *args, **kwargs)
        place, self._part = f"{self._statement}/{self._part}", self._part + 1
        wanted = self._job["calls"].get(place)
        if not wanted or wanted["kind"] != kind:
            return None
        given = inspect.signature(method).bind(run, *args, **kwargs).arguments
        del given["self"]
        found: dict[str, Any] = {"kind": "result", "place": place, "metrics": {}}
        if wanted.get("surveyed"):
            opener = functools.partial(datasets.opened, given["input_fn"])
            found["survey"] = input_survey.survey(opener, wanted["surveyed"], math.inf)
        if wanted.get("start"):
            self._loop.load_tf1_checkpoint(run.trainer, wanted["start"], whole=kind == "train")
        given.pop("checkpoint", None)
        if "input_fn" in given:
            earlier: list[Any] = (
                getattr(run.trainer, "earlier_steps", list)() if kind == "train" else []
            )
            count = self._job["batches"] * (1 + len(earlier))
            given["input_fn"] = functools.partial(self._short, given["input_fn"], count)
        run.made = {key: each for key, each in run.made.items() if isinstance(key, str)}
        with (
            seeded_python() as reseed,
            self._keyed(run) if kind != "export" else contextlib.nullcontext(),
        ):
            reseed()
            result = getattr(self, f"_{kind}")(
                functools.partial(method, run), run, given, wanted, found
            )
        self._send(found)
        return result

    @contextlib.contextmanager
    def _keyed(self, run: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._draws.building())
            if hasattr(run, "devices"):  # a port for JAX
                from tpu_compat.parity.on_jax.interception import Interception

                interception = Interception(Path.cwd())
                interception.sites = self._draws
                stack.enter_context(interception.drawing())
                # Draws of another size would give other numbers. Padding has a stage of its own.
                stack.enter_context(patching.scoped(run.devices, "padded", ()))
            yield

    def _short(self, input_fn: Callable[[], Dataset], count: int) -> Dataset:
        with InputConditions().building():
            return input_fn().take(count)

    def _train(
        self,
        train: Callable[..., None],
        run: Any,
        given: dict[str, Any],
        wanted: Any,
        found: dict[str, Any],
    ) -> None:
        with patching.scoped(run, "hooks", ()):
            train(given["input_fn"], max_steps=wanted["max_steps"])
        manager, on_jax = run.checkpoints.manager, hasattr(run, "devices")
        if (saved := manager.latest_step() if on_jax else manager.latest_checkpoint) is not None:
            (run.checkpoints.read_step if on_jax else run.checkpoints.read)(saved)
            trained = {f"model/{each.path}" for each in run.trainer.model.trainable_weights}
            sources, variables = (
                self._loop.tf1_names()["variables"],
                self._loop.variables_of(run.trainer),
            )
            found["weights"] = [
                {**sources[path], "value": variables[path].numpy()} for path in sorted(trained)
            ]
            found["step"] = run.step

    def _evaluate(
        self,
        evaluate: Callable[..., Any],
        run: Any,
        given: dict[str, Any],
        wanted: Any,
        found: dict[str, Any],
    ) -> Any:
        scores = found["metrics"] = evaluate(**given)
        found["events"] = []
        for file in sorted(
            glob.glob(os.path.join(glob.escape(run.model_dir), "eval*", "events.*"))
        ):
            for at, event in enumerate(tf.compat.v1.train.summary_iterator(file)):
                for each in event.summary.value if (file, at) not in self._events else ():
                    value = (
                        tf.make_ndarray(each.tensor)
                        if each.HasField("tensor")
                        else each.simple_value
                    )
                    found["events"].append(
                        [Path(file).parent.name, each.tag, event.step, float(value)]
                    )
                self._events.add((file, at))
        return scores

    def _predict(
        self,
        predict: Callable[..., str],
        run: Any,
        given: dict[str, Any],
        wanted: Any,
        found: dict[str, Any],
    ) -> str:
        path = predict(**{**given, "rows": None})
        found["rows"] = Path(path).read_bytes()
        return path

    def _export(
        self,
        export: Callable[..., str],
        run: Any,
        given: dict[str, Any],
        wanted: Any,
        found: dict[str, Any],
    ) -> str:
        found["path"] = export(**{**given, "keep": None})
        return found["path"]


def _alone(
    load: Callable[..., Any], name: str, importer: Any = None, *args: Any, **kwargs: Any
) -> Any:
    file = (importer or {}).get("__file__") or ""
    if (
        name.partition(".")[0] in _FORBIDDEN
        and os.path.dirname(os.path.abspath(file)) == os.getcwd()
    ):
        raise ImportError(f"{os.path.basename(file)} imports {name}, which a port must not need")
    return load(name, importer, *args, **kwargs)


def main() -> None:
    job_file, report, model_dir = sys.argv[1:]
    job = json.loads(Path(job_file).read_bytes())
    # A port may import the project's own Python for its input, and that its own packages.
    sys.path[:] = [os.getcwd(), *job["path"], *sys.path[1:]]
    sys.argv[:] = ["train.py", f"--model_dir={model_dir}"]
    with contextlib.ExitStack() as stack:
        send: Any = recording.Writer(stack.enter_context(open(report, "wb")))
        stack.enter_context(
            patching.scoped(builtins, "__import__", functools.partial(_alone, builtins.__import__))
        )
        loop = importlib.import_module("loop")
        harness = Harness(job, send, loop)
        for name in ("train", "evaluate", "predict", "export", "train_and_evaluate"):
            stack.enter_context(patching.intercepted(loop.Run, name, harness.call))
        runpy.run_path("train.py", run_name="__main__")
        send({"kind": "end"})


if __name__ == "__main__":
    main()
