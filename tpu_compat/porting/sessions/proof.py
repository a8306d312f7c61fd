"""Holds the port of a Session program against a recording of the script's own loop."""

from __future__ import annotations

import contextlib
import functools
import runpy
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tpu_compat import devices, internals, patching, scopes
from tpu_compat.errors import InputFileError
from tpu_compat.internals.keras import tf_variable
from tpu_compat.parity.candidate import native
from tpu_compat.parity.draws import sites
from tpu_compat.parity.reference import late
from tpu_compat.parity.reference.messages import Arrays
from tpu_compat.parity.report import Report
from tpu_compat.parity.sessions import recorder
from tpu_compat.parity.sessions.following import Message
from tpu_compat.parity.sessions.judge import Judge, Start
from tpu_compat.parity.sessions.machines import Outcome
from tpu_compat.parity.sessions.switches import SwitchTaps
from tpu_compat.parity.sessions.taps import GradientTaps
from tpu_compat.porting.folders import CHECKPOINT
from tpu_compat.porting.sessions.input_proof import InputProof
from tpu_compat.task import custom_loop, keras_parts
from tpu_compat.types import Nest, Op, StrPath

if TYPE_CHECKING:
    from tpu_compat.parity.draws.sites import Choice
    from tpu_compat.parity.sessions.taps import Taken

_FORMAT_VERSION = 1


@contextlib.contextmanager
def as_tf2() -> Iterator[None]:
    """The script has left this process building graphs."""
    with scopes.detached(), scopes.tf2_behavior(), internals.graphs.with_tf2_tensors():
        yield


def compare(recording: StrPath, folder: Path) -> Report:
    with as_tf2(), devices.full_float32(), recorder.opened(recording) as messages:
        version, port = next(messages)["tensorflow"], Port(folder)
        judge = Judge(
            f"the original's Session (TF {version})", f"the port (TF {tf.__version__})", True
        )
        judge.ledger.report.both_current = version == tf.__version__
        side, inputs = _Side(port), InputProof(port.scope, judge.ledger)
        for message in messages:
            if "key" in message and message["key"] not in port.runs and "error" not in message:
                why = f"the port has no method for the run at {message['where']}. Port the script again"
                judge.ledger.leave_out(["update" if message["trains"] else "predictions"], why)
                judge.pass_over(message)
                continue
            inputs.hear(message)
            judge.hear(message, side)
            if message["kind"] == "trial" and "turns" in message and not judge.ledger.has_parted:
                judge.require_turns(message, side.turns(message))
            if message["kind"] == "run" and judge.ledger.has_parted:
                break
        inputs.finish()
        return judge.report()


