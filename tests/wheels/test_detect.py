"""Detection, with a small `torch` on the path and the system's facts replaced."""

import platform
import sys

import pytest

from attnix.probes import machine
from wheels.upstream import fa2

WHEELS = [fa2(label="cu128torch2.8", abi="cp312")]
LINUX = {
    "python": "3.12.7",
    "implementation": "CPython",
    "free_threaded": False,
    "system": "Linux",
    "machine": "x86_64",
    "is_64bit": True,
    "glibc": "2.35",
}
TORCH = """
from types import SimpleNamespace
print("a library that talks on import")
__version__ = {version!r}
version = SimpleNamespace(cuda={cuda!r}, hip={hip!r})
cuda = SimpleNamespace(
    is_available=lambda: bool({gpus}), device_count={gpus}.__len__,
    get_device_capability={gpus}.__getitem__, get_device_name=str,
)
"""


def torch(version="2.8.0+cu128", cuda="12.8", hip=None, gpus=((9, 0),)):
    return TORCH.format(version=version, cuda=cuda, hip=hip, gpus=gpus)


@pytest.fixture
def detect(find, tmp_path, monkeypatch):
    def detect(source=None, flags="", wheels=WHEELS, **system):
        (tmp_path / "torch.py").write_text(source or torch())
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        monkeypatch.setattr(machine, "system_facts", lambda: LINUX | system)
        result = find(wheels, f"--json {flags}")
        target = result.json["target"] or {}
        result.target = " ".join(str(value) for value in target.values() if value)
        return result

    return detect


def test_facts_of_this_system():
    facts = machine.system_facts()
    assert facts["python"].startswith("{}.{}.".format(*sys.version_info))
    assert (facts["glibc"] or "") == (platform.libc_ver()[1] if sys.platform == "linux" else "")


@pytest.mark.parametrize(
    ("flags", "system", "expected"),
    [
        ("", {}, "3.12 2.8 12.8 linux_x86_64 2.35 90"),
        ("", {"python": "3.14.0", "free_threaded": True}, "3.14t 2.8 12.8 linux_x86_64 2.35 90"),
        ("", {"machine": "aarch64"}, "3.12 2.8 12.8 linux_aarch64 2.35 90"),
        (
            "",
            {"system": "Windows", "machine": "win-amd64", "glibc": None},
            "3.12 2.8 12.8 win_amd64 90",
        ),
        ("--python 3.10 --glibc 2.28 --sm 86", {}, "3.10 2.8 12.8 linux_x86_64 2.28 86"),
        ("--torch 2.9", {}, "3.12 2.9 12.8 linux_x86_64 2.35 90"),
        ("--cuda 12.6", {}, "3.12 2.8 12.6 linux_x86_64 2.35 90"),
        ("--os-arch linux_aarch64", {}, "3.12 2.8 12.8 linux_aarch64 90"),
        ("--os-arch linux_x86_64", {"system": "Darwin"}, "3.12 2.8 12.8 linux_x86_64 90"),
    ],
)
def test_flags_override_what_is_detected(detect, flags, system, expected):
    assert detect(flags=flags, **system).target == f"flash_attn {expected}"


@pytest.mark.parametrize(
    ("version", "cuda", "label", "cxx11_abi", "flags", "warns"),
    [
        ("2.5", "12.4", "cu124", True, "", True),
        ("2.5", "12.4", "cu124", False, "", False),
        ("2.5", "12.6", "cu126", True, "", True),
        ("2.6", "12.4", "cu124", True, "--torch 2.6", True),
        ("2.6", "12.4", "cu124", False, "", False),
        ("2.6", "12.6", "cu126", True, "", False),
        ("2.6", "12.6", "cu126", False, "", True),
        ("2.6", "12.6", "cu124", True, "--loose-cuda", True),
        ("2.7", "11.8", "cu118", True, "", False),
        ("2.7", "11.8", "cu118", False, "", True),
    ],
)
def test_a_torch_with_another_cxx_abi_than_pips(
    detect, version, cuda, label, cxx11_abi, flags, warns
):
    source = torch(version, cuda) + f"_C = SimpleNamespace(_GLIBCXX_USE_CXX11_ABI={cxx11_abi})"
    result = detect(source, flags, [fa2(label=f"{label}torch{version}", abi="cp312")])
    lines = [line for line in result.json["warnings"] if "ABI" in line]
    assert (result.code, len(lines)) == (0, warns)
    for line in lines:
        assert f"_GLIBCXX_USE_CXX11_ABI={not cxx11_abi:d}" in line and "will fail" in line
        assert f"install torch {version}" in line and "from source" in line


