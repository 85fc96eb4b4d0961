import json
import os
import socket
from types import SimpleNamespace

import pytest

from attnix.wheels import find as find_command
from attnix.wheels import update as update_command
from attnix.wheels import web
from wheels.upstream import Server, Upstream, index_text


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Fail a test that would reach the default addresses, before it does."""
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"a test tried to reach {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", ",".join(filter(None, ["127.0.0.1", os.getenv("no_proxy")])))
    monkeypatch.delenv("GITHUB_TOKEN", raising=False)
    monkeypatch.delenv("ATTNIX_PYTHON", raising=False)
    monkeypatch.setattr(web, "_RETRY_PAUSES", [0.001 for _ in web._RETRY_PAUSES])


@pytest.fixture
def server():
    server = Server()
    yield server
    server.close()


@pytest.fixture
def upstream(server):
    return Upstream(server)


@pytest.fixture
def call(capsys):
    def call(main, *args):
        code = main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return call


@pytest.fixture
def find(call, tmp_path):
    """Run the finder on a list of wheels, or on the index at a path or URL."""

    def find(index, flags):
        if isinstance(index, list):
            (tmp_path / "index.md").write_text(index_text(index))
            index = tmp_path / "index.md"
        result = call(find_command.main, "--index", index, *flags.split())
        if "--json" in flags and result.out:
            result.json = json.loads(result.out)
            result.matches = [f"{w['release']}/{w['file']}" for w in result.json["matches"]]
        return result

    return find


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "locks" / "flash-attn.json"


@pytest.fixture
def update(call, upstream, lock):
    return lambda *flags: call(update_command.main, *upstream.flags, "--lock", lock, *flags)
