"""`tpu-compat check --entry SCRIPT`: what is certain to stop a script comes first."""

import json
import sys

import pytest
from support import command, write

from tpu_compat.cli.main import main
from tpu_compat.tf1.audit import libraries

TF1 = "import tensorflow as tf\ntf.placeholder\n"


def check(capsys, *words, status=1):
    assert main(["check", *map(str, words), "--json"]) == status
    return json.loads(capsys.readouterr().out)["findings"]


def places(findings, reach):
    return [
        (each["file"].rpartition("/")[2], each["line"])
        for each in findings
        if each["reach"] == reach and each["severity"] == "error"
    ]


def test_the_first_blocker_listed_is_the_one_that_a_run_meets(tmp_path, capsys):
    script = write(
        tmp_path / "train.py",
        """\
        import tensorflow as tf
        from nets import tower

        def model_fn(features, labels, mode):
            if mode == "infer":
                return tf.no_such_export()
            return tower.build(features)

        def main(_):
            tf.estimator.Estimator(model_fn).train(lambda: (tf.zeros([2, 2]), None))

        if __name__ == "__main__":
            tf.app.run()
        """,
    )
    write(tmp_path / "nets" / "__init__.py", "")
    write(
        tmp_path / "nets" / "tower.py",
        """\
        import tensorflow as tf
        from . import zoo

        def build(x):
            return tf.layers.dense(x, 2, activaton=tf.nn.relu)
        """,
    )
    write(tmp_path / "nets" / "zoo.py", "import cPickle\n")
    write(tmp_path / "another_tool.py", f"{TF1}tf.no_such_name\n")
    found = check(capsys, "--entry", script, tmp_path)
    assert places(found, "certain") == [("zoo.py", 1)] == places(found[:1], "certain")
    assert places(found, "possible") == [("tower.py", 5), ("train.py", 6)]
    assert places(found, "unreached") == [("another_tool.py", 3)]
    assert 'zoo.py", line 1' in command("run", script, status=1).stderr

    assert main(["check", "--entry", str(script)]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert "always takes" in lines[0] and "Use pickle" in lines[1]
    assert lines[-1].endswith(f"1 of the errors will stop {script}.")


def test_calls_are_followed_through_app_run_and_an_estimator(tmp_path, capsys):
    script = write(
        tmp_path / "train.py",
        """\
        import tensorflow as tf

        class Tower:
            def build(self, x):
                return tf.layers.dense(x, 2, activaton=tf.nn.relu)

        def model_fn(features, labels, mode):
            return Tower().build(features)

        def main(_):
            tf.estimator.Estimator(model_fn).train(lambda: (tf.zeros([2, 2]), None))
            for i in xrange(3):
                print(unicode(i))

        tf.app.run()
        """,
    )
    found = check(capsys, "--entry", script)
    assert places(found, "certain") == [("train.py", 5), ("train.py", 12)]
    assert "Is `activation` meant?" in found[0]["message"]
    assert places(found, "possible") == [("train.py", 13)]


@pytest.mark.parametrize(
    "handler, certain",
    [
        ("except ImportError:\n    kfac = None", []),
        ("except ImportError:\n    from tensorflow.contrib import gone_too", [5]),
        ("except ImportError:\n    raise SystemExit('install it')", [3]),
        ("except KeyError:\n    pass", [3]),
    ],
)
def test_a_try_shields_only_what_it_recovers_from(tmp_path, capsys, handler, certain):
    text = f"import tensorflow as tf\ntry:\n    from tensorflow.contrib import gone\n{handler}\n"
    script = write(tmp_path / "train.py", text)
    found = check(capsys, "--entry", script, status=int(bool(certain)))
    assert [line for _, line in places(found, "certain")] == certain


def test_missing_modules_get_their_own_advice(tmp_path, capsys):
    write(tmp_path / "protos" / "__init__.py", "")
    write(tmp_path / "pkg" / "__init__.py", "")
    write(tmp_path / "pkg" / "sibling.py", "")
    write(tmp_path / "pkg" / "first.py", "import sibling\n")
    text = "import no_such_library\nfrom protos import model_pb2\nimport pkg.first\n"
    found = check(capsys, "--entry", write(tmp_path / "train.py", text))
    for each, advice in zip(found, ("Install it", "protoc", "Python 2 found"), strict=True):
        assert each["reach"] == "certain" and advice in each["message"]


def test_errors_that_the_script_cannot_reach_do_not_fail_it(tmp_path, capsys):
    script = write(tmp_path / "train.py", TF1)
    write(tmp_path / "old.py", "print 'hello'\n")
    found = check(capsys, tmp_path, "--entry", script, status=0)
    assert places(found, "unreached") == [("old.py", 1)]
    assert main(["check", "--entry", str(tmp_path / "absent.py")]) == 2
    assert main(["check", "--entry", str(script), "--tpu", "v5e:2x4", str(script)]) == 2


def test_keywords_are_held_against_signatures(tmp_path, capsys):
    write(
        tmp_path / "model.py",
        """\
        import tensorflow as tf
        tf.reduce_sum(tf.placeholder(tf.float32), keep_dims=True, reduction_indices=0)
        tf.nn.conv2d(1, filter=2, strides=3, padding=4, use_cudnn_on_gpu=True)
        tf.contrib.layers.layer_norm(1, begin_norm_axis=-1)
        tf.contrib.layers.layer_norm(1, epsilon=1e-6)
        tf.concat(concat_dim=0, values=[])
        def build(layers):
            return tf.train.AdamOptimizer(learning_rate=1, beta_1=0.9)
        """,
    )
    found = check(capsys, tmp_path)
    assert [each["line"] for each in found] == [5, 6, 8]
    assert "took none in TF 1.15" in found[1]["message"] and "`beta1`" in found[2]["message"]


def test_python_2_is_noticed_unless_the_file_allows_for_it(tmp_path, capsys):
    write(
        tmp_path / "old.py",
        "import sys, itertools\nxrange(3)\n{}.iteritems()\nsys.maxint\nitertools.izip\n",
    )
    write(
        tmp_path / "both.py",
        """\
        import six
        from six.moves import xrange
        xrange(3), six.iteritems({})
        text = unicode if six.PY2 else str
        try:
            import cPickle as pickle
        except ImportError:
            import pickle
        """,
    )
    found = check(capsys, tmp_path)
    assert [(each["file"][-6:], each["line"]) for each in found] == [
        ("old.py", line) for line in (2, 3, 4, 5)
    ]


def test_a_name_is_blamed_on_the_release_that_lacks_it(tmp_path, capsys):
    uses = "tf.pack([])\ntf.nn.rnn_cell.LSTMCel\ntf.contrib.ffmpeg.decode_audio(1)\n"
    write(tmp_path / "model.py", TF1 + uses)
    pack, cell, audio = (each["message"] for each in check(capsys, tmp_path))
    assert "not in TF 1.15 either" in pack and "Is LSTMCell meant?" in cell
    assert "decode_wav" in audio and "either" not in audio


@pytest.mark.parametrize("installed, count", [("0.16.1", 1), ("0.15.0", 0), ("0.12.0", 0)])
def test_the_hub_release_that_has_module_is_named(tmp_path, capsys, monkeypatch, installed, count):
    monkeypatch.setattr(libraries, "_version", lambda distribution: installed)
    write(tmp_path / "model.py", "import tensorflow_hub as hub\nhub.Module('x'), hub.load('x')\n")
    found = check(capsys, tmp_path, status=count)
    assert ["tensorflow-hub==0.15.0" in each["message"] for each in found] == [True] * count


def test_a_command_is_followed_into_its_own_package_and_no_other(tmp_path, capsys, monkeypatch):
    site = tmp_path / "site-packages"
    script = write(tmp_path / "bin" / "toy-trainer", "import other_library, toy_project\n")
    write(site / "toy-1.dist-info" / "RECORD", "../bin/toy-trainer,,\ntoy_project/__init__.py,,\n")
    write(site / "toy_project" / "__init__.py", "import urllib2\n")
    write(site / "other_library" / "__init__.py", "\nimport urllib2\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(site)])
    assert places(check(capsys, "--entry", script), "certain") == [("__init__.py", 1)]


def test_a_private_name_is_judged_where_the_import_finds_it(tmp_path, capsys):
    write(
        tmp_path / "video.py",
        """\
        from tensorflow.python.ops import summary_op_util
        try:
            from tensorflow.python.distribute import summary_op_util as moved
        except ImportError:
            moved = summary_op_util
        moved.skip_summary()
        summary_op_util.skip_summary()
        """,
    )
    (found,) = check(capsys, tmp_path)
    assert found["line"] == 7 and "no function or class of TF 1.15" in found["message"]
