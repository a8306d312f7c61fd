"""Parity on what ordinary scripts do, and against a real TF 1.15."""

import json
import textwrap

import pytest
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2
from support import Spec, command, descend, python, regression, rows, tf1_python, two_cpus, write

import tpu_compat
from tpu_compat.graph import walk
from tpu_compat.options import Options
from tpu_compat.parity import wiring
from tpu_compat.parity.judge.comparison import Comparison
from tpu_compat.parity.reference import determinism
from tpu_compat.parity.reference.plan import Plan

pytestmark = pytest.mark.slow

SCRIPT = """
import numpy as np
import tensorflow as tf

{}

def model_fn(features, labels, mode):
    guess = model(features, mode)
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, guess)
    loss = tf.reduce_mean(tf.square(guess - labels)) + tf.losses.get_regularization_loss()
    update = tf.train.AdagradOptimizer(0.3).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)

def input_fn():
    random = np.random.RandomState(3)
    data = random.randn(12, 4, 2).astype("f"), random.randn(12, 2).astype("f")
    return tf.data.Dataset.from_tensor_slices(data).batch(4).repeat()

tf.estimator.Estimator(model_fn).train(input_fn, steps=9)
"""


@pytest.fixture
def tf1_is_set_up(tmp_path, monkeypatch):
    if not tf1_python():
        pytest.skip("no TF 1.15 interpreter; see docs/development.md")
    (tmp_path / "tf1").symlink_to(tf1_python().parents[1])
    monkeypatch.setenv("TPU_COMPAT_CACHE", str(tmp_path))


def parity(folder, model, *words, status=0):
    """The command's output, and its JSON report."""
    script = write(folder / "train.py", SCRIPT.format(textwrap.dedent(model)))
    words = ["--steps", 2, "--jit", "off", "--json", folder / "r.json", *words]
    done = command("parity", *words, script, status=status)
    return done.stdout, json.loads((folder / "r.json").read_text())


def compared(estimator, mode="train", **options):
    options = Options(**options).resolved()
    comparison = Comparison(wiring.graph_candidates(estimator, rows(), options))
    wiring.record_on_legacy(estimator, rows(), Plan(mode, 2), options, comparison)
    report = comparison.report()
    assert report.ok, report.summary()
    assert all(bool(stage.reason) != bool(stage.compared) for stage in report.stages.values())
    return report


def test_a_recurrence_with_a_pretrained_head_is_compared_with_tf_1_15(tmp_path, tf1_is_set_up):
    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.Variable([0.5, -1.0], name="bias").initializer)
        tf.train.Saver().save(session, str(tmp_path / "pretrained"))
    model = """
        import sys

        # This process has imported TensorFlow 2, whose TF2_BEHAVIOR must not reach the judge.
        assert sys.version_info > (3, 8) or not tf.resource_variables_enabled()

        def model(x, mode):
            _, state = tf.nn.dynamic_rnn(tf.nn.rnn_cell.GRUCell(3), x, dtype=tf.float32)
            state = tf.cond(tf.reduce_sum(x) > 0, lambda: 2 * state, lambda: -state)
            guess = tf.layers.dense(state, 2, kernel_regularizer=tf.nn.l2_loss)
            tf.train.init_from_checkpoint(PRETRAINED, {"bias": "dense/bias"})
            return guess
    """.replace("PRETRAINED", repr(str(tmp_path / "pretrained")))
    text, report = parity(tmp_path, model, "--tf1")
    assert text.startswith("SAME: legacy (TF 1.15") and "--tf1" not in text
    assert not report["not_compared"] and report["stages"]["forward"]["compared"]


