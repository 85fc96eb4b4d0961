"""A library that would not load fails its build."""

import shutil

import pytest
from cpu.driver import ARM_COMPILER

from attnix.build.binaries import read_needs
from builder.projects import append, build, edit, failure

ABSENT = """
namespace mine { int absent(float); }
extern "C" int aoti_torch_invented();
extern "C" int aoti_torch_dtype_float32();
extern "C" [[gnu::weak]] int optional();
static const int sum = mine::absent(1) + aoti_torch_invented() + aoti_torch_dtype_float32() +
                       (optional ? optional() : 0);
"""


def named(line):
    return set(line.removeprefix("error: nothing defines ").partition(". ")[0].split("; "))


def test_each_missing_symbol_is_named_and_nothing_is_written(tiny, capfd):
    append(tiny / "cpu/other.cpp", ABSENT)
    assert named(failure(capfd, tiny)) == {"mine::absent(float)", "aoti_torch_invented"}
    assert not (tiny / "build/cpu").exists()


def test_all_of_the_c_library_is_provided(tiny):
    code = """
    #include <dlfcn.h>
    #include <sys/mman.h>
    static const bool found = dlsym(RTLD_DEFAULT, "absent") && shm_unlink("");
    """
    append(tiny / "cpu/other.cpp", code)
    assert not {"dlsym", "shm_unlink"} & read_needs(build(tiny).library.read_bytes()).unresolved


@pytest.mark.skipif(not shutil.which(ARM_COMPILER), reason="there is no compiler for Arm")
def test_so_it_is_for_another_processor(tiny, capfd, monkeypatch):
    monkeypatch.setenv("CXX", ARM_COMPILER)
    append(tiny / "cpu/other.cpp", ABSENT)
    assert named(failure(capfd, tiny)) == {"mine::absent(float)", "aoti_torch_invented"}


def test_on_the_full_api_torch_s_libraries_are_asked(tiny, capfd):
    edit(tiny / "build.toml", 'stable-abi = "2.10"\n', "")
    code = "namespace at { int get_num_threads(); int invented(); }\n"
    append(tiny / "cpu/other.cpp", f"{code}static int n = at::get_num_threads() + at::invented();")
    assert named(failure(capfd, tiny)) == {"at::invented()"}
