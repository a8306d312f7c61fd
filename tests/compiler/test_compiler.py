"""The compiler as a whole, without a proof."""

import os
import re
import sys
import types

import pytest
import tensorflow.compat.v1 as tf
from support import ROOT, Spec, descend, estimator, regression, rows, write

from tpu_compat import scopes
from tpu_compat.porting import compiler, job, reading
from tpu_compat.porting.emit.train_file import TrainFile
from tpu_compat.porting.ir.dump import dump, dump_block
from tpu_compat.porting.ir.nodes import Const, invoke
from tpu_compat.porting.lifting import table
from tpu_compat.porting.rehearsal.calls import Directions
from tpu_compat.porting.tracing.authorship import AuthorsSource

from . import port_texts

THOROUGH = bool(os.environ.get("TPU_COMPAT_THOROUGH"))


def rehearsed(model_fn, folder):
    made = estimator(model_fn, folder / "run", "legacy")
    return job.rehearsed(lambda: made.train(rows()), Directions())


def written(model_fn, folder):
    folder.mkdir(exist_ok=True)
    with rehearsed(model_fn, folder) as (original, _):
        return compiler.write_sources(original, folder, False, "")


@pytest.mark.slow
@pytest.mark.parametrize("name", port_texts.NAMES if THOROUGH else port_texts.FEW)
def test_the_text_of_a_port_is_as_stored(name):
    """If the change is meant, see port_texts.py."""
    assert port_texts.text_of(name) == (port_texts.STORED / f"{name}.txt").read_text()


def test_a_variables_name_changes_nothing_else(tmp_path):
    def text(name):
        def train_op(loss):
            count, optimizer = (
                tf.Variable(1.0, False, name=name),
                tf.train.MomentumOptimizer(0.1, 0.9),
            )
            before = count.read_value()
            with tf.control_dependencies([count.assign_add(1.0)]):
                pairs = [
                    (tf.clip_by_norm(g, before), v) for g, v in optimizer.compute_gradients(loss)
                ]
            return optimizer.apply_gradients(pairs, tf.train.get_global_step())

        written(regression(train_op=train_op), tmp_path / name)
        return (tmp_path / name / "train.py").read_text().replace(f"self.{name}", "self.count")

    plain = text("counter")
    assert "mean_over_replicas(tape.gradient" in plain and text("summed") == plain


def test_the_emitter_changes_nothing_and_a_raw_op_has_its_reason(tmp_path):
    def train_op(loss):
        return tf.train.ProximalAdagradOptimizer(0.1, 0.1, 0.1).minimize(loss)

    project = written(regression(train_op=train_op), tmp_path)
    before = dump(project.program)
    again = TrainFile(project.program).text()
    assert again == (tmp_path / "train.py").read_text() and dump(project.program) == before
    line, why = (
        train_op.__code__.co_firstlineno + 1,
        "ports have no Keras class for ProximalAdagradOptimizer",
    )
    assert f"test_compiler.py:{line}: ResourceApplyProximalAdagrad is a raw op: {why}" in "\n".join(
        project.program.shared.declined
    )


def test_two_rules_cannot_share_a_rank():
    with pytest.raises(ValueError, match="MatMul have the same rank"):
        table.op_rule("MatMul")(print)


def test_the_manual_shows_the_real_dump(tmp_path, load):
    page = (ROOT / "docs" / "architecture.md").read_text()
    blocks = re.findall(
        r"```\w*\n(.*?)```", page.partition("## One call through the compiler")[2], re.S
    )
    source, lifted, shaped, model = blocks[:4]
    model_fn = load(source).model_fn
    with rehearsed(model_fn, tmp_path) as (original, _), scopes.building(tf.Graph()):
        program = reading.read(original, False).program
    assert dump_block(program.functions["train"], "train").replace("subject.py", "net.py") == lifted
    functions = written(model_fn, tmp_path).program.functions
    dumps = "\n".join(dump_block(functions[name], name) for name in ("model", "train_step"))
    assert dumps.replace("subject.py", "net.py") == shaped
    text = (tmp_path / "model.py").read_text().replace("subject.py", "net.py")
    assert model in text


def model_text(model_fn, folder):
    written(model_fn, folder)
    return (folder / "model.py").read_text()


def test_a_network_that_each_mode_calls_on_its_own_line_is_written_once(tmp_path):
    def model_fn(features, labels, mode):
        layers = tf.keras.layers
        net = tf.keras.Sequential(
            [layers.Dense(4), layers.Dropout(0.5), layers.ELU(), layers.Dense(1)]
        )
        if mode == "infer":
            return Spec(mode, net(features, training=False))
        if mode == "eval":
            return Spec(mode, loss=tf.reduce_mean(net(features, training=False)))
        loss = tf.reduce_mean(net(features, training=True))
        return Spec(mode, loss=loss, train_op=descend(loss))

    text = model_text(model_fn, tmp_path)
    assert text.count("ops.elu") == 1 and "if training" not in text


def test_a_switch_that_nothing_feeds_is_folded(tmp_path):
    def forward(features, training):
        switch = tf.placeholder_with_default(training, [])
        hidden = tf.layers.batch_normalization(features, training=switch)
        return tf.cond(switch, lambda: tf.tanh(hidden), lambda: tf.sin(hidden))[:, 0]

    text = model_text(regression(forward), tmp_path)
    assert "BatchNormalization" in text and "tf.cond" not in text and "if training" in text


