"""`port` on whole scripts: their calls, exports, flags and hooks, and the proof of the folder."""

import json
import re
import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import ROOT, command, events, python, tf1_python, write

from tpu_compat.checkpoints import state

pytestmark = pytest.mark.slow
EXAMPLE = tf.train.Example()
EXAMPLE.features.feature["size"].float_list.value.extend([0.5, -1])
EXAMPLE.features.feature["word"].bytes_list.value.append(b"green")
HEAD = """
    import sys
    import numpy as np
    import tensorflow as tf

    X = np.random.RandomState(0).randn(12, 3).astype("f")
    RATE = [0.1]

    def rows():
        return tf.data.Dataset.from_tensor_slices((X, X[:, :1])).repeat().batch(4)

    def model_fn(features, labels, mode):
        guess = tf.layers.dense(tf.layers.dropout(features, 0.25, training=mode == "train"), 1)
        if mode == "infer":
            return tf.estimator.EstimatorSpec(mode, {"guess": guess})
        loss = tf.losses.mean_squared_error(labels, guess)
        update = tf.train.GradientDescentOptimizer(RATE[0]).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)

    estimator = tf.estimator.Estimator(model_fn)
"""


def project(folder):
    random = np.random.RandomState(0)
    for name, count in (("train-0", 7), ("train-1", 6), ("held", 5)):
        sizes, words = random.randn(count, 2), random.choice(["red", "green", "blue", "yak"], count)
        lines = [f"{a:.2f},{b:.2f},{word},{int(a > b)}\n" for (a, b), word in zip(sizes, words)]
        write(folder / "rows" / f"{name}.csv", "".join(lines))
    write(folder / "words.txt", "red\ngreen\nblue\n")
    state.write(str(folder / "pretrained"), {"table": random.randn(4, 2).astype("f")})
    shutil.copy(ROOT / "tests" / "programs" / "whole_job.py", folder)
    return folder


def served(folder):
    # TensorFlow's loader takes a path with brackets for a pattern.
    with tf.Session(graph=tf.Graph()) as session, tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(max(folder.iterdir()), f"{scratch}/export")
        signatures = tf.saved_model.loader.load(session, ["serve"], copy).signature_def
        return {
            f"{name} {each.method_name} {key} {output}": session.run(
                info.name, {given.name: [EXAMPLE.SerializeToString()]}
            )
            for name, each in signatures.items()
            for key, given in each.inputs.items()
            for output, info in each.outputs.items()
        }


