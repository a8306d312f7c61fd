"""Runs a program on TF 1.15 and on both backends, and gives the verdict."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from . import compare

TESTS = Path(__file__).resolve().parents[1]
CACHE = TESTS.parent / "build" / "generated"
BACKENDS = ("legacy", "modern")
PORT, JAX = "port", "jax"
MOST_SECONDS = 300


class RunFailed(Exception):
    """A program raised an error, or took its process down."""


@dataclasses.dataclass
class Verdict:
    """`faults` has lines such as "modern: ...". `widest` is the largest gap over its tolerance."""

    discarded: str = ""
    half_step: bool = False
    unported: str = ""  # what `port` said, if it refused or could not prove what it wrote
    faults: list = dataclasses.field(default_factory=list)
    widest: float = 0.0


class Worker:
    """One side's process. It starts when it is first needed, and again after a crash."""

    def __init__(self, python, side):
        self._command = [str(python), "-m", "generated.worker", side]
        self._process = None
        self.seconds = []

    def run(self, program, outcome, **more):
        if not self._process:
            self._start()
        request = {"program": str(program), "outcome": str(outcome), **more}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        # A mutant's loop may never end.
        limit = threading.Timer(MOST_SECONDS, self._process.kill)
        limit.start()
        line = self._process.stdout.readline()
        limit.cancel()
        if not line:
            self._log.seek(0)
            said = self._log.read()[-2000:].decode(errors="replace")
            self.close()
            raise RunFailed(f"The process died. Its last words:\n{said}")
        answer = json.loads(line)
        self.seconds.append(answer["seconds"])
        if answer["error"]:
            raise RunFailed(answer["error"])

    def close(self):
        if self._process:
            with self._process, self._log:
                self._process.kill()
            self._process = None

    def _start(self):
        environment = {
            "TF_CPP_MIN_LOG_LEVEL": "3",
            **os.environ,
            "PYTHONPATH": f"{TESTS.parent}{os.pathsep}{TESTS}",
        }
        environment.pop("TF2_BEHAVIOR", None)  # Importing TensorFlow 2 sets it, and 1.15 obeys.
        self._log = tempfile.TemporaryFile("a+b")
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        self._process = subprocess.Popen(self._command, env=environment, text=True, **pipes)


class Judge(contextlib.AbstractContextManager):
    """Keeps each program, and what TF 1.15 made of it, in `cache` under the hash of its source."""

    def __init__(self, tf1_python, backends=BACKENDS, cache=CACHE):
        self.workers = {"tf1": Worker(tf1_python, "tf1")}
        self.workers.update((name, Worker(sys.executable, name)) for name in backends)
        self._backends, self._cache = backends, cache

    def __exit__(self, *error):
        for worker in self.workers.values():
            worker.close()

    def path(self, source):
        """A folder of its own, since the files beside a script count towards its dialect."""
        path = self._cache / hashlib.sha256(source.encode()).hexdigest()[:16] / "program.py"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with _whole(path) as partial:
                partial.write_text(source)
        return path

    def reference(self, source):
        program = self.path(source)
        outcome = program.with_name("tf1.npz")
        if not outcome.exists():
            with _whole(outcome) as partial:
                self.workers["tf1"].run(program, partial)
        return compare.load(outcome)

    def outcome(self, backend, source, **more):
        with tempfile.TemporaryDirectory() as folder:
            self.workers[backend].run(self.path(source), Path(folder, "outcome.npz"), **more)
            return compare.load(Path(folder, "outcome.npz"))

    def verdict(self, source, ours=None):
        """`ours` is another source for the backends to run, with a fault planted in it."""
        try:
            reference = self.reference(source)
        except RunFailed as error:
            return Verdict(faults=[f"tf1: not a valid program:\n{error}"])
        reason = compare.reason_to_discard(reference)
        if reason:
            return Verdict(reason)
        verdict = Verdict(half_step=compare.half_step(reference))
        gaps_from = compare.gaps_after_whole_steps if verdict.half_step else compare.gaps
        for backend in self._backends:
            try:
                if backend == PORT:
                    gaps = self._gaps_of_port(reference, ours or source, verdict)
                else:
                    gaps = gaps_from(reference, self.outcome(backend, ours or source))
            except RunFailed as error:
                verdict.faults.append(f"{backend}: failed:\n{error}")
                continue
            verdict.faults += [f"{backend}: {gap}" for gap in gaps if gap.excess > 1]
            verdict.widest = max([verdict.widest, *(gap.excess for gap in gaps)])
        return verdict

    def _gaps_of_port(self, reference, source, verdict):
        step, expected = compare.first_checkpoint(reference)
        outcome = self.outcome(PORT, source, step=step)
        if outcome["port"]["status"]:
            verdict.unported = " ".join(str(outcome["port"]["said"]).splitlines()[-2:])
            return []
        return compare.gaps_of_port(reference["step 0"], expected, outcome["trained"])


class JaxJudge(Judge):
    """`port --target jax` must prove each program, or refuse it by its file and line."""

    def __init__(self, tf1_python):
        super().__init__(tf1_python, ["proof"])

    def verdict(self, source, ours=None):
        try:
            with tempfile.TemporaryDirectory() as out:
                words = ["port", "--target", "jax", "--no-flags", "--steps", "4", "--out", out]
                outcome = self.outcome("proof", source, words=words)["port"]
        except RunFailed as error:
            return Verdict(faults=[f"failed:\n{error}"])
        said = str(outcome["said"]).strip()
        refusal = re.search(r"program\.py:\d+: .* cannot be written for JAX", said)
        if refusal:
            return Verdict(unported=refusal.group())
        return Verdict(faults=[f"jax: {said.splitlines()[-1]}"] if outcome["status"] else [])


@contextlib.contextmanager
def _whole(path):
    """Another judge may share the cache, and an interrupted one must leave no half of a file."""
    partial = path.with_name(f"{os.getpid()}-{path.name}")
    yield partial
    partial.replace(path)
