"""What every library for Arm Linux must be, and an Arm Python under qemu."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from builder.projects import Output
from cpu.driver import ARM_COMPILER, QEMU
from install.environments import run

from attnix.cli import main

SYSTEM = {"libc.so.6", "libm.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0", "libgcc_s.so.1"}


def assert_portable(folder, labels):
    output = Output(folder)
    assert main(["verify", str(folder)]) == 0
    assert output.variants == [f"torch-stable-abi210-{label}-aarch64-linux" for label in labels]
    assert output.wheel.name.endswith("-py3-none-manylinux_2_28_aarch64.whl")

    elf = subprocess.check_output(["readelf", "-WhldV", output.library], text=True)
    assert "AArch64" in elf and "RPATH" not in elf and "RUNPATH" not in elf
    needed = set(re.findall(r"\(NEEDED\).*\[(.+)\]", elf))
    assert needed - SYSTEM - {"ld-linux-aarch64.so.1", "libtorch_cuda.so"} == {"libtorch_cpu.so"}
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", elf))) <= 28
    # Grace runs with pages of 64 KiB.
    assert set(re.findall(r"^ *LOAD .* (\w+)$", elf, re.MULTILINE)) == {"0x10000"}


class ArmPython:
    """conda-forge's Python with PyPI's oldest torch that we support, on glibc 2.28."""

    def __init__(self, prefix):
        self.prefix, self.site = prefix, prefix / "lib/python3.12/site-packages"
        create = ("micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge")
        specs = ("--platform", "linux-aarch64", "--no-pyc", "python=3.12", "libstdcxx")
        run(*create, *specs, cwd="/", CONDA_OVERRIDE_GLIBC="2.28")
        # Its requirements would be chosen for this machine, which brings CUDA.
        self.install(self.site, "torch==2.10.0", "--no-deps")
        pure = ("filelock", "fsspec", "jinja2", "networkx", "sympy", "typing-extensions", "pytest")
        self.install(self.site, "numpy", *pure)

    def install(self, target, *requirements):
        tags = [f"--platform=manylinux{glibc}_aarch64" for glibc in ("_2_28", "_2_27", "2014")]
        options = ("--only-binary=:all:", "--python-version=3.12", "--target", target, *tags)
        run(sys.executable, "-m", "pip", "install", *options, *requirements, cwd="/")

    def run(self, *arguments, cpu="neoverse-v1", cwd, **variables):
        sysroot = subprocess.check_output([ARM_COMPILER, "-print-sysroot"], text=True).strip()
        qemu = (shutil.which(QEMU), "-cpu", cpu, "-L", Path(sysroot).resolve())
        # The sysroot has no libstdc++, which torch expects of the system.
        qemu += ("-E", f"LD_LIBRARY_PATH={self.prefix}/lib")
        return run(*qemu, self.prefix / "bin/python3.12", *arguments, cwd=cwd, **variables)
