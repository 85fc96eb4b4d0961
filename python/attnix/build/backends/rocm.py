"""The ROCm backend: plain clang in HIP mode, with no ROCm installation."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from attnix.build.backends.base import Backend, Context, Keys, Stub, Words
from attnix.build.compiler import describe_compiler
from attnix.build.project import Section
from attnix.build.sources import digest
from attnix.build.table import Version
from attnix.build.tools import ask, find_command
from attnix.errors import AttnixError

DEFAULT_ARCHS = (
    *("gfx906", "gfx908", "gfx90a", "gfx942", "gfx950"),
    *("gfx1030", "gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151"),
    *("gfx1200", "gfx1201"),
)
# ROCm 10 follows 7, and its runtime is still HIP 7. So one library on the stable ABI serves both.
_HIP_MAJOR = 7
_VARIANT_TOOLKITS = ((7, 0), (10, 0))
_ARCH = r"gfx[0-9]{1,2}[0-9][0-9a-f]"


class Rocm(Backend):
    keys = Keys("rocm-archs", "hip-flags")
    systems = ("linux",)
    arch_variable = "PYTORCH_ROCM_ARCH"
    arch_hint = "gfx942"
    suffixes = (".cu", ".hip")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        bundled = f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/llvm/bin/clang++"
        command = find_command("HIPCXX", (bundled, "clang++"), "a clang++ that targets AMD GPUs")
        self._clang = describe_compiler(command)
        if self._clang.family != "clang":
            raise AttnixError(f"{command[0]} is not clang; set HIPCXX to a clang++")
        self.tools = {"hip": self._clang.description}
        query = ("--no-default-config", "--target=amdgcn-amd-amdhsa", "-nogpulib")
        listing = ask(*command, *query, "--print-supported-cpus")
        supported = set(re.findall(rf"\b{_ARCH}\b", listing.stdout + listing.stderr))
        self._archs = self.choose_archs(DEFAULT_ARCHS, supported)
        built = {arch for archs in self._archs.values() for arch in archs}
        self.archs = tuple(sorted(built, key=lambda arch: (len(arch), arch)))

        toolkits: Sequence[Version] = _VARIANT_TOOLKITS
        if not context.project.stable_abi:
            toolkits = [context.torch.toolkits.get("rocm", toolkits[0])]
        self.labels = tuple(f"rocm{major}{minor}" for major, minor in toolkits)
        major = _HIP_MAJOR if toolkits[0][0] == 10 else toolkits[0][0]
        self.defines = ("-DUSE_ROCM", "-DENABLE_FP8")
        self.stubs = (Stub(f"libamdhip64.so.{major}"), *self.torch_gpu_stubs("hip"))

    @staticmethod
    def is_arch(arch: str) -> bool:
        return re.fullmatch(_ARCH, arch) is not None

    @staticmethod
    def arch_for(wanted: str, listed: Sequence[str]) -> str | None:
        # ROCm's images ask for every arch that they support, so a list is only a default.
        return wanted

    def runtime_provides(self, symbol: str) -> bool:
        return re.match(r"(__)?hip[A-Z]", symbol) is not None

    def about_header(self, header: str) -> str | None:
        if re.match(r"hip|roc|ck(_tile)?/|cu(da|b|rand)|thrust/", header):
            return "but hipify and the headers of HIP and ROCm are not supported"
        return None

    def compile(self, section: Section, source: str, host_flags: Words) -> tuple[Words, Words]:
        # The host compiler links the result, so clang takes its C and C++ headers. Only the
        # compiler's own folder, with the intrinsics, stays clang's.
        host = self.context.compiler
        headers = [
            f"{'-isystem' if 'c++' in folder else '-idirafter'}{folder}"
            for folder in host.header_folders
            if not Path(folder, "unwind.h").exists() or Path(folder, "stdio.h").exists()
        ]
        program = (*self._clang.command, *headers, *self._clang.path_flags, *host.path_flags)
        flags = (
            *("--no-default-config", "-nostdlibinc", "-x", "hip", "-nogpuinc", "-nogpulib"),
            *("-O3", "-fhip-new-launch-api", *host_flags),
            # The default hashes the whole command line, folders included.
            f"-cuid={digest([section.name, source])[:16]}",
            *(f"--offload-arch={arch}" for arch in self._archs.get(section.name, self.archs)),
            *section.gpu_flags,
        )
        return program, flags
