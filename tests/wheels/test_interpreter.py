"""Examining another Python than the one that runs the finder, and naming it in the pip line."""

import shlex
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from attnix.probes import machine
from wheels.test_detect import LINUX, torch
from wheels.upstream import DOWNLOADS, fa2

ABI = "cp{}{}".format(*sys.version_info)
WHEEL = fa2(label="cu124torch2.7", abi=ABI, platform=f"linux_{machine.system_facts()['machine']}")
NAMED = "--torch 2.7 --cuda 12.4"


@pytest.fixture
def python(tmp_path, monkeypatch):
    """A Python with a torch of its own, and without pip, packaging or attnix."""
    folder = tmp_path / "Bob's $HOME"
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (site / "torch.py").write_text(torch("2.7.1", cuda="12.4", gpus=[(8, 6)]))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return folder / "bin/python"


@pytest.mark.parametrize("flags", ["", NAMED])
@pytest.mark.parametrize("form", ["path", "folder", "command", "home"])
def test_the_variable_names_the_python_to_examine(find, python, monkeypatch, form, flags):
    forms = {"path": python, "folder": python.parents[1], "command": "python", "home": "~/python"}
    monkeypatch.setenv("ATTNIX_PYTHON", str(forms[form]))
    monkeypatch.setenv("PATH" if form == "command" else "HOME", str(python.parent))
    result = find([WHEEL], flags)
    first, *_, advice, command = result.out.splitlines()
    assert "torch 2.7, CUDA 12.4" in first and first.endswith("GPU unknown" if flags else "SM86")
    assert shlex.split(command) == [str(python), "-m", "pip", "install", f"{DOWNLOADS}/{WHEEL}"]
    assert "has no pip" in advice


def test_the_flag_wins_and_an_empty_variable_is_unset(find, monkeypatch):
    for value, flags in (("", ""), ("absent", f"--interpreter {sys.executable}")):
        monkeypatch.setenv("ATTNIX_PYTHON", value)
        out = find([WHEEL], f"{NAMED} {flags}").out
        assert shlex.split(out.splitlines()[-1])[0] == sys.executable and "no pip" not in out


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "No such file"),
        ("text", "Exec format error"),
        ("#!/bin/sh\necho a\necho no encodings\nexit 4", "status 4 ('no encodings')"),
        ("#!/bin/sh", "gave no answer"),
    ],
)
def test_a_python_that_does_not_start_gets_one_line(find, tmp_path, monkeypatch, script, cause):
    if script:
        (tmp_path / "python").write_text(script)
        (tmp_path / "python").chmod(0o755)
    monkeypatch.setenv("ATTNIX_PYTHON", str(tmp_path / "python"))
    result = find([WHEEL], NAMED)
    (line,) = result.err.splitlines()
    assert (result.code, result.out) == (2, "")
    assert cause in line and "ATTNIX_PYTHON needs a working Python" in line


def test_the_updater_examines_no_python(upstream, update, monkeypatch):
    monkeypatch.setenv("ATTNIX_PYTHON", "absent")
    upstream.publish(fa2())
    assert update().code == 0


WINDOWS = {"system": "Windows", "machine": "win-amd64", "glibc": None}


@pytest.mark.parametrize(
    ("system", "flags", "program"),
    [
        ({}, "--python 3.12", "/env/python"),
        ({}, "--python 3.14t", "python3.14t"),
        ({}, "--os-arch win_amd64", "py -3.12"),
        ({"system": "Darwin"}, "--os-arch linux_x86_64", "python3.12"),
        (WINDOWS | {"executable": r"C:\ui\python.exe"}, "", r"C:\ui\python.exe"),
        (WINDOWS | {"executable": r"C:\R&D\python.exe"}, "", r'"C:\R&D\python.exe"'),
    ],
)
def test_the_pip_line_names_a_python_that_the_wheel_fits(find, monkeypatch, system, flags, program):
    facts = LINUX | {"executable": "/env/python", "has_pip": True} | system
    monkeypatch.setattr(machine, "system_facts", lambda: facts)
    label = "cu124torch2.7"
    wheels = [fa2(label=label, abi=abi) for abi in ("cp312", "cp314t")]
    out = find(
        [*wheels, fa2(label=label, abi="cp312", platform="win_amd64")], f"{NAMED} {flags}"
    ).out
    assert out.splitlines()[-1].startswith(f"{program} -m pip install {DOWNLOADS}/")
