"""Show that each entry point launches a kernel of each arch: check_launches.py ARCH_LIST.

Only tensor-core code counts, as the kernels that quantise run even when the attention does not.
"""

import os
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import stand_in

# Any other entry point may refuse a GPU that it is not for.
FOR_EVERY_GPU = ("sageattn", "sageattn_varlen")
ADVICE = "use another source, or drop that arch from cudaArchList"


def products(code: list[str], capability: int) -> dict[str, list[str]]:
    """The tensor-core instructions in the code that such a GPU runs, by the name of its arch."""
    found: dict[str, set[str]] = {}
    for arch, text in re.findall(r"code for (sm_\w+)(.*?)(?=code for|\Z)", "".join(code), re.S):
        if arch.rstrip("af") == f"sm_{capability}":
            found.setdefault(arch, set()).update(re.findall(r"\b[A-Z]+MMA\b", text))
    return {arch: sorted(names) for arch, names in found.items() if names}


def check(function: str, capability: int, package: Path) -> None:
    from cases import cases

    for case in cases(function, 200):
        inputs = [x.cuda() for x in case.inputs()]
        try:
            code = stand_in.launched_code(lambda: case.run(*inputs), package)  # noqa: B023
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
            if function in FOR_EVERY_GPU:
                sys.exit(f"error: {case} fails on sm_{capability} ({cause}); {ADVICE}")
            print(f"{case}: refuses sm_{capability} ({cause})")
            continue
        if not (found := products(code, capability)):
            sys.exit(f"error: {case} launches no attention kernel for sm_{capability}; {ADVICE}")
        for arch, names in found.items():
            print(f"{case}: {arch} with {', '.join(names)}")


def check_entry_points(capability: int) -> None:
    sage = import_module("sageattention")
    exported = [name for name in dir(sage) if name.startswith("sageattn_")]
    for name in ("sageattn", *(name for name in exported if callable(getattr(sage, name)))):
        if re.findall(r"_sm(\d+)", name) in ([], [str(capability)]):
            check(name, capability, Path(sage.__path__[0]).parent)


def main(arch_list: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        library = stand_in.compile_stand_in(Path(folder))
        # Torch asks about its GPU once, so each arch has a process.
        for capability in sorted({int(re.sub(r"\D", "", arch)) for arch in arch_list.split(";")}):
            variables = os.environ | stand_in.variables(library, capability)
            command = [sys.executable, __file__, "--inside", str(capability)]
            if status := subprocess.run(command, env=variables, check=False).returncode:
                sys.exit(status if status > 0 else f"error: sm_{capability} crashed; {ADVICE}")


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        check_entry_points(int(sys.argv[2]))
    else:
        main(sys.argv[1])
