"""Gradients as TF1 took them: an embedding's is a list of rows, and an unused weight has none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from tpu_compat.porting.runtime.on_jax.arrays import NO_ROW, sizes_of, unsorted_segment_sum
from tpu_compat.porting.runtime.on_jax.neural import axes_of, l2_loss, maximum, minimum
from tpu_compat.porting.runtime.on_jax.scopes import (
    Scope,
    arrays_of,
    assign_all,
    like,
    of_tensorflow,
    on_jax,
)
from tpu_compat.types import Nest, Tensor

# The name of the mesh's one axis.
CORES = "cores"


def densely(word: str) -> Callable[..., Tensor]:
    """The operator __WORD__, on the dense tensor."""
    return lambda *given: getattr(jnp.asarray(given[0]), f"__{word}__")(*arrays_of(given[1:]))


@jax.tree_util.register_pytree_node_class
class IndexedSlices:
    """Rows of a tensor, and their places. As in TensorFlow, arithmetic makes it dense."""

    def __init__(self, values: Tensor, indices: Tensor, dense_shape: Any = ()) -> None:
        self.values, self.indices = values, indices
        self.shape = self.dense_shape = sizes_of(dense_shape)

    def tree_flatten(self) -> tuple[Nest, tuple[int, ...]]:
        return (self.values, self.indices), self.shape

    @classmethod
    def tree_unflatten(cls, shape: tuple[int, ...], parts: Nest) -> Any:
        return cls(parts[0], parts[1], shape)

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def with_values(self, values: Tensor) -> Any:
        return IndexedSlices(values, self.indices, self.dense_shape)

    def used(self) -> Tensor:
        """Whether each row is listed, in a shape that broadcasts to the tensor's."""
        uses = unsorted_segment_sum(jnp.ones(self.indices.shape), self.indices, self.shape[0])
        return (uses > 0).reshape(-1, *[1] * (len(self.shape) - 1))

    def __jax_array__(self) -> Tensor:
        return unsorted_segment_sum(self.values, self.indices, self.shape[0])

    __add__, __sub__, __mul__, __truediv__ = map(densely, ["add", "sub", "mul", "truediv"])
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(densely, ["radd", "rsub", "rmul", "rtruediv"])
    __pow__, __neg__, __getitem__ = map(densely, ["pow", "neg", "getitem"])
    __lt__, __le__, __gt__, __ge__ = map(densely, ["lt", "le", "gt", "ge"])


def values_of(gradient: Any) -> Tensor:
    return gradient.values if isinstance(gradient, IndexedSlices) else gradient


