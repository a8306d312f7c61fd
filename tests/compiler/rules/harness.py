"""Holds what the rules write for a piece of TF1 code against that code in a Session."""

import contextlib
import functools
import inspect
import tempfile
import types
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from tpu_compat import import_port, scopes
from tpu_compat.capture import model_scope
from tpu_compat.porting import capturing
from tpu_compat.porting.emit import modules, primitives
from tpu_compat.porting.emit.printing import Context, Printer, condition_on, indented
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Place
from tpu_compat.porting.ir.shared import SharedState
from tpu_compat.porting.lifting import table, variables
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.tracing import functions
from tpu_compat.porting.tracing.records import key_of
from tpu_compat.porting.tracing.tracer import Tracer

# The rules that some test is for.
TESTED = set()
# Few values, so that ties, zeros of both signs and negative numbers are common.
_ELEMENTS = {
    "f": [-2.5, -1.0, -0.0, 0.0, 0.25, 1.0, 3.0],
    "i": [-3, -1, 0, 1, 2, 5],
    "b": [False, True],
    "O": [b"", b"a", b"b", b"zz"],
}


def rule_test(*rules, examples=10):
    """For a test that takes `draw`. Each of these rules must have written something in it."""
    TESTED.update(rules)

    def decorate(test):
        @settings(
            max_examples=examples,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(st.data())
        def drawing(arguments, data):
            test(data.draw, **arguments)

        def run(**arguments):
            used, apply = set(), Lifter._apply

            def noting(lift, rule, subject):
                is_accepted = apply(lift, rule, subject)
                used.update([rule] * is_accepted)
                return is_accepted

            with mock.patch.object(Lifter, "_apply", noting):
                drawing(arguments)
            assert used >= set(rules), [each.__name__ for each in set(rules) - used]

        own = [*inspect.signature(test).parameters.values()][1:]  # for pytest to fill in
        run.__signature__ = inspect.Signature(own)
        run.__name__ = test.__name__
        return run

    return decorate


def arrays(shape, dtype="float32", elements=None):
    values = st.sampled_from(elements or _ELEMENTS[np.dtype(dtype).kind])
    return npst.arrays(dtype, shape, elements=values, fill=st.nothing())


def shapes(least_rank=1, most_rank=3):
    """The first size, which stands for the batch, may be 0."""
    rest = st.lists(st.integers(1, 3), min_size=least_rank - 1, max_size=most_rank - 1)
    return st.tuples(st.sampled_from([2, 3, 1, 0]), rest).map(lambda each: (each[0], *each[1]))


def one_of(*values):
    return st.sampled_from(values)


def noise(*shape):
    return np.random.RandomState(sum(shape)).randn(*shape).astype("float32")


class Piece:
    """Some TF1 code, traced on placeholders whose first size is open, and its port as a function."""

    def __init__(self, build, values, mode="train", portable=True):
        self.graph, self.shared, tracer = tf.Graph(), SharedState(), Tracer(table.FOR_CALLS)
        self.specs = [
            tf.TensorSpec([None, *v.shape[1:]] if v.ndim else [], _dtype(v)) for v in values
        ]
        with scopes.building(self.graph), model_scope.model_fn_scope():
            self.inputs = [tf.placeholder(each.dtype, each.shape) for each in self.specs]
            with functions.recording(tracer):
                self.result = build(*self.inputs)
            self.weights, self.trace = tf.global_variables(), tracer.trace
            for each in (*self.weights, *tf.local_variables()):
                facts = variables.describe(each, each.initial_value, self.trace, self.shared)
                self.shared.variables[facts.name] = facts
        self.start = {}
        self.feeds, self._mode, self._portable = dict(zip(self.inputs, values)), mode, portable

    def write(self, roots, written):
        """`written(lift)` gives the function's result."""

        def build(opened):
            lift = Lifter(self.trace, self.shared, self._mode, self.graph, opened, self._portable)
            params = [lift.parameter(x, "x", Place(self.trace.root, "", 0)) for x in self.inputs]
            lift.lift(roots(lift))
            return lift.finish(written(lift), params)

        with scopes.building(tf.Graph()):
            block = capturing.lifted(build, self.shared)
        self._members = list(self.shared.members.values())
        template = functools.partial(primitives.template, shared=self.shared)
        self._printer = Printer(
            Context(None, self._leaf, condition_on(), template, modules.reserved())
        )
        names = {node: f"given_{at}" for at, node in enumerate(block.params)}
        body = self._printer.function(block, names, frozenset([self._mode]))
        made = (ir.invoke(each.callee, *each.args, **each.options) for each in self._members)
        lines = [f"members = [{', '.join(map(self._printer.expression, made))}]"]
        self.text = "\n".join([*lines, f"def port({', '.join(names.values())}):", *indented(body)])

    def _leaf(self, expr):
        if isinstance(expr, ir.MemberRef):
            return f"members[{self._members.index(expr.member)}]"
        if not isinstance(expr, ir.Var):
            return None
        holder = self.shared.holders.get(expr.name)
        if holder is None:
            return f"own[{expr.name!r}]" + ".value" * expr.raw
        steps = (f"[{e}]" if e.isdigit() else f".{e}" for e in holder.weights[expr.name].split("."))
        return self._leaf(ir.MemberRef(holder)) + "".join(steps) + ".value" * expr.raw

    @contextlib.contextmanager
    def session(self):
        """Each float weight has random values."""
        with self.graph.as_default(), tf.Session() as session:
            session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
            session.run(tf.tables_initializer())
            for each in (w for w in self.weights if w.dtype.is_floating):
                value = np.asarray(np.random.RandomState(len(each.name)).randn(*each.shape))
                value = np.abs(value) if "variance" in each.name else value
                session.run(tf.assign(each, tf.constant(value, each.dtype)))
            self.start = session.run({each.op.name: each for each in self.weights})
            yield session

    @contextlib.contextmanager
    def loaded(self):
        """The written function, and a function that gives what any text is in its module."""
        own = {name: keras.Variable(v, dtype=v.dtype.name) for name, v in self.start.items()}
        scope = {
            **_runtime(),
            "own": own,
            "vocabularies": types.SimpleNamespace(**self.shared.vocabularies),
        }
        scope["load_array"] = self.shared.arrays.__getitem__
        with scopes.tf2_behavior():
            exec("\n".join([*self.shared.carried.values(), self.text]), scope)
            function = tf2.function(scope["port"], autograph=False, input_signature=self.specs)
            if self.shared.holders:  # layers make their weights in their first call
                function.get_concrete_function()
            self.ported = {name: eval(self._leaf(ir.Var(name)), scope) for name in self.start}
            for name, value in self.start.items():
                self.ported[name].assign(value)
            yield function, lambda expr: eval(self._printer.expression(expr), scope)


@functools.cache
def _runtime():
    known, folder = modules.helpers(), Path(tempfile.mkdtemp())
    (folder / "layers.py").write_text(modules.module("", [], "", known, wanted=[*known]))
    return vars(import_port(folder, ["layers"])[0])


def _dtype(value):
    return tf.string if value.dtype == object else value.dtype


def _dense(value):
    return tf.convert_to_tensor(value) if isinstance(value, tf.IndexedSlices) else value


def _objective(results):
    floats = [each for each in results if each.dtype.is_floating]
    return sum(
        (tf.reduce_sum(tf.sin(tf.cast(each, "float32") + 1)) for each in floats), tf.zeros([])
    )


def assert_alike(found, expected, text=""):
    found, expected = np.asarray(found), np.asarray(expected)
    if expected.dtype.kind in "OS":
        return np.testing.assert_array_equal(found.astype("S"), expected.astype("S"), text)
    return np.testing.assert_allclose(found, expected, 2e-4, 2e-5, err_msg=text, strict=True)


def same(build, *values, gradients=True, may_raise=False):
    """Values, types, shapes, gradients and what is written to variables. Returns the port's text."""
    values = [np.asarray(each) for each in values]
    piece = Piece(build, values)
    results = tf.nest.flatten(piece.result, expand_composites=True)
    piece.write(lambda lift: results, lambda lift: ir.listed(map(lift.value, results)))
    sources = [each for each in piece.inputs if each.dtype.is_floating and gradients]
    trained = [each for each in piece.weights if each.trainable and gradients]
    with piece.graph.as_default():
        slopes = tf.gradients(_objective(results), sources + trained, unconnected_gradients="zero")
        slopes = [*map(_dense, slopes)]
    with piece.session() as session:
        try:
            expected = session.run([*results, *slopes], piece.feeds)
        except tf.errors.InvalidArgumentError:
            assert may_raise
            expected = None
        ends = session.run({each.op.name: each for each in piece.weights})
    with piece.loaded() as (function, _):
        weights = [piece.ported[each.op.name].value for each in trained]

        @tf2.function(autograph=False, input_signature=piece.specs)
        def with_slopes(*given):
            watched = [each for each in given if each.dtype.is_floating and gradients] + weights
            with tf2.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(watched)
                found = function.python_function(*given)
                objective = _objective(found)
            slopes = (
                tape.gradient(objective, watched, unconnected_gradients="zero") if watched else []
            )
            return found, slopes

        if expected is None:
            with pytest.raises(tf.errors.InvalidArgumentError):
                with_slopes(*values)
            return piece.text
        found, slopes = with_slopes(*values)
        for pair in zip([*found, *map(_dense, slopes)], expected, strict=True):
            assert_alike(*pair, piece.text)
        for name, value in ends.items():
            assert_alike(piece.ported[name].numpy(), value, piece.text)
    return piece.text


def same_metric(build, *batches):
    """Each batch is a tuple of the metric's arguments."""
    piece = Piece(build, batches[0], "eval")
    value, update = piece.result
    piece.write(lambda lift: [update.op], lambda lift: None)
    with piece.session() as session:
        for batch in batches:
            session.run(update.op, dict(zip(piece.inputs, batch)))
        expected = session.run(value)
    with piece.loaded() as (function, evaluated):
        for batch in batches:
            function(*batch)
        assert_alike(evaluated(piece.shared.metric_results[key_of(value)]), expected, piece.text)


def same_dataset(build):
    piece = Piece(build, [], "input", portable=False)
    piece.write(
        lambda lift: [*lift.tensors_in(piece.result)], lambda lift: lift.argument(piece.result)
    )
    expected = []
    with piece.session() as session, contextlib.suppress(tf.errors.OutOfRangeError):
        iterator = tf.data.make_initializable_iterator(piece.result)
        session.run(iterator.initializer)
        batch = iterator.get_next()
        while True:
            expected.append(session.run(batch))
    with piece.loaded() as (function, _):
        found = list(function.python_function().as_numpy_iterator())
    for pair in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        assert_alike(*pair, piece.text)
