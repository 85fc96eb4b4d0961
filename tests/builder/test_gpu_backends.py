"""CUDA, ROCm and Metal, compiled with the toolchains of `nix develop`. No GPU code runs."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from attnix.build.backends.cuda import Cuda
from attnix.build.backends.metal import metal_sources_header
from attnix.build.compiler import find_compiler
from attnix.errors import AttnixError
from builder.projects import (
    TINY,
    append,
    build,
    contents,
    copy_template,
    edit,
    failure,
    refusal,
    write,
)

needs_nvcc = pytest.mark.skipif("CUDA_HOME" not in os.environ, reason="CUDA_HOME is not set")
needs_hip = pytest.mark.skipif("HIPCXX" not in os.environ, reason="HIPCXX is not set")
needs_zig = pytest.mark.skipif(not shutil.which("zig"), reason="zig is not on PATH")

GPU_SOURCE = """\
#ifdef USE_ROCM
#include <cstdint>
#define __global__ __attribute__((global))
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void*, dim3, dim3, void**, unsigned long, void*);
#endif
namespace { __global__ void fill(const char** out) { *out = __FILE__; } }
const char* answer() { return reinterpret_cast<const char*>(&fill); }
"""


def gpu_project(root, backend, keys=""):
    section = f'[kernel.gpu]\nbackend = "{backend}"\nsrc = ["gpu.cu"]\n{keys}\n'
    return write(root, {**TINY, "build.toml": TINY["build.toml"] + section, "gpu.cu": GPU_SOURCE})


def output_of(*command):
    return subprocess.check_output(command, text=True)


def needed(output):
    return re.findall(r"\(NEEDED\).*\[(.+)\]", output_of("readelf", "-d", output.library))


@pytest.mark.parametrize(
    ("wanted", "listed", "built"),
    [
        ("9.0+PTX", "8.0 9.0", "9.0+PTX"),
        ("8.7", "8.0 9.0", "8.7"),
        ("9.0", "8.0 9.0a", "9.0a"),
        ("10.3", "10.0f", "10.0f"),
        ("12.0", "8.0+PTX", "12.0"),
        ("10.3", "10.0a", None),
        ("9.0", "8.0 8.9", None),
        ("7.5", "8.0+PTX", None),
    ],
)
def test_a_wanted_cuda_arch_must_suit_the_listed_ones(wanted, listed, built):
    assert Cuda.arch_for(wanted, listed.split()) == built


@needs_nvcc
def test_cuda_is_the_same_in_any_folder_with_any_jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0+ptx; 8.0")
    first = build(gpu_project(tmp_path / "a", "cuda"), backend="cuda")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    project = gpu_project(tmp_path / "b b", "cuda")
    second = build(project, "--archs", "8.0,9.0+PTX", "-j2", backend="cuda")
    assert contents(first.root) == contents(second.root)

    assert first.metadata["backend"] == {"type": "cuda", "archs": ["8.0", "9.0+PTX"]}
    images = output_of(f"{os.environ['CUDA_HOME']}/bin/cuobjdump", "-lelf", "-lptx", first.library)
    assert set(re.findall(r"sm_\w+\.\w+", images)) == {"sm_80.cubin", "sm_90.cubin", "sm_90.ptx"}
    toolkits = ["cu126", "cu130"] if "nvcc 12" in first.record["tools"]["nvcc"] else ["cu130"]
    assert [name.split("-")[3] for name in first.variants] == toolkits
    assert not [name for name in needed(first) if "cuda" in name]


@needs_nvcc
def test_the_template_compiles_for_cuda_and_links_torch_s_stream_function(tmp_path):
    output = build(copy_template(tmp_path), "--archs", "9.0", "--no-wheel", backend="cuda")
    assert [name for name in needed(output) if "cuda" in name] == ["libtorch_cuda.so"]


@needs_nvcc
def test_a_device_lambda_and_a_call_to_the_driver(tmp_path):
    project = gpu_project(tmp_path, "cuda")
    code = """
#include <cuda.h>
template <typename F> __global__ void apply(F f) { f(); }
static int launch() { apply<<<1, 1>>>([] __device__() {}); return cuInit(0); }
static const int launched = launch();
"""
    append(project / "gpu.cu", code)
    assert "libcuda.so.1" in needed(build(project, "--archs", "9.0", backend="cuda"))


@needs_nvcc
def test_sections_for_a_newer_toolkit_or_for_other_gpus(tmp_path, capfd):
    more = """
