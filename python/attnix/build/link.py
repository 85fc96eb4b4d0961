"""Linking a library that holds no path and needs nothing but the system and torch."""

from __future__ import annotations

from attnix.build.backends.base import Backend, Stub, Words
from attnix.build.ninja import Step
from attnix.build.sources import Files, support_file
from attnix.build.tools import ask

GENERATED = "../generated"
LIBRARY = "../library.so"

_SHIM = "newer_libstdcxx.cpp"
_SYSTEM_LIBCXX = b"""\
--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos, x86_64-macos ]
install-name: '/usr/lib/libc++.1.dylib'
current-version: 1.0
...
"""


def link_steps(backend: Backend, objects: Words) -> tuple[list[Step], Files]:
    """Return the steps that end in `LIBRARY`, and the generated files that they read."""
    link = _link_macos if backend.context.compiler.system == "darwin" else _link_linux
    return link(backend, objects)


def _link_linux(backend: Backend, objects: Words) -> tuple[list[Step], Files]:
    project, compiler = backend.context.project, backend.context.compiler
    generated: dict[str, bytes] = {}
    shared = ["-shared", "-fPIC"]
    if compiler.family == "gcc":
        # The built-in specs, since conda's gcc has a specs file that adds its prefix as an RPATH.
        generated["link.specs"] = ask(*compiler.command, "-dumpspecs").stdout.encode()
        shared.append(f"-specs={GENERATED}/link.specs")

    torch = ["libtorch_cpu.so"] if project.stable_abi else ["libc10.so", "libtorch_cpu.so"]
    if "python" in backend.context.headers and not project.stable_abi:
        torch.append("libtorch_python.so")
    steps, stubs = [], []
    for stub in (*map(Stub, torch), *backend.stubs):
        source, output = f"{stub.soname}.c", f"../stubs/{stub.soname}"
        generated[source] = "".join(f"void {name}(void) {{}}\n" for name in stub.symbols).encode()
        flags: Words = (*shared, "-nostdlib", f"-Wl,-soname,{stub.soname}", "-x", "c")
        inputs = (f"{GENERATED}/{source}",)
        steps.append(Step(f"stub {stub.soname}", compiler.command, flags, inputs, output))
        stubs += ["-Wl,--as-needed" if stub.symbols else "-Wl,--no-as-needed", output]

    # Stripping also drops the symbol in which nvcc leaves its process id.
    options = [*shared, "-s", "-pthread", "-Wl,--gc-sections,--exclude-libs,ALL,-z,noexecstack"]
    if project.stable_abi:
        # No C++ object crosses the stable ABI, so a private runtime is safe if all of it is
        # hidden. libgcc stays shared: with a second unwinder, the first exception aborts.
        generated["exports.map"] = b"{ local: *; };\n"
        options.append(f"-Wl,--version-script={GENERATED}/exports.map")
        if compiler.family != "zig" and compiler.file("libstdc++.a"):
            options += ["-static-libstdc++", "-shared-libgcc"]
    elif compiler.family == "gcc":
        generated[_SHIM] = support_file(_SHIM)
        flags = ("-O2", "-fPIC", "-fvisibility=hidden")
        program, inputs = (*compiler.command, *compiler.path_flags), (f"{GENERATED}/{_SHIM}",)
        objects += (f"../{_SHIM}.o",)
        steps.append(Step(f"compile {_SHIM}", program, flags, inputs, objects[-1], compiles=True))
    if any("-fopenmp" in section.cxx_flags for section in backend.sections):
        options.append("-fopenmp")
    # Before glibc 2.34, dlsym (which torch's headers call) and shm_open are not in libc.
    libraries = (*stubs, "-Wl,--as-needed", *backend.libraries, "-ldl", "-lrt")
    after = tuple(step.output for step in steps)
    steps.append(Step("link", compiler.command, tuple(options), objects, LIBRARY, libraries, after))
    return steps, generated


def _link_macos(backend: Backend, objects: Words) -> tuple[list[Step], Files]:
    compiler = backend.context.compiler
    command, generated = compiler.command, {}
    libraries = backend.libraries
    if compiler.family == "zig":
        # `zig c++` would link a private libc++, but exceptions cross into torch.
        command = tuple("cc" if word == "c++" else word for word in command)
        generated["libsystemcxx.tbd"] = _SYSTEM_LIBCXX
        libraries += (f"{GENERATED}/libsystemcxx.tbd",)
    flags = (
        *("-shared", "-s" if compiler.family == "zig" else "-Wl,-x", "-Wl,-dead_strip"),
        # Torch's symbols are looked up in the process, where torch is loaded already.
        *("-Wl,-undefined,dynamic_lookup", "-Wl,-install_name,@rpath/library.so"),
    )
    return [Step("link", command, flags, objects, LIBRARY, libraries)], generated
