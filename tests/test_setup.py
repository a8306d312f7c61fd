"""`tpu-compat setup --tf1`, with shell scripts in place of Python 3.7, pip and the installers."""

import os
import shutil

import pytest
from support import write

from tpu_compat import cache
from tpu_compat.cli.main import main

# It answers what set-up asks of an interpreter, and copies itself to make an environment.
PYTHON = """\
#!/bin/sh
here=${0%/*}
case "$*" in
    *version_info*) echo VERSION ;;
    *"import tensorflow"*) cat "$here/tensorflow" ;;
    "-m venv "*) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
    "-m pip "*tensorflow==1.15.5*protobuf*) [ -z "$PIP_FAILS$PYTHONPATH" ] && echo ${GOT:-1.15.5} > "$here/tensorflow" ;;
esac
"""
INSTALLER = """\
#!/bin/sh
echo "$*" > "$HOME/asked"
for word; do case $word in /*) "$HOME/download" -m venv "$word" ;; esac; done
"""


def program(path, text):
    write(path, text).chmod(0o755)


def python(path, version="3 7"):
    program(path, PYTHON.replace("VERSION", version))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A machine with no Python 3.7 and no installer."""
    python(tmp_path / "bin" / "python3", "3 12")
    for tool in ("cat", "cp", "mkdir"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    for name in ("PYENV_ROOT", "XDG_CACHE_HOME", cache.VARIABLE):
        monkeypatch.delenv(name, raising=False)
    for name, value in dict(HOME=tmp_path, PATH=tmp_path / "bin", PYTHONPATH=tmp_path).items():
        monkeypatch.setenv(name, str(value))
    return tmp_path


def builds():
    return [path for path in cache.entry(".tf1-builds").iterdir() if path.is_dir()]


@pytest.mark.parametrize("place", ["bin/python3.7", ".pyenv/versions/3.7.9/bin/python"])
def test_a_python_3_7_that_is_there_is_used(place, home, capsys):
    program(home / "bin" / "python3.7", "#!/bin/sh\nexit 127\n")  # as pyenv's shim does
    python(home / place)
    assert main(["setup", "--tf1"]) == 0
    interpreter = home / ".cache" / "tpu_compat" / "tf1" / "bin" / "python"
    assert f"{interpreter} -m pip install" in capsys.readouterr().out and interpreter.exists()
    made = builds()
    assert main(["setup", "--tf1"]) == 0
    assert "already" in capsys.readouterr().out and builds() == made


@pytest.mark.parametrize(
    ("tool", "asked"),
    [("uv", "--python 3.7"), ("conda", "conda-forge python=3.7"), ("micromamba", "python=3.7")],
)
def test_an_installer_fetches_it_where_the_python_at_hand_has_no_venv(tool, asked, home):
    program(home / "bin" / "python3.7", '#!/bin/sh\n[ "$1" = -I ] && echo 3 7\n')
    python(home / "download")
    program(home / "bin" / tool, INSTALLER)
    assert main(["setup", "--tf1"]) == 0
    assert asked in (home / "asked").read_text()


def test_without_any_it_says_what_to_install(capsys):
    assert main(["setup", "--tf1"]) == 2
    assert "conda or micromamba" in capsys.readouterr().err
    assert not os.path.lexists(cache.entry("tf1"))


@pytest.mark.parametrize(
    ("fault", "message"), [("PIP_FAILS", "pip could not install"), ("GOT", "cannot load")]
)
def test_a_failure_leaves_nothing_behind(fault, message, home, monkeypatch, capsys):
    python(home / "bin" / "python3.7")
    monkeypatch.setenv(fault, "2.0")
    assert main(["setup", "--tf1"]) == 2
    assert message in capsys.readouterr().err
    assert not os.path.lexists(cache.entry("tf1")) and not builds()


def test_an_environment_is_mended_with_the_users_packages_in_it(home):
    python(home / "bin" / "python3.7")
    main(["setup", "--tf1"])
    added = write(cache.entry("tf1") / "lib" / "package.py", "mine")
    version = write(cache.entry("tf1") / "bin" / "tensorflow", "2.11.0")
    assert main(["setup", "--tf1"]) == 0
    assert added.exists() and version.read_text() == "1.15.5\n"


def test_a_broken_environment_stays_until_a_new_one_works(home, monkeypatch):
    python(home / "bin" / "python3.7")
    main(["setup", "--tf1"])
    [old] = builds()
    (cache.entry("tf1") / "bin" / "python").unlink()
    (cache.entry(".tf1-builds") / "killed").mkdir()
    with monkeypatch.context() as failing:
        failing.setenv("PIP_FAILS", "1")
        assert main(["setup", "--tf1"]) == 2 and builds() == [old]
    assert main(["setup", "--tf1"]) == 0
    assert builds() == [cache.entry("tf1").resolve().parent] != [old]


def test_what_it_must_not_or_cannot_write_to_is_refused(home, monkeypatch, capsys):
    with cache.making("tf1") as folder:
        folder.mkdir()
        assert main(["setup", "--tf1"]) == 2 and "Another" in capsys.readouterr().err
    monkeypatch.setenv(cache.VARIABLE, str(home / "elsewhere"))
    mine = write(home / "elsewhere" / "tf1" / "notes", "mine")
    assert main(["setup", "--tf1"]) == 2 and "Move it away" in capsys.readouterr().err
    monkeypatch.setenv(cache.VARIABLE, str(mine))
    assert main(["setup", "--tf1"]) == 2 and cache.VARIABLE in capsys.readouterr().err
    assert mine.read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["setup"], "Say what to set up"),
        (["parity", "--tf1", "train.py"], "tpu-compat setup --tf1"),
        (["parity", "--tf1", "--replicas", "2", "train.py"], "no effect with --tf1"),
        (["parity", "--tf1", "--against", "file", "train.py"], "--tf1 has no effect"),
    ],
)
def test_mistakes_on_the_command_line(words, message, capsys):
    assert main(words) == 2
    assert message in capsys.readouterr().err
