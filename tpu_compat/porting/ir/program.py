"""All of a project in the IR. Lifting makes it, the passes change it, and an emitter writes it."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.classes import Classes
from tpu_compat.porting.ir.plan import Plan
from tpu_compat.porting.ir.shared import SharedState
from tpu_compat.porting.ir.weights import OwnOptimizer, State, WeightOrder, Weights

# The keys of Program.functions, besides the modes and the steps.
MERGED, MODEL, LOSS, SCHEDULE = "merged", "model", "loss", "learning_rate"
EVALUATION, METRICS = "evaluation", "metrics"


class EarlierStep(NamedTuple):
    """A train op that a hook runs before each step, on a batch of its own."""

    name: str
    writes: frozenset[str]


@dataclasses.dataclass
class Method:
    """One of a Session program's runs, or what each replica does in one."""

    about: str
    specs: dict[str, ir.Expr]  # of its parameters
    # The values that this run or another is fed, each with a key that all runs agree on.
    fed: dict[ir.Ref, Hashable]
    on_replicas: bool = False


@dataclasses.dataclass
class Part:
    """A method of the model: statements that the same runs need. In MODEL, they follow `start`."""

    name: str
    start: ir.Node
    params: dict[ir.Node, str]


@dataclasses.dataclass
class Program:
    """A project as statements.

    `functions` starts with a block for each mode, which takes the features and the labels and gives
    the loss, or a dict of predictions. The passes make of those a model, a loss, training steps and
    an evaluation. METRICS gives a dict, once the evaluation has seen all batches.
    """

    shared: SharedState
    functions: dict[str, ir.Block]
    modes: ir.Cases
    # Every variable that a checkpoint holds, or that a step uses.
    stored: list[str] = dataclasses.field(default_factory=list)
    # The weights that PREDICT restores from other variables.
    served: dict[str, str] = dataclasses.field(default_factory=dict)
    plan: Plan = dataclasses.field(default_factory=Plan)
    fixed_batch: bool = False
    earlier_steps: list[EarlierStep] = dataclasses.field(default_factory=list)  # as they are run
    # A Session program has these in place of modes: one for each of `functions`.
    methods: dict[str, Method] = dataclasses.field(default_factory=dict)

    # The passes fill in the rest.
    steps: list[str] = dataclasses.field(default_factory=list)  # a function for each train op
    parts: list[Part] = dataclasses.field(default_factory=list)
    predictions: list[str] = dataclasses.field(default_factory=list)  # keys of the model's result
    # The trainable weights that the loss depends on.
    connected: list[str] = dataclasses.field(default_factory=list)
    classes: Classes = dataclasses.field(init=False)
    order: WeightOrder = dataclasses.field(default_factory=WeightOrder)
    weights: Weights = dataclasses.field(default_factory=Weights)  # as the steps go over them
    optimized: dict[ir.Member, list[str]] = dataclasses.field(default_factory=dict)
    own_optimizers: dict[str, OwnOptimizer] = dataclasses.field(default_factory=dict)  # by class
    trainer: State = dataclasses.field(default_factory=State)
    evaluator: State = dataclasses.field(default_factory=State)
    # Why it cannot take the steps of one device on several replicas, if it cannot.
    needs_one_replica: str = ""
    # Whether the original says where the replicas' gradients are added up.
    sums_by_itself: bool = False

    def __post_init__(self) -> None:
        self.classes = Classes(self.shared)

    @property
    def step_blocks(self) -> list[ir.Block]:
        return [self.functions[name] for name in self.steps]

    def blocks(self) -> list[tuple[str, ir.Block]]:
        """Every block that lies in no other, with a name."""
        units = [each for each in self.classes.units.values() if each is not self.classes.root]
        return [
            *((each.scope.name, each.block) for each in units),
            *self.functions.items(),
            *((name, each.block) for name, each in self.plan.pipelines.items()),
        ]
