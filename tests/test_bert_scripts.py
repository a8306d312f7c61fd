"""BERT's own main scripts, unedited."""

import json

import pytest
from support import WORKLOADS, command, python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    python(WORKLOADS / "bert" / "make_task.py", folder)
    return folder


def flags(task, output, **more):
    given = dict(bert_config_file=task / "bert_config.json", output_dir=output, max_seq_length=24)
    return [f"--{name}={value}" for name, value in {**given, "train_batch_size": 8, **more}.items()]


def cola(task, output, **more):
    data = dict(task_name="cola", data_dir=task / "CoLA", vocab_file=task / "vocab.txt")
    return ["-m", "bert.run_classifier", *flags(task, output, do_train=True, **data, **more)]


def scores(output):
    lines = (output / "eval_results.txt").read_text().splitlines()
    return {name: float(value) for name, value in (line.split(" = ") for line in lines)}


@pytest.mark.parametrize("backend", ["modern", pytest.param("legacy", marks=pytest.mark.thorough)])
def test_run_classifier_learns(task, tmp_path, backend):
    more = dict(do_eval=True, do_predict=True, learning_rate=1e-3, num_train_epochs=20)
    command("run", "--backend", backend, *cola(task, tmp_path, **more))
    assert scores(tmp_path)["eval_accuracy"] >= 0.9
    assert len((tmp_path / "test_results.tsv").read_text().splitlines()) == 8


def test_run_pretraining(task, tmp_path):
    records, sizes = tmp_path / "corpus.tfrecord", ["--max_predictions_per_seq=4"]
    inputs = [f"--input_file={task / 'corpus.txt'}", f"--vocab_file={task / 'vocab.txt'}"]
    command(
        "run",
        "-m",
        "bert.create_pretraining_data",
        *inputs,
        f"--output_file={records}",
        "--max_seq_length=24",
        *sizes,
    )
    more = dict(
        do_train=True, do_eval=True, num_train_steps=5, num_warmup_steps=1, max_eval_steps=2
    )
    command(
        "run",
        "-m",
        "bert.run_pretraining",
        *flags(task, tmp_path, input_file=records, **more),
        *sizes,
    )
    assert scores(tmp_path)["global_step"] == 5


@pytest.mark.thorough
def test_run_squad(task, tmp_path):
    files = dict(train_file=task / "squad/train.json", predict_file=task / "squad/dev.json")
    more = dict(
        do_train=True, do_predict=True, num_train_epochs=1, max_query_length=6, doc_stride=8
    )
    command(
        "run",
        "-m",
        "bert.run_squad",
        *flags(task, tmp_path, vocab_file=task / "vocab.txt", **files, **more),
    )
    assert len(json.loads((tmp_path / "predictions.json").read_text())) == 4


def test_parity_with_dropout_on(task, tmp_path):
    assert command("parity", "--steps", 4, *cola(task, tmp_path)).stdout.startswith("SAME")
    assert not list(tmp_path.glob("*ckpt*"))
