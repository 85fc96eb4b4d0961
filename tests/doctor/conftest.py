import json
import os
import shlex
import subprocess
import venv
from types import SimpleNamespace

import pytest

from attnix.doctor.cli import main

# Loading is judged by the real loader. This torch only says what it is, and imports at once.
LIGHT_TORCH = """
from types import SimpleNamespace
__version__ = {version!r}
version = SimpleNamespace(cuda={cuda!r}, hip=None)
_C = SimpleNamespace(_GLIBCXX_USE_CXX11_ABI={cxx11_abi})
cuda = SimpleNamespace(
    is_available=lambda: {gpu}, device_count=lambda: 1,
    get_device_name=lambda index: "RTX 5090", get_device_capability=lambda index: (12, 0),
)
def no_grad():
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
"""


class Site:
    """A folder of packages, Python and native, that is on the path of every probe."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def record(self, distribution, version):
        metadata = f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n"
        self.write(f"{distribution}-{version}.dist-info/METADATA", metadata)

    def light_torch(self, version="2.13.0+cu130", cuda="13.0", cxx11_abi=True, gpu=False):
        text = LIGHT_TORCH.format(version=version, cuda=cuda, cxx11_abi=cxx11_abi, gpu=gpu)
        self.write("torch.py", text)

    def compile(self, name, source, *flags):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        options = ["-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{path.name}", "-o", path]
        command = [*compiler, *options, "-x", "c++", "-", "-x", "none", *flags]
        subprocess.run(command, input=source, text=True, check=True)
        return path


@pytest.fixture(autouse=True)
def _this_python(monkeypatch):
    monkeypatch.delenv("ATTNIX_PYTHON", raising=False)


@pytest.fixture
def site(tmp_path, monkeypatch):
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.getenv("PYTHONPATH") and os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return Site(folder)


@pytest.fixture(scope="session")
def empty_environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("an environment")
    venv.create(folder, symlinks=True)
    return folder


@pytest.fixture
def run_doctor(capsys):
    def run(*flags):
        code = main([str(flag) for flag in flags])
        out, err = capsys.readouterr()
        report = json.loads(out) if "--json" in flags and out else {}
        return SimpleNamespace(code=code, out=out, err=err, **report)

    return run


@pytest.fixture
def doctor(run_doctor, site, empty_environment, monkeypatch):
    """Examine a Python that has nothing but `site`, which starts with a light torch."""
    monkeypatch.setenv("PYTHONPATH", str(site.folder))
    site.light_torch()
    return lambda *flags: run_doctor("--python", empty_environment, *flags)
