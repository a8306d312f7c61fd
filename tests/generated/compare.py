"""What counts as the same outcome. An outcome is {section: {name: array}}."""

import collections
import dataclasses
import re

import numpy as np

# A variable is held to this part of its own change, and a result to this part of its size.
PART = 2e-4
# On top of that comes the rounding of the value itself: about eight units in a float32's last place.
ROUNDING = 1e-6
# Rounding is that of numbers of this size at least, since the programs' values are of order one.
SMALLEST_SIZE = 0.2
# Slots are far smaller. One whose gradient is zero in exact arithmetic moves by round-off, so it is
# held to this part of the largest change of its kind.
SLOT_ROUND_OFF = 1e-5


@dataclasses.dataclass(frozen=True)
class Gap:
    """How far one value is from TF 1.15's. `excess` is that distance over the allowed one."""

    what: str
    excess: float
    expected: object
    found: object

    def __str__(self):
        size = "" if np.isinf(self.excess) else f" ({self.excess:.3g} times the tolerance)"
        return f"{self.what}: TF 1.15 has {self.expected}, not {self.found}{size}"


def load(path):
    outcome = collections.defaultdict(dict)
    with np.load(path) as arrays:
        for key in arrays.files:
            section, _, name = key.partition("|")
            outcome[section][name] = arrays[key]
    return dict(outcome)


def gaps(reference, outcome):
    """A Gap for each saved variable and each result, the widest first."""
    expected, found = _saved_steps(reference), _saved_steps(outcome)
    every = [Gap("saved steps", np.inf, expected, found)] * (expected != found)
    for section in (f"step {step}" for step in expected if step in found):
        allowed = _allowances(reference["step 0"], reference[section])
        every += _section(section, reference[section], outcome[section], allowed)
    return sorted(every + gaps_of_results(reference, outcome), key=lambda gap: -gap.excess)


def gaps_of_results(reference, outcome):
    results = reference["results"]
    allowed = {name: PART * _size(value) for name, value in results.items()}
    return [*_section("results", results, outcome.get("results", {}), allowed)]


def trains_otherwise(reference, outcome, times):
    """Whether it ends at another step, or with a variable further off than so many tolerances."""
    steps = _saved_steps(reference)
    if steps != _saved_steps(outcome):
        return True
    start, end = reference["step 0"], reference[f"step {steps[-1]}"]
    every = _section("end", end, outcome[f"step {steps[-1]}"], _allowances(start, end))
    return any(gap.excess > times for gap in every)


def is_finite(outcome):
    return all(np.isfinite(value).all() for each in outcome.values() for value in each.values())


def gaps_after_whole_steps(reference, outcome):
    """Holds the last checkpoint to TF 1.15's variables after its last whole step.

    We leave no half step behind, on purpose. What TF 1.15 saved and reported after one is no judge.
    """
    saved = reference["step 0"]
    whole = _joined(reference["rerun whole steps"], saved)
    last = outcome[f"step {_saved_steps(outcome)[-1]}"]
    every = _section("last whole step", whole, last, _allowances(saved, whole))
    return sorted(every, key=lambda gap: -gap.excess)


def first_checkpoint(reference):
    """Its step and its variables. A later one may come after the input was started again."""
    _, step, *later = _saved_steps(reference)
    if later or not half_step(reference):
        return step, reference[f"step {step}"]
    whole = _joined(reference["rerun whole steps"], reference["step 0"])
    return int(whole["global_step"]), whole


def gaps_of_port(start, expected, trained):
    """Keras's Adam counts its steps, and so has none of TF1's powers."""
    found = _joined(trained, start)
    kept = {n: v for n, v in expected.items() if n in found or not re.search(r"beta\d_power", n)}
    every = _section("trained", kept, found, _allowances(start, expected))
    return sorted(every, key=lambda gap: -gap.excess)


def _joined(variables, saved):
    """As a checkpoint has them: with the parts of a partitioned variable in one."""
    pieces = collections.defaultdict(list)
    for name, value in sorted(variables.items()):
        pieces[name if name in saved else re.sub(r"/part_\d+", "", name)].append(value)
    return {
        name: np.concatenate(parts) if parts[0].ndim else parts[0]
        for name, parts in pieces.items()
        if name in saved
    }


def reason_to_discard(reference):
    """Why TF 1.15 is no judge of this program, or None."""
    threaded = [section for section in reference if "threads" in section]
    if "rerun raised" in reference or any(_strays(reference, section) for section in threaded):
        return "racy"
    return "ill conditioned" if _strays(reference, "rerun nudged") else None


def half_step(reference):
    """Whether TF 1.15 changed a variable in the step that found the input at its end."""
    return _strays(reference, "rerun whole steps")


def _strays(reference, section):
    """Whether a rerun is further than half the tolerance from Estimator's own run."""
    own, rerun = reference["rerun own"], reference[section]
    allowed = _allowances({**reference["rerun start"], "loss": 0}, own)
    # A step's loss may race with its update. That matters only if the program reports it.
    names = [name for name in own if name != "loss" or "losses" in reference["results"]]
    return any(_gap(name, own[name], rerun[name], allowed[name]).excess > 0.5 for name in names)


def _saved_steps(outcome):
    return sorted(int(section.split()[1]) for section in outcome if section.startswith("step "))


def _size(value):
    return max(np.abs(value).max(initial=0), SMALLEST_SIZE)


def _allowances(start, end):
    changes = {name: np.abs(end[name] - start[name]).max(initial=0) for name in end}
    kinds = {name: name.rpartition("/")[2] for name in end if _is_slot(name, end)}
    allowed = {name: PART * changes[name] + ROUNDING * _size(end[name]) for name in end}
    for name, kind in kinds.items():
        largest = max(changes[other] for other in kinds if kinds[other] == kind)
        rounding = ROUNDING * np.abs(end[name]).max()
        allowed[name] = PART * changes[name] + max(rounding, SLOT_ROUND_OFF * largest)
    return allowed


def _is_slot(name, names):
    """A slot is named after its weight. A Keras optimizer puts its own name in front."""
    owner = name.rpartition("/")[0]
    return any(f"/{owner}".endswith(f"/{other}") for other in names)


def _section(section, expected, found, allowed):
    if expected.keys() != found.keys():
        only = sorted(expected.keys() - found.keys()), sorted(found.keys() - expected.keys())
        yield Gap(f"{section}, names", np.inf, *only)
    for name in sorted(expected.keys() & found.keys()):
        yield _gap(f"{section}, {name}", expected[name], found[name], allowed[name])


def _gap(what, expected, found, allowed):
    forms = [f"{value.dtype}{list(value.shape)}" for value in (expected, found)]
    if forms[0] != forms[1]:
        return Gap(what, np.inf, *forms)
    if np.array_equal(expected, found):
        return Gap(what, 0.0, "the same", "the same")
    distance = np.nan_to_num(np.abs(expected - found), nan=np.inf)
    at = np.argmax(distance)
    exact = expected.dtype.kind != "f" or not allowed > 0
    excess = np.inf if exact else float(distance.flat[at]) / allowed
    return Gap(what, excess, expected.flat[at], found.flat[at])
