"""Prints generated programs, and has TF 1.15 judge them."""

import argparse
import collections
import itertools
import sys
from pathlib import Path

from . import mutation, noisy, sessions
from .judge import BACKENDS, JAX, PORT, JaxJudge, Judge
from .program import source

MOST_LINES = 4


def arguments():
    parser = argparse.ArgumentParser(prog="python -m generated", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("show", help="print one seed's program")
    show.add_argument("seed", type=int)
    show.add_argument("--noisy", action="store_true", help="the one with random ops")
    run = commands.add_parser("run", help="judge seeds until COUNT programs have been kept")
    run.add_argument("--first", type=int, default=0)
    run.add_argument("--count", type=int, default=500)
    some = commands.add_parser("judge", help="judge these seeds, or files cut down from them")
    some.add_argument("programs", nargs="+")
    mutate = commands.add_parser("mutate", help="hold COUNT programs' ports against their mutants")
    mutate.add_argument("--first", type=int, default=0)
    mutate.add_argument("--count", type=int, default=100)
    for command in (show, run, some):
        command.add_argument(
            "--sessions", action="store_true", help="programs with their own Session"
        )
    for command in (run, some, mutate):
        command.add_argument("--tf1", default=".venv-tf1/bin/python", help="TF 1.15's Python")
    for command in (run, some):
        command.add_argument(
            "--backends",
            nargs="*",
            choices=[*BACKENDS, PORT, JAX],
            default=BACKENDS,
            help="none fills the cache",
        )
    return parser.parse_args()


def report(name, verdict):
    """Prints a verdict, and returns the word under which it is counted."""
    if verdict.discarded:
        word = f"discarded as {verdict.discarded}"
    elif verdict.faults:
        word = "DIFFER"
    elif verdict.unported:
        word = "not ported"
    else:
        word = "agree but for TF 1.15's half step" if verdict.half_step else "agree"
    print(f"{name}: {word}" + f" ({verdict.widest:.2f} of the tolerance)" * (word == "agree"))
    if verdict.unported:
        print("    " + verdict.unported)
    for _, lines in itertools.groupby(verdict.faults, lambda line: line.partition(":")[0]):
        for line in itertools.islice(lines, MOST_LINES):
            print("    " + line)
    sys.stdout.flush()
    return word


def main(given):
    if given.command == "mutate":
        return mutation.measure(given.tf1, given.first, given.count)
    write = sessions.source if given.sessions else source
    if given.command == "show":
        print((noisy.source if given.noisy else write)(given.seed), end="")
        return 0
    counted = collections.defaultdict(list)
    names = map(str, itertools.count(given.first)) if given.command == "run" else given.programs
    of_sessions = sessions.SessionPortJudge if PORT in given.backends else sessions.SessionJudge
    if given.sessions or JAX in given.backends:
        judge = (of_sessions if given.sessions else JaxJudge)(given.tf1)
    else:
        judge = Judge(given.tf1, given.backends)
    with judge:
        for name in names:
            kept = sum(len(counted[word]) for word in ("agree", "DIFFER", "not ported"))
            if given.command == "run" and kept >= given.count:
                break
            text = write(int(name)) if name.isdigit() else Path(name).read_text()
            counted[report(name, judge.verdict(text))].append(name)
    print(", ".join(f"{len(each)} {word}" for word, each in counted.items() if each))
    for side, worker in judge.workers.items():
        if worker.seconds:
            print(f"{side}: {sum(worker.seconds) / len(worker.seconds):.1f} CPU-seconds a program")
    if counted["DIFFER"]:
        print("These differ:", *counted["DIFFER"])
    return int(bool(counted["DIFFER"]))


if __name__ == "__main__":
    sys.exit(main(arguments()))