def test_an_input_that_a_hook_feeds_is_compared_in_each_mode(tmp_path, tf1_is_set_up):
    model = """
        def model(x, mode):
            return tf.layers.dense(x[:, 0], 2)

        class Feeding(tf.train.SessionRunHook):
            def after_create_session(self, session, coord):
                self.start(session)

        def fed_input():
            x, data = tf.placeholder("float", [12, 4, 2]), np.arange(96).reshape(12, 4, 2) / 96
            rows = tf.data.Dataset.from_tensor_slices((x, x[:, 1])).batch(4).repeat()
            iterator = rows.make_initializable_iterator()
            hook.start = lambda session: session.run(iterator.initializer, {x: data})
            return iterator.get_next()

        hook = Feeding()
    """
    text = SCRIPT.format(textwrap.dedent(model)).replace("(input_fn, ", "(fed_input, [hook], ")
    for judge in ([], ["--tf1"]):
        said = command("parity", "--steps", 2, *judge, write(tmp_path / "fed.py", text)).stdout
        assert said.startswith("SAME") and "not compared" not in said.lower()


def test_a_decoder_whose_loop_differs_between_the_modes(tmp_path, tf1_is_set_up):
    model = """
        def model(x, mode):
            memory, carried = tf.layers.dense(x[:, 0], 2), [False] * (mode == "infer")

            def decode(i, *state):
                noise = tf.random.normal([4, 2]) if mode == "train" else 0.0
                return (i + 1, *state[:-1], tf.tanh(tf.add(state[-1] + noise, memory, name="attend")))

            return tf.while_loop(lambda i, *_: i < 3, decode, (0, *carried, tf.zeros([4, 2])))[-1]
    """
    _, report = parity(tmp_path, model, "--tf1")
    assert report["stages"]["gradients"]["compared"] and not report["left_out"]


def test_tf_1_15_judges_a_written_port(tmp_path, tf1_is_set_up):
    model = """
        def model(x, mode):
            hidden = tf.layers.dropout(tf.layers.dense(x[:, 0], 5), 0.3, training=mode == "train")
            return tf.layers.dense(hidden, 2)
    """
    script = write(tmp_path / "old" / "train.py", SCRIPT.format(textwrap.dedent(model)))
    said = command("port", "--tf1", "--steps", 2, "--out", tmp_path / "port", script).stdout
    assert said.startswith("SAME: the original on legacy (TF 1.15")
    assert "parity.py --tf1" in (tmp_path / "port" / "README.md").read_text()


OWN_FILE = """
    import numpy as np
    import tensorflow.compat.v1 as tf

    import tpu_compat

    def model_fn(features, labels, mode, params):
        guess = tf.layers.dense(features, 1)
        if mode == "infer":
            return tf.estimator.EstimatorSpec(mode, guess)
        loss = tf.losses.mean_squared_error(labels, guess)
        update = tf.train.AdagradOptimizer(params["rate"]).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)

    def input_fn(params):
        return tf.data.Dataset.from_tensor_slices((X, X[:, :1])).repeat().batch(params["batch_size"])

    task = tpu_compat.Task.from_model_fn(model_fn, input_fn, batch_size=4, params={"rate": 0.1})
    X = np.random.RandomState(0).randn(9, 2).astype("f")
"""


def test_compare_has_tf_1_15_run_a_files_functions(load, tf1_is_set_up):
    task = load(OWN_FILE).task
    report = tpu_compat.compare(task, task.replace(params={"rate": 0.2}), steps=1, tf1=True)
    assert "TF 1.15" in report.reference and report.stages["gradients"].result == "same"
    assert "0.1 against 0.2" in report.first_difference.cause
    with pytest.raises(TypeError, match="top level of a file"):
        tpu_compat.compare(task.replace(input_fn=rows()), tf1=True)


def test_a_fault_that_both_backends_share_shows_only_against_tf_1_15(tmp_path, tf1_is_set_up):
    model = """
        from tpu_compat.capture import model_scope

        def without_constraint(create, **keywords):
            return create(**dict(keywords, use_resource=True, constraint=None))

        # The planted fault. Both backends make their variables here, and TF 1.15 does not.
        model_scope.resource_variables = lambda: tf.variable_creator_scope(without_constraint)

        def model(x, mode):
            return tf.layers.dense(x[:, 0], 2, kernel_constraint=lambda w: w / 2)
    """
    text, report = parity(tmp_path, model)
    [line] = [line for line in text.splitlines() if "--tf1" in line]
    assert text.startswith("SAME") and "Both sides ran current TensorFlow" in line
    text, report = parity(tmp_path, model, "--tf1", status=1)
    first = report["first_difference"]
    assert (first["stage"], first["name"]) == ("update", "dense/kernel")


