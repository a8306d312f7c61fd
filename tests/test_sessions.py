"""Parity and ports for programs that drive a Session of their own."""

import json
import re
import runpy
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import ROOT, command, tf1_python, write

from tpu_compat.parity.sessions import detection, runs
from tpu_compat.parity.sessions.switches import SwitchTaps
from tpu_compat.porting.ir.shared import SharedState
from tpu_compat.porting.sessions import pipelines, replacements
from tpu_compat.porting.sessions.chores import Chores
from tpu_compat.porting.sessions.pipelines import _Line as Line
from tpu_compat.tf1.names import numpy_calls

PROGRAMS = ROOT / "tests" / "programs"
PLAYERS, EXAMPLE = PROGRAMS / "two_players.py", ROOT / "examples" / "session.py"
RUN = ("--at", "run", "--steps", 3)
needs_tf1 = pytest.mark.skipif(not tf1_python(), reason="needs TF 1.15")
SMALL = """
    import numpy as np
    import tensorflow as tf

    def build():
        x = tf.placeholder(tf.float32, [2])
        loss = tf.reduce_sum(tf.square(tf.get_variable("w", initializer=[1.0, 2.0]) - x))
        return x, loss, tf.train.GradientDescentOptimizer(0.1).minimize(loss)

    x, loss, train = build()
    sess = tf.InteractiveSession()
    tf.global_variables_initializer().run()
"""


def small(folder, more):
    return write(folder / "small.py", SMALL + more)


@pytest.fixture(scope="module")
def players(tmp_path_factory):
    out = tmp_path_factory.mktemp("players") / "port"
    said = command("port", *RUN, "--out", out, PLAYERS).stdout
    assert "plain version" not in said
    return out


def test_a_port_has_a_method_for_each_run_and_proves_each_fault_wrong(players, monkeypatch):
    train = (players / "train.py").read_text()
    methods = re.findall(r"@session_run\(.*?def (\w+)\(self(.*?)\):", train, re.DOTALL)
    assert dict(methods) == {
        "train_critic": ", real",
        "train_shift": ", real",
        "set_rate": ", value",
        "follow": "",
        "get_score": ", real, fake",
    }
    assert "raw_ops" not in train + (players / "model.py").read_text()
    assert "trainer.set_rate(value=0.01 / (1 + epoch))" in (players / "README.md").read_text()
    first_differences = {
        "initialiser": "start, shift",
        "draw": "dropout or noise of another kind",
        "late": "(global step 300), loss",
        "clipping": "clipping, which the compared steps never reached",
        "target": "target/score/kernel",
    }
    for fault, expected in first_differences.items():
        monkeypatch.setenv("FAULT", fault)
        said = command("parity", "--steps", 3, "--port", players / "parity.py", PLAYERS, status=1)
        assert expected in said.stdout, fault


@pytest.mark.slow
def test_an_edited_port_is_caught_from_a_recording(players, tmp_path):
    command("parity", *RUN, "--record", tmp_path / "runs.tpurec", PLAYERS)
    edits = {
        ("train.py", "assign_add(1)", "assign_add(2)"): "DIFFERENT",
        (
            "model.py",
            "self.step.value < 300",
            "(self.step < 300) | (self.step == 7000)",
        ): "reaches 7000",
        ("parity.py", "sess.run(follow) #0", "gone #0"): "has no method for the run at",
    }
    for at, ((file, old, new), expected) in enumerate(edits.items()):
        path = shutil.copytree(players, tmp_path / str(at)) / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
        words = "--against", tmp_path / "runs.tpurec", "--port", path.with_name("parity.py")
        said = command("parity", *words, PLAYERS, status=1 + (file == "parity.py")).stdout
        assert expected in " ".join(said.split())


@pytest.mark.parametrize("activate", [tf.nn.relu, tf.nn.leaky_relu, lambda x: tf.maximum(x, x / 5)])
def test_a_switch_follows_the_reference_only_within_round_off(activate):
    taps = SwitchTaps()
    with tf.Graph().as_default(), tf.Session() as session, taps.building():
        x = tf.placeholder(tf.float32, [4])
        [slope] = tf.gradients(activate(x), x)
        with taps.noting() as noted:
            expected = session.run(slope, {x: [1, 1e-7, -1e-7, -1]})
        assert expected[1] == 1 > expected[2]
        with taps.following(noted):
            np.testing.assert_array_equal(session.run(slope, {x: [1, -1e-7, 1e-7, -1]}), expected)
            assert taps.has_flipped
        with taps.following(noted):
            assert session.run(slope, {x: [1, 1e-7, 0.01, -1]})[2] == 1 and not taps.has_flipped


