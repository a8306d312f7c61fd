"""Finding and wiring settings, with a stand-in for the compiler that writes the numbers in."""

import runpy
import subprocess
import sys
import types

import pytest

from tpu_compat.porting.settings import fitting, search
from tpu_compat.porting.settings.search import Search

RUNS = [{"a": 6, "b": 4, "r": 0.1}, {"a": 7, "b": 6, "r": 0.07}, {"a": 34, "b": 11, "r": 0.3}]


@pytest.mark.parametrize(
    "formula",
    [
        "a",
        "float(b)",
        "1 - r",
        "3 * a",
        "b + 5",
        "2 * a * b",
        "a // b",
        "0.5 * r",
        "int(100 / b * a)",
    ],
)
def test_the_formula_behind_a_literal_is_found(formula):
    values = [eval(formula, dict(run)) for run in RUNS]
    assert fitting.fit(values, RUNS, ["int(100 / b * a)"]) == formula


def test_a_number_that_no_formula_gives_is_not_guessed():
    assert fitting.fit([min(run["a"], 10) for run in RUNS], RUNS, []) is None


def test_a_formula_that_stood_still_is_moved_before_its_setting_is_offered(tmp_path):
    def write_warm_up(settings, folder):
        return write(
            {**settings, "steps": f"{settings['steps']}, {int(settings['steps'] * 0.002)}"}, folder
        )

    first = {**FIRST, "steps": 10}
    write_warm_up(first, tmp_path)
    settings = types.SimpleNamespace(values=first, variable=["steps"], params=set())

    def again(changes, folder, only_data):
        return write_warm_up(first | changes, folder) | first | changes

    Search(tmp_path, settings, ["int(steps * 0.002)"], [], again, tmp_path / "more").wire(
        ["steps"], [], set()
    )
    assert "FLAGS.steps, int(FLAGS.steps * 0.002)" in (tmp_path / "train.py").read_text()


MODEL = '''
"""The model."""

import math


class Block:
    def __init__(self, **kwargs):
        super().__init__()

    def call(self):
        # A comment that stays.
        return {scale}


class Model:
    def __init__(self, width={width}, units={units}, capped={capped}, **kwargs):
        super().__init__()
        self.block, self.sizes = Block(), [width, units, capped]

    def call(self):
        return [*self.sizes, math.floor({area}), self.block.call(){extra}]


def build_model():
    """The model."""
    return Model(name="model")
'''
INPUTS = '''
"""The inputs."""

import os

BATCH = {batch}
TABLE = [{table}]


def train_input():
    """Its rows."""
    return os.sep, BATCH * 2
'''
TRAIN = '''
"""Trains."""

import argparse

import inputs
from model import build_model

FLAGS = argparse.Namespace()


def main(loop):
    loop.parse_flags(FLAGS, __doc__)
    return build_model().call(), (inputs.train_input, {steps})
'''
FIRST = dict(width=5, scale=0.5, capped=3, depth=1, batch=8, table=2, steps=100, unused=7)


def write(settings, folder):
    width = settings["width"]
    numbers = {
        **settings,
        "units": 2 * width,
        "area": width * width,
        "extra": ", 0" * settings["depth"],
    }
    numbers["capped"] = min(settings["capped"], 6)
    for name, text in (("model", MODEL), ("inputs", INPUTS), ("train", TRAIN)):
        (folder / f"{name}.py").write_text(text.format(**numbers))
    return settings


def test_a_setting_is_offered_only_where_it_changes_all_that_it_changed(tmp_path):
    write(FIRST, tmp_path)
    settings = types.SimpleNamespace(values=FIRST, variable=[*FIRST], params=set())
    search = Search(
        tmp_path,
        settings,
        [],
        [],
        lambda changes, folder, only_data: write(FIRST | changes, folder),
        tmp_path / "more",
    )
    offered = search.wire([*FIRST], [], set())
    assert [*offered.defaults] == ["width", "scale", "batch", "steps"]
    assert sorted(offered.unwired) == ["capped", "depth", "table"]
    assert "# A comment that stays." in (tmp_path / "model.py").read_text()
    use = """if True:
        import types, train
        def parse_flags(flags, about, fixed):
            print(fixed)
            vars(flags).update(width=7, scale=0.25, batch=3, steps=9)
        sizes, (rows, steps) = train.main(types.SimpleNamespace(parse_flags=parse_flags))
        print(sizes, rows()[1], steps)
    """
    printed = subprocess.check_output([sys.executable, "-c", use], cwd=tmp_path, text=True)
    assert printed == "['capped', 'depth', 'table', 'unused']\n[7, 14, 3, 49, 0.25, 0] 6 9\n"
    model = runpy.run_path(str(tmp_path / "model.py"))["Model"]
    assert model(width=10).call()[:4] == [10, 20, 3, 100]
    assert (
        "capped" not in model.__init__.__code__.co_varnames[: model.__init__.__code__.co_argcount]
    )


@pytest.mark.parametrize("of_data", [{"batch"}, {"width", "steps"}, None])
def test_settings_that_change_the_prepared_data_are_found_without_writing_ports(of_data, tmp_path):
    """With None, the script prepares other data in each run."""
    names, written = ["width", "scale", "batch", "steps"], []

    def again(changes, folder, only_data):
        if of_data is None or of_data & changes.keys():
            (folder / search.OTHER_DATA).touch()
        elif not only_data:
            written.append(write(FIRST | changes, folder))
        return FIRST | changes

    write(FIRST, tmp_path)
    settings = types.SimpleNamespace(values=FIRST, variable=names, params=set())
    offered = Search(tmp_path, settings, [], [], again, tmp_path / "more").wire(names, [], set())
    assert {*offered.unwired} == (of_data or {*names}) == {*names} - offered.defaults.keys()
    assert len(written) == (2 if of_data else 0)


def test_other_values_leave_a_small_count_above_one(tmp_path):
    def again(changes, folder, only_data=False):
        now = FIRST | changes
        count = int(40 * now["scale"] / now["batch"])
        steps = count if count > 1 else "None"
        return write(now | {"steps": steps}, folder) | now

    again({}, tmp_path)
    names = ["batch", "scale"]
    settings = types.SimpleNamespace(values=FIRST, variable=names, params=set())
    searching = Search(
        tmp_path, settings, ["int(40 * scale / batch)"], [], again, tmp_path / "more"
    )
    assert {*searching.wire(names, [], set()).defaults} == {*names}
