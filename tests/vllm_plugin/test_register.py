"""What the plugin decides before it touches vLLM's backends."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from builder.projects import REPOSITORY

from attnix.build.manifest import load_manifest
from paged_attention.vllm import VARIABLE, register


@pytest.fixture
def vllm(monkeypatch):
    module = mock.Mock(__version__="0.32.0+cpu")
    for name in ("vllm", "vllm.platforms", "vllm.v1.attention.backends.registry"):
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setenv(VARIABLE, " True")
    return module


def test_the_manifest_declares_it():
    points = load_manifest(REPOSITORY / "build.toml").select("cpu").entry_points
    assert points == {
        "vllm.general_plugins": {"paged_attention": f"{register.__module__}:register"}
    }


def test_it_is_off_until_asked_for(vllm, monkeypatch):
    register()
    monkeypatch.setenv(VARIABLE, "0")
    register()
    monkeypatch.delenv(VARIABLE)
    register()
    vllm.register_backend.assert_called_once()


def test_refusals_name_the_cause(vllm, monkeypatch):
    vllm.current_platform = SimpleNamespace(is_cpu=lambda: False, device_name="cuda")
    with pytest.raises(NotImplementedError, match=f"vLLM for cuda.*unset {VARIABLE}"):
        register()
    vllm.__version__ = "0.320.1"
    with pytest.raises(NotImplementedError, match=r"vLLM 0\.320\.1, only 0\.32"):
        register()
    monkeypatch.setenv(VARIABLE, "maybe")
    with pytest.raises(ValueError, match="must be 1 or 0, got 'maybe'"):
        register()
    vllm.register_backend.assert_not_called()
