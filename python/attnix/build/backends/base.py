"""What a backend adds to a plain C++ library."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from attnix.build.compiler import Compiler
from attnix.build.headers import Headers
from attnix.build.project import Project, Section
from attnix.build.sources import Files
from attnix.build.torch_install import Torch
from attnix.errors import AttnixError

Words = tuple[str, ...]


class Keys(NamedTuple):
    """The backend's own keys in a [kernel.NAME] section. An empty one does not exist."""

    archs: str = ""
    flags: str = ""
    minver: str = ""


class Stub(NamedTuple):
    """A library that torch has loaded by the time ours is, so the linker needs only its name."""

    soname: str
    symbols: Words = ()  # if there are any, the library is needed only where one is used


@dataclass(frozen=True)
class Context:
    """What a backend is built from."""

    project: Project
    files: Files
    compiler: Compiler
    torch: Torch
    headers: dict[str, Headers]  # by their name in the build record
    archs: Words  # those that the user asked for; empty for the default
    jobs: int


class Backend:
    """A backend for one build. Its constructor finds the tools and sets what differs from here."""

    keys: ClassVar[Keys] = Keys()
    systems: ClassVar[Words] = ("linux", "darwin")
    arch_variable: ClassVar[str] = ""  # the environment variable that lists archs
    arch_hint: ClassVar[str] = ""
    suffixes: ClassVar[Words] = ()  # of the sources that `compile` takes

    def __init__(self, context: Context) -> None:
        self.context = context
        self.sections = context.project.sections  # those that get built
        self.labels: Words = (context.project.backend,)  # its part of each variant's name
        self.archs: Words = ()
        self.tools: dict[str, str] = {}  # versions, for the record
        self.defines: Words = ()
        self.path_flags: Words = ()  # for host code; they may name folders of this machine
        self.libraries: Words = ()
        self.stubs: tuple[Stub, ...] = ()
        self.generated: Files = {}  # headers, put on the include path
        self.environment: Mapping[str, str] = {}

    @staticmethod
    def is_arch(arch: str) -> bool:
        """Tell whether `arch` is spelled as this backend's archs are."""
        return False

    def compile(self, section: Section, source: str, host_flags: Words) -> tuple[Words, Words]:
        """Return the program and flags for a source with one of `suffixes`."""
        raise NotImplementedError

    def runtime_provides(self, symbol: str) -> bool:
        """Tell whether the GPU's runtime has `symbol`, where no file at hand can say."""
        return False

    def about_header(self, header: str) -> str | None:
        """Finish "X includes `header`, ..." if the backend knows why it is missing."""
        return None

    def torch_gpu_stubs(self, flavour: str) -> tuple[Stub, ...]:
        """Return torch's libraries for `flavour`, which is cuda or hip."""
        if not self.context.project.stable_abi:
            return Stub(f"libc10_{flavour}.so"), Stub(f"libtorch_{flavour}.so")
        symbols = []
        for header in ("inductor/aoti_torch/c/shim.h", "stable/c/shim.h"):
            path = self.context.torch.include / "torch/csrc" / header
            text = path.read_text(encoding="utf-8") if path.is_file() else ""
            for block in re.findall(r"#ifdef USE_CUDA\b(.*?)#endif", text, re.DOTALL):
                symbols += re.findall(r"AOTI_TORCH_EXPORT\s+\w+\s+(\w+)\(", block)
        path = self.context.torch.include / "torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h"
        text = path.read_text(encoding="utf-8") if path.is_file() else ""
        symbols += re.findall(r"\b(aoti_torch_cuda_\w+)\(", text)
        symbols = list(dict.fromkeys(symbols))
        return (Stub(f"libtorch_{flavour}.so", tuple(symbols)),) if symbols else ()

    @staticmethod
    def arch_for(wanted: str, listed: Sequence[str]) -> str | None:
        """Return what to build for `wanted` from sources written for `listed`, if anything."""
        return wanted if wanted in listed else None

    def choose_archs(self, default: Sequence[str], supported: Collection[str]) -> dict[str, Words]:
        """Return each kernel section's archs: those asked for, or else those that the tool knows.

        A section for other GPUs than those asked for gets one of its own, as the rest may call it.
        """
        tool = ", ".join(self.tools.values())
        kernels = [section for section in self.context.project.kernels if section in self.sections]
        chosen: dict[str, list[str]] = {section.name: [] for section in kernels}
        for wanted in self.context.archs:
            if wanted not in supported:
                raise AttnixError(f"{tool} cannot build for {wanted}; drop it or change compiler")
            fits = {s.name: self.arch_for(wanted, s.archs) if s.archs else wanted for s in kernels}
            if kernels and not any(fits.values()):
                listed = ", ".join(dict.fromkeys(a for section in kernels for a in section.archs))
                raise AttnixError(
                    f"{', '.join(f'[{name}]' for name in fits)} cannot be built for {wanted}: "
                    f"the {self.keys.archs} are {listed}"
                )
            for name, arch in fits.items():
                chosen[name] += [arch] if arch else []
        for section in (section for section in kernels if not chosen[section.name]):
            own = section.archs or default
            known = [arch for arch in own if arch in supported]
            if not known:
                raise AttnixError(f"[{section.name}]: {tool} knows none of {', '.join(own)}")
            if self.context.archs:
                known = known[:1]
                print(f"[{section.name}] is for other GPUs; building {known[0]}", file=sys.stderr)
            elif missing := [arch for arch in own if arch not in supported]:
                print(f"[{section.name}]: {tool} skips {', '.join(missing)}", file=sys.stderr)
            chosen[section.name] = known
        return {name: tuple(dict.fromkeys(archs)) for name, archs in chosen.items()}
