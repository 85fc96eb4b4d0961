import sys

import pytest

from attnix.errors import AttnixError
from attnix.toolchain.request import Request, read_requests


def read(tmp_path, text):
    path = tmp_path / "toolchains.toml"
    path.write_bytes(text.encode())
    return read_requests(path)


def test_a_file_saved_on_windows(tmp_path):
    text = '\ufeff[a]\r\nconda=[" ninja "]\r\npypi-no-deps = ["six"]\r\n'
    assert read(tmp_path, text) == {"a": Request(conda=("ninja",), pypi_no_deps=("six",))}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[a", "not valid TOML"),
        ("[a]", "asks for no package"),
        ('[a]\nConda = ["b"]', "unknown key 'Conda'"),
        ('[a]\nconda = "b"', "must be a list"),
        ('[a]\nconda = ["--file=b"]', "must be a list"),
        ('["../a"]\nconda = ["b"]', "lower-case letters"),
        ('[a]\npypi = ["b"]\nplatform = 1', "must be a wheel tag"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(AttnixError, match=message):
        read(tmp_path, text)


def test_a_python_that_cannot_read_toml(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tomli", None)
    monkeypatch.setattr(sys, "version_info", (3, 10))
    with pytest.raises(AttnixError, match=r"needs tomli.*nixw develop"):
        read(tmp_path, "")
