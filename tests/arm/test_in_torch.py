"""The Arm wheels in PyPI's aarch64 torch, under qemu."""

import shutil

import pytest
from builder.projects import REPOSITORY
from install.environments import CHECK_DECODE, nix_wheel

from arm.support import ArmPython

pytestmark = [pytest.mark.full, pytest.mark.host]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("arm") / "python"
    yield ArmPython(prefix)
    shutil.rmtree(prefix)


def test_the_cuda_wheel_imports_and_runs_its_cpu_kernels(python, tmp_path):
    python.install(tmp_path, "--no-deps", nix_wheel("cuda-aarch64"))
    program = f"""import paged_attention as module, platform
{CHECK_DECODE}
print(platform.machine(), *platform.libc_ver())
try:
    module.ops.get_device_attribute(16, 0)
except RuntimeError as error:
    print(error)
"""
    printed = python.run("-c", program, cwd=tmp_path)
    assert "aarch64 glibc 2.28" in printed
    assert "CUDA driver version is insufficient" in printed  # the Arm runtime's own words


# Graviton 2 lacks the bfloat16 instructions that Graviton 3 and Grace have.
@pytest.mark.parametrize("cpu", ["neoverse-n1", "neoverse-v1"])
def test_the_cpu_wheel_gives_the_known_answers(python, tmp_path, cpu):
    python.install(tmp_path, "--no-deps", nix_wheel("cpu-aarch64"))
    tests = sorted(REPOSITORY.glob("tests/ops/test_known_*.py"))
    options = ("-q", "--backend", "cpu", "-p", "no:cacheprovider")
    summary = python.run("-m", "pytest", *tests, *options, cpu=cpu, cwd=tmp_path).splitlines()[-1]
    print(summary)
    assert " passed" in summary and "skipped" not in summary
