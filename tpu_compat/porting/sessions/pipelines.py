"""Lifts the datasets that a Session program reads, and finds the loop that its runs form."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tpu_compat import internals
from tpu_compat.errors import ConversionError
from tpu_compat.graph import walk
from tpu_compat.porting import capturing, rules
from tpu_compat.porting.ir import constants, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.plan import Pipeline
from tpu_compat.porting.ir.shared import SharedState, Unported, refusal
from tpu_compat.porting.lifting import table
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.passes import seed_inputs
from tpu_compat.porting.sessions import queues
from tpu_compat.porting.sessions.reading import Reader
from tpu_compat.porting.sessions.signatures import INFEED, Signature
from tpu_compat.porting.sessions.watching import Event, Seen, Source
from tpu_compat.porting.tracing.records import Body, Call, key_of

# A dataset, by the recording's number or as the one that fills the infeed.
Key = int | str
_LONGEST_CYCLE, _MOST_LINES = 16, 40
_TO_THE_END = -1


def lift_inputs(seen: Seen, reader: Reader, shared: SharedState) -> dict[Key, str]:
    """Adds them to the program's plan. Returns each one's function in inputs.py."""
    names: dict[Key, str] = {}
    trains = {key: each.trains for key, each in seen.runs.items()}
    trained = {s[0] for e in seen.events for s in e.sources if s and trains.get(e.key)}
    sources: list[tuple[Key, Source, Body | None]] = [
        (*each, None) for each in seen.sources.items()
    ]
    try:
        sources += [(INFEED, *_infeed_of(seen))] if seen.devices.enqueued else []
    except ConversionError as error:
        shared.gap(Unported("", f"the infeed is not ported: {error}"))
    for key, source, body in sources:
        is_trained = key in trained or key == INFEED
        name = naming.fresh("train_input" if is_trained else "eval_input", names.values())
        try:
            reader.program.plan.pipelines[name] = _lifted(seen, source, body, shared, is_trained)
            names[key] = name
        except ConversionError as error:
            shared.gap(Unported("", f"an input is not ported: {error}"))
    for key, where in {
        e.key: seen.runs[e.key].line.where for e in seen.events if e.key in seen.runs
    }.items():
        first = next(each for each in seen.events if each.key == key)
        if any(not source or source[0] not in seen.sources for source in first.sources):
            what = "its batches come from a queue of its own or a fed iterator, and its method takes them as `batch`"
            shared.gap(Unported(where, f"{what}. Write that input with tf.data"))
    return names


def _infeed_of(seen: Seen) -> tuple[Source, Body]:
    """The dataset, with the function that makes each core's tensors of a batch."""
    shards = tuple(tuple(seen.devices.enqueued[core]) for core in sorted(seen.devices.enqueued))
    above = walk.data_ancestors(tensor for each in shards for tensor in each)
    pulls = [op for op in above if op.type.startswith(walk.INPUT_OPS)]
    handle = pulls[0].inputs[0] if len(pulls) == 1 and pulls[0] in seen.batches else None
    while handle is not None and handle.graph.building_function:
        handle = next((outer for outer, inner in handle.graph.captures if inner is handle), None)
    if handle is None or handle.op not in seen.reading:
        place = seen.tracer.trace.place_of(shards[0][0].op)
        raise refusal(place, "the infeed is not filled from one batch of one dataset")
    batch, end = seen.batches[pulls[0]], len(seen.tracer.trace.ops)
    arguments = batch if type(batch) is tuple else (batch,)
    return seen.reading[handle.op], Body(pulls[0].graph, arguments, shards, "for_each_core", 0, end)


def _lifted(
    seen: Seen, source: Source, body: Body | None, shared: SharedState, is_trained: bool
) -> Pipeline:
    trace, queue = seen.tracer.trace, source.dataset if isinstance(source.dataset, Call) else None
    variant = None if queue else internals.datasets.variant_of(source.dataset)
    place = queue.place if queue else trace.place_of(variant.op)  # type: ignore[union-attr]

    def build(opened: set[Call]) -> ir.Block:
        lift = Lifter(trace, shared, "input", seen.graph, opened, portable=False)
        if queue:
            return lift.finish(queues.as_dataset(lift, queue))
        for tensor, value in source.fed:
            stored = constants.stored(value, place, "rows", shared)
            lift.known[key_of(tensor)] = ir.Ref(lift.add(stored, lift.name_of(tensor), 0, place))
        lift.lift([variant])
        try:
            written = lift.argument(source.dataset)
        except table.Declined:
            raise refusal(place, f"the input is a {type(source.dataset).__name__}") from None
        if body:
            function = rules.flow.function(
                lift, body, body.arguments, [body.result], lambda e: e[0]
            )
            written = ir.method(written, "map", function)
        return lift.finish(written)

    block = capturing.lifted(build, shared)
    seed_inputs.keep_in_step(block)
    if seen.graph.seed is not None:
        seed_inputs.seed_apart(block, seen.graph.seed)
    return Pipeline(block, f"{place.file}:{place.line}", "train" if is_trained else "eval")


def batches_of(name: str) -> str:
    """The variable for an iterator over that function of inputs.py."""
    return name.replace("input", "batches")


