"""The manylinux claim, on real libraries that need one version of a stand-in system library."""

import subprocess
import sys

import pytest

from attnix.build.binaries import read_needs
from attnix.build.compiler import find_compiler
from attnix.build.platform_tag import platform_tag

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="manylinux is for Linux")


def tag(folder, version, *, system="libc.so.6", text=""):
    compiler = find_compiler()
    (folder / "versions").write_text(f"{version} {{ global: given; }};")
    (folder / "system.cpp").write_text('extern "C" int given() { return 1; }')
    (folder / "user.cpp").write_text(
        f'extern "C" int given();\nconst char* text = "{text}";\nint use() {{ return given(); }}'
    )
    link = [*compiler.command, "-shared", "-fPIC", "-nostdlib"]
    named = [f"-Wl,-soname,{system}", "-Wl,--version-script,versions"]
    subprocess.run([*link, "system.cpp", *named, "-o", "system.so"], cwd=folder, check=True)
    subprocess.run([*link, "user.cpp", "system.so", "-o", "user.so"], cwd=folder, check=True)
    return platform_tag(compiler, read_needs((folder / "user.so").read_bytes()))


@pytest.mark.parametrize(
    ("version", "portable"),
    [
        ("GLIBC_2.28", True),
        ("GLIBC_2.3.4", True),
        ("GCC_7.0.0", True),
        ("hip_4.2", True),
        ("GLIBC_2.32", False),
        ("GLIBC_ABI_DT_RELR", False),
        ("GLIBCXX_3.4.26", False),
        ("CXXABI_1.3.15", False),
    ],
)
def test_the_wheel_claims_manylinux_only_within_its_floor(tmp_path, version, portable):
    assert tag(tmp_path, version).startswith("manylinux_2_28_" if portable else "linux_")


@pytest.mark.parametrize("system", ["libc.musl-x86_64.so.1", "libc.so"])
def test_a_library_for_musl_is_not_manylinux(tmp_path, system):
    assert tag(tmp_path, "ANY", system=system).startswith("linux_")


def test_a_string_that_looks_like_a_version_does_not_count(tmp_path):
    assert tag(tmp_path, "GLIBC_2.17", text=r"a\0GLIBC_2.38\0").startswith("manylinux_2_28_")
