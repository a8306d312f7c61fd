"""Measures the proof: a program's port must pass against it, and fail against each of its mutants."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import itertools
import sys
import tempfile
import threading
from pathlib import Path

from . import compare, mutator, noisy
from .judge import RunFailed, Worker

MUTANTS_EACH = 2
# How many changes of one kind TF 1.15 is asked about, before the next kind is tried.
TRIES = 3
# In tolerances. TF 1.15 must repeat itself within the first, and a mutant lie beyond the second.
REPEATS, DIFFERS = 1, 50
JOBS = 2


@dataclasses.dataclass
class Trial:
    """One program. `mutants` has the kind, the changed line, and parity's status and words."""

    seed: int
    discarded: str = ""
    alarm: str = ""  # what `port` said, if it wrote a port and could not prove it
    mutants: list = dataclasses.field(default_factory=list)

    @property
    def survivors(self):
        return [each for each in self.mutants if each[2] != 1]


class Laboratory(contextlib.AbstractContextManager):
    """One process of TF 1.15, and one of ours."""

    def __init__(self, tf1_python):
        self._tf1, self._ours = Worker(tf1_python, "confirm"), Worker(sys.executable, "proof")

    def __exit__(self, *error):
        self._tf1.close()
        self._ours.close()

    def trial(self, seed, count=MUTANTS_EACH):
        source, trial = noisy.source(seed), Trial(seed)
        original, again = self._on_tf1(source), self._on_tf1(source)
        if not (original and again) or compare.trains_otherwise(original, again, REPEATS):
            return Trial(seed, "TF 1.15 fails, diverges or differs from itself")
        with tempfile.TemporaryDirectory() as folder:
            status, said = self._command(source, "port", "--out", folder)
            if status == 2:
                return Trial(seed, f"not written: {said.splitlines()[-2][:200]}")
            if status:
                return Trial(seed, alarm=said)
            kinds = itertools.islice(itertools.cycle(mutator.KINDS), seed * count, None)
            for kind in itertools.islice(kinds, len(mutator.KINDS)):
                mutant = self._confirmed(source, original, kind, seed)
                if mutant:
                    verdict = self._command(
                        mutant.source, "parity", "--port", f"{folder}/parity.py"
                    )
                    trial.mutants.append((kind, mutant.line, *verdict))
                if len(trial.mutants) == count:
                    break
        return trial

    def _confirmed(self, source, original, kind, seed):
        for mutant in itertools.islice(mutator.mutants(source, kind, seed), TRIES):
            outcome = self._on_tf1(mutant.source)
            if outcome and compare.trains_otherwise(original, outcome, DIFFERS):
                return mutant
        return None

    def _on_tf1(self, source):
        with contextlib.suppress(RunFailed):
            outcome = _outcome(self._tf1, source)
            return outcome if compare.is_finite(outcome) else None
        return None

    def _command(self, source, *words):
        outcome = _outcome(self._ours, source, words=words)["port"]
        return int(outcome["status"]), str(outcome["said"])


def _outcome(worker, source, **more):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(source)
        worker.run(Path(folder, "program.py"), Path(folder, "outcome.npz"), **more)
        return compare.load(Path(folder, "outcome.npz"))


def measure(tf1_python, first, count):
    """Try seeds until `count` programs have been proven. Returns the exit status."""
    seeds, trials, lock = itertools.count(first), [], threading.Lock()
    wanted = threading.Semaphore(count)

    def work():
        with Laboratory(tf1_python) as laboratory:
            while wanted.acquire(blocking=False):
                trial = laboratory.trial(next(seeds))
                with lock:
                    trials.append(trial)
                    _show(trial)
                if trial.discarded or trial.alarm:
                    wanted.release()

    with concurrent.futures.ThreadPoolExecutor(JOBS) as pool:
        for job in [pool.submit(work) for _ in range(JOBS)]:
            job.result()
    kinds = collections.Counter(each[0] for trial in trials for each in trial.mutants)
    missed = sum(len(trial.survivors) for trial in trials)
    alarms = [trial.seed for trial in trials if trial.alarm]
    print(f"{sum(kinds.values()) - missed} of {sum(kinds.values())} mutants caught:", dict(kinds))
    print(f"{count} unchanged programs proven, {len(trials) - count - len(alarms)} discarded")
    print(f"{len(alarms)} unproven, by a wrong port or a false alarm:", *alarms)
    return int(bool(missed or alarms))


def _show(trial):
    print(f"{trial.seed}: {trial.discarded or ('UNPROVEN' if trial.alarm else 'proven')}")
    print(trial.alarm, end="")
    for kind, line, status, said in trial.mutants:
        first = [each for each in said.splitlines() if each.startswith("First difference")]
        found = first[0] if first else f"SURVIVED with exit {status}\n{said}"
        print(f"    {kind}: {line}\n        {found}")
    sys.stdout.flush()