def test_the_cxx_abi_counts_on_linux_and_for_the_installed_torch_alone(detect):
    source = f"{torch(gpus=[])}_C = SimpleNamespace(_GLIBCXX_USE_CXX11_ABI=False)"
    windows = [fa2(label="cu128torch2.8", abi="cp312", platform="win_amd64")]
    assert detect(source, "", windows, system="Windows", machine="win-amd64").json["warnings"] == []
    other = [fa2(label="cu128torch2.9", abi="cp312")]
    assert detect(source, "--torch 2.9", other).json["warnings"] == []


def test_rocm_has_no_sm(detect):
    source = torch("2.9.0+rocm7.2", cuda=None, hip="7.1.52802-26aae437f6", gpus=[(9, 4)])
    assert detect(source).target == "flash_attn 3.12 2.9 7.2 linux_x86_64 2.35"


@pytest.mark.parametrize("flags", ["--torch 2.8 --cuda 12.8", "--torch 2.8.0+cu128"])
def test_naming_torch_and_cuda_imports_nothing(detect, tmp_path, flags):
    result = detect(f"open({str(tmp_path / 'imported')!r}, 'w')\n{torch()}", flags)
    assert (result.code, result.json["target"]["sm"]) == (0, None)
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("source", "sm", "warning"),
    [
        (torch(gpus=[(8, 6), (7, 5)]), 86, "GPUs differ (SM86, SM75)"),
        (torch() + "cuda.is_available = __import__('os').abort", None, "crashed with SIGABRT"),
        (torch() + "cuda.device_count = lambda: 1 / 0", None, "GPU is unknown"),
    ],
    ids=["several", "crash", "error"],
)
def test_gpu_trouble_is_a_warning(detect, source, sm, warning):
    result = detect(source)
    assert (result.code, result.json["target"]["sm"]) == (0, sm)
    assert warning in result.json["warnings"][0]


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"source": torch("2.8.0+cpu", cuda=None, gpus=[])}, "CPU-only"),
        ({"flags": "--torch 2.8.0+cpu"}, "CPU-only"),
        ({"source": "raise OSError('libcudnn.so.9: cannot open')"}, "libcudnn.so.9"),
        ({"source": "import os; os.abort()"}, "crashed with SIGABRT"),
        ({"source": "pass"}, "cannot be imported"),
        ({"source": "raise ModuleNotFoundError(name='torch')"}, "not installed"),
        ({"system": "Darwin", "machine": "arm64"}, "macOS"),
        ({"system": "Darwin", "flags": "--torch 2.8 --cuda 12.8"}, "macOS"),
        ({"glibc": None}, "musl"),
        ({"machine": "ppc64le"}, "ppc64le"),
        ({"system": "FreeBSD"}, "FreeBSD"),
        ({"system": "Windows", "machine": "win-arm64"}, "win-arm64"),
        ({"is_64bit": False}, "32-bit"),
        ({"implementation": "PyPy"}, "PyPy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_machine_never_gets_a_wheel(detect, setup, message):
    result = detect(**setup)
    assert (result.code, result.json["pick"]) == (1, None)
    assert message in result.err and message in result.json["warnings"][0]