def test_the_readme_names_what_the_loop_still_takes_from_tf1(tmp_path, monkeypatch):
    monkeypatch.setattr(numpy_calls, "UNEVEN", set())
    exec(compile("\nnp.array([[1], []])", "rows.py", "exec"), {"np": numpy_calls.OLD_NUMPY})
    write(tmp_path / "words.py", "from tensorflow.contrib import learn\nlearn.preprocessing.Fit()")
    lines = "import tensorflow as tf, words, time\ntf.flags.FLAGS, time.clock\ntf.layers.dense(tf.gfile.Open())"
    seen = types.SimpleNamespace(script=write(tmp_path / "main.py", lines), runs={})
    found = replacements.names_that_stay(seen)
    assert {advice.split("`")[1]: files for advice, files in found.items()} == {
        "tf.flags": ["main.py"],
        "tf.gfile": ["main.py"],
        "time.clock": ["main.py"],
        "dtype=object": ["rows.py:2"],
        "tf.contrib.learn.preprocessing.Fit": ["words.py"],
    }


@pytest.mark.slow
def test_the_readme_of_a_port_gives_a_script_that_trains_without_this_package(tmp_path):
    command("port", "--steps", 3, "--out", tmp_path / "ported", EXAMPLE)
    readme = (tmp_path / "ported" / "README.md").read_text()
    [first, last] = re.findall(r"becomes\n\n    (.*)", readme)
    data = EXAMPLE.read_text().partition("x = tf.placeholder")[0]
    script = write(
        tmp_path / "new.py",
        f"{data}import sys\nsys.modules['tpu_compat'] = None\nsys.path.insert(0, 'ported')\n"
        "from train import make_trainer\ntrainer = make_trainer()\nfor epoch in range(30):\n"
        f"    for rows in np.split(np.arange(64), 4):\n        {first}\n    {last}\n",
    )
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    losses = [float(line.split()[1]) for line in done.stdout.splitlines()]
    assert len(losses) == 30 and np.mean(losses[-5:]) < losses[0] / 1.5, done.stderr


