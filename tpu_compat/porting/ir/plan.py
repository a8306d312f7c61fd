"""A script's plan: its Estimator calls, as the calls of a port's loop.py that do the same."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from tpu_compat.porting.ir import nodes as ir


class Code(str):
    """A function of the port, such as `inputs.train_input`, as the text that gives it."""


@dataclasses.dataclass(frozen=True)
class Invocation:
    """A call of a method of Run, or of a class in loop.py. Its values are plain, Code, or such calls."""

    name: str
    args: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    missing: str = ""  # why the port lacks it, if it does
    variable: str = ""  # the name of an object that is made once, for several calls

    def updated(self, **keywords: Any) -> Invocation:
        return dataclasses.replace(self, keywords={**self.keywords, **keywords})


def invocation(name: str, /, *args: Any, **keywords: Any) -> Invocation:
    """Without the keywords that are None or empty."""
    return Invocation(name, args, {k: v for k, v in keywords.items() if v is not None and v != []})


@dataclasses.dataclass(frozen=True)
class Loop:
    """Calls that repeat."""

    body: list[Invocation | Loop]
    count: int
    # The max_steps of its one training in each pass, if that rises.
    ends: tuple[int, ...] = ()


def calls_in(statements: list[Invocation | Loop]) -> Iterator[Invocation]:
    """In the order in which they are made."""
    for each in statements:
        if isinstance(each, Invocation):
            yield each
            continue
        for turn in range(each.count):
            for call in calls_in(each.body):
                rises = each.ends and "max_steps" in call.keywords
                yield call.updated(max_steps=each.ends[turn]) if rises else call


@dataclasses.dataclass
class Pipeline:
    """An input_fn, as the statements that make its Dataset."""

    block: ir.Block
    origin: str  # the file and the name of the input_fn
    mode: str


@dataclasses.dataclass
class Signature:
    """One way to call an export. `inputs` has the key of `prepare`'s dict for each of a request's."""

    prepare: ir.Block | None  # None where the request's tensors are the features
    specs: dict[str, ir.Expr]
    inputs: dict[str, str]
    adapter: str  # gives `features` the structure that the model takes, if it has another
    outputs: dict[str, str]
    method: str


@dataclasses.dataclass
class Serving:
    """What an export offers."""

    signatures: dict[str, Signature]
    assets_extra: dict[str, ir.Expr]


@dataclasses.dataclass
class Plan:
    """All that train.py does with the model."""

    statements: list[Invocation | Loop] = dataclasses.field(default_factory=list)
    origin: str = ""  # the script's name
    config: Invocation = Invocation("RunConfig")
    hooks: list[Invocation] = dataclasses.field(default_factory=list)  # of every training
    seed: int | None = None
    by_cores: bool = False  # a TPUEstimator's replicas have a TPU's arithmetic
    pipelines: dict[str, Pipeline] = dataclasses.field(default_factory=dict)
    servings: dict[str, Serving] = dataclasses.field(default_factory=dict)
    # The pipeline that each mode of the step-by-step proof reads.
    proof_inputs: dict[str, str] = dataclasses.field(default_factory=dict)
    is_whole_script: bool = False

    @property
    def trains_once(self) -> bool:
        in_loops = any(isinstance(each, Loop) for each in self.statements)
        return not in_loops and sum("train" in e.name for e in calls_in(self.statements)) == 1
