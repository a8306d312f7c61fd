"""Patches end cleanly and stay apart, whatever the threads do."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import estimator, regression, rows

from tpu_compat import internals, patching
from tpu_compat.capture.modes import ModelSource, capture_mode


class Base:
    value = "own"

    def greet(self):
        return "hello"


class Derived(Base):
    pass


def test_scopes_may_end_in_any_order():
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    first.enter_context(patching.scoped(Derived, "value", "first"))
    second.enter_context(patching.scoped(Derived, "value", "second"))
    assert [patch.value for patch in patching.applied() if patch.owner is Derived] == [
        "first",
        "second",
    ]
    first.close()
    assert Derived.value == "second"
    second.close()
    assert Derived.value == "own" and "value" not in vars(Derived)
    assert not [patch for patch in patching.applied() if patch.owner is Derived]


def test_an_interception_nests_ends_on_errors_and_is_this_threads_alone():
    original = Base.greet
    with pytest.raises(KeyError), ThreadPoolExecutor(1) as other:
        with patching.intercepted(Base, "greet", lambda greet, self: greet(self) + " outer"):
            with patching.intercepted(Base, "greet", lambda greet, self: greet(self) + " inner"):
                assert Base().greet() == "hello outer inner"
                assert other.submit(Base().greet).result() == "hello"
            assert Base().greet() == "hello outer"
            raise KeyError
    assert Base.greet is original


def test_two_threads_capture_at_once_and_leave_nothing_behind(tmp_path):
    both_inside, first_done = threading.Barrier(2, timeout=60), threading.Event()
    differentiate = vars(internals.gradients_util)["_GradientsHelper"]

    def capture(name):
        def forward(x, training):
            both_inside.wait()
            assert name == "first" or first_done.wait(60)
            return tf.linalg.matvec(x, tf.get_variable(name, [3]))

        source = ModelSource(estimator(regression(forward), tmp_path, "modern"), rows())
        [call] = capture_mode(source, "train").gradient_calls
        first_done.set()
        return [variable.op.name for variable in call.variables]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(capture, ["first", "second"])) == [["first"], ["second"]]
    assert vars(internals.gradients_util)["_GradientsHelper"] is differentiate
    assert all(patch.permanent for patch in patching.applied())


def test_an_observer_sees_the_model_fn_and_nothing_else(tmp_path):
    seen = []

    @contextlib.contextmanager
    def new_op_types():
        first = len(tf.get_default_graph().get_operations())
        yield
        seen.extend(op.type for op in tf.get_default_graph().get_operations()[first:])

    def model_fn(features, mode):
        return tf.estimator.EstimatorSpec(mode, tf.tanh(features.pop("x")))

    source = ModelSource(
        estimator(model_fn, tmp_path, "modern"),
        lambda: tf.data.Dataset.from_tensors({"x": np.ones(2)}),
    )
    call = capture_mode(source, "infer", observers=[new_op_types()])
    assert seen[0] == "Tanh" and set(seen[1:]) <= {"Identity", "IdentityN"}
    assert list(call.inputs) == ["features/x"]