def assert_alike(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        is_text = np.asarray(value).dtype.hasobject
        np.testing.assert_equal(found[key], value) if is_text else np.testing.assert_allclose(
            found[key], value, 1e-3, 1e-5
        )


def test_a_whole_job_is_tf_1_15s_under_other_flags_and_on_replicas(tmp_path, monkeypatch):
    home = project(tmp_path / "my [old] project")
    before = sorted(home.rglob("*"))
    monkeypatch.chdir(home)
    said = command("port", "--out", tmp_path / "port", "--steps", 2, "whole_job.py").stdout
    assert "takes --data_dir, --learning_rate, --examples, --batch_size, --width." in said
    assert sorted(home.rglob("*")) == before and "model.export fails" not in said
    monkeypatch.chdir(tmp_path)
    assert str(home) not in (tmp_path / "port" / "model.py").read_text()
    train = tmp_path / "port" / "train.py"
    assert "--style is fixed" in python(train, "--model_dir=unused", "--style=x", status=1).stderr

    flags, old, new = (
        ["--learning_rate=0.1", "--examples=65", "--batch_size=5"],
        home / "old",
        tmp_path / "new",
    )
    done = python(train, f"--output_dir={new}", "--from_scratch", "--cpu_replicas=2", *flags)
    assert done.stderr.count("weight = ") >= 3
    assert sorted(each.name for each in new.glob("*.index")) == ["ckpt-12.index", "ckpt-13.index"]
    assert len([*(new / "export" / "latest").iterdir()]) == 2
    if not tf1_python():
        pytest.skip("the rest needs TF 1.15")
    subprocess.run(
        [tf1_python(), "whole_job.py", *flags], cwd=home, check=True, capture_output=True
    )
    scores = [
        {tag: events(each / "eval_held")[tag] for tag in ("loss", "accuracy")}
        for each in (new, old)
    ]
    assert [step for step, _ in scores[0]["loss"]] == [4, 8, 12, 13]
    assert_alike(*scores)
    rows = [json.loads(line)["logits"] for line in (new / "predictions.jsonl").open()]
    np.testing.assert_allclose(rows, np.loadtxt(old / "logits.txt"), 1e-3, 1e-5)
    for name in ("latest", "best"):
        assert_alike(*(served(each / "export" / name) for each in (new, old)))
    summaries = [tags_and_steps(each) for each in (new, old)]
    assert {("spread", 1), ("spread", 6), ("hidden", 11)} <= summaries[0] & summaries[1]
    assert ("sizes", 6) in summaries[0]

    # A model_dir of TF 1.15's is taken up, and stays as it is.
    old = shutil.copytree(old, tmp_path / "old")  # TensorFlow reads no checkpoint in brackets
    pointer = (old / "checkpoint").read_text()
    done = python(train, f"--model_dir={old}", "--mode=train", "--max_steps=15", *flags)
    assert (
        "model.ckpt-13, at global step 13" in done.stderr
        and (old / "keras" / "ckpt-15.index").exists()
    )
    assert (old / "checkpoint").read_text() == pointer


def tags_and_steps(folder):
    found = (e for file in folder.glob("events.*") for e in tf.train.summary_iterator(str(file)))
    return {(each.tag, event.step) for event in found for each in event.summary.value}


PLAN = """
    held = lambda: tf.data.Dataset.from_tensor_slices((2 * X, X[:, :1])).batch(6)
    estimator.evaluate(held)
    best = 1e9
    for epoch in range(40):
        estimator.train(rows, steps=5)
        loss = estimator.evaluate(held)["loss"]
        if loss >= best:
            break
        best = loss
    receiver = lambda: tf.estimator.export.TensorServingInputReceiver(*[tf.placeholder(tf.float32, [None, 3])] * 2)
    estimator.export_saved_model(estimator.model_dir, receiver)
"""
FAULTS = {
    "trained weights": (
        "loop.py",
        "lambda host: input_fn())",
        "lambda host: input_fn().take(1).repeat(3))",
    ),
    "evaluations": ("loop.py", "input_fn().take(steps or -1)", "input_fn().take(1)"),
    "served answers": (
        "loop.py",
        "model(features, training=False",
        "model(features, training=True",
    ),
    "calls, call 2, train": ("train.py", "steps=5", "steps=4"),
    "calls, the input of the evaluate": ("train.py", "inputs.eval_input", "inputs.train_input"),
}


def test_faults_of_a_written_loop_evaluation_export_and_plan_are_caught(tmp_path):
    script, port = write(tmp_path / "old.py", HEAD + PLAN), tmp_path / "port"
    said = command("port", "--out", port, "--steps", 1, script).stdout
    assert "`loss >= best` depends on a call's result" in said
    assert (
        "    run.evaluate(inputs.eval_input)\n    for _ in range(40):\n        run.train(inputs.train_input, steps=5)"
    ) in (port / "train.py").read_text()
    for stage, (name, right, wrong) in FAULTS.items():
        text = (port / name).read_text()
        assert right in text
        (port / name).write_text(text.replace(right, wrong))
        said = command(
            "parity", "--steps", 1, "--port", port / "parity.py", script, status=1
        ).stdout
        assert f"First difference: the port's train.py, {stage}" in said
        (port / name).write_text(text)


def test_what_the_plan_cannot_hold_leaves_the_port_unproven(tmp_path):
    rest = """
    class Plateau(tf.train.SessionRunHook):
        def after_run(self, context, values):
            if RATE[0] < 0:
                context.request_stop()

    for epoch in range(9):
        RATE[0] = 0.01 if epoch > 6 else 0.1
        estimator.train(rows, [Plateau()], steps=2)
        if estimator.evaluate(rows, 1)["loss"] < 0:
            estimator.export_saved_model("never", None)
    tf.estimator.Estimator(model_fn).train(rows, steps=1)
    while True:
        estimator.train(rows, steps=1)
    """
    script = write(tmp_path / "old.py", HEAD + rest)
    verdict = command(
        "port", "--out", tmp_path / "port", "--steps", 1, script, status=1
    ).stdout.splitlines()[-1]
    for words in (
        "the hook Plateau could change the training",
        "a later training builds another step",
        "and decides which calls are made",
        "this train is of another model_dir",
        "the number of this loop's passes is not known",
    ):
        assert words in verdict


def test_inputs_keep_their_meaning(tmp_path, monkeypatch):
    write(tmp_path / "settings.py", "SCALE = 1.0\n\ndef scaled(x):\n    return SCALE * x\n")
    write(tmp_path / "data" / "x.txt", "1\n2\n")
    script = """
        import numpy as np
        import tensorflow as tf
        import settings

        settings.SCALE = 5.0

        class Start(tf.train.SessionRunHook):
            def begin(self):
                self.vectors = tf.global_variables("vectors")[0]

            def after_create_session(self, session, coord):
                session.run(self.iterator.initializer, {self.rows: np.arange(16.0)})
                self.vectors.load([7.0], session)

        def read():
            while True:
                yield from (settings.scaled(float(line)) for line in open("data/x.txt"))

        def input_fn():
            noise = tf.random_normal([4])
            hook.rows = tf.placeholder(tf.float32, [None])
            rows = tf.data.Dataset.from_tensor_slices(hook.rows).shuffle(16)
            parts = {
                "twice": rows.map(lambda x: 2 * x),
                "once": rows,
                "read": tf.data.Dataset.from_generator(read, tf.float32, []),
                "u": tf.data.Dataset.range(16).map(lambda _: tf.random_uniform([])),
                "v": tf.data.Dataset.range(16).map(lambda _: tf.random_uniform([])),
            }
            hook.iterator = tf.data.Dataset.zip(parts).repeat().batch(4, True).make_initializable_iterator()
            return dict(hook.iterator.get_next(), noise=noise)

        def model_fn(features, mode):
            vectors = tf.get_variable("vectors", [1], trainable=False)
            guess = vectors * tf.layers.dense(tf.stack([features[k] for k in sorted(features)], 1), 1)
            loss = tf.reduce_mean(tf.square(guess))
            update = tf.train.GradientDescentOptimizer(1e-5).minimize(loss, tf.train.get_global_step())
            return tf.estimator.EstimatorSpec(mode, guess, loss, update)

        hook = Start()
        config = tf.estimator.RunConfig(tf_random_seed=3)
        tf.estimator.Estimator(model_fn, config=config).train(input_fn, [hook], max_steps=9)
    """
    monkeypatch.chdir(tmp_path)
    command("port", "--out", "port", "--steps", 2, write(tmp_path / "old.py", script))
    monkeypatch.chdir(ROOT)
    batches = [*runpy.run_path(str(tmp_path / "port" / "inputs.py"))["train_input"]().take(8)]
    found = {key: np.concatenate([each[key] for each in batches]) for key in batches[0]}
    assert (found["twice"] == 2 * found["once"]).all() and (
        found["once"][:16] != np.arange(16)
    ).any()
    assert len({*found["noise"]}) == 32 and not {*found["u"]} & {*found["v"]}
    assert {*found["read"]} == {5, 10}
    assert json.loads((tmp_path / "port" / "checkpoint" / "tf1_names.json").read_text())[
        "loaded"
    ] == ["model/model/vectors"]


def test_loops_that_go_by_the_global_step_and_by_the_files_of_the_model_dir(tmp_path):
    rest = """
    import glob

    config = tf.estimator.RunConfig(sys.argv[1], save_checkpoints_steps=3)
    estimator, step = tf.estimator.Estimator(model_fn, config=config), 0
    while step < 9:
        estimator.train(lambda: rows().take(3), max_steps=9)
        step = estimator.evaluate(rows, 1)["global_step"]
        for ending in ("meta", "index", "data-00000-of-00001"):
            assert tf.gfile.Exists(f"{estimator.latest_checkpoint()}.{ending}")
    for index in sorted(glob.glob(sys.argv[1] + "/*-[1-9].index")):
        estimator.evaluate(rows, 1, checkpoint_path=index[:-6], name="each")
    """
    script, models = write(tmp_path / "old.py", HEAD + rest), tmp_path / "models"
    command("port", "--out", tmp_path / "port", "--steps", 1, script, models)
    assert not [*models.glob("*")]
    python("train.py", "--model_dir=run", cwd=tmp_path / "port")
    for folder in ("eval", "eval_each"):
        lines = (tmp_path / "port" / "run" / folder / "scores.jsonl").read_text().splitlines()
        assert [json.loads(each)["global_step"] for each in lines] == [3, 6, 9]


@pytest.mark.parametrize("verbose", [False, True])
def test_what_a_script_prints_goes_to_a_file_and_its_last_lines_explain_a_failure(
    verbose, tmp_path
):
    text = "import os, sys\nfor i in range(99): os.write(2, b'line %d\\n' % i)\nprint('why')\nsys.exit(3)"
    script = write(tmp_path / "loud.py", text)
    done = command("port", *["--verbose"] * verbose, "--out", tmp_path / "p", script, status=2)
    assert "line 98\nwhy\n" in done.stderr and ("line 0\n" in done.stderr) == verbose
    if not verbose:
        log = Path(re.search(r"goes to (.*\.log)\.", done.stderr)[1])
        assert "line 0\n" in log.read_text()
