"""`tpu-compat setup --contrib`, with a small wheel in place of Google's."""

import hashlib
import zipfile

import pytest

from tpu_compat import cache
from tpu_compat.cli.main import main
from tpu_compat.tf1.wheel import fetch

KEPT = ["tensorflow_core/contrib/rnn/__init__.py", "tensorflow-1.15.5.dist-info/LICENSE"]


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    path = tmp_path / "index" / fetch.FILENAME
    path.parent.mkdir()
    with zipfile.ZipFile(path, "w") as archive:
        for name in [*KEPT, "tensorflow_core/contrib/rnn/_kernel.so"]:
            archive.writestr(name, "")
        about = "tensorflow-1.15.5.dist-info"
        archive.writestr(
            f"{about}/METADATA", "Metadata-Version: 2.1\nName: tensorflow\nVersion: 1.15.5"
        )
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0")
    monkeypatch.setattr(fetch, "SHA256", hashlib.sha256(path.read_bytes()).hexdigest())
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "my cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(path.parent))
    return path


def unpacked():
    folder = cache.entry("contrib")
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_pip_fetches_it_once_by_the_users_settings(wheel, capsys):
    assert main(["setup", "--contrib"]) == 0
    wheel.unlink()
    assert main(["setup", "--contrib"]) == 0
    assert unpacked() == set(KEPT) and "already" in capsys.readouterr().out
    assert not list(cache.entry("").rglob("*.whl"))


def test_with_no_index_the_message_names_the_other_way(wheel, tmp_path, capsys):
    carried = wheel.rename(tmp_path / "carried.whl")
    assert main(["setup", "--contrib"]) == 2
    assert "--wheel FILE" in capsys.readouterr().err and not fetch.is_ready()
    assert main(["setup", "--contrib", "--wheel", str(carried)]) == 0
    assert unpacked() == set(KEPT)


def test_a_wrong_file_changes_nothing(wheel, tmp_path, capsys):
    assert main(["setup", "--contrib", "--wheel", str(wheel)]) == 0
    wheel.write_bytes(wheel.read_bytes()[:-1])
    for words, said in {
        ("--contrib", "--wheel", str(wheel)): "SHA-256",
        ("--contrib", "--wheel", str(tmp_path)): "Cannot read",
        ("--wheel", str(wheel)): "goes with --contrib",
    }.items():
        assert main(["setup", *words]) == 2
        assert said in capsys.readouterr().err
    assert unpacked() == set(KEPT)


def test_an_interrupted_unpacking_leaves_nothing_in_use(wheel, monkeypatch):
    def half(archive, folder, names):
        archive.extract(KEPT[0], folder)
        raise KeyboardInterrupt

    monkeypatch.setattr(zipfile.ZipFile, "extractall", half)
    with pytest.raises(KeyboardInterrupt):
        main(["setup", "--contrib", "--wheel", str(wheel)])
    assert not fetch.is_ready() and not list(cache.entry("").rglob("*.py"))
