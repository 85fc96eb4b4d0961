"""The library that Linux cross-builds has all that macOS needs to load it."""

import os
import re
import subprocess
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.outputs

# Sized operator delete, which torch does not import. libc++ has had it since macOS 10.12.
OLD_LIBCXX = {"__ZdlPvm"}


def tool(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def imports(library):
    """Maps each undefined symbol to the library it is bound to, or to '' if dyld must search."""
    lines = tool("llvm-nm", "-m", "--undefined-only", library)
    return dict(re.findall(r"external (\S+)(?: \(from (\S+)\))?", lines))


@pytest.fixture(scope="module")
def output():
    outputs = dict(item.split("=", 1) for item in os.environ["ATTNIX_OUTPUTS"].split(":"))
    if "metal" not in outputs:
        pytest.skip("ATTNIX_OUTPUTS names no metal build")
    return Path(outputs["metal"])


@pytest.fixture(scope="module")
def library(output):
    (path,) = output.glob("build/torch-stable-abi210-metal-aarch64-darwin/*.so")
    return path


@pytest.fixture(scope="module")
def torch_libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("macos-torch")
    with zipfile.ZipFile(os.environ["ATTNIX_MACOS_TORCH"]) as wheel:
        assert any(name.startswith("torch-2.10.") for name in wheel.namelist())
        names = ("libtorch_cpu", "libc10")
        return {name: wheel.extract(f"torch/lib/{name}.dylib", folder) for name in names}


def test_is_a_signed_arm64_library_for_macos_14(library):
    headers = tool("llvm-objdump", "--macho", "--private-headers", library)
    assert re.search(r"MH_MAGIC_64 +ARM64 +ALL +\S+ +DYLIB", headers)
    assert re.search(r"platform macos\s+sdk \S+\s+minos 14\.0\n", headers)
    assert "LC_CODE_SIGNATURE" in headers  # Apple silicon runs no unsigned code
    assert "LC_RPATH" not in headers
    needed = re.findall(r"LC_LOAD\w*_DYLIB\s+cmdsize \d+\s+name (\S+)", headers)
    assert sorted(needed) == ["/usr/lib/libSystem.B.dylib", "/usr/lib/libc++.1.dylib"]


def test_exceptions_use_the_systems_runtime(library):
    wanted = {"___cxa_throw", "___gxx_personality_v0", "__ZTISt13runtime_error"}
    assert wanted <= imports(library).keys()


def test_every_import_is_in_torch_2_10_or_the_system(library, torch_libraries):
    exported = tool("llvm-nm", "-gj", "--defined-only", torch_libraries["libtorch_cpu"]).split()
    searched = {name for name, source in imports(library).items() if source != "libSystem"}
    from_torch = {name for name in searched if name.startswith(("_aoti_torch_", "_torch_"))}
    assert "_aoti_torch_mps_create_shader_library" in from_torch
    assert from_torch - set(exported) == set()

    # The compiler's libc++ headers are newer than the system's library. What torch imports from
    # that library is sure to be in it.
    in_libcxx = {
        name
        for path in torch_libraries.values()
        for name, source in imports(path).items()
        if source == "libc++"
    }
    assert searched - from_torch - in_libcxx - OLD_LIBCXX == set()


def test_holds_the_shaders_and_neon(library):
    contents = library.read_bytes()
    for kernel in ("decode", "prefill", "merge_splits", "reshape_and_cache", "copy_blocks"):
        assert f"kernel void {kernel}(".encode() in contents
    code = tool("llvm-objdump", "--disassemble", "--mattr=+bf16", library)
    assert "fmla" in code
    assert re.search(r"\bbf(dot|mlal|mmla)", code)


def test_the_wheel_holds_the_same_library(output, library):
    (path,) = output.glob("dist/*-macosx_14_0_arm64.whl")
    with zipfile.ZipFile(path) as wheel:
        assert wheel.read(f"paged_attention/{library.name}") == library.read_bytes()
