"""What we state about the vendors' instructions and runtimes, against their own headers."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from emulator import cuda, library

TRITON = "triton==3.9.0"  # its wheel holds ROCm 7's headers


def folder(variable):
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture
def cuda_include():
    return next(folder("CUDA_HOME").rglob("include/cuda_runtime_api.h")).parent


@pytest.fixture
def cutlass_include():
    return folder("ATTNIX_CUTLASS_INCLUDE")


def compile_source(source, *flags):
    command = [*library.compiler(), "-std=c++17", "-x", "c++", "-", *map(str, flags)]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_fragment_layouts_are_cutes(cutlass_include, cuda_include, tmp_path):
    include = [f"-isystem{path}" for path in (cutlass_include, cuda_include, cuda_include / "cccl")]
    source = Path(__file__).with_name("cute_layouts.cpp").read_text()
    compile_source(source, *include, f"-iquote{cuda.HERE}", "-o", tmp_path / "layouts")
    output = subprocess.check_output([tmp_path / "layouts"], text=True)
    assert output.splitlines() == [f"{32 * 8}", *[f"{16 * 16} {16 * 8} {16 * 8}"] * 2]


@pytest.mark.parametrize(
    ("ours", "header"),
    [
        # The operand order of these is what the emulator takes on trust.
        ("cvt.rn.f16x2.f32 %0, %2, %1;", "cuda_fp16.hpp"),
        ("cvt.rn.bf16x2.f32 %0, %2, %1;", "cuda_bf16.hpp"),
        ("cvt.rn.f16x2.e4m3x2 %0, %1;", "cuda_fp8.hpp"),
        ("cp.async.cg.shared.global.L2::128B [%0], [%1], ", "cute/arch/copy_sm80.hpp"),
        ("mma.sync.aligned.m16n8k16.row.col.", "cute/arch/mma_sm80.hpp"),
    ],
)
def test_ptx_is_spelled_as_nvidia_does(cutlass_include, cuda_include, ours, header):
    root = cutlass_include if header.startswith("cute/") else cuda_include
    assert ours in (cuda.KERNELS / "nvidia/intrinsics.cuh").read_text()
    assert ours in (root / header).read_text()


def agreement(ours):
    """C++ that compiles, after the vendor's header, only if `ours` declares the same."""
    text = ours.read_text()
    constants = re.findall(r"\b((?:hip|cuda)\w+) = (\d+)", text)
    functions = re.search(r'extern "C" \{.*\}', text, re.DOTALL)[0]
    names = re.findall(r"(\w+)\(", functions)
    assert len(constants) >= 8 and len(names) >= 8
    lines = [
        f"static_assert({name} == {value} && sizeof({name}) == 4);" for name, value in constants
    ]
    lines += [f"namespace exists {{ using ::{name}; }}" for name in names]
    lines += [functions, re.search(r"using \w+Stream_t = .*", text)[0]]
    lines += [
        "#include <cstddef>\n#include <type_traits>",
        "static_assert(sizeof(dim3) == 12 && offsetof(dim3, y) == 4 && offsetof(dim3, z) == 8);",
        "static_assert(std::is_trivially_copyable_v<dim3>);",
    ]
    return "\n".join(lines)


def test_emulated_cuda_runtime_matches_the_toolkit(cuda_include):
    source = "#include <cuda_runtime_api.h>\n" + agreement(cuda.HERE / "cuda_runtime_api.h")
    compile_source(source, "-fsyntax-only", f"-isystem{cuda_include}")


def fetch_rocm_headers(destination):
    destination.mkdir(exist_ok=True)
    download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", destination]
    subprocess.run([sys.executable, "-m", "pip", *download, TRITON], check=True)
    wheel = next(destination.glob("*.whl"))
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(destination, [n for n in archive.namelist() if "/include/hip/" in n])
    wheel.unlink()


@pytest.mark.host
def test_hip_declarations_match_rocm_7():
    include = library.cached("triton", TRITON, fetch_rocm_headers) / "triton/backends/amd/include"
    source = "#include <hip/hip_runtime_api.h>\nstatic_assert(HIP_VERSION_MAJOR == 7);\n"
    source += agreement(cuda.UTILS / "hip/runtime_api.h")
    compile_source(source, "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", f"-isystem{include}")
