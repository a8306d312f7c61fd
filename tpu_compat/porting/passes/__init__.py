"""The passes, in their order. Each changes a Program in place, and the result is verified."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.ir.verify import verify
from tpu_compat.porting.passes.define_classes import define_classes
from tpu_compat.porting.passes.extract_optimizer import extract_optimizer
from tpu_compat.porting.passes.extract_schedule import extract_schedule
from tpu_compat.porting.passes.factor_layers import factor_layers
from tpu_compat.porting.passes.fold_conds import fold_conds
from tpu_compat.porting.passes.gather_config import gather_config
from tpu_compat.porting.passes.join_replicas import join_replicas
from tpu_compat.porting.passes.loop_over_weights import loop_over_weights
from tpu_compat.porting.passes.merge_modes import merge_modes
from tpu_compat.porting.passes.outline import outline
from tpu_compat.porting.passes.place_state import place_state
from tpu_compat.porting.passes.share_repeats import share_repeats
from tpu_compat.porting.passes.split_model import split_model
from tpu_compat.porting.passes.split_runs import split_runs
from tpu_compat.porting.passes.split_updates import split_updates
from tpu_compat.porting.passes.sum_replicas import sum_replicas

Pass = Callable[[Program], None]


def in_order(order_weights: Pass) -> list[Pass]:
    """`order_weights` sets program.order. Only a built model knows it, so it is an emitter's to give."""
    return [
        fold_conds,
        merge_modes,
        split_model,
        outline,
        define_classes,
        factor_layers,
        gather_config,
        order_weights,
        place_state,
        extract_schedule,
        sum_replicas,
        join_replicas,
        split_updates,
        share_repeats,
        loop_over_weights,
        extract_optimizer,
    ]


def for_runs(order_weights: Pass) -> list[Pass]:
    """For a Session program. Its script feeds or computes the rate, and says what runs on replicas."""
    left_out = merge_modes, extract_schedule, join_replicas
    kept = (each for each in in_order(order_weights) if each not in left_out)
    return [split_runs if each is split_model else each for each in kept]


def run(program: Program, passes: Iterable[Pass]) -> None:
    verify(program, "lifting")
    for each in passes:
        each(program)
        verify(program, each.__name__)
