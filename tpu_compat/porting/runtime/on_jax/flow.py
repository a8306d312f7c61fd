"""TensorFlow's conds and loops, whose bodies may assign to variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from tpu_compat.porting.runtime.on_jax.arrays import checked_ids
from tpu_compat.porting.runtime.on_jax.scopes import (
    Scope,
    arrays_of,
    assign_all,
    like,
    of_tensorflow,
    on_jax,
    purely,
    written_by,
)
from tpu_compat.types import Nest, Tensor

# A loop that counts further than this is taken for one whose end is not known beforehand.
MOST_TURNS = 100_000


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


@like("switch_case")
def switch_case(branch_index: Tensor, branch_fns: Sequence[Callable[[], Nest]]) -> Nest:
    last = len(branch_fns) - 1
    if not is_traced(branch_index):
        return arrays_of(branch_fns[int(branch_index) if 0 <= branch_index < last else last]())
    variables = list({id(v): v for each in branch_fns for v in written_by(each)}.values())
    values, result = jax.lax.switch(
        jnp.where(branch_index < 0, last, branch_index),
        [purely(each, variables) for each in branch_fns],
        arrays_of(variables),
    )
    assign_all(variables, values)
    return result


def cond(pred: Tensor, true_fn: Callable[[], Nest], false_fn: Callable[[], Nest]) -> Nest:
    """tf.cond. Where sizes decide it, the other branch is not traced."""
    if on_jax():
        pred = arrays_of(pred)
        index = jnp.reshape(pred, ()).astype("int32") if is_traced(pred) else int(pred)
        return switch_case(index, [false_fn, true_fn])
    if (static := of_tensorflow("get_static_value")(pred)) is not None:
        return true_fn() if static else false_fn()
    return of_tensorflow("cond")(pred, true_fn, false_fn)


@jax.tree_util.register_pytree_node_class
class Rowwise:
    """A tf.TensorArray of fixed size. It has no `rows` until the first write shows their shape."""

    def __init__(self, rows: Any, count: int) -> None:
        self.rows, self.count = rows, count

    def tree_flatten(self) -> tuple[Nest, int]:
        return [self.rows], self.count

    @classmethod
    def tree_unflatten(cls, count: int, parts: Nest) -> Any:
        return cls(parts[0], count)

    def scatter(self, indices: Tensor, value: Tensor) -> Any:
        value = jnp.asarray(value)
        shape = (self.count, *value.shape[np.ndim(indices) :])
        rows = jnp.zeros(shape, value.dtype) if self.rows is None else self.rows
        return Rowwise(rows.at[checked_ids(indices, self.count)].set(value), self.count)

    def gather(self, indices: Tensor) -> Tensor:
        return self.rows[checked_ids(indices, self.count)]

    write, read = scatter, gather

    def unstack(self, value: Tensor) -> Any:
        if len(value) == self.count:
            return Rowwise(jnp.asarray(value), self.count)
        return self.scatter(np.arange(len(value)), value)

    def stack(self) -> Tensor:
        return self.rows

    def concat(self) -> Tensor:
        return self.rows.reshape(-1, *self.rows.shape[2:])

    def size(self) -> int:
        return self.count


@like("TensorArray")
def tensor_array(
    dtype: str,
    size: int,
    dynamic_size: bool = False,
    clear_after_read: bool = False,
    infer_shape: bool = True,
    element_shape: Any = None,
) -> Rowwise:
    return Rowwise(None, int(size))


def counted_turns(test: Callable[..., Any], body: Callable[..., Nest], start: Nest) -> int | None:
    """How often a loop runs, if counters that go up or down by a fixed step decide that alone."""

    def traced(function: Callable[..., Any], counters: dict[int, int]) -> Any:
        """Its result on those numbers, and on unknown values for the rest."""
        found = []

        def call(*carried: Nest) -> None:
            with Scope():
                found.append(function([counters.get(at, each) for at, each in enumerate(carried)]))

        jax.eval_shape(call, *start)
        return found[0]

    def advanced(counters: dict[int, int]) -> dict[int, int]:
        after = traced(lambda carried: body(*carried), counters)
        return {at: int(after[at]) for at in counters if is_number(after[at])}

    def is_number(value: Any) -> bool:
        return isinstance(value, int | np.integer) and not isinstance(value, bool)

    first = {at: int(each) for at, each in enumerate(start) if is_number(each)}
    second = advanced(first)
    third = advanced(second)
    steps = {at: third[at] - second[at] for at in third}
    steps = {at: step for at, step in steps.items() if step == second[at] - first[at]}

    def turns(carried: list[Any]) -> int | None:
        for turn in range(MOST_TURNS):
            now = [
                first[at] + turn * steps[at] if at in steps else x for at, x in enumerate(carried)
            ]
            with jax.ensure_compile_time_eval():
                goes_on = test(*now)
            if is_traced(goes_on) or not goes_on:
                return None if is_traced(goes_on) else turn
        return None

    return traced(turns, {})


@like("while_loop")
def while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Nest],
    loop_vars: Nest,
    maximum_iterations: Any = None,
    back_prop: bool = True,
) -> Nest:
    """JAX differentiates only a loop with a known bound, so one that has such becomes a scan."""
    variables = written_by(body, *loop_vars)
    turn = purely(lambda *carried: tuple(body(*carried)), variables)
    _, shapes = jax.eval_shape(turn, arrays_of(variables), *loop_vars)
    start = tuple(
        jax.tree.map(jnp.zeros_like, shape) if getattr(each, "rows", 0) is None else each
        for each, shape in zip(loop_vars, shapes, strict=True)
    )

    def goes_on(state: Nest) -> Tensor:
        return jnp.reshape(purely(cond, variables)(state[0], *state[1])[1], ())

    def step(state: Nest) -> Nest:
        return turn(state[0], *state[1])

    def checked_step(state: Nest, _: None) -> tuple[Nest, None]:
        checkify.debug_check(goes_on(state), "a loop ends earlier than its counter showed")
        return step(state), None

    def guarded_step(state: Nest, _: None) -> tuple[Nest, None]:
        return jax.lax.cond(goes_on(state), step, lambda same: same, state), None

    state, most = (arrays_of(variables), start), maximum_iterations
    count = None if is_traced(most) else counted_turns(cond, body, start)
    if count is not None:
        state, _ = jax.lax.scan(
            checked_step, state, length=min(count, count if most is None else most)
        )
        if most is None or count < most:
            checkify.debug_check(~goes_on(state), "a loop ends later than its counter showed")
    elif most is not None and not is_traced(most):
        state, _ = jax.lax.scan(guarded_step, state, length=int(most))
    else:
        limit = np.iinfo("int32").max if most is None else most
        _, state = jax.lax.while_loop(
            lambda each: (each[0] < limit) & goes_on(each[1]),
            lambda each: (each[0] + 1, step(each[1])),
            (0, state),
        )
    assign_all(variables, state[0])
    return state[1] if back_prop else jax.lax.stop_gradient(state[1])


@like("custom_gradient")
def custom_gradient(f: Callable[..., Any]) -> Callable[..., Nest]:
    """TensorFlow hands the backward function an argument for each result, and JAX one for all."""

    @jax.custom_gradient
    def function(*args: Tensor) -> Any:
        result, backward = f(*args)
        return result, lambda given: tuple(jax.tree.leaves(backward(*jax.tree.leaves(given))))

    return lambda *args: function(*arrays_of(args))
