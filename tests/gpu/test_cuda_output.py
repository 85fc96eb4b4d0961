"""The machine code in the built CUDA library."""

import re

import pytest
from emulator.cuda import ptx as translator

from gpu import outputs, sass
from gpu.outputs import attention_kernel, tool

pytestmark = pytest.mark.outputs

ARCHS = (75, 80, 86, 89, 90, 100, 120)
SAMPLED = (75, 80, 90)


@pytest.fixture(scope="module")
def cubins(tmp_path_factory):
    """For each arch, each kernel's file and its use of resources."""
    folder = tmp_path_factory.mktemp("cubins")
    tool("cuobjdump", "--extract-elf", "all", outputs.library("cuda"), cwd=folder)
    found = {}
    for path in folder.iterdir():
        kernels = found.setdefault(int(re.search(r"sm_(\d+)", path.name)[1]), {})
        usage = tool("cuobjdump", "--dump-resource-usage", path)
        for symbol, line in re.findall(r"Function (\S+):\n(.*)", usage):
            kernels[symbol] = path, {k: int(v) for k, v in re.findall(r"(\w+):(\d+)", line)}
    return found


def machine_code(kernels, family):
    """Maps each of the family's kernels to its instructions."""
    paths = {path for symbol, (path, _) in kernels.items() if family in symbol}
    text = "".join(tool("cuobjdump", "--dump-sass", path) for path in paths)
    parts = re.split(r"Function : (\S+)", text)
    return dict(zip(map(attention_kernel, parts[1::2]), parts[2::2], strict=True))


def test_every_declared_arch_has_every_kernel(cubins):
    for kernels in cubins.values():
        outputs.assert_complete(kernels, outputs.PORTABLE | outputs.TENSOR_CORE)
    declared = [arch.removesuffix("+PTX") for arch in outputs.declared_archs("cuda")]
    assert sorted(int(arch.replace(".", "")) for arch in declared) == sorted(cubins)


@pytest.mark.full
def test_the_package_has_every_arch(cubins):
    assert sorted(cubins) == list(ARCHS)
    test_every_declared_arch_has_every_kernel(cubins)
    test_every_gpu_after_hopper_gets_ptx_with_tensor_cores()


def test_every_gpu_after_hopper_gets_ptx_with_tensor_cores():
    """PTX loads only on its own arch and later ones, and sm_110 lies below the newest here."""
    ptx = tool("cuobjdump", "--dump-ptx", outputs.library("cuda"))
    assert set(re.findall(r"\.target sm_(\d+)", ptx)) == {"90"}
    outputs.assert_complete(
        re.findall(r"\.entry (\w+)", ptx), outputs.PORTABLE | outputs.TENSOR_CORE
    )
    assert "mma.sync" in ptx


def test_the_emulator_knows_every_instruction_of_the_ptx():
    """Only the full check runs that PTX, and would find a new instruction much later."""
    entries = translator.entries(tool("cuobjdump", "--dump-ptx", outputs.library("cuda")))
    assert len(entries) > 40
    for entry in entries:
        assert translator.to_cxx(entry, "kernel")


@outputs.each_arch(ARCHS, SAMPLED)
def test_nothing_spills(cubins, arch):
    for symbol, (_, usage) in cubins[arch].items():
        if outputs.must_not_spill(symbol):
            assert usage["STACK"] == usage["LOCAL"] == 0, symbol


@outputs.each_arch(ARCHS[1:], SAMPLED)
def test_tensor_core_kernels(cubins, arch):
    code = machine_code(cubins[arch], "tensor_")
    assert code.keys() == outputs.TENSOR_CORE
    for (family, cache, head_size), text in code.items():
        product = "HMMA.16816.F32.BF16" if cache == "BFloat16" else "HMMA.16816.F32"
        bands = 2 if family == "tensor_prefill" and head_size <= 128 else 1
        tiles = 2 if family == "tensor_prefill" and head_size == 64 else 1
        # The keys, and the values in each of two forms.
        assert re.findall(r"HMMA\S*", text) == [product] * (3 * bands * tiles * head_size // 4)
        assert "LDSM.16.MT88.4" in text
        copies = re.findall(r"LDGSTS\S*", text)
        # A tile's K and V, before the main loop and within it, by one warp or by four.
        sharing = 4 if family == "tensor_prefill" else 1
        assert len(copies) * sharing >= head_size // (4 if cache.startswith("E") else 2)
        assert all("BYPASS" in copy and "128" in copy.split(".") for copy in copies)
        assert "LDS.128" in text
        assert ("E4M3" in text) == (cache == "E4M3" and arch >= 89)


def test_prefills_main_loop_is_as_lean_as_flash_attention_2s(cubins):
    """The bounds are that kernel's counts of instructions for each HMMA, on sm_90."""
    code = machine_code(cubins[90], "tensor_prefill")
    for head_size, bound in ((128, 4.75), (64, 6.5)):
        # One pass: both products, all of its copies of K and V, and its table entries. Only values
        # in the flash layout are transposed.
        whole = {"HMMA": 128, "LDGSTS": 8, "LDG.": 128 // head_size}
        for layout, transposes in (("paged", 0), ("flash", 16)):
            text = code["tensor_prefill", "BFloat16", head_size]
            trip = sass.cheapest_trip(text, whole | {"LDSM": transposes})
            print(f"{head_size}, {layout}: {len(trip) / 128:.2f} instructions for each HMMA")
            assert sum(line.opcode.startswith("MUFU.EX2") for line in trip) >= 4096 // head_size
            assert len(trip) <= bound * 128


def test_portable_kernels_load_8_elements_at_once(cubins):
    code = machine_code(cubins[75], "portable")
    assert code.keys() == outputs.PORTABLE
    for (_, width, _), text in code.items():
        # The first keys, and in the main loop keys and values.
        assert text.count("LDG.E.64" if width == "Bits8" else "LDG.E.128") >= 3


@pytest.mark.full
def test_wheel_is_under_15_mb():
    wheels = list(outputs.output("cuda").glob("dist/*.whl"))
    assert wheels
    assert all(wheel.stat().st_size < 15e6 for wheel in wheels)