def test_a_rule_whose_code_would_fail_costs_only_its_own_call(tmp_path, monkeypatch):
    def wrong(lift, op):
        return invoke("ops.cast", lift.value(op.inputs[0]), Const("int32"))

    monkeypatch.setitem(table.FOR_OPS, "Sin", [wrong])
    project = written(regression(lambda x, _: tf.sin(tf.layers.dense(x, 1))[:, 0]), tmp_path)
    text = (tmp_path / "model.py").read_text()
    assert "raw_ops.Sin" in text and "layers.Dense" in text and "(None, 3)" in text
    assert "it would give int32" in "".join(project.program.shared.declined)


def test_a_scope_called_input_keeps_its_name(tmp_path):
    def forward(features, training):
        with tf.name_scope("input"):
            return tf.linalg.matvec(features, tf.Variable(tf.ones([3]), name="w"))

    assert "input/w" in written(regression(forward), tmp_path).program.shared.variables


def test_the_columns_of_a_row_are_named_by_their_keys(tmp_path):
    def input_fn(params):
        def parse(line):
            row = dict(zip(["age", "height", "y"], tf.io.decode_csv(line, [0.0] * 3)))
            return tf.stack([row["age"], row["height"], 1.0]), row["y"]

        return tf.data.Dataset.from_tensors("1,2,3").map(parse).repeat().batch(8)

    made = estimator(regression(), tmp_path / "run", "legacy")
    with job.rehearsed(lambda: made.train(input_fn), Directions()) as (original, _):
        compiler.write_sources(original, tmp_path, False, "")
    assert "age, height, y = tf.io.decode_csv" in (tmp_path / "inputs.py").read_text()


@pytest.mark.parametrize("has_effect", [False, True])
def test_an_effect_after_get_next_is_not_read_ahead(tmp_path, has_effect):
    def input_fn(params):
        x, y = tf.data.make_one_shot_iterator(rows()(params)).get_next()
        with tf.control_dependencies([tf.print(y)] if has_effect else []):
            return x * 2, y

    made = estimator(regression(), tmp_path / "run", "legacy")
    with job.rehearsed(lambda: made.train(input_fn), Directions()) as (original, _):
        compiler.write_sources(original, tmp_path, False, "")
    assert (".prefetch(" in (tmp_path / "inputs.py").read_text()) != has_effect


def test_trainings_that_share_a_stopping_hook_share_it_in_the_port(tmp_path):
    made, ends = estimator(regression(), tmp_path / "run", "legacy"), []

    def script():
        stop = tf.train.StopAtStepHook(num_steps=30)
        for _ in range(3):
            made.train(rows(), hooks=[stop, tf.train.StopAtStepHook(num_steps=40)])
            ends.append(made.evaluate(rows(), steps=1)["global_step"])

    with job.rehearsed(script, Directions()) as (original, _):
        compiler.write_sources(original, tmp_path, False, "")
    assert ends == [30, 31, 32]  # as on TF 1.15
    text = (tmp_path / "train.py").read_text()
    assert "stop = loop.StopAtStep(num_steps=30)\n    for _ in range(3):" in text
    assert "hooks=[stop, loop.StopAtStep(num_steps=40)]" in text


def test_a_loop_is_seen_as_one_in_a_project_of_many_files(tmp_path, monkeypatch):
    for at in range(600):
        module = types.ModuleType(f"planted_{at}")
        module.__file__ = str(write(tmp_path / f"planted_{at}.py", f"NUMBER = {at}"))
        monkeypatch.setitem(sys.modules, module.__name__, module)
    made = estimator(regression(), tmp_path / "run", "legacy")

    def script():
        for _ in range(3):
            made.train(rows(), steps=5)
            made.evaluate(rows(), steps=1)

    with job.rehearsed(script, Directions()) as (original, _):
        [rolled] = original.statements
    assert rolled.count == 3


@pytest.mark.parametrize("passes", [1, 2])
def test_a_loop_that_is_left_in_its_first_pass_is_a_gap(tmp_path, passes):
    made, losses = estimator(regression(), tmp_path / "run", "legacy"), []

    def script():
        stop = tf.train.StopAtStepHook(num_steps=30)
        for _ in range(5):
            made.train(rows(), hooks=[stop])
            losses.append(made.evaluate(rows(), steps=1)["loss"])
            if len(losses) == passes:
                break

    with job.rehearsed(script, Directions()) as (original, _):
        assert original.statements[0].count == 5
        assert ("left in its first pass" in str(original.rehearsal.shared.gaps)) == (passes == 1)


def test_a_stopping_hook_that_each_spec_shares_is_a_gap(tmp_path):
    stop, plain = tf.train.StopAtStepHook(num_steps=30), regression()

    def model_fn(features, labels, mode, params):
        return plain(features, labels, mode, params)._replace(training_hooks=[stop])

    made = estimator(model_fn, tmp_path / "run", "legacy")
    with job.rehearsed(lambda: made.train(rows()).train(rows()), Directions()) as (original, _):
        assert "one stopping hook" in str(original.rehearsal.shared.gaps)


def test_a_package_outside_the_environment_is_not_the_authors_source(tmp_path, monkeypatch):
    for at, folder in enumerate(["project", ".local/lib/site-packages"]):
        module = types.ModuleType(f"planted_{at}")
        module.__file__ = str(write(tmp_path / folder / "values.py", f"VALUE = {918273640 + at}"))
        monkeypatch.setitem(sys.modules, module.__name__, module)
    authors = AuthorsSource()
    assert authors.has(int("918273640")) and not authors.has(int("918273641"))
