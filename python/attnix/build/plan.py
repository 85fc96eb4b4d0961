"""The commands that turn a project's sources into one shared library."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass

from attnix.build.backends.base import Backend, Words
from attnix.build.link import GENERATED, link_steps
from attnix.build.ninja import Step
from attnix.build.project import Section
from attnix.build.sources import Files, included_names

ID_MACRO = "TORCH_EXTENSION_NAME"
_HOST_SUFFIXES = (".cpp", ".cc", ".cxx", ".c", ".mm")
_CODE_FLAGS = ("-fPIC", "-fvisibility=hidden", "-ffunction-sections", "-fdata-sections")


@dataclass(frozen=True)
class Plan:
    """Steps whose last output is the library, and the files to write before they run."""

    steps: tuple[Step, ...]
    generated: Files


def make_plan(backend: Backend, build_id: str) -> Plan:
    """Plan the library whose operators live in the namespace `build_id`."""
    users = _users_of_id(backend.context.files)
    steps: dict[str, Step] = {}
    for section in backend.sections:
        for source in section.src:
            if source.endswith(_HOST_SUFFIXES + backend.suffixes) and source not in steps:
                defines = (f"-D{ID_MACRO}={build_id}",) if source in users else ()
                steps[source] = _compile_step(backend, section, source, defines)
    links, generated = link_steps(backend, tuple(step.output for step in steps.values()))
    return Plan((*steps.values(), *links), {**backend.generated, **generated})


def _compile_step(backend: Backend, section: Section, source: str, defines: Words) -> Step:
    compiler = backend.context.compiler
    flags = _preprocessor_flags(backend, section) + defines
    # Or gcc would make the static variables of templates one for every library in the process.
    is_shared = compiler.family == "gcc" and not backend.context.project.stable_abi
    if source.endswith(backend.suffixes):
        program, own = backend.compile(section, source, _CODE_FLAGS)
    else:
        program = (*compiler.command, *compiler.path_flags, *backend.path_flags)
        own = (
            "-O3",
            "-g0",
            "-pthread",
            f"-frandom-seed={source}",
            *_CODE_FLAGS,
            *(["-fno-gnu-unique"] if is_shared else []),
            *section.cxx_flags,
        )
    if source.endswith(".c"):
        flags = ("-x", "c", *flags)
    elif not any(flag.lstrip("-").startswith("std=") for flag in own):
        flags = (f"-std=c++{_standard(backend)}", *flags)
    output = f"../obj/{source}.o"
    return Step(f"compile {source}", program, flags + own, (source,), output, compiles=True)


def _standard(backend: Backend) -> int:
    context = backend.context
    return 17 if context.project.stable_abi or context.torch.version < (2, 12) else 20


def _preprocessor_flags(backend: Backend, section: Section) -> Words:
    project = backend.context.project
    # kernel-builder puts csrc on every section's path.
    implied = ["csrc"] if any(path.startswith("csrc/") for path in backend.context.files) else []
    folders = dict.fromkeys((*section.include, "torch-ext", GENERATED, *implied))
    flags = [f"-I{folder}" for folder in folders]
    for headers in backend.context.headers.values():
        flags += [word for folder in headers.folders for word in ("-isystem", f"../{folder}")]
    flags += ["-DNDEBUG", f"-D{project.backend.upper()}_KERNEL"]
    if project.stable_abi:
        major, minor = project.stable_abi
        flags.append(f"-DTORCH_TARGET_VERSION=0x{major << 56 | minor << 48:016x}")
    else:
        flags += ["-isystem", "../include/torch/csrc/api/include"]
    return (*flags, *backend.defines)


def _users_of_id(files: Files) -> set[str]:
    """Return the files that can see the id. Every edit changes it, so only they are given it."""
    included = {path: set(map(posixpath.basename, included_names(files[path]))) for path in files}
    users: set[str] = set()
    found = {path for path, text in files.items() if ID_MACRO.encode() in text}
    while found:
        users |= found
        names = set(map(posixpath.basename, found))
        found = {path for path in files.keys() - users if included[path] & names}
    return users
