"""Generated TF1 programs on both backends, judged by a live TF 1.15."""

import subprocess

import pytest
from generated import models, mutation, mutator, noisy, program, sessions, updates
from generated.judge import BACKENDS, PORT, Judge
from support import ROOT, tf1_python

needs_tf1 = pytest.mark.skipif(
    not tf1_python(), reason="no TF 1.15 interpreter; see docs/development.md"
)
SMALL = """
import json, sys
import numpy as np
import tensorflow as tf

def model_fn(features, mode):
    w = tf.get_variable("w", initializer=[0.3, 0.6])
    loss = tf.reduce_sum(tf.square(w - features))
    if mode == "train":
        optimizer = tf.train.AdamOptimizer(0.01, beta2=0.999)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss, tf.train.get_global_step()))
    return tf.estimator.EstimatorSpec(mode, loss=loss)

def input_fn():
    return tf.data.Dataset.from_tensors([0.4, 0.5]).repeat()

estimator = tf.estimator.Estimator(model_fn, sys.argv[1]).train(input_fn, steps=4)
print(json.dumps({"loss": float(estimator.evaluate(input_fn, steps=1)["loss"])}))
"""


@pytest.fixture(scope="module")
def judge():
    with Judge(tf1_python()) as judge:
        yield judge


@needs_tf1
@pytest.mark.slow
@pytest.mark.xla
@pytest.mark.parametrize("seed", range(8))
def test_both_backends_match_tf_1_15(judge, seed):
    verdict = judge.verdict(program.source(seed))
    if verdict.discarded:
        pytest.skip(f"TF 1.15 is no judge of a program that is {verdict.discarded}")
    assert not verdict.faults, "\n".join(verdict.faults)


@needs_tf1
@pytest.mark.slow
def test_ports_match_tf_1_15_and_a_wrong_one_is_caught():
    with Judge(tf1_python(), [PORT]) as judge:
        for seed in (0, 4):
            verdict = judge.verdict(program.source(seed))
            assert not verdict.faults and not verdict.unported, (seed, verdict)
        [first, *_] = judge.verdict(SMALL, SMALL.replace("0.01,", "0.01001,")).faults
        assert first.startswith("port: trained, w:")


@needs_tf1
@pytest.mark.slow
def test_a_port_fails_against_its_programs_mutants():
    with mutation.Laboratory(tf1_python()) as laboratory:
        trial = laboratory.trial(3, count=3)
    assert not (trial.discarded or trial.alarm), trial
    assert len(trial.mutants) == 3 and not trial.survivors


@needs_tf1
@pytest.mark.slow
def test_session_programs_match_tf_1_15_and_tf2s_variables_do_not():
    with sessions.SessionJudge(tf1_python()) as judge:
        for seed in range(12):
            assert not judge.verdict(sessions.source(seed)).faults, seed
        source = sessions.source(0)
        resources = "as tf\ntf.enable_resource_variables()\n"
        assert judge.verdict(source, source.replace("as tf\n", resources)).faults


def test_a_mutant_differs_in_one_line_and_every_kind_has_some():
    source = noisy.source(3)
    for kind in mutator.KINDS:
        found = list(mutator.mutants(source, kind, seed=0))
        assert found, kind
        for mutant in found:
            compile(mutant.source, "program.py", "exec")
            assert sum(map(str.__ne__, source.split("\n"), mutant.source.split("\n"))) == 1


def test_every_part_is_drawn_and_every_program_is_python():
    sources = [program.source(seed) for seed in range(500)]
    drawn = {
        part
        for source in sources
        for part in compile(source, "program.py", "exec")
        .co_consts[0]
        .rstrip(".")
        .replace(",", "")
        .split()
    }
    tables = [models.EMBEDDINGS, models.RECURRENCES, models.FEEDFORWARD, models.BLOCKS]
    tables += [updates.SCHEDULES, updates.OPTIMIZERS, updates.GRADIENTS, updates.RULES]
    tables += [updates.EXTRAS, program.BATCHES, program.TRAININGS]
    assert {name for table in tables for name in table} <= drawn


@needs_tf1
def test_a_seed_gives_the_same_program_on_python_3_7():
    words = [tf1_python(), "-m", "generated", "show", "7"]
    done = subprocess.run(words, cwd=ROOT / "tests", capture_output=True, text=True, check=True)
    assert done.stdout == program.source(7)


@needs_tf1
@pytest.mark.slow
def test_planted_faults_are_caught(judge):
    verdict = judge.verdict(SMALL)
    assert not verdict.discarded and not verdict.faults
    for right, wrong, sign in [
        ("0.01,", "0.01001,", "step 4, w:"),
        ("0.999", "0.99899", "step 4, w/Adam_1:"),  # a slot of about 1e-4, off by 1%
        ('"w"', '"v"', "step 0, names:"),
        ("steps=4", "steps=5", "saved steps:"),
        ("loss=loss)", "loss=loss + 1e-4)", "results, loss:"),
        ("steps=1", "steps=0", "failed:"),
    ]:
        faults = judge.verdict(SMALL, SMALL.replace(right, wrong)).faults
        for backend in BACKENDS:
            assert any(fault.startswith(f"{backend}: {sign}") for fault in faults), (wrong, faults)


@needs_tf1
@pytest.mark.slow
def test_programs_that_tf_1_15_cannot_judge_are_discarded(judge):
    unrepeatable = "tf.py_func(lambda: np.float32(np.random.rand()), [], tf.float32)"
    assert judge.verdict(SMALL.replace("w - features", f"w - {unrepeatable}")).discarded == "racy"
    # 40 values last through Estimator's run and the reruns with one thread, but no further.
    once = "tf.py_func(lambda left=[np.float32(0)] * 40: left.pop(), [], tf.float32)"
    assert judge.verdict(SMALL.replace("w - features", f"w - {once}")).discarded == "racy"
    assert judge.verdict(SMALL.replace("w - features", f"w - {once.replace('40', '2')}")).faults
    chaotic = SMALL.replace("w - features", "tf.sin(1e5 * w)")
    assert judge.verdict(chaotic).discarded == "ill conditioned"


@needs_tf1
@pytest.mark.slow
def test_a_half_step_of_tf_1_15_is_left_out_and_the_whole_ones_are_judged(judge):
    ending = SMALL.replace("repeat()", "repeat(2)")
    assert not judge.verdict(ending).half_step
    counting = ending.replace("train_op=", "train_op=tf.group(tf.assign_add(tf.Variable(0), 1), ")
    counting = counting.replace("_step()))", "_step())))")
    verdict = judge.verdict(counting)
    assert verdict.half_step and not verdict.discarded and not verdict.faults
    assert judge.verdict(counting, counting.replace("0.01,", "0.01001,")).faults
