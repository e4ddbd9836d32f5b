"""What a scorer that evaluates a reply can do, and what it cannot."""

import os
import socket
import sys

import pytest

from rollout import RolloutError
from rollout.rewards import confinement
from rollout.rewards.confinement import run_confined


def evaluated(text, packages=(), **names):
    return run_confined(lambda: eval(text, {"os": os, **names}), packages)


@pytest.mark.parametrize(
    "text",
    [
        "open(path, 'w').write('lost')",
        "len(open(path).read())",
        "os.write(descriptor, b'lost')",
        "os.remove(path) or 1",
        "os.chmod(path, 0) or 1",
        "os.system(f'rm {path}') == 0 or None",
        "os.fork()",
        "os.kill(parent, 0) or 1",
        "socket.socketpair() and 1",
        "len(bytearray(2**31))",
        "os._exit(0)",
        "exit(1)",
    ],
)
def test_a_reply_reaches_no_file_program_or_socket(tmp_path, text):
    (path := tmp_path / "kept").write_text("kept")
    with path.open("a") as file:
        assert evaluated(text, path=path, descriptor=file.fileno(), parent=os.getpid(), socket=socket) is None
    assert path.read_text() == "kept"


def test_it_computes_and_only_for_so_long(monkeypatch):
    assert evaluated("print('seen by nobody') or sum(range(10**5)) / 2") == 2499975000
    monkeypatch.setattr(confinement, "MOST_SECONDS", 1)
    assert evaluated("__import__('threading').Event().wait()") is None


def test_it_imports_only_from_the_named_packages(tmp_path, monkeypatch):
    (tmp_path / "lazy_scorer").mkdir()
    for name in ("__init__", "part", "__main__"):
        (tmp_path / f"lazy_scorer/{name}.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    text = "__import__('lazy_scorer.part').part.VALUE"
    assert evaluated(text) is None and "lazy_scorer" not in sys.modules
    assert evaluated(text, ["lazy_scorer"]) == 7
    assert evaluated("__import__('lazy_scorer.__main__').VALUE", ["lazy_scorer"]) is None
    assert evaluated("__import__('lazy_scorer.absent').VALUE", ["lazy_scorer"]) is None


def test_where_it_cannot_be_confined_it_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(confinement, "SYSTEM_CALLS", {})
    with pytest.raises(RolloutError, match="cannot be scored safely"):
        evaluated("path.touch()", path=tmp_path / "ran")
    assert not (tmp_path / "ran").exists()