TWO_CONDS = """
    def model(x, mode):
        scores, table = tf.layers.dense(x[:, 0], 2), tf.get_variable("table", [2, 2])
        alone = tf.shape(x)[0] < 2
        decoded = tf.cond(alone, lambda: scores, lambda: tf.matmul(scores, table))
        if mode == "infer":
            return decoded
        return tf.cond(alone, lambda: -scores, lambda: tf.sin(tf.matmul(scores, table)))
"""


def test_predict_and_the_loss_may_each_have_a_cond(tmp_path):
    _, report = parity(tmp_path, TWO_CONDS)
    assert not report["not_compared"] and report["stages"]["forward"]["compared"]


def test_conds_and_a_gradient_of_zero_against_tf_1_15(tmp_path, tf1_is_set_up):
    _, report = parity(tmp_path, TWO_CONDS, "--tf1")
    assert not report["not_compared"] and report["stages"]["forward"]["compared"]
    model = """
        def model(x, mode):
            hidden = tf.layers.dense(x[:, 0] / 100, 32)
            hidden = tf.layers.batch_normalization(hidden, epsilon=1e-5, training=True)
            return tf.layers.dense(tf.tanh(hidden), 2)
    """
    _, report = parity(tmp_path, model, "--tf1")
    assert "dense/bias is round-off" in report["notes"][0]