class _Line(NamedTuple):
    """A statement of the plan, and how often it is made in a row."""

    text: str
    times: int


@dataclasses.dataclass
class Plan:
    """The body of train.py's `plan`. It is empty where the script's own Python decides the loop."""

    lines: list[str]
    has_end: bool
    methods: list[str]  # those that it calls


def plan_of(seen: Seen, reader: Reader, inputs: Mapping[Key, str]) -> Plan:
    """It has the runs that write or pull. The others only look, and `left_out` names them."""
    none = Plan([], True, [])
    if seen.chores.setbacks or any(each.key not in seen.runs for each in seen.events):
        return none
    acting = {
        key: each
        for key, each in reader.signatures.items()
        if each.pulls or seen.runs[key].run.writes or seen.runs[key].trains
    }
    events = [each for each in seen.events if each.key in acting]
    needed: set[object] = {s and s[0] for e in events for s in e.sources}
    needed |= {INFEED for each in acting.values() if INFEED in each.takes}
    if (
        not needed <= inputs.keys()
        or not events
        or any(len(e.takes) > len(e.pulls) for e in acting.values())
    ):
        return none
    trains = {key: seen.runs[key].trains for key in acting}
    lines = [*_in_a_row(_statements(events, acting, trains, inputs))]
    rolled = _rolled(lines, seen.end["has_ended"])
    if not any(trains.values()):
        rolled += ["yield from ()  # nothing trains"]
    methods = [*dict.fromkeys(each.method for each in acting.values())]
    return Plan(rolled, seen.end["has_ended"], methods) if 0 < len(rolled) <= _MOST_LINES else none


def left_out(seen: Seen, reader: Reader, plan: Plan) -> Iterator[Unported]:
    for key, each in reader.signatures.items() if plan.lines else ():
        if each.method not in plan.methods:
            what = f"plan() leaves out this run, which changes nothing. It is trainer.{each.method}"
            yield Unported(seen.runs[key].line.where, what)


def _statements(
    events: Sequence[Event],
    signatures: Mapping[str, Signature],
    trains: Mapping[str, bool],
    inputs: Mapping[Key, str],
) -> Iterator[tuple[str, bool]]:
    """Each with whether it met the end of its input."""
    begun: dict[Key, int] = {}
    for event in events:
        signature = signatures[event.key]
        sources: list[tuple[Key, int]] = [*filter(None, event.sources)]
        sources += [(INFEED, 1)] * (INFEED in signature.takes)
        for key, count in sources:
            if begun.get(key) != count:
                begun[key] = count
                yield f"{batches_of(inputs[key])} = iter(inputs.{inputs[key]}())", False
        batches = ", ".join(f"{batches_of(inputs[key])}.get_next()" for key, _ in sources)
        call = f"trainer.{signature.method}({batches})"
        shown = call if signature.gives is None else f"print({signature.method!r}, {call})"
        for _ in range(signature.times):
            yield f"yield {call}" if trains[event.key] else shown, event.has_failed


def _in_a_row(statements: Iterator[tuple[str, bool]]) -> Iterator[_Line]:
    for text, alike in itertools.groupby(statements, lambda each: each[0]):
        ends = [has_failed for _, has_failed in alike]
        yield _Line(text, _TO_THE_END if ends[-1] else len(ends))


def _rolled(lines: list[_Line], has_ended: bool) -> list[str]:
    """A script that was stopped must have shown its cycle twice."""
    trained = [each for each in lines if each.text.startswith("yield")]
    if not has_ended and trained == lines[-1:] and lines[-1].times > 1:
        return [*_written(lines[:-1]), "while True:", f"    {lines[-1].text}"]
    for start, length in itertools.product(range(_LONGEST_CYCLE), range(1, _LONGEST_CYCLE)):
        cycle, count = lines[start : start + length], 0
        while cycle and lines[start + count * length :][:length] == cycle:
            count += 1
        rest = lines[start + count * length :]
        if count < 2 or not has_ended and not _begins(cycle, rest):
            continue
        head = f"for _ in range({count}):" if has_ended else "while True:"
        body = [f"    {each}" for each in _written(cycle)]
        return [*_written(lines[:start]), head, *body, *_written(rest * has_ended)]
    return _written(lines) * has_ended


def _begins(cycle: Sequence[_Line], rest: Sequence[_Line]) -> bool:
    """Whether `rest` is the cycle, cut short."""
    if not rest or len(rest) > len(cycle):
        return not rest
    last, like = rest[-1], cycle[len(rest) - 1]
    is_shorter = like.times == _TO_THE_END or last.times <= like.times
    return rest[:-1] == cycle[: len(rest) - 1] and last.text == like.text and is_shorter


def _written(lines: Sequence[_Line]) -> list[str]:
    written = []
    for text, times in lines:
        if times == _TO_THE_END:
            written += ["with contextlib.suppress(tf.errors.OutOfRangeError):", "    while True:"]
        elif times > 1:
            written.append(f"for _ in range({times}):")
        written.append("    " * (2 if times == _TO_THE_END else times > 1) + text)
    return written
