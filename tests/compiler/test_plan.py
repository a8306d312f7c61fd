"""The parts of a rehearsal that need no Estimator: loops, conditions, hooks and structures."""

import ast
import sys
import textwrap
import types

import pytest
import tensorflow.compat.v1 as tf
from support import write

from tpu_compat.porting import serving, structures
from tpu_compat.porting.emit import plan_text
from tpu_compat.porting.ir.plan import calls_in, invocation
from tpu_compat.porting.ir.shared import SharedState
from tpu_compat.porting.rehearsal import hooks, rolling
from tpu_compat.porting.rehearsal.reach import Reach
from tpu_compat.porting.rehearsal.sites import Source


def recorded(tmp_path, text, **settings):
    """Runs a script whose `est` only notes its calls. Each evaluation gives the same loss."""
    source, calls = Source(sys._getframe(), settings), []

    def noting(kind):
        def call(**keywords):
            calls.append((source.site(kind), invocation(kind, **keywords)))
            return {"loss": 1.0, "global_step": len(calls)}

        # As a library's own frame, which is no part of a site.
        return types.FunctionType(
            call.__code__, {**globals(), "__name__": "tensorflow"}, closure=call.__closure__
        )

    path = write(tmp_path / "script.py", text)
    estimator = types.SimpleNamespace(
        **{kind: noting(kind) for kind in ("train", "evaluate", "predict")}
    )
    scope = {"__name__": "__main__", "est": estimator, "FLAGS": types.SimpleNamespace(**settings)}
    exec(compile(path.read_text(), str(path), "exec"), scope)
    return source, calls


PLANS = {
    "for _ in range(3):\n    est.train(steps=2)\n    est.evaluate()\nest.predict()":
        "for _ in range(3):\n    run.train(steps=2)\n    run.evaluate()\nrun.predict()",
    "for _ in range(1):\n    est.train()": "for _ in range(1):\n    run.train()",
    "est.train()\nest.train()": "run.train()\nrun.train()",
    "for i in range(1, 7):\n    est.train()\n    if i % 3 == 0:\n        est.evaluate()":
        "for _ in range(2):\n    for _ in range(3):\n        run.train()\n    run.evaluate()",
    "at = 0\nwhile at < 25:\n    at = min(at + 10, 25)\n    est.train(max_steps=at)\n    est.evaluate()":
        "for max_steps in loop.checkpoints_at(10, 10, 25):\n    run.train(max_steps=max_steps)\n    run.evaluate()",
    "for at in (1, 2, 4):\n    est.train(steps=at)": "run.train(steps=1)\nrun.train(steps=2)\nrun.train(steps=4)",
}  # fmt: skip


@pytest.mark.parametrize("script", PLANS)
def test_repeated_calls_become_the_loop_that_makes_them(tmp_path, script):
    _, calls = recorded(tmp_path, script)
    plan = rolling.rolled(calls, ())
    assert "\n".join(plan_text.lines(plan.statements)) == PLANS[script]
    assert [*calls_in(plan.statements)] == [call for _, call in calls]


def test_a_loop_that_a_metric_ends_gets_its_bound_and_its_condition_is_found(tmp_path):
    source, calls = recorded(
        tmp_path,
        """
        total, losses = FLAGS.epochs // FLAGS.between, []
        for epoch in range(total):
            est.train()
            losses.append(est.evaluate()["loss"])
            if len(losses) > 2 and losses[-1] >= losses[-2]:
                break
        if est.evaluate()["global_step"] > 2:
            est.predict()
        if losses[-1] < 0:
            est.predict()
        """,
        epochs=40,
        between=2,
    )
    assert [(ast.unparse(test.test)[:11], ends) for _, test, ends in source.conditions()] == [
        ("len(losses)", True),
        ("losses[-1] ", False),
    ]
    plan = rolling.rolled(calls, {calls[0][0].loop})
    assert (plan.statements[0].count, plan.turns[-3:], plan.unknown) == (20, [5, 40, 41], [])
    assert "epochs // between" in source.formulas


def test_the_lines_around_the_calls_are_listed(tmp_path):
    script = """
        rows = sorted([2, 1])
        count = len(rows)
        for _ in range(2):
            est.train()
            rows.reverse()
            rows.reverse()
    """
    source, _ = recorded(tmp_path, textwrap.dedent(script).lstrip())
    assert [each.where for each in source.around()] == ["script.py:1, 5-6"]


def test_what_a_function_sees_is_told_apart_and_put_back():
    settings, rates = types.SimpleNamespace(width=2), [0.1]

    def model_fn():
        return settings.width, rates[0]

    first = Reach(model_fn)
    assert Reach(model_fn).key == first.key
    settings.width, rates[0] = 3, 0.5
    assert Reach(model_fn).key != first.key
    first.restore()
    assert model_fn() == (2, 0.1)


class Watching(tf.train.SessionRunHook):
    def after_run(self, context, values):
        print(context.session.run(self.global_step), values.results)


class Feeding(tf.train.SessionRunHook):
    def before_run(self, context):
        return tf.train.SessionRunArgs([], {self.rate: 0.1})


class Assigning(tf.train.SessionRunHook):
    def after_run(self, context, values):
        if values.results > 1000:
            context.session.run(self.halve)


class Loading(tf.train.SessionRunHook):
    def after_create_session(self, session, coord):
        session.run(self.load)


@pytest.mark.parametrize(
    ("hook", "gaps", "listed"),
    [
        (Watching(), 0, 1),
        (Feeding(), 1, 0),
        (Assigning(), 1, 0),
        (Loading(), 0, 0),
        (tf.train.FeedFnHook(dict), 1, 0),
        (tf.train.StopAtStepHook(3), 0, 0),
        (object.__new__(tf.train.ProfilerHook), 0, 1),
    ],
)
def test_a_hook_that_could_change_the_training_is_a_gap(hook, gaps, listed):
    shared = SharedState()
    hooks.note_unported([hook], shared, trains=True)
    assert (len(shared.gaps), len(shared.unported)) == (gaps, listed)


def test_features_of_another_structure_are_paired_by_key_and_type():
    words, count = tf.TensorSpec([None, None], tf.string), tf.TensorSpec([None], tf.int32)
    served = {"nwords": count, "words": words}
    assert structures.adapter(served, (words, count)) == "(features['words'], features['nwords'], )"
    assert structures.adapter(words, served) == "{'words': features}"
    assert structures.adapter(served, {"words": words}) == ""


@pytest.mark.parametrize(
    "nest",
    [lambda x: {"a": x}, lambda x: {"a": {"b": x}}, lambda x: {"a": [x]}, lambda x: x],
    ids=["flat", "a dict in a dict", "a list in a dict", "bare"],
)
def test_a_script_that_exports_nothing_serves_each_tensor_of_its_features(nest):
    offered = serving.plain_serving(nest(tf.zeros([2, 3])), ["logits"])
    [(key, spec)] = offered.signatures["serving_default"].specs.items()
    assert key in ("a", "features") and spec == serving._spec(tf.zeros([2, 3]))