@pytest.mark.parametrize("replicas", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_a_host_call_is_left_out_and_forward_comes_from_eval(replicas, tmp_path):
    def summarise(loss):
        with tf2.summary.create_file_writer(str(tmp_path / "events")).as_default():
            tf2.summary.scalar("loss", loss[0], step=1)
        return tf.summary.all_v2_summary_ops()

    def model_fn(features, labels, mode, params):
        loss = tf.reduce_mean(tf.square(tf.layers.dense(features, 1)[:, 0] - labels[:]))
        optimizer = tf.train.GradientDescentOptimizer(0.1)
        optimizer = tf.tpu.CrossShardOptimizer(optimizer) if replicas else optimizer
        update = optimizer.minimize(loss, tf.train.get_global_step()) if mode == "train" else None
        return tf.estimator.tpu.TPUEstimatorSpec(
            mode, loss=loss, train_op=update, host_call=(summarise, [loss[None]])
        )

    task = tpu_compat.Task.from_model_fn(model_fn, rows(), batch_size=8)
    report = tpu_compat.assert_parity(task, steps=2, replicas=replicas)
    assert report.stages["forward"].compared and report.stages["production"].compared
    assert "PREDICT fails with TypeError: 'NoneType'" in report.notes[0]
    assert "(test_parity_scripts.py:" in report.notes[0]
    assert "PREDICT fails with" in report.not_compared[-1]
    assert not (tmp_path / "events").exists()


def test_without_predict_or_eval_both_errors_are_given():
    def model_fn(features, labels, mode):
        assert mode == "train", f"no {mode} here"
        loss = tf.reduce_mean(tf.square(tf.layers.dense(features, 1)))
        return Spec(mode, loss=loss, train_op=descend(loss))

    report = compared(tf.estimator.Estimator(model_fn))
    assert "no infer here" in report.notes[0] and "no eval here" in report.notes[0]
    assert report.stages["forward"].compared


@pytest.mark.parametrize(
    "strategy",
    [
        lambda: tf.distribute.MirroredStrategy(["CPU:0"]),
        pytest.param(two_cpus, marks=pytest.mark.slow),
    ],
    ids=["one", "two"],
)
def test_train_distribute_with_a_schedule(strategy):
    def scheduled(loss):
        step = tf.train.get_global_step()
        rate = tf.train.inverse_time_decay(0.1, step, 5, 1.0)
        return tf.train.MomentumOptimizer(rate, 0.5).minimize(loss, step)

    config = tf.estimator.RunConfig(
        train_distribute=strategy(), session_config=tf.ConfigProto(device_count={"CPU": 2})
    )
    model_fn = regression(
        lambda x, training: tf.layers.dense(tf.layers.dropout(x, training=training), 1)[:, 0],
        scheduled,
    )
    report = compared(tf.estimator.Estimator(model_fn, config=config))
    assert report.replicas == config.train_distribute.num_replicas_in_sync
    assert report.rates["reference"][1] == pytest.approx([1, 0.1 / 1.2])
    assert not report.not_compared


def test_a_rate_from_a_hook_and_a_sampler_on_a_short_batch():
    class Rate(tf.train.SessionRunHook):
        steps = 0

        def before_run(self, context):
            self.steps += 1
            return tf.train.SessionRunArgs(None, {"rate:0": 0.1 / self.steps})

    def sampled(x, training):
        drawn = tf.random.categorical(tf.zeros([1, 99]), 3)
        return tf.layers.dense(x * tf.cast(drawn, tf.float32) / 99, 1)[:, 0]

    def fed(loss):
        optimizer = tf.train.GradientDescentOptimizer(tf.placeholder(tf.float32, [], "rate"))
        return optimizer.minimize(loss, tf.train.get_global_step())

    model_fn = regression(sampled, fed, training_hooks=lambda: [Rate()])
    task = tpu_compat.Task.from_model_fn(model_fn, rows(20, repeat=False), batch_size=8)
    report = tpu_compat.assert_parity(task, steps=3)
    [unread] = report.not_compared
    assert "learning rate" in unread and report.stages["loss"].compared == 3 + 1


def test_a_comparison_that_begins_with_evaluate_runs_its_loop():
    report = compared(tf.estimator.Estimator(regression()), "eval")
    assert report.production == ["2 batches in the evaluation loop", "2 batches in the predictor"]
    assert "does not apply: it begins with EVAL" in report.summary()


@pytest.mark.parametrize(
    "words, devices, session",
    [
        (["parity"], ["/cpu:0", "/cpu:1"], "device_count={'CPU': 2}"),
        (["port", "--out=port"], ["/gpu:7"], "allow_soft_placement=True"),
    ],
    ids=["more CPUs", "an absent GPU"],
)
def test_a_strategy_over_devices_that_session_config_provides(
    words, devices, session, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    config = f"train_distribute=tf.distribute.MirroredStrategy({devices}), "
    config += f"session_config=tf.ConfigProto({session})"
    script = f"""
        import tensorflow as tf

        def model_fn(features, mode):
            guess = tf.layers.dense(features, 1)
            loss = tf.reduce_mean(tf.square(guess))
            update = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
            return tf.estimator.EstimatorSpec(mode, guess, loss, update)

        model = tf.estimator.Estimator(model_fn, config=tf.estimator.RunConfig({config}))
        model.train(lambda: tf.data.Dataset.from_tensors([[1.0, 2.0]]).repeat(), steps=1)
    """
    done = python("-m", "tpu_compat", *words, "--steps=1", write(tmp_path / "train.py", script))
    assert done.stdout.startswith("SAME")


def test_an_update_that_may_overtake_the_backward_pass_is_found():
    def overtaken(gate):
        with tf.Graph().as_default():
            first, last = (tf.get_variable(name, [2, 2], use_resource=False) for name in "ab")
            loss = tf.reduce_sum(tf.tanh(tf.ones([1, 2]) @ first) @ last)
            taken = tf.gradients(loss, [first, last])
            updates = [w.assign(w - g) for w, g in zip([first, last], gate(taken))]
            return determinism.overtaken(walk.ancestors(updates), taken, loss)

    assert overtaken(list) == "b"
    assert overtaken(tf.tuple) == overtaken(lambda each: tf.clip_by_global_norm(each, 1)[0]) == ""
