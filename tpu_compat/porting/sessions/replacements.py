"""Says, for each statement of a script that runs its Session, what a port has in its place."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from tpu_compat.parity.sessions import runs
from tpu_compat.parity.sessions.runs import Run
from tpu_compat.porting.sessions.pipelines import Key, batches_of
from tpu_compat.porting.sessions.signatures import INFEED, Signature
from tpu_compat.porting.sessions.watching import Seen
from tpu_compat.porting.sessions.wording import Replacement, Wording
from tpu_compat.tf1.dialect import imports, scanner
from tpu_compat.tf1.names import numpy_calls, removed_python_names

_SUMMARIES = (
    "In place of a summary it gives a dict of numbers by tag. Write each with "
    "`tf.summary.scalar(tag, value, step)`, under `with writer.as_default():` of a "
    "`tf.summary.create_file_writer(folder)`."
)

# What TF1 had for the Python around a graph, which stays in the script.
_MOVED = re.compile(r"tensorflow\.(app|flags|gfile|logging|python_io|resource_loader)\b")
_GONE = re.compile(
    r"tensorflow\.(contrib\.(learn\.[\w.]*(preprocessing|datasets)|training\.HParams)|examples)\b.*"
)
_REMOVED = {
    f"{module.__name__}.{name}"
    for module, names in removed_python_names.NAMES.items()
    for name in names
}


def names_that_stay(seen: Seen) -> dict[str, list[str]]:
    """Advice on each old name that the script needs even without its graph, with the files."""
    first = [Path(seen.script), *(Path(each.line.path) for each in seen.runs.values())]
    places: dict[str, dict[str, None]] = {}
    for path in imports.reachable(first, [first[0].parent, *imports.search_path()]):
        for use in scanner.read(path).uses:
            if moved := _MOVED.match(use.path):
                advice = f"`tf.{moved[1]}` is now `tf.compat.v1.{moved[1]}`"
            elif _GONE.match(use.path) and use.call:
                name = use.path.replace("tensorflow", "tf", 1)
                advice = f"`{name}` is gone. It is plain Python: take it from TF 1.15's source"
            elif use.path in _REMOVED:
                advice = f"`{use.path}` is gone; see the release notes of its module"
            else:
                continue
            places.setdefault(advice, {})[path.name] = None
    for file, line in sorted(numpy_calls.UNEVEN):
        advice = "NumPy now makes an array of uneven rows only with `dtype=object`"
        places.setdefault(advice, {})[f"{Path(file).name}:{line}"] = None
    return {advice: [*files] for advice, files in places.items()}


def of_script(
    seen: Seen, signatures: Mapping[str, Signature], inputs: Mapping[Key, str]
) -> list[Replacement]:
    found = {}
    with_method = {each.line for each in seen.runs.values()}
    for line, run in seen.chores.by_line.items():
        new, remark = _of_chore(run, seen, inputs)
        if new is not None and not (run.initialises and line in with_method):
            found[line.path, line.number, new] = Replacement(
                line.where, Wording(line).old, new, remark
            )
    for key, each in seen.runs.items():
        made = _of_run(key, seen, signatures[key], inputs)
        found[each.line.path, each.line.number, made.new] = made
    return [found[key] for key in sorted(found)]


def _restarts(run: Run, seen: Seen, inputs: Mapping[Key, str]) -> list[str]:
    started = [seen.datasets[op] for op in run.set_up if op in seen.datasets]
    names = (
        inputs[n]
        for n, e in seen.sources.items()
        if n in inputs and any(e.dataset is d for d in started)
    )
    return [f"{batches_of(name)} = iter(inputs.{name}())" for name in names]


def _of_chore(run: Run, seen: Seen, inputs: Mapping[Key, str]) -> tuple[str | None, str]:
    """None for what a MonitoredSession or a Supervisor does by itself."""
    assert run.line
    text = Wording(run.line).old
    sets_back = run.line in seen.chores.setbacks
    if run.restores and (sets_back or ".restore(" in text):
        kept = " `make_trainer()` has the values that this line restored." * (not sets_back)
        return "trainer.checkpoint().read(prefix)", f"It reads what `write` wrote.{kept}"
    may_come_again = run.line.is_in_loop and not seen.end["has_ended"]
    if sets_back or may_come_again and run.initialises - runs.local_names(run.graph):
        lines = ["trainer = make_trainer(from_scratch=True)", *_restarts(run, seen, inputs)]
        return "\n".join(lines), "It starts the training afresh."
    if run.saves and ".save(" in text:
        return (
            Wording(run.line).with_call("trainer.checkpoint().write(prefix)", None),
            "`prefix` is the path to save under, which it also returns. End it in the step to keep several.",
        )
    if run.line.by_tensorflow:
        return None, ""
    return "\n".join(_restarts(run, seen, inputs)), ""


def _of_run(key: str, seen: Seen, signature: Signature, inputs: Mapping[Key, str]) -> Replacement:
    run, words = seen.runs[key].run, Wording(seen.runs[key].line)
    first = next(each for each in seen.events if each.key == key)
    sources: list[Key | None] = [each and each[0] for each in first.sources]
    names = [inputs.get(each or 0) if each is not None else None for each in [*sources, INFEED]]
    pulled = {param: name for param, name in zip(signature.pulls, names) if name}
    texts = signature.texts | {param: f"next({batches_of(name)})" for param, name in pulled.items()}
    arguments = ", ".join(f"{name}={texts.get(name) or '...'}" for name in signature.takes)
    new = words.with_call(f"trainer.{signature.method}({arguments})", signature.kept)
    if signature.times > 1:
        new = f"for _ in range({signature.times}):\n    {new}"
    remarks = [f"For {flag}={value}." for flag, value in signature.fixed.items()]
    if not words.is_replaceable:
        remarks.append("A library makes this run for it. The call gives what that run fetched.")
    if not all(texts.get(name) for name in signature.takes):
        remarks.append("For each `...`, pass what the script feeds there.")
    if (
        any(
            op.type == "OneShotIterator" or "Queue" in op.type
            for pull in run.pulls
            for op in [pull.inputs[0].op]
        )
        or INFEED in pulled
    ):
        starts = (
            f"`{batches_of(name)} = iter(inputs.{name}())`"
            for name in dict.fromkeys(pulled.values())
        )
        remarks.append(f"Before the loop, write {' and '.join(starts)}.")
    if run.scalars():
        remarks.append(_SUMMARIES)
    new = "\n".join([*_restarts(run, seen, inputs), new])
    return Replacement(words.line.where, words.old, new, " ".join(remarks))
