"""Lifts each distinct run of a Session program into a method of a Program."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import scopes
from tpu_compat.graph import ordering, walk
from tpu_compat.parity.sessions import functions, runs
from tpu_compat.porting import capturing
from tpu_compat.porting.ir import constants, dataflow, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.modes import TRAIN
from tpu_compat.porting.ir.origins import Place
from tpu_compat.porting.ir.program import Method, Program
from tpu_compat.porting.ir.shared import SharedState, Unported, refusal
from tpu_compat.porting.ir.types import TensorType
from tpu_compat.porting.lifting import environment, table, variables
from tpu_compat.porting.sessions import wording
from tpu_compat.porting.sessions.replicas import Computation
from tpu_compat.porting.sessions.run_lifter import Cuts, RunLifter
from tpu_compat.porting.sessions.signatures import INFEED, NAMELESS, Signature, Signatures
from tpu_compat.porting.sessions.watching import Seen, SeenRun
from tpu_compat.porting.tracing.records import Call, key_of
from tpu_compat.types import Element, Nest, Tensor

_TRAINERS_OWN = ("model", "checkpoint", "optimizer", "global_step")


class Reader:
    """`signatures` has one for each key of the recording."""

    def __init__(self, seen: Seen, shared: SharedState) -> None:
        self._seen, self._shared, self._trace = seen, shared, seen.tracer.trace
        self._naming = Signatures(seen, shared)
        self._variables = runs.variables_of(seen.graph)
        own = [each.run for each in seen.runs.values()]
        computations = seen.devices.computations.values()
        fed = [t for run in own for t in (*run.feeds, *run.pulled) if not run.variable_at(t)]
        fed += [t for each in computations for t in (*each.params, *each.infeed)]
        fetched = [t for run in own for t in (*run.fetches, *run.scalars().values())]
        fetched += [t for each in computations for t in each.results]
        self._cuts = Cuts(
            self._trace,
            seen.graph,
            {key_of(each): each for each in fed},
            {key_of(each) for each in fetched if isinstance(each, tf.Tensor)},
        )
        self._names = {key: self._naming.name_of(tensor) for key, tensor in self._cuts.fed.items()}
        self.program = Program(shared, {}, frozenset([TRAIN]))
        self.signatures: dict[str, Signature] = {}
        self._steps: dict[Computation, str] = {}

    def read(self) -> Program:
        shared, program, seen = self._shared, self.program, self._seen
        shared.runs_ops_again = True  # no global step counts an optimizer's steps
        self._describe_variables()
        distinct: dict[Hashable, list[SeenRun]] = {}
        # A training meets each layer first, since only it shows all of the layer's settings.
        for each in sorted(seen.runs.values(), key=lambda each: not each.trains):
            self.signatures[each.key] = signature = self._naming.of_run(each)
            elements = tuple(e.name for e in (*each.run.fetches, *each.run.feeds))
            form = elements, repr((signature.takes, signature.gives, signature.fixed))
            distinct.setdefault(form, []).append(each)
        purposes = [self._naming.purpose(first) for first, *_ in distinct.values()]
        for name, alike in zip(wording.method_names(purposes, _TRAINERS_OWN), distinct.values()):
            for each in alike:
                self.signatures[each.key].method = name
            self._add_run(name, alike)
        used = {
            e.name
            for block in program.functions.values()
            for e in ir.walk_block(block)
            if isinstance(e, ir.Var)
        }
        used.update(shared.holders, *(each.run.touches for each in seen.runs.values()))
        program.stored = [
            n for n, facts in shared.variables.items() if facts.trainable or n in used
        ]
        self._name_optimizers()
        environment.read_at_run_time(program, self._trace.authors)
        return program

    def _describe_variables(self) -> None:
        shared = self._shared
        owners: dict[int, str] = {}  # of each initial value
        for name, variable in self._variables.items():
            if not hasattr(variable, "handle"):
                raise refusal(None, f"the variable {name} comes with an imported graph")
            start = self._seen.starts.get(name, variable.initial_value)
            facts = shared.variables[name] = variables.describe(
                variable, start, self._trace, shared
            )
            names = self._trace.names.get(key_of(variable.handle), ())
            facts.called = next((naming.snake(each) for _, each in names if each != "_"), "")
            if (owner := owners.setdefault(id(start), name)) != name:
                facts.copies = owner
            if facts.initializer is None and name in self._seen.constant:
                facts.copies = ""
                variables.describe_constant(facts, self._seen.constant[name], shared)
        tensors = (
            t for each in self._seen.runs.values() for op in each.run.ops for t in op.outputs
        )
        dtypes = {
            each.dtype for each in (*tensors, *self._variables.values(), *self._cuts.fed.values())
        }
        shared.has_other_floats |= any(each.is_floating and each != tf.float32 for each in dtypes)

    def _name_optimizers(self) -> None:
        """Where there are several, each is named after the first method that uses it."""
        users: dict[ir.Member, str] = {}
        for name, block in self.program.functions.items():
            for member in dataflow.members((n.code for n in block.nodes), ir.Kind.OPTIMIZER):
                users.setdefault(member, name)
        for member, name in users.items() if len(users) > 1 else ():
            words = [
                e for e in name.split("_") if e not in ("train", "step", "op", "optim", "learn")
            ]
            member.hint = "_".join([*(e for e in words if not e.isdigit()), "optimizer"])

    @contextlib.contextmanager
    def _in_order(self, roots: Sequence[Element]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with self._seen.tracer.watching():
                stack.enter_context(ordering.for_one_run(roots))
            self._trace.place_delayed_reads()
            with scopes.building(tf.Graph()):
                yield

    def _add(
        self,
        name: str,
        method: Method,
        roots: Sequence[Element],
        build: Callable[[RunLifter], ir.Block],
    ) -> None:
        def attempt(opened: set[Call]) -> ir.Block:
            lift = RunLifter(self._cuts, self._shared, opened)
            block = build(lift)
            method.fed = lift.fed_values()
            return block

        with self._in_order(roots):
            self.program.functions[name] = capturing.lifted(attempt, self._shared)
        self.program.methods[name] = method

    def _add_run(self, name: str, alike: Sequence[SeenRun]) -> None:
        seen, signature = alike[0], self.signatures[alike[0].key]
        run, computations = seen.run, self._seen.devices.among(seen.run.ops)
        place = Place(self._trace.root, *_file_and_line(seen))
        if computations[1:] or computations and run.writes:
            raise refusal(place, "one run has a TPU computation, and another or a write besides")
        for each in computations:
            self._add_computation(each, name)
        given = [*run.feeds, *run.pulled]
        specs = {
            param: _written(self._infeed(computations[0]), _spec)
            if own is INFEED
            else _written(own, lambda at: _spec(given[at], seen.trial["given"][at]))
            for param, own in signature.takes.items()
        }
        fixed = "".join(f", with {flag}={value}" for flag, value in signature.fixed.items())
        about = f"From {' and '.join(dict.fromkeys(each.line.where for each in alike))}{fixed}."
        if any(
            op.type.endswith("Summary") and op.type not in ("MergeSummary", "ScalarSummary")
            for op in run.ops
        ):
            self._shared.leave(place, "of its summaries, the method gives only the single numbers")
        roots = [each for each in run.fetches if not runs.is_among(each, run.set_up)]
        build = functools.partial(self._lift_run, seen, signature, roots, place)
        self._add(name, Method(about, specs, {}), [*roots, *run.scalars().values()], build)

    def _infeed(self, computation: Computation) -> Nest:
        return tuple(tuple(computation.infeed) for _ in computation.arguments)

    def _lift_run(
        self,
        seen: SeenRun,
        signature: Signature,
        roots: list[Element],
        place: Place,
        lift: RunLifter,
    ) -> ir.Block:
        run, given = seen.run, [*seen.run.feeds, *seen.run.pulled]
        params, overridden = {}, {}
        for name, own in signature.takes.items():
            params[name] = param = lift.parameter(None, name, place)
            param.names = [((), self._trace.root, name)]
            for path, at in () if own is INFEED else _by_path(own):
                if variable := run.variable_at(given[at]):
                    overridden[variable] = ir.Ref(param, path)
                elif path:
                    node = lift.give(given[at], ir.Ref(param, path), self._names[key_of(given[at])])
                    node.type = _type_given(given[at], seen.trial["given"][at])
                    if node.hint == NAMELESS:
                        node.hint, node.names = name, []
                else:
                    lift.known[key_of(given[at])] = ir.Ref(param)
                    param.type = _type_given(given[at], seen.trial["given"][at])
        for tensor, flag in zip(run.feeds, seen.trial["flags"]):
            if flag is not None and not run.variable_at(tensor):
                lift.give_switch(tensor, flag, self._names[key_of(tensor)])
        lift.cut_elsewhere(self._names)
        scalars, last = run.scalars(), []
        wanted = {
            at: scalars[at] if isinstance(at, str) else run.fetches[at]
            for at in tf.nest.flatten(signature.gives)
            if at is not None
        }

        def is_read_apart(at: int | str) -> bool:
            is_handle = wanted[at].dtype == tf.resource
            return isinstance(at, int) and (is_handle or functions.is_read_last(run, wanted[at]))

        def result(at: int | str | None) -> ir.Expr:
            if at is None:
                return ir.Const(None)
            if not is_read_apart(at):
                return lift.value(wanted[at])
            read = ir.invoke(ir.Primitive.READ, lift.variable(str(run.variable_at(wanted[at]))))
            last.append(
                ir.Node(
                    read,
                    place,
                    str(run.variable_at(wanted[at])).rpartition("/")[2],
                    -1,
                    frozenset([TRAIN]),
                )
            )
            return ir.Ref(last[-1])

        computations = self._seen.devices.among(run.ops)
        arguments = [t for each in computations for own in each.arguments for t in own]
        for each in computations:
            lift.bound_elsewhere.add(each.stand_in)
        tensors = [wanted[at] for at in wanted if not is_read_apart(at)]
        effects = [walk.op_of(each) for each in roots if each.name not in run.given]
        try:
            for each in computations:
                lift.lift(arguments)
                self._call_computation(lift, each, params.get(INFEED))
            lift.lift([*tensors, *effects])
            gives = None if signature.gives is None else _written(signature.gives, result)
        except table.Declined as declined:
            raise refusal(
                place, f"the run fetches a value that is none ({declined.reason})"
            ) from None
        block = lift.finish(gives, [*params.values()])
        block.nodes += last
        for variable, value in overridden.items():
            _override(block, lift.variable(variable), value, place)
        return block

    def _call_computation(self, lift: RunLifter, made: Computation, infeed: ir.Node | None) -> None:
        def own(replica: int) -> ir.Expr:
            fed = (
                [ir.Ref(infeed, (replica, at)) for at in range(len(made.infeed))] if infeed else []
            )
            return ir.listed([*map(lift.value, made.arguments[replica]), *fed])

        step = ir.Name(f"self.{self._steps[made]}")
        each = ir.listed(map(own, range(len(made.arguments))))
        called = ir.invoke("on_replicas", ir.Name("model.distribute_strategy"), step, each)
        node = lift.add(called, "results", lift.time_of(made.stand_in))
        node.is_effect = node.is_pinned = True
        node.writes = frozenset().union(
            *map(dataflow.writes, self.program.functions[self._steps[made]].nodes)
        )
        for at, tensor in enumerate(made.stand_in.outputs):
            lift.known[key_of(tensor)] = ir.Ref(node, divmod(at, len(made.results) + 1))

    def _add_computation(self, made: Computation, caller: str) -> None:
        if made in self._steps:
            return
        taken = [*_TRAINERS_OWN, caller, *self.program.methods]
        name = self._steps[made] = naming.fresh(naming.snake(made.name or "replica_step"), taken)
        place, given = self._trace.place_of(made.stand_in), [*made.params, *made.infeed]
        specs: dict[str, ir.Expr] = {}
        for each in given:
            specs[naming.fresh(self._names[key_of(each)], [*self._shared.reserved, *specs])] = (
                ir.Const(None)
            )

        def build(lift: RunLifter) -> ir.Block:
            params = [lift.parameter(each, hint, place) for each, hint in zip(given, specs)]
            lift.cut_elsewhere(self._names)
            lift.lift([*made.results, *made.effects])
            results = [*map(lift.value, made.results)]
            return lift.finish(ir.listed(results) if results else None, params)

        method = Method(f"What each replica does in {caller}.", specs, {}, on_replicas=True)
        self._add(name, method, [*made.results, *made.effects], build)

    def leave_unseen(self) -> None:
        end = self._seen.end
        when = (
            "the script never runs that"
            if end["has_ended"]
            else f"the script's first {end['runs']:,} runs did not come to that"
        )
        if end["lines"]:
            self._shared.unported.append(
                Unported(", ".join(end["lines"]), f"no method, since {when}")
            )


def _override(block: ir.Block, variable: ir.Var, value: ir.Expr, place: Place) -> None:
    """A variable that is fed has that value for this one run."""
    cases, writes = frozenset([TRAIN]), frozenset([variable.name])
    kept = ir.Node(ir.invoke(ir.Primitive.READ, variable), place, "kept", -1, cases, is_pinned=True)
    first, last = (
        ir.Node(ir.invoke(ir.Primitive.ASSIGN, variable, each), place, "", -1, cases, writes=writes)
        for each in (value, ir.Ref(kept))
    )
    block.nodes = [kept, first, *block.nodes, last]


def _file_and_line(seen: SeenRun) -> tuple[str, int]:
    return seen.line.where.rpartition(":")[0], seen.line.number


def _written(structure: Nest, leaf: Callable[[Any], ir.Expr]) -> ir.Expr:
    if isinstance(structure, dict):
        return ir.keyed((key, _written(each, leaf)) for key, each in structure.items())
    if isinstance(structure, tuple):
        return ir.tupled(_written(each, leaf) for each in structure)
    return leaf(structure)


def _by_path(structure: Nest, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    if not isinstance(structure, dict | tuple):
        return [(path, structure)]
    items = sorted(structure.items()) if isinstance(structure, dict) else enumerate(structure)
    return [leaf for key, each in items for leaf in _by_path(each, (*path, key))]


def _shape_given(tensor: Tensor, value: np.ndarray | None) -> list[int | None] | None:
    """A placeholder without a shape gets the rank of what it was fed."""
    if tensor.shape.rank is None:
        return None if value is None else [None] * np.ndim(value)
    return tensor.shape.as_list()


def _type_given(tensor: Tensor, value: np.ndarray) -> TensorType:
    return TensorType(tensor.dtype.base_dtype.name, tuple(_shape_given(tensor, value) or ()), True)


def _spec(tensor: Tensor, value: np.ndarray | None = None) -> ir.Expr:
    dtype = tensor.dtype.base_dtype
    named = () if dtype == tf.float32 else (constants.tf_dtype(dtype.name),)
    return ir.invoke("tf.TensorSpec", ir.Const(_shape_given(tensor, value)), *named)