def changed(gradient: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """With other values, and as sparse as it was."""
    if isinstance(gradient, IndexedSlices):
        return gradient.with_values(change(gradient.values))
    return None if gradient is None else change(gradient)


def vjp(forward: Callable[[], Any], weights: Sequence[keras.Variable], objectives: int = 1) -> Any:
    """Call `forward`, of whose results the first `objectives` may be differentiated.

    It gives the results, and last a function from an objective and some weights to their gradients.
    """
    weights, scope = [each for each in weights if "float" in each.dtype], Scope()

    def pure(values: list[Tensor]) -> tuple[Nest, Nest]:
        with scope:
            scope.state_mapping.update(zip(map(id, weights), values, strict=True))
            found = arrays_of(forward())
            found = found if isinstance(found, tuple) else (found,)
            state = arrays_of(list(scope.written.values()))
        return found[:objectives], (found[objectives:], state, scope.summaries)

    ends, pull_back, (others, state, summaries) = jax.vjp(pure, arrays_of(weights), has_aux=True)
    assign_all(scope.written.values(), state)
    for outer in Scope.active[-1:]:
        outer.summaries.update(summaries)

    def gradients_of(objective: Nest, some: Sequence[keras.Variable], chosen: Any = None) -> Any:
        """With `chosen`, the others of `some` get None."""

        def backward(upstream: Nest) -> list[Tensor]:
            zeros = jax.tree.map(jnp.zeros_like, ends)
            return pull_back(tuple(upstream if e is objective else z for e, z in zip(ends, zeros)))[
                0
            ]

        found = as_in_tf1(backward, jax.tree.map(jnp.ones_like, objective))
        by_weight = dict(zip(map(id, weights), found, strict=True))
        wanted = set(map(id, some if chosen is None else chosen))
        return [by_weight.get(id(each)) if id(each) in wanted else None for each in some]

    return *ends, *others, gradients_of


def inner_gradients(function: Callable[..., Nest], *sources: Tensor) -> list[Tensor]:
    """tf.gradients of what `function` makes of the sources. They may be differentiated again."""
    if on_jax():
        ends, pull_back = jax.vjp(function, *arrays_of(sources))
        return list(pull_back(jax.tree.map(jnp.ones_like, ends)))
    with of_tensorflow("GradientTape")() as tape:
        tape.watch(sources)
        return tape.gradient(function(*sources), list(sources))


def as_in_tf1(backward: Callable[[Nest], list[Tensor]], upstream: Nest) -> list[Any]:
    traced, given = jax.make_jaxpr(backward)(upstream), jax.tree.leaves(upstream)
    return Backward(traced, [True] * len(given)).results(traced.jaxpr.outvars, given)


class Backward:
    """A traced backward pass. JAX ends an embedding's gradient by adding up its rows; this stops before.

    `carries` says which of its arguments depend on the objective.
    """

    def __init__(self, traced: ClosedJaxpr, carries: Sequence[bool]) -> None:
        self.traced, graph = traced, traced.jaxpr
        self.reached = {id(each) for each, does in zip(graph.invars, carries, strict=True) if does}
        self.makers = {id(out): step for step in graph.eqns for out in step.outvars}
        for step in graph.eqns:
            if not self.reached.isdisjoint(map(id, step.invars)):
                self.reached.update(map(id, step.outvars))

    def lookups(self, value: Any) -> list[tuple[list[Any], Callable[..., Any]]] | None:
        """For each `take` of rows: some values, and a function from those to its rows and ids.

        It is None if anything else adds to the gradient.
        """
        step = self.makers.get(id(value))
        if id(value) not in self.reached or not step:
            return None if id(value) in self.reached else []
        if step.primitive.name in ("add_any", "copy"):
            parts = [self.lookups(each) for each in step.invars]
            return None if None in parts else [each for part in parts for each in part or ()]
        if step.primitive.name == "cond":
            return self.through_cond(step, step.outvars.index(value))
        if step.params.get("name") != "_take":
            return None
        inner = step.params["jaxpr"].jaxpr
        last = inner.eqns[-1]
        if getattr(last.params.get("dimension_numbers"), "inserted_window_dims", ()) != (0,):
            return None
        return [
            (
                [step.invars[inner.invars.index(last.invars[at])] for at in (2, 1)],
                lambda *pair: pair,
            )
        ]

    def through_cond(self, step: Any, at: int) -> Any:
        """As in TF1, a branch that takes no row lists them all."""
        carries = [id(each) in self.reached for each in step.invars[1:]]
        branches = [(Backward(e, carries), e.jaxpr.outvars[at]) for e in step.params["branches"]]
        if any(branch.lookups(out) is None for branch, out in branches):
            return None

        def listed(branch: Backward, out: Any, size: int, *given: Tensor) -> tuple[Tensor, Tensor]:
            found = branch.results([out], given)[0] or all_rows(
                jnp.zeros(out.aval.shape, out.aval.dtype)
            )
            lacking = max(size - len(found.indices), 0)
            rows = jnp.pad(found.values, [(0, lacking)] + [(0, 0)] * (found.values.ndim - 1))
            return rows, jnp.pad(found.indices, (0, lacking), constant_values=NO_ROW)

        def chosen(index: Tensor, *given: Tensor) -> tuple[Tensor, Tensor]:
            shapes = [
                jax.eval_shape(functools.partial(listed, *each, 0), *given) for each in branches
            ]
            size = max(len(ids) for _, ids in shapes)
            return jax.lax.switch(
                index, [functools.partial(listed, *e, size) for e in branches], *given
            )

        return [(step.invars, chosen)]

    def results(self, outs: Sequence[Any], given: Sequence[Tensor]) -> list[Any]:
        """Each is dense, IndexedSlices, or None where the objective does not depend on the weight."""
        plans, graph = [self.lookups(each) for each in outs], self.traced.jaxpr
        needed = [
            out if plan is None else [values for values, _ in plan]
            for out, plan in zip(outs, plans)
        ]
        outvars, structure = jax.tree.flatten(needed)
        graph = graph.replace(
            outvars=outvars, debug_info=graph.debug_info._replace(result_paths=None)
        )
        found = structure.unflatten(jaxpr_as_fun(ClosedJaxpr(graph, self.traced.consts))(*given))

        def joined(plan: Any, values: Any, shape: tuple[int, ...]) -> IndexedSlices | None:
            parts = [make(*each) for (_, make), each in zip(plan, values, strict=True)]
            rows = [each.reshape(-1, *shape[1:]) for each, _ in parts]
            ids = [each.ravel() for _, each in parts]
            return (
                IndexedSlices(jnp.concatenate(rows), jnp.concatenate(ids), shape) if parts else None
            )

        return [
            values if plan is None else joined(plan, values, out.aval.shape)
            for out, plan, values in zip(outs, plans, found, strict=True)
        ]


@like("unique")
def unique(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of a gradient's indices. It gives as many, with NO_ROW in the place of each repeat."""
    ordered = jnp.sort(x)
    is_first = jnp.concatenate([jnp.ones(1, "bool"), ordered[1:] != ordered[:-1]])
    return jnp.where(is_first, ordered, NO_ROW), jnp.searchsorted(ordered, x, method="sort")


@like("scalar_mul")
def scalar_mul(scalar: Any, x: Any) -> Any:
    return changed(x, lambda values: scalar * values)


@like("clip_by_value")
def clip_by_value(t: Any, clip_value_min: Any, clip_value_max: Any) -> Any:
    return changed(t, lambda values: maximum(minimum(values, clip_value_max), clip_value_min))


@like("clip_by_norm")
def clip_by_norm(t: Any, clip_norm: Any, axes: Any = None) -> Any:
    def clipped(values: Tensor) -> Tensor:
        squares = jnp.sum(jnp.square(values), axes_of(axes), keepdims=True)
        size = jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), squares)
        return values * clip_norm / maximum(size, clip_norm)

    return changed(t, clipped)


