"""Runs each test that takes `backend` once for every `--backend`."""

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        metavar="NAME",
        help="cpu, cpu-<instruction set>, cuda, mps or an emulator; may be repeated "
        "(default: cpu, the default emulators and this machine's GPU)",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "large: counts as `full` when the backend is an emulator")


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    from ops import backends  # imports torch, which most other tests do without

    names = metafunc.config.getoption("backend") or backends.default_names()
    metafunc.parametrize("backend", names, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("large"):
            from ops import backends

            if backends.is_emulator(item.callspec.params["backend"]):
                item.add_marker(pytest.mark.full)


@pytest.fixture
def backend(request, monkeypatch):
    from ops import backends

    return backends.activate(request.param, monkeypatch)
