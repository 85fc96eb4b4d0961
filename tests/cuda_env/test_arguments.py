"""The guard that the build adds to SageAttention, on a package that reports what reaches it."""

import importlib
import inspect
import sys

import pytest

from cuda_env.support import run_script

CORE = """
def sageattn(q, k, v, is_causal=False, sm_scale=None, **kwargs):
    return is_causal, sm_scale, kwargs

def sageattn_with_masks(q, k, v, attn_mask=None, return_lse=False, **kwargs):
    return attn_mask, return_lse
"""


@pytest.fixture
def sage(tmp_path, monkeypatch):
    (tmp_path / "sageattention").mkdir()
    (tmp_path / "sageattention/core.py").write_text(CORE)
    # As some editors save it, and with no end to its last line.
    entry = b"\xef\xbb\xbf# x\r\nfrom .core import sageattn, sageattn_with_masks"
    (tmp_path / "sageattention/__init__.py").write_bytes(entry)
    assert run_script("sageattention/scripts/add_guard.py", cwd=tmp_path).returncode == 0
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("sageattention")
    for name in [name for name in sys.modules if name.startswith("sageattention")]:
        del sys.modules[name]


def test_scale_is_honoured(sage):
    assert sage.sageattn(1, 2, 3, True, scale=0.3) == (True, 0.3, {})
    assert sage.core.sageattn(1, 2, 3, scale=0.3, sm_scale=None) == (False, 0.3, {})
    assert sage.sageattn(1, 2, 3, scale=None, sm_scale=0.5) == (False, 0.5, {})
    assert "sm_scale" in inspect.signature(sage.sageattn).parameters


def test_what_asks_for_nothing_passes(sage):
    idle = {"attn_mask": None, "dropout_p": 0.0, "return_lse": False, "enable_gqa": True}
    assert sage.sageattn(1, 2, 3, **idle) == (False, None, {})


@pytest.mark.parametrize("name", ["attn_mask", "dropout_p", "return_lse", "causal", "window_size"])
def test_anything_else_is_refused_by_name(sage, name):
    with pytest.raises(TypeError, match=f"sageattn would ignore {name}; "):
        sage.sageattn(1, 2, 3, **{name: 1})


def test_what_a_function_takes_itself_reaches_it(sage):
    assert sage.sageattn_with_masks(1, 2, 3, attn_mask=4, return_lse=True) == (4, True)
    with pytest.raises(TypeError, match="would ignore scale"):
        sage.sageattn_with_masks(1, 2, 3, scale=0.3)


def test_two_scales_are_refused(sage):
    for args, kwargs in [((False, 0.5), {}), ((), {"sm_scale": 0.5})]:
        with pytest.raises(TypeError, match="both scale and sm_scale"):
            sage.sageattn(1, 2, 3, *args, scale=0.3, **kwargs)


def test_a_source_without_the_package_is_refused(tmp_path):
    result = run_script("sageattention/scripts/add_guard.py", cwd=tmp_path)
    assert result.stderr.startswith("error: src has no sageattention/__init__.py")
