"""The CUDA backend: nvcc, with the runtime linked statically."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from attnix.build.backends.base import Backend, Context, Keys, Stub, Words
from attnix.build.project import Section, VersionRange
from attnix.build.sources import digest
from attnix.build.table import Version, dotted
from attnix.build.tools import ask, first_program, words_of
from attnix.errors import AttnixError

DEFAULT_ARCHS = ("7.5", "8.0", "8.6", "8.9", "9.0+PTX", "10.0", "12.0")
# The oldest toolkit of each major version that torch 2.10 and later are built with.
_VARIANT_TOOLKITS = ((12, 6), (13, 0))
# NVIDIA's names under targets/. sbsa is for Arm servers, and aarch64 for Jetson.
_TARGETS = {"x86_64": ("x86_64-linux",), "aarch64": ("sbsa-linux", "aarch64-linux")}
_OTHER_TOOLKIT = (
    "set CUDA_HOME to such a toolkit, with a torch built for it. The flake has CUDA 12.9 for the "
    "stable ABI and 13.0 for torch's full API, so run `attnix build` outside it"
)
_ARCH = re.compile(r"([1-9][0-9]?)\.([0-9])([af]?)(\+PTX)?")


class Cuda(Backend):
    keys = Keys("cuda-capabilities", "cuda-flags", "cuda-minver")
    systems = ("linux",)
    arch_variable = "TORCH_CUDA_ARCH_LIST"
    arch_hint = "8.0, 9.0a or 12.0+PTX"
    suffixes = (".cu",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        project = context.project
        self._nvcc = _find_nvcc()
        release = re.search(r"\bV(\d+)\.(\d+)\.\d+", ask(self._nvcc, "--version").stdout)
        if release is None:
            raise AttnixError(f"{self._nvcc} does not report a CUDA version; check CUDA_HOME")
        self._version = (int(release[1]), int(release[2]))
        self.tools = {"nvcc": f"nvcc {release[0][1:]}"}
        project.toolkit_versions.check("CUDA", self._version, _OTHER_TOOLKIT)
        self._skip_newer_sections()

        codes = re.findall(r"sm_(\d+)(\d)", ask(self._nvcc, "--list-gpu-code").stdout)
        supported = {
            f"{major}.{minor}{feature}{ptx}"
            for major, minor in codes
            for feature in ("", "a", "f")[: 1 + (int(major) >= 9) + (int(major) >= 10)]
            for ptx in ("", "+PTX")
        }
        self._archs = self.choose_archs(DEFAULT_ARCHS, supported)
        for section in (section for section in self.sections if section.name in self._archs):
            archs = self._archs[section.name]
            lost = {a for a in section.archs or DEFAULT_ARCHS if a.endswith("+PTX")} - supported
            if lost and not context.archs and not _parts(archs[-1])[3]:
                # An older toolkit reaches newer GPUs through the PTX of the last arch it knows.
                self._archs[section.name] = (*archs[:-1], f"{archs[-1]}+PTX")
        self.archs = tuple(sorted({a for archs in self._archs.values() for a in archs}, key=_parts))

        include, runtime = _find_runtime(self._nvcc, context.compiler.machine)
        self.labels = tuple(f"cu{major}{minor}" for major, minor in self._toolkits())
        self.defines = ("-DUSE_CUDA", "-DENABLE_FP8")
        self._prefix_map = f"-ffile-prefix-map={include}=cuda"
        self.path_flags = ("-isystem", str(include), self._prefix_map)
        self.libraries = (str(runtime),)
        self.stubs = (*self.torch_gpu_stubs("cuda"), _driver_stub(include))
        # Spare jobs go to a file's archs. On the command line, the count would force a rebuild.
        files = sum(path.endswith(self.suffixes) for path in context.files)
        self.environment = {"NVCC_APPEND_FLAGS": f"--threads={context.jobs // max(files, 1) or 1}"}

    @staticmethod
    def is_arch(arch: str) -> bool:
        return _ARCH.fullmatch(arch) is not None

    @staticmethod
    def arch_for(wanted: str, listed: Sequence[str]) -> str | None:
        gpu = _parts(wanted)[:2]
        for arch in sorted(listed, key=_parts, reverse=True):
            major, minor, feature, ptx = _parts(arch)
            in_family = gpu[0] == major and gpu[1] >= minor
            if feature and (gpu == (major, minor) or (feature == "f" and in_family)):
                return arch  # the sources need instructions that the plain arch lacks
            if not feature and (in_family or (ptx and gpu > (major, minor))):
                return wanted
        return None

    def compile(self, section: Section, source: str, host_flags: Words) -> tuple[Words, Words]:
        compiler = self.context.compiler
        # nvcc takes one program, so a launcher such as ccache is left out.
        names = list(takewhile(lambda word: not word.startswith("-"), compiler.command))
        located = (*compiler.command[len(names) :], *compiler.path_flags, self._prefix_map)
        program = (self._nvcc, "-ccbin", names[-1], *(f"-Xcompiler={flag}" for flag in located))
        flags = ["-O3", "--expt-relaxed-constexpr", "--expt-extended-lambda"]
        flags += ["-Wno-deprecated-gpu-targets"]
        flags += [f"-Xcompiler={flag}" for flag in host_flags]
        for arch in self._archs.get(section.name, self.archs):
            major, minor, feature, ptx = _parts(arch)
            code = f"{major}{minor}{feature}"
            flags.append(f"-gencode=arch=compute_{code},code=sm_{code}")
            if ptx:
                flags.append(f"-gencode=arch=compute_{code},code=compute_{code}")
        flags.append("-Xfatbin=-compress-all")
        # Names in anonymous namespaces would hold a hash of the absolute path, and a random number.
        seed = f"source-{digest(source)[:16]}"
        flags.append(f"-Xcudafe=--orig_src_path_name={seed}")
        if self._version >= (12, 9):
            flags.append(f"--frandom-seed={seed}")
        flags += [*words_of("NVCC_APPEND_FLAGS"), *section.gpu_flags]
        if self._version < (12, 8):
            # Older toolkits lack this switch, and behave as if it were false.
            flags = [flag for flag in flags if "-static-global-template-stub=" not in flag]
        return program, tuple(flags)

    def about_header(self, header: str) -> str | None:
        if re.match(r"cu(blas|sparse|solver|rand|fft|dnn)|nvrtc|nvtx|nccl", header):
            return f"which the toolkit of {self._nvcc} lacks; set CUDA_HOME to a whole toolkit"
        return None

    def _skip_newer_sections(self) -> None:
        kernels = self.context.project.kernels
        skipped = [section for section in kernels if section.toolkit_minver[:2] > self._version]
        if skipped and len(skipped) == len(kernels):
            oldest = min(section.toolkit_minver for section in skipped)
            VersionRange(oldest).check("CUDA", self._version, _OTHER_TOOLKIT)
        for section in skipped:
            needs = f"it needs CUDA {dotted(section.toolkit_minver)}"
            print(f"[{section.name}] is skipped: {needs}", file=sys.stderr)
        self.sections = tuple(section for section in self.sections if section not in skipped)

    def _toolkits(self) -> tuple[Version, ...]:
        """Return the toolkits of the torch builds that the library is published for."""
        if self.context.project.stable_abi:
            # With its own runtime it needs only a driver of its major version, or a newer one.
            usable = [toolkit for toolkit in _VARIANT_TOOLKITS if toolkit[0] >= self._version[0]]
            return tuple(usable) or (self._version,)
        toolkit = self.context.torch.toolkits.get("cuda", self._version)
        if toolkit[0] != self._version[0]:
            raise AttnixError(
                f"torch is built for CUDA {dotted(toolkit)} but nvcc is {dotted(self._version)}; "
                f"set CUDA_HOME to a CUDA {toolkit[0]} toolkit"
            )
        return (toolkit,)


def _parts(arch: str) -> tuple[int, int, str, str]:
    match = _ARCH.fullmatch(arch)
    assert match
    return int(match[1]), int(match[2]), match[3], match[4] or ""


def _driver_stub(include: Path) -> Stub:
    """A library that calls the driver itself, as those that use TMA do, has to ask for it."""
    text = (include / "cuda.h").read_text(encoding="utf-8", errors="replace")
    # Macros turn many names into later versions, and into those for a stream of each thread.
    names = set(re.findall(r"\bcu[A-Z]\w+", text))
    endings = ("", "_ptsz", "_ptds")
    return Stub("libcuda.so.1", tuple(sorted({name + end for name in names for end in endings})))


def _find_nvcc() -> str:
    if home := os.environ.get("CUDA_HOME"):
        nvcc = first_program([f"{home}/bin/nvcc"])
        problem = f"CUDA_HOME is {home}, which has no bin/nvcc; set it to a CUDA toolkit"
    else:
        nvcc = first_program(["nvcc", "/usr/local/cuda/bin/nvcc"])
        problem = "cannot find nvcc; install the CUDA toolkit, or set CUDA_HOME to its folder"
    if nvcc is None:
        raise AttnixError(problem)
    return nvcc


def _find_runtime(nvcc: str, machine: str) -> tuple[Path, Path]:
    """Find the runtime's headers and static library, in NVIDIA's, conda's or Debian's layout."""
    is_cross = machine != os.uname().machine
    for home in (Path(nvcc).parents[1], Path(nvcc).resolve().parents[1]):
        roots = [home / "targets" / target for target in _TARGETS[machine]]
        for root in roots if is_cross else (*roots, home):
            for folder in ("lib64", "lib", f"lib/{machine}-linux-gnu"):
                runtime = root / folder / "libcudart_static.a"
                if runtime.is_file() and (root / "include/cuda_runtime.h").is_file():
                    return root / "include", runtime
    if is_cross:
        raise AttnixError(
            f"CXX builds for {machine}, but the toolkit of {nvcc} has no runtime for it under "
            f"targets/{_TARGETS[machine][0]}; install NVIDIA's cross toolkit, or set CUDA_HOME"
        )
    raise AttnixError(
        f"the toolkit of {nvcc} lacks libcudart_static.a or cuda_runtime.h; install its runtime "
        "(conda: cuda-cudart-dev and cuda-cudart-static), or set CUDA_HOME"
    )
