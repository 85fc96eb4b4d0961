"""Updaters that run at once."""

import errno
import fcntl
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from attnix.files import write_text
from attnix.wheels import guard, refresh
from wheels.upstream import FLAKE, ROOT, fa2, fa3

PYTHONS = ("3.10", "3.11")


def pythons(lock):
    return {target["python"] for target in json.loads(lock.read_text())["targets"]}


@pytest.mark.parametrize("rounds", [2, pytest.param(50, marks=pytest.mark.full)])
def test_two_updaters_lose_no_target(upstream, server, update, lock, rounds):
    upstream.publish(fa2(), fa3(), fa2(abi="cp310"), fa2(abi="cp311"))
    script = [sys.executable, ROOT / "python/update_wheels.py", *upstream.flags, "--lock", lock]
    page, both, early = server.routes["/api/1"], threading.Barrier(2, timeout=60), []

    def answer_together(handler):
        """Both have read the lock by now, and go on to write it at the same moment."""
        early.append(handler)
        if len(early) <= 2:
            both.wait()
        handler.answer(*page)

    for number in range(rounds):
        server.routes["/api/1"] = page
        lock.unlink(missing_ok=True)
        assert number % 2 or update().code == 0
        early.clear()
        server.routes["/api/1"] = answer_together
        processes = [subprocess.Popen([*script, "--python", python]) for python in PYTHONS]
        assert [process.wait(120) for process in processes] == [0, 0]
        assert pythons(lock) == {FLAKE["python"], *PYTHONS}
        assert list(lock.parent.iterdir()) == [lock]


def test_nobody_writes_between_anothers_comparing_and_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "write_text", lambda *args: time.sleep(0.02) or write_text(*args))
    counter, link = tmp_path / "counter", tmp_path / "link"
    counter.write_text("0")
    link.symlink_to(counter)

    def increment(path):
        while True:
            old = path.read_text()
            if guard.replace_if_unchanged(path, old, str(int(old) + 1)):
                return

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(increment, [counter, link] * 6))
    assert (counter.read_text(), len(list(tmp_path.iterdir()))) == ("12", 2)


def test_the_one_that_starts_again_does_not_download_again(upstream, update, lock, monkeypatch):
    upstream.publish(fa2(), fa3(), fa2(abi="cp310"))
    upstream.publish(fa2(abi="cp311"), digest=False)
    others = []

    def slow_download(*_):
        others.append(update("--python", "3.10").code)
        return f"sha256-{'A' * 43}="

    monkeypatch.setattr(refresh, "prefetch", slow_download)
    assert (update("--python", "3.11").code, others) == (0, [0])
    assert pythons(lock) == {FLAKE["python"], *PYTHONS}


def test_a_holder_that_hangs_is_named_and_one_that_died_is_no_obstacle(
    upstream, update, lock, monkeypatch
):
    upstream.publish(fa2(), fa3())
    monkeypatch.setattr(guard, "_PATIENCE_SECONDS", 0.1)
    lock.parent.mkdir()
    with lock.with_name(f".{lock.name}.guard").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another updater has held" in update().err and not lock.exists()
    assert (update().code, list(lock.parent.iterdir())) == (0, [lock])


def test_a_file_system_without_locks(upstream, update, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    upstream.publish(fa2(), fa3())
    monkeypatch.setattr(fcntl, "flock", refuse)
    result = update()
    assert result.code == 0 and "one updater at a time" in result.err
