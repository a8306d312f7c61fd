"""Unedited TF1 scripts, held against what real TensorFlow 1.15.5 made of them."""

import collections
import json

import numpy as np
import pytest
from support import (
    WORKLOADS,
    assert_same,
    recorded_result,
    run_script,
    start_from_recording,
    variables,
)

NAMES = sorted(path.parent.name for path in WORKLOADS.glob("*/tf1"))
RTOL, ATOL = 1e-3, 2e-5


def train(workload, model_dir, stages):
    start_from_recording(workload, model_dir)
    for backend, steps in stages:
        words = ["--model_dir", model_dir, "--steps", steps]
        _, printed = run_script(WORKLOADS / workload / "train.py", *words, backend=backend)
    return json.loads(printed.splitlines()[-1]), variables(model_dir / "model.ckpt-8")


def recorded(workload, step):
    return variables(WORKLOADS / workload / "tf1" / f"model.ckpt-{step}")


def differing(start, found, expected):
    """The variables that miss by more than a part of their own change.

    ATOL alone would pass many of Adam's slots even if they never moved. A variable whose gradient is
    zero in exact arithmetic moves by round-off, so it is held to the largest change of its kind.
    """
    assert found.keys() == expected.keys()
    moves = {name: np.abs(expected[name] - start[name]).max() for name in expected}
    largest = collections.defaultdict(float)
    for name, move in moves.items():
        largest[kind(name)] = max(largest[kind(name)], move)
    return [
        name
        for name, move in moves.items()
        if found[name].shape != expected[name].shape
        or not np.allclose(
            found[name],
            expected[name],
            RTOL,
            min(ATOL, max(1e-2 * move, round_off(name) * largest[kind(name)])),
        )
    ]


def round_off(name):
    return 1e-5**2 if kind(name) == "adam_v" else 1e-5  # That slot holds squares.


def kind(name):
    return name.rpartition("/")[2]


def test_a_slot_that_never_moved_is_caught():
    start, end = recorded("bert", 0), recorded("bert", 8)
    moved = {name for name in end if np.any(end[name] != start[name])}
    unseen = moved - set(differing(start, start, end))
    # The softmax cancels a key's bias, so its gradient and slots are round-off.
    assert len(moved) > 120 and all("key/bias" in name for name in unseen), unseen


@pytest.mark.xla
@pytest.mark.parametrize("workload", NAMES)
@pytest.mark.parametrize("backend", [pytest.param("legacy", marks=pytest.mark.slow), "modern"])
def test_matches_tf_1_15(workload, backend, tmp_path):
    result, found = train(workload, tmp_path / "run", [(backend, 8)])
    assert not differing(recorded(workload, 0), found, recorded(workload, 8))
    assert_same(result, recorded_result(workload), RTOL, ATOL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "workload",
    [
        "projection",
        pytest.param("bert", marks=pytest.mark.thorough),
        pytest.param("resnet", marks=pytest.mark.thorough),
    ],
)
def test_backend_can_change_in_mid_run(workload, tmp_path):
    result, found = train(workload, tmp_path / "a", [("modern", 2), ("legacy", 4), ("modern", 8)])
    wanted, expected = train(
        workload, tmp_path / "b", [("legacy", 2), ("legacy", 4), ("legacy", 8)]
    )
    assert not differing(recorded(workload, 0), found, expected)
    assert_same(result, wanted, RTOL, ATOL)
