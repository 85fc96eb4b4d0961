"""`nix run .#attnix`, `.#find-wheel` and `.#update-wheels`, beside a user's own Python."""

import json
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from wheels.test_detect import torch
from wheels.upstream import Server, Upstream, fa2, fa3, index_text

from flake.support import ROOT, build, nixw

pytestmark = pytest.mark.host

ABI = "cp{}{}".format(*sys.version_info)
WHEEL = fa2(label="cu124torch2.7", abi=ABI, platform=f"linux_{platform.machine()}")


@pytest.fixture
def users_python(tmp_path):
    """A bare Python with a stand-in for torch 2.7, and the variables that put it first."""
    folder = tmp_path / "my env"
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (site / "torch").mkdir()
    (site / "torch/__init__.py").write_text(torch("2.7.1", cuda="12.4", gpus=[(8, 6)]))
    variables = {"PATH": f"{folder}/bin:{os.environ['PATH']}", "PYTHONPATH": ""}
    return folder / "bin/python", site, variables


@pytest.fixture
def index(tmp_path):
    (tmp_path / "index.md").write_text(index_text([WHEEL]))
    return tmp_path / "index.md"


def test_the_finder_examines_the_python_on_the_path(users_python, index):
    python, _, variables = users_python
    lines = nixw("run", ".#find-wheel", "--", "--index", index, **variables).stdout.splitlines()
    assert "torch 2.7, CUDA 12.4" in lines[0]
    assert shlex.split(lines[-1])[0] == str(python) and lines[-1].endswith(WHEEL)


def test_the_doctor_examines_the_python_on_the_path(users_python):
    _, _, variables = users_python
    result = nixw("run", ".#attnix", "--", "doctor", "--json", check=False, **variables)
    assert json.loads(result.stdout)["machine"]["torch"].startswith("2.7.1")


def test_the_builder_and_verify_look_in_the_python_on_the_path(users_python, project):
    _, site, variables = users_python
    attnix = ("run", ".#attnix", "--")
    result = nixw(*attnix, "build", project, "--backend", "cpu", check=False, **variables)
    assert f"{site}/torch/include is not torch's include folder" in result.stderr

    [package] = (build(".#paged-attention-cpu") / "python").iterdir()
    (site / package.name).symlink_to(package)
    assert f"{site / package.name}: ok" in nixw(*attnix, "verify", package.name, **variables).stdout


def test_with_no_python_the_finder_takes_flags_or_says_what_it_lacks(index):
    command = [build(".#find-wheel") / "bin/find-wheel", "--index", index]
    options = {"env": {"PATH": "/absent", "HOME": index.parent}, "capture_output": True}
    version = platform.python_version()
    named = f"--python {version} --torch 2.7 --cuda 12.4 --os-arch linux_{platform.machine()}"
    result = subprocess.run([*command, *named.split()], text=True, **options)
    assert WHEEL in result.stdout, result.stderr
    [line] = subprocess.run(command, text=True, **options).stderr.splitlines()
    assert "cannot start 'python'" in line


def test_the_updater_runs_where_the_script_cannot_and_writes_under_the_working_folder(
    users_python, tmp_path
):
    python, _, variables = users_python
    script = [python, "-I", ROOT / "python/update_wheels.py"]
    refused = subprocess.run(script, capture_output=True, text=True)
    assert "`nix run .#update-wheels`" in refused.stderr

    server = Server()
    try:
        upstream = Upstream(server)
        upstream.publish(fa2(), fa3())
        nixw("run", f"{ROOT}#update-wheels", "--", *upstream.flags, cwd=tmp_path, **variables)
    finally:
        server.close()
    lock = json.loads((tmp_path / "nix/locks/flash-attn.json").read_text())
    assert len(lock["wheels"]) == 2
