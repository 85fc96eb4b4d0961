"""The run on nvcc's PTX: that it is the shipped code, and that it can fail."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import emulator
import pytest
import torch
from emulator import cuda, library, translated
from emulator.cuda import ptx
from ops.backends import Backend
from ops.batches import Batch

from gpu.outputs import tool

needs_emulator = pytest.mark.skipif(not emulator.ALL, reason="the emulator needs x86-64 Linux")


def translate(statement):
    registers = ".reg .b32 %r<9>;\n.reg .f32 %f<9>;\n.reg .b64 %rd<9>;\n.reg .pred %p<9>;"
    (entry,) = ptx.entries(
        f".entry f(\n.param .b8 f_param_0[8]\n)\n{{\n{registers}\n{statement};\n}}"
    )
    return ptx.to_cxx(entry, "f")


def test_a_known_instruction_is_translated():
    assert "if (!bool(p1)) { r1 = int32_t(int32_t(r2) + int32_t(-4ull)); }" in translate(
        "@!%p1 add.s32 %r1, %r2, -4"
    )


@pytest.mark.parametrize(
    "statement",
    [
        "popc.b32 %r1, %r2",
        "add.sat.s32 %r1, %r2, %r3",
        "add.f64 %rd1, %rd2, %rd3",
        "add.s32 %r1, %r2, %r3, %r4",
        "cvt.rz.f16.f32 %r1, %f1",
        "mov.u32 %r1, %clock",
        "ld.local.u32 %r1, [%rd1]",
        "ld.global.v4.u32 {%r1, %r2}, [%rd1]",
        "bar.sync 1",
        "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r1, %r2, %r3, %r4}, [%r5]",
        "cp.async.cg.shared.global.L2::128B [%r1], [%rd1], 8, %r2",
    ],
)
def test_an_unknown_instruction_is_an_error(statement):
    with pytest.raises(ptx.PtxError, match=re.escape(statement)):
        translate(statement)


def check_prefill(kernels):
    entries = translated.compile_ptx("attention/tensor_core/prefill.cu", kernels)
    path = translated.build([[entry for entry in entries if "7Float16ELi64E" in entry.name]])
    backend = Backend("ptx", translated.activate("emulated-ptx", path).package, emulated=True)
    Batch.random(backend, [(40, 40)], head_size=64, dtype=torch.float16).check(backend, "dense")
    return backend


@pytest.mark.full
@needs_emulator
def test_only_translated_kernels_run():
    backend = check_prefill(cuda.KERNELS)
    with pytest.raises(RuntimeError, match="this kernel has no PTX"):
        Batch.random(backend, [5]).run(backend, "decode")


@pytest.mark.full
@needs_emulator
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("{%8, %9}, {%0", "{%9, %8}, {%0"),
        ("b16 {%0, %1, %2, %3}, [%4]", "b16 {%0, %1, %3, %2}, [%4]"),
    ],
    ids=["mma", "ldmatrix"],
)
def test_a_wrong_operand_in_the_inline_assembly_fails(tmp_path, right, wrong):
    kernels = shutil.copytree(cuda.KERNELS, tmp_path / "kernels", copy_function=shutil.copyfile)
    header = kernels / "nvidia/intrinsics.cuh"
    assert header.read_text().count(right) == 1
    header.write_text(header.read_text().replace(right, wrong))
    with pytest.raises(AssertionError, match=r" at tensor"):
        check_prefill(kernels)


@pytest.mark.full
@pytest.mark.host
@needs_emulator
def test_it_is_the_ptx_that_the_build_ships():
    command = [library.ROOT / "nixw", "build", ".#paged-attention-cuda", "--no-link", "--json"]
    output = json.loads(subprocess.check_output(command, cwd=library.ROOT))[0]["outputs"]["out"]
    shipped = ptx.entries(tool("cuobjdump", "--dump-ptx", min(Path(output).glob("build/*/*.so"))))
    ours = [entry for source in translated.sources() for entry in translated.compile_ptx(source)]

    def by_name(entries):
        names = translated.demangled(entry.name for entry in entries)
        return {name: entry.statements for name, entry in zip(names, entries, strict=True)}

    shipped, ours = by_name(shipped), by_name(ours)
    assert len(ours) > 40
    assert [name for name in shipped | ours if shipped.get(name) != ours.get(name)] == []