class Port:
    """What a port's parity.py says."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.scope = runpy.run_path(str(folder / "parity.py"), run_name="port_parity")
        if self.scope.get("FORMAT_VERSION", _FORMAT_VERSION) > _FORMAT_VERSION:
            raise InputFileError(f"A later tpu_compat wrote {folder}. Upgrade this one.")
        self.runs: Mapping[str, Mapping[str, Any]] = self.scope["RUNS"]
        count = getattr(self.scope["train"], "REPLICAS", 1)
        local = devices.local_devices(count, 0) if count > 1 else None
        self.strategy = (
            tf.distribute.MirroredStrategy(local) if local else tf.distribute.get_strategy()
        )

    def build(self, seed: int) -> custom_loop.Built:
        with self.strategy.scope():
            model = keras_parts.fresh_model(self.scope["model"].build_model, seed)
            built = custom_loop.of_model(model, self.folder / "mapping.json")
            built.add_trainer(self.scope["train"].Trainer, self.scope["state"])
        return built

    def read_checkpoint(self, built: custom_loop.Built) -> None:
        built.trainer.checkpoint().read(
            str(self.folder / CHECKPOINT / "training")
        ).assert_consumed()


def values_of(built: custom_loop.Built) -> dict[str, np.ndarray]:
    return {name: np.array(each.numpy()) for name, each in built.variables.items()}


class _Probes:
    """Of one method. They go into it as its first call traces it."""

    def __init__(self, built: custom_loop.Built) -> None:
        self.draws, self.gradients = sites.Sites(), GradientTaps()
        self.switches = SwitchTaps()
        self.ops: list[Op] = []
        self._names = {id(each): name for name, each in built.variables.items()}

    def _name_of(self, source: Any) -> str | None:
        return self._names.get(id(source)) or self._names.get(id(getattr(source, "value", None)))

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        def tapped(
            gradient: Callable[..., Nest],
            tape: Any,
            target: Nest,
            sources: Nest,
            *args: Any,
            **kw: Any,
        ) -> Nest:
            found = tf.nest.flatten(gradient(tape, target, sources, *args, **kw))
            names = [*map(self._name_of, tf.nest.flatten(sources))]
            return tf.nest.pack_sequence_as(sources, self.gradients.behind(found, names))

        with (
            self.draws.building(),
            self.switches.building(),
            self.gradients.building(self._name_of),
            patching.intercepted(tf.GradientTape, "gradient", tapped),
            internals.graphs.showing_new_ops(self.ops.append),
        ):
            yield


class _Side:
    """The port as the candidate."""

    def __init__(self, port: Port) -> None:
        self._port, self._built = port, port.build(seed=0)
        drawn = values_of(self._built)
        port.read_checkpoint(self._built)
        with native.fixed_initialisers():
            keyed = values_of(port.build(seed=0))
        self._start = Start(keyed, drawn, values_of(self._built))
        self._probes: dict[str, _Probes] = {}

    def state(self) -> Arrays:
        return values_of(self._built)

    def load(self, values: Arrays) -> None:
        self._built.load({n: v for n, v in values.items() if n in self._built.variables})

    def start(self, names: Sequence[str]) -> Start:
        return self._start

    def take(self, trial: Message, choices: Mapping[int, Choice], imposed: Taken) -> Outcome:
        run, strategy = self._port.runs[trial["key"]], self._port.strategy
        probes = self._probes.setdefault(run["method"], _Probes(self._built))
        times = run.get("times", 1)
        if trial["infeed"] and len(trial["infeed"]) != times:
            raise ValueError(f"the run takes {times} batches, and is given {len(trial['infeed'])}")

        def on_replicas(
            plain: Callable[..., Nest], step: Callable[..., Nest], *args: Any, **kw: Any
        ) -> Nest:
            """Each has a thread of its own."""
            return plain(functools.partial(_within, probes, step), *args, **kw)

        def argument(turn: int, at: int | str) -> Nest:
            return trial["infeed"][turn] if isinstance(at, str) else trial["given"][at]

        probes.draws.use(choices)
        with contextlib.ExitStack() as stack:
            stack.enter_context(probes.building())
            stack.enter_context(probes.switches.following(trial["switches"]))
            if strategy.num_replicas_in_sync > 1:
                stack.enter_context(patching.intercepted(strategy, "run", on_replicas))
            taken = stack.enter_context(probes.gradients.noting(imposed, trial["scale"]))
            for turn in range(times):
                given = tf.nest.map_structure(functools.partial(argument, turn), run["takes"])
                returned = getattr(self._built.trainer, run["method"])(**given)
        found = dict(zip(tf.nest.flatten(run["gives"]), tf.nest.flatten(returned), strict=True))
        results = [found.get(at) for at in range(len(trial["results"]))]
        scalars = {tag: value for tag, value in found.items() if isinstance(tag, str)}
        drawn, replicas = probes.draws.drawn(), strategy.num_replicas_in_sync
        return Outcome(results, scalars, taken, drawn, [], replicas, probes.switches.has_flipped)

    def hidden_draws(self, trial: Message) -> list[str]:
        return sites.unkeyed(self._ops_of(trial))

    def turns(self, trial: Message) -> dict[str, list[late.Turn]]:
        """Where its method changes its behaviour, for each of the reference's counters."""
        ops, found = self._ops_of(trial), {}
        for name in trial["turns"].keys() & self._built.variables.keys() if ops else ():
            copies = self._port.strategy.experimental_local_results(
                tf_variable(self._built.variables[name])
            )
            captures = ops[0].graph.captures
            found[name] = late.turns(
                ops, [e.op for outer, e in captures if any(outer is c.handle for c in copies)]
            )
        return found

    def _ops_of(self, trial: Message) -> list[Op]:
        """Those of the method's own graph, which was the last to be finished."""
        probes = self._probes.get(self._port.runs[trial["key"]]["method"])
        return probes.ops[-1].graph.get_operations() if probes and probes.ops else []


def _within(probes: _Probes, step: Callable[..., Nest], *args: Any) -> Nest:
    with probes.building():
        return step(*args)
