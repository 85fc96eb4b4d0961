"""The packages that Nix built, through Hugging Face's `kernels` loader.

The loader picks by how torch was built, so a CPU torch that claims another build reaches the GPU
libraries. Those then run their CPU kernels.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from builder.projects import Output, edit
from cuda_env.support import compile_library

from attnix.build.compiler import find_compiler
from attnix.cli import main
from install.environments import CHECK_DECODE, run

pytestmark = pytest.mark.outputs

ENTRIES = os.environ.get("ATTNIX_OUTPUTS", "").split(":")
OUTPUTS = {name: Path(path) for name, _, path in (e.partition("=") for e in ENTRIES if e)}
PRELUDE = "import ctypes, pathlib, platform, kernels, torch\n"


def output(name):
    if name not in OUTPUTS:
        pytest.skip(f"ATTNIX_OUTPUTS names no {name} package")
    return OUTPUTS[name]


def load(name):
    return f"module = kernels.get_local_kernel(pathlib.Path({str(output(name))!r}))\n"


def python(program, folder, **options):
    return run(sys.executable, "-c", PRELUDE + program, cwd=folder, HF_HUB_OFFLINE=1, **options)


@pytest.mark.parametrize("name", ["cpu", "cuda", "rocm", "metal"])
def test_each_output_agrees_with_its_record(name):
    assert main(["verify", str(output(name))]) == 0
    assert Output(output(name)).record["toolchain-lock"]


def test_it_replaces_the_hub_s_kernel(tmp_path):
    program = 'module = kernels.get_kernel("kernels-community/paged-attention", version=1)\n'
    override = f"kernels-community/paged-attention={output('cpu')}"
    printed = python(f"{program}{CHECK_DECODE}print(module)", tmp_path, LOCAL_KERNELS=override)
    assert "torch-stable-abi210-cpu-x86_64-linux" in printed


@pytest.mark.parametrize(("toolkit", "variant"), [("12.6", "cu126"), ("13.2", "cu130")])
def test_the_cuda_build_loads_beside_the_cpu_build(tmp_path, toolkit, variant):
    program = f"""{load("cpu")}first = module
torch.version.cuda = {toolkit!r}
{load("cuda")}assert module.ops is not first.ops and {variant!r} in module.__file__
{CHECK_DECODE}
module = first
{CHECK_DECODE}"""
    python(program, tmp_path)


DRIVER = """
#include <cstdio>
extern "C" int cuDriverGetVersion(int* version) {
  std::puts("asked " PLACE);
  std::fflush(stdout);
  return *version = 0;
}
"""


@pytest.mark.parametrize(("on_path", "asked"), [("nothing", "nixos"), ("elsewhere", "elsewhere")])
def test_the_cuda_runtime_finds_the_driver_of_nixos(tmp_path, on_path, asked):
    for place in ("nixos", "elsewhere"):
        (tmp_path / place).mkdir()
        flags = (f'-DPLACE="{place}"', "-Wl,-soname,libcuda.so.1")
        compile_library(tmp_path / place / "libcuda.so.1", DRIVER, *flags)
    package = shutil.copytree(Output(output("cuda")).package, tmp_path / "paged_attention")
    (package / "_ops.py").chmod(0o644)
    edit(package / "_ops.py", "/run/opengl-driver/lib", str(tmp_path / "nixos"))
    # No tensor has made torch load the driver.
    program = "import paged_attention; paged_attention.ops.get_device_attribute(16, 0)"
    printed = python(program, tmp_path, code=1, LD_LIBRARY_PATH=tmp_path / on_path)
    assert re.findall(r"asked (\w+)", printed) == [asked]


@pytest.mark.parametrize("version", ["7.1.0", "10.0.0"])
def test_the_rocm_build_loads_once_the_hip_runtime_is_there(tmp_path, version):
    program = f'torch.version.hip = torch.version.rocm = "{version}"\n{load("rocm")}'
    assert "cannot load the rocm build" in python(program, tmp_path, code=1)

    symbols = subprocess.check_output(
        ["readelf", "-W", "--dyn-syms", Output(output("rocm")).library]
    )
    names = set(re.findall(r"UND (_*hip\w+)", symbols.decode()))
    source = "".join(f'extern "C" long {name}() {{ return 0; }}\n' for name in names)
    link = ("-shared", "-fPIC", "-Wl,-soname,libamdhip64.so.7", "-o", "hip.so", "-x", "c++", "-")
    subprocess.run(
        [*find_compiler().command, *link], input=source.encode(), cwd=tmp_path, check=True
    )
    python(f'ctypes.CDLL("./hip.so")\n{program}{CHECK_DECODE}', tmp_path)


def test_the_loader_accepts_the_metal_build_up_to_opening_the_library(tmp_path):
    mac = """
torch.backends.mps.is_available = lambda: True
platform.system, platform.machine = lambda: "Darwin", lambda: "arm64"
platform.mac_ver = lambda: ("26.0", ("", "", ""), "arm64")
"""
    error = python(mac + load("metal"), tmp_path, code=1)
    assert re.search("cannot load the metal build.*aarch64-darwin.*invalid ELF header", error)