[kernel.future]
backend = "cuda"
src = ["future.cu"]
cuda-minver = "99.0"
[kernel.hopper]
backend = "cuda"
src = ["hopper.cu"]
cuda-capabilities = ["9.0a"]
"""
    project = write(gpu_project(tmp_path, "cuda", more), {"future.cu": "#error", "hopper.cu": ""})
    output = build(project, "--archs", "8.0", backend="cuda")
    notices = capfd.readouterr().err
    assert "[kernel.future] is skipped: it needs CUDA 99.0" in notices
    assert "[kernel.hopper] is for other GPUs; building 9.0a" in notices
    assert output.record["archs"] == ["8.0", "9.0a"]


@needs_nvcc
def test_a_toolkit_that_is_too_new_says_what_to_do(tmp_path, capfd):
    project = gpu_project(tmp_path, "cuda")
    edit(project / "build.toml", "[general]", '[general]\ncuda-maxver = "11.8"')
    line = refusal(capfd, "build", project, "--backend", "cuda")
    assert "asks for CUDA 11.8 or older" in line and "set CUDA_HOME to such a toolkit" in line


@pytest.mark.parametrize(
    ("gpu", "archs"),
    [
        pytest.param("cuda", "9.0", marks=needs_nvcc),
        pytest.param("rocm", "gfx942", marks=needs_hip),
    ],
)
def test_a_gpu_library_that_would_not_load_fails(tmp_path, capfd, gpu, archs):
    project = gpu_project(tmp_path, gpu)
    append(project / "gpu.cu", "int absent(float); static const int called = absent(1);")
    line = failure(capfd, project, "--backend", gpu, "--archs", archs)
    assert line.startswith("error: nothing defines absent(float). ")


@needs_hip
def test_hip_s_headers_are_refused_by_name(tmp_path, capfd):
    project = write(gpu_project(tmp_path, "rocm"), {"gpu.cu": "#include <hip/hip_runtime.h>"})
    line = failure(capfd, project, "--backend", "rocm", "--archs", "gfx942")
    assert "gpu.cu includes hip/hip_runtime.h, but hipify and the headers of HIP" in line


@needs_hip
def test_rocm_is_the_same_in_any_folder(tmp_path, capfd):
    keys = 'rocm-archs = ["gfx1100", "gfx90a", "gfx1999"]'
    first = build(gpu_project(tmp_path / "a", "rocm", keys), backend="rocm")
    assert "skips gfx1999" in capfd.readouterr().err
    second = build(gpu_project(tmp_path / "b b", "rocm", keys), "-j2", backend="rocm")
    assert contents(first.root) == contents(second.root)
    assert sorted(first.variants) == [
        f"torch-stable-abi210-rocm{v}-x86_64-linux" for v in (100, 70)
    ]
    assert first.metadata["backend"]["archs"] == ["gfx90a", "gfx1100"]
    bundled = re.findall(rb"hipv4-amdgcn-amd-amdhsa--(gfx\d+a?)", first.library.read_bytes())
    assert sorted(bundled) == [b"gfx1100", b"gfx90a"]
    assert "libamdhip64.so.7" in needed(first)


@needs_hip
def test_rocm_builds_any_arch_that_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942;gfx900;gfx1151")
    output = build(gpu_project(tmp_path, "rocm", 'rocm-archs = ["gfx942"]'), backend="rocm")
    assert output.metadata["backend"]["archs"] == ["gfx900", "gfx942", "gfx1151"]


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA and ROCm are for Linux")
@pytest.mark.parametrize(
    ("gpu", "keys", "archs", "code", "message"),
    [
        ("cuda", "", "Hopper", 2, "unknown arch 'hopper'; write it as 8.0"),
        ("rocm", "", "9.0", 2, "unknown arch '9.0'; write it as gfx942"),
        pytest.param("cuda", "", "3.5", 1, "cannot build for 3.5", marks=needs_nvcc),
        pytest.param("cuda", "", "8.0a", 1, "cannot build for 8.0a", marks=needs_nvcc),
        pytest.param("cuda", 'cuda-minver = "99"', "", 1, "CUDA 99 or newer", marks=needs_nvcc),
        pytest.param("cuda", 'cuda-capabilities = ["3.5"]', "", 1, "none of", marks=needs_nvcc),
        pytest.param("rocm", "", "gfx1999", 1, "cannot build for gfx1999", marks=needs_hip),
        pytest.param("cuda", 'cuda-capabilities = ["9.0"]', "8.0", 1, "are 9.0", marks=needs_nvcc),
    ],
)
def test_an_arch_that_cannot_be_built(tmp_path, capfd, gpu, keys, archs, code, message):
    command = ("build", gpu_project(tmp_path, gpu, keys), "--backend", gpu)
    assert message in refusal(capfd, *command, "--archs", archs, code=code)


@pytest.mark.skipif(sys.platform != "linux", reason="on a Mac the system compiler serves")
@pytest.mark.parametrize(
    ("gpu", "variable", "message"),
    [
        ("cuda", "CUDA_HOME", "CUDA_HOME is absent, which has no bin/nvcc"),
        ("rocm", "HIPCXX", "HIPCXX names 'absent'"),
        ("metal", "UNUSED", "needs a compiler for darwin"),
    ],
)
def test_a_missing_gpu_compiler(tmp_path, capfd, monkeypatch, gpu, variable, message):
    monkeypatch.setenv(variable, "absent")
    assert message in refusal(capfd, "build", gpu_project(tmp_path, gpu), "--backend", gpu)


def test_embedded_metal_is_the_source_with_its_includes_inlined_once(tmp_path):
    odd = '// é "quoted" \\n ??/ \t1'
    files = {
        "m/main.metal": f'#include <metal_stdlib>\n#include "a.h"\n # include "sub/b.h"\n{odd}\n',
        "m/a.h": '\ufeff#pragma once\r\n#include "sub/b.h"\r\nA\r\n',
        "lib/sub/b.h": '#include "../../m/a.h"\nB',
    }
    sources = {name: text.encode() for name, text in files.items()}
    program = (
        '#include <cstdio>\n#include "m.h"\nint main() { fputs(metal_sources::main, stdout); }'
    )
    header = metal_sources_header(sources, ["m/main.metal"], ["lib"])
    write(tmp_path, {"m.h": header, "m.cpp": program})
    compiler = find_compiler().command
    subprocess.run([*compiler, "-std=c++17", "-shared", "-fPIC", "m.cpp"], cwd=tmp_path, check=True)
    assert f"#include <metal_stdlib>\nB\nA\n{odd}\n\0".encode() in (tmp_path / "a.out").read_bytes()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.metal": b'#include "b.h"'}, "a.metal includes b.h, which build.toml does not list"),
        ({"a.metal": b"", "x/a.metal": b""}, "a.metal and x/a.metal share the name a"),
        ({"a-b.metal": b""}, "a-b.metal must be a C.. identifier"),
    ],
)
def test_metal_that_cannot_be_embedded(files, message):
    with pytest.raises(AttnixError, match=message):
        metal_sources_header(files, list(files), [])


@needs_zig
def test_metal_cross_links_against_the_system_s_libcxx(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("CXX", "zig c++ -target aarch64-macos.14.0")
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(tmp_path / "cache"))
    outputs = []
    for name in ("a", "b b"):
        project = write(tmp_path / name, {**TINY, "k.metal": "kernel void shader() {}"})
        append(project / "build.toml", '[kernel.m]\nbackend = "metal"\nsrc = ["k.metal", "m.cpp"]')
        edit(project / "build.toml", "[general]", "[general]\nbundle-cpu = true")
        host = "#include <metal_sources.h>\nstatic bool b = (throw metal_sources::k, true);"
        outputs.append(build(write(project, {"m.cpp": host}), backend="metal"))
    assert contents(outputs[0].root) == contents(outputs[1].root)
    assert outputs[0].variants == ["torch-stable-abi210-metal-aarch64-darwin"]
    assert outputs[0].wheel.name.endswith("-macosx_14_0_arm64.whl")
    library = outputs[0].library.read_bytes()
    for text in (b"kernel void shader() {}", b"answer-one", b"/usr/lib/libc++.1.dylib"):
        assert text in library
    symbols = output_of("llvm-nm", outputs[0].library)
    assert re.search(r" U ___cxa_throw$", symbols, re.MULTILINE)

    write(project, {"m.cpp": "int absent(float); static const int called = absent(1);"})
    line = failure(capfd, project, "--backend", "metal")
    assert line.startswith("error: nothing defines absent(float). ")