@needs_tf1
@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [["two_players.py"], ["monitored_session.py", "dir", 6], ["queue_runners.py", "dir", "slim"]],
)
def test_a_session_of_today_takes_the_runs_of_tf_1_15_and_leaves_no_file(
    words, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    options = "--legacy-python", tf1_python(), "--json", "report.json"
    command("parity", *RUN, *options, PROGRAMS / words[0], *words[1:])
    report = json.loads((tmp_path / "report.json").read_text())
    assert "1.15" in report["reference"] and report["stages"]["gradients"]["compared"]
    assert [each.name for each in tmp_path.iterdir()] == ["report.json"]


def test_a_session_against_functions_and_what_keeps_it_from_being_the_same(tmp_path):
    def compared(recorded, other, status):
        command("parity", *RUN, "--record", tmp_path / "r.tpurec", small(tmp_path, recorded))
        words = "--at", "run", "--against", tmp_path / "r.tpurec", small(tmp_path, other)
        return " ".join(command("parity", *words, status=status).stdout.split())

    loop = "    for _ in range(5):\n        train.run({x: [3, 4]})\n"
    assert "its runs as tf.functions" in compared(loop, loop, 0)
    second = "    other = tf.train.AdamOptimizer().minimize(-loss)\n"
    endless = second + "    while True:\n        train.run({x: [3, 4]})\n"
    assert "the train op of small.py:13 was never run" in compared(endless, endless, 2)


def test_a_second_graph_is_refused_by_its_line_and_an_option_that_cannot_act_by_name(tmp_path):
    more = "    train.run({x: [3, 4]})\n    with tf.Graph().as_default(), tf.Session() as other:\n"
    more += "        y, cost, _ = build()\n        tf.global_variables_initializer().run()\n"
    script = small(tmp_path, more + "        other.run(cost, {y: [0, 0]})\n")
    said = command("parity", *RUN, "--record", tmp_path / "r.tpurec", script, status=2).stderr
    assert "small.py:17: the script runs a second graph" in said
    said = command("parity", *RUN, "--start-step", 5, script, status=2).stderr
    assert "--start-step has no effect on a Session program" in said


HOOK_THAT_TRAINS = """
    import tensorflow.compat.v1 as tf

    class Critic(tf.train.SessionRunHook):
        def __init__(self, train_op):
            self.train_op = train_op

        def before_run(self, context):
            context.session.run(self.train_op)

    def model_fn(features, mode):
        loss = tf.square(tf.get_variable("w", initializer=1.0) - 3.0)
        hook = Critic(tf.train.GradientDescentOptimizer(0.1).minimize(loss))
        step = tf.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step, training_hooks=[hook])

    estimator = tf.estimator.Estimator(model_fn)
    estimator.train(lambda: tf.data.Dataset.range(4), steps=2)
"""


def test_an_estimators_hook_that_trains_makes_no_session_program(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_COMPAT_BACKEND", backend)
    script = write(tmp_path / "hooked.py", HOOK_THAT_TRAINS)
    with detection.stopping_session_programs():
        estimator = runpy.run_path(str(script), run_name="__main__")["estimator"]
    assert estimator.get_variable_value("w") == pytest.approx(1.72)


@pytest.mark.slow
def test_queue_runners_become_a_dataset_whose_loop_runs_alone(tmp_path):
    words = "--out", tmp_path / "port", PROGRAMS / "queue_runners.py", tmp_path / "dir", "plain"
    assert "train.py runs without tpu_compat" in command("port", *RUN, *words).stdout
    inputs = tmp_path / "port" / "inputs.py"
    assert "TextLineDataset(path).skip(1)" in inputs.read_text()
    inputs.write_text(inputs.read_text().replace("skip(1)", "skip(2)"))
    again = "--steps", 3, "--port", tmp_path / "port" / "parity.py", *words[2:]
    assert "step 0, inputs" in command("parity", *again, status=1).stdout


@pytest.mark.slow
def test_an_infeed_loop_on_two_cores_ends_where_numpy_does(tmp_path):
    command("port", *RUN, "--replicas", 2, "--out", tmp_path / "port", PROGRAMS / "infeed_loop.py")
    words = sys.executable, "train.py", "--model_dir", tmp_path / "run"
    subprocess.run(words, cwd=tmp_path / "port", check=True, capture_output=True)
    reader = tf.train.load_checkpoint(str(tmp_path / "run"))
    [name] = (each for each in reader.get_variable_to_shape_map() if "model.Sw" in each)
    expected = 0.0
    for x in np.random.RandomState(0).randn(6, 2, 4):
        expected -= 0.2 * (expected - 3) * np.mean(x**2)
    np.testing.assert_allclose(reader.get_tensor(name), expected, 1e-4)


def test_a_plan_repeats_only_a_cycle_that_was_seen_twice_or_to_its_end():
    epoch = [Line("start", 1), Line("yield step", 8), Line("score", 2)]
    body = ["    start", "    for _ in range(8):", "        yield step"]
    assert pipelines._rolled(epoch * 3, True)[:4] == ["for _ in range(3):", *body]
    cut = [*epoch * 2, Line("start", 1), Line("yield step", 3)]
    assert pipelines._rolled(cut, False)[:4] == ["while True:", *body]
    assert pipelines._rolled([*epoch, Line("start", 1), Line("yield step", 3)], False) == []
    assert pipelines._rolled([*epoch * 2, Line("start", 1), Line("yield step", 9)], False) == []


def test_slims_batch_norm_has_the_least_epsilon_of_tf_1_15(tmp_path):
    script = write(
        tmp_path / "norm.py",
        """
        import tensorflow as tf
        tf.contrib.layers.batch_norm(tf.placeholder("float", [2, 3]), epsilon=1e-5)
        ops = tf.get_default_graph().get_operations()
        print(*(f"{op.get_attr('epsilon'):.4g}" for op in ops if "FusedBatchNorm" in op.type))
        """,
    )
    assert command("run", script).stdout.split() == ["1.001e-05"]


@needs_tf1
@pytest.mark.slow
def test_what_a_script_does_between_its_runs_is_in_train_py_or_named(tmp_path):
    """The proof starts each run from the reference's state, so TF 1.15's whole training is the judge."""
    script = PROGRAMS / "between_runs.py"
    with tf.Graph().as_default(), tf.Session() as sess:
        sess.run(tf.Variable([-1.0, 0.5, 2.0], name="w").initializer)
        tf.train.Saver().save(sess, str(tmp_path / "start"))
    subprocess.run([tf1_python(), script, tmp_path], env={}, check=True, capture_output=True)
    expected = tf.train.load_variable(str(tmp_path / "end"), "w")
    said = command("port", *RUN, "--out", tmp_path / "port", script, tmp_path).stdout
    assert "plan() leaves out this run" in said and "in place of this saving" in said
    words = sys.executable, "train.py", "--model_dir", tmp_path / "run"
    subprocess.run(words, cwd=tmp_path / "port", check=True, capture_output=True)
    reader = tf.train.load_checkpoint(str(tmp_path / "run"))
    [name] = (each for each in reader.get_variable_to_shape_map() if "model.Sw/" in each)
    np.testing.assert_allclose(reader.get_tensor(name), expected, 1e-5)


def chores_of(script, *arguments):
    """What is noted of `script(sess, train)`, whose model has the weights `a` and `b`."""
    noted, shared = Chores(), SharedState()

    def handle(run, request):
        (noted.note_run if run.is_the_scripts else noted.note)(run, request)
        return request.execute()

    with tf.Graph().as_default(), noted.building(), runs.Runs().handled_by(handle):
        weights = [tf.get_variable(name, [], use_resource=True) for name in "ab"]
        script(tf.train.GradientDescentOptimizer(0.1).minimize(sum(weights)), *arguments)
    noted.leave(shared, has_plan=False)
    return len(noted.setbacks), " ".join(map(str, shared.gaps)), " ".join(map(str, shared.unported))


@pytest.mark.parametrize(
    ("steps", "setbacks", "gap"),
    [
        ("init train save init restore train", 0, ""),
        ("init train save train restore", 1, ""),
        ("init train init train", 1, ""),
        ("init train save train restore_part", 1, "only some variables"),
        ("init foreign train", 0, ""),
        ("init train foreign", 1, "a checkpoint from elsewhere"),
    ],
)
def test_restoring_and_initialising_between_runs_are_noticed(steps, setbacks, gap, tmp_path):
    def script(train):
        saver, part, sess = (
            tf.train.Saver(),
            tf.train.Saver(tf.global_variables()[:1]),
            tf.Session(),
        )
        init, own, foreign = tf.global_variables_initializer(), *(f"{tmp_path}/{e}" for e in "ab")
        tf.raw_ops.SaveV2(
            prefix=foreign, tensor_names=["a", "b"], shape_and_slices=["", ""], tensors=[1.0, 2.0]
        ).run(session=sess)
        does = {
            "init": lambda: sess.run(init),
            "train": lambda: sess.run(train),
            "save": lambda: saver.save(sess, own),
            "restore": lambda: saver.restore(sess, own),
            "restore_part": lambda: part.restore(sess, own),
            "foreign": lambda: saver.restore(sess, foreign),
        }
        for step in steps.split():
            does[step]()

    count, gaps, _ = chores_of(script)
    assert count == setbacks and gap in gaps and bool(gap) == bool(gaps)


def test_hooks_are_named_and_one_that_changes_a_weight_is_a_gap():
    class Halving(tf.train.SessionRunHook):
        def begin(self):
            self.op = tf.global_variables()[0].assign(0.5)

        def before_run(self, _):
            return tf.train.SessionRunArgs(self.op)

    def script(train, hook):
        with tf.train.MonitoredSession(None, [hook()]) as sess:
            sess.run(train)

    _, gaps, named = chores_of(script, lambda: tf.train.NanTensorHook(tf.constant(0.0)))
    assert not gaps and "these hooks are not ported: NanTensorHook" in named
    _, gaps, named = chores_of(script, Halving)
    assert "a hook adds an op that changes a" in gaps and "Halving (yours)" in named


def test_a_run_after_a_long_loop_gets_its_method(tmp_path):
    more = """
    class Lazy:
        def __init__(self):
            self.known = {}

        def __getattr__(self, name):
            return self.known[name]

    for _ in range(3000):
        Lazy()
        _, value = sess.run([train, loss], {x: [3, 4]})
        assert value >= 0
    print(loss.eval({x: [0, 0]}))
    input()
    """
    said = command("port", *RUN, "--out", tmp_path / "port", small(tmp_path, more)).stdout
    assert "no method" not in said and "def get_loss" in (tmp_path / "port/train.py").read_text()


@pytest.mark.slow
def test_a_clip_that_is_fetched_beside_the_update_comes_after_it(tmp_path):
    more = """
    v = tf.Variable(tf.random_normal([2, 2], stddev=1 / tf.sqrt(2.0)))
    cost = tf.reduce_sum(tf.tanh(tf.tanh(x[None] @ v) @ v))
    step = tf.train.RMSPropOptimizer(0.01).minimize(cost)
    clip = v.assign(tf.clip_by_value(v, -0.1, 0.1))
    tf.global_variables_initializer().run()
    for _ in range(4):
        train.run({x: [3, 4]})
        _, value, _ = sess.run([step, cost, clip], {x: [1, 2]})
    """
    said = command("port", *RUN, "--out", tmp_path / "port", small(tmp_path, more)).stdout
    assert "plain version" not in said and "initialiser" not in said
