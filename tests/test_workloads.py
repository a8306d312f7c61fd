"""Unedited TF1 scripts, held against what real TensorFlow 1.15.5 made of them."""

import json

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


@pytest.mark.parametrize("workload", NAMES)
def test_matches_tf_1_15(workload, backend, tmp_path):
    result, found = train(workload, tmp_path / "run", [(backend, 8)])
    assert_same(found, variables(WORKLOADS / workload / "tf1" / "model.ckpt-8"), RTOL, ATOL)
    assert_same(result, recorded_result(workload), RTOL, ATOL)


@pytest.mark.parametrize("workload", ["bert", "projection", "resnet"])
def test_backend_can_change_in_mid_run(workload, tmp_path):
    found = train(workload, tmp_path / "a", [("modern", 2), ("legacy", 4), ("modern", 8)])
    wanted = train(workload, tmp_path / "b", [("legacy", 2), ("legacy", 4), ("legacy", 8)])
    for ours, theirs in zip(found, wanted):
        assert_same(ours, theirs, RTOL, ATOL)