@like("linalg.global_norm")
def global_norm(t_list: Sequence[Any]) -> Tensor:
    """A row that is listed twice counts as two."""
    return jnp.sqrt(2 * jnp.stack([l2_loss(values_of(t)) for t in t_list if t is not None]).sum())


@like("clip_by_global_norm")
def clip_by_global_norm(t_list: Sequence[Any], clip_norm: Any, use_norm: Any = None) -> Any:
    size = global_norm(t_list) if use_norm is None else use_norm
    scale = jnp.where(jnp.isfinite(size), clip_norm * jnp.minimum(1 / size, 1 / clip_norm), np.nan)
    return [scalar_mul(scale, each) for each in t_list], size


def replicas() -> int:
    """How many cores take the step that is being traced, each on a share of the batch."""
    try:
        return jax.lax.axis_size(CORES)
    except NameError:
        return 1


def sum_over_replicas(value: Any) -> Any:
    """Of a tensor, a gradient, or a list of them."""

    def total(part: Any) -> Any:
        if not isinstance(part, IndexedSlices):
            return jax.lax.psum(part, CORES)
        rows, ids = jax.lax.all_gather((part.values, part.indices), CORES, tiled=True)
        return IndexedSlices(rows, ids, part.dense_shape)

    if replicas() == 1:
        return value
    return jax.tree.map(total, arrays_of(value), is_leaf=lambda x: isinstance(x, IndexedSlices))


def mean_over_replicas(gradients: list[Any]) -> list[Any]:
    """The gradients of the whole batch."""
    return [scalar_mul(1 / replicas(), each) for each in sum_over_replicas(gradients)]


def rows_of_loop(gradient: Any) -> IndexedSlices:
    """Through a loop, TF1 gave an embedding's gradient for the used rows, and for row 0."""
    whole = jnp.asarray(gradient)
    rows = jnp.arange(len(whole))
    used = (whole.reshape(len(whole), -1) != 0).any(1) | (rows == 0)
    return IndexedSlices(whole, jnp.where(used, rows, NO_ROW), whole.shape)


def all_rows(gradient: Any) -> IndexedSlices:
    """Where both branches of a cond gather from an embedding, TF1's gradient listed every row."""
    whole = jnp.asarray(gradient)
    return IndexedSlices(whole, jnp.arange(len(whole)), whole.shape)
