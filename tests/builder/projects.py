"""Small projects, and the builder's command run on them."""

import contextlib
import importlib.util
import io
import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from attnix.cli import main

REPOSITORY = Path(__file__).parents[2]
TEMPLATE = REPOSITORY / "templates" / "kernel"

# It includes no torch header, so it compiles in a blink.
TINY = {
    "build.toml": """\
[general]
name = "tiny_kernel"

[torch]
stable-abi = "2.10"
src = ["torch-ext/binding.cpp", "torch-ext/name.h"]

[kernel.tiny]
backend = "cpu"
src = ["cpu/answer.cpp", "cpu/answer.h", "cpu/other.cpp"]
include = ["cpu"]
depends = []
""",
    "torch-ext/name.h": "#define TEXT(x) #x\n#define NAME(x) TEXT(x)\n"
    "#define ID NAME(TORCH_EXTENSION_NAME)\n",
    "torch-ext/binding.cpp": """\
#include "name.h"
extern "C" int setenv(const char*, const char*, int);
const char* answer();
static const int loaded = setenv(ID, answer(), 1);
""",
    "cpu/answer.h": '#define ANSWER "answer-one"\n',
    "cpu/answer.cpp": "#include <answer.h>\nconst char* answer() { return ANSWER __FILE__; }\n",
    "cpu/other.cpp": "int other() { return 1; }\n",
    "torch-ext/tiny_kernel/__init__.py": "from ._ops import ops\n",
    "LICENSE": "Use it.\n",
}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def append(path, text):
    path.write_text(path.read_text() + text)


def copy_template(root):
    write(root, contents(TEMPLATE))
    shutil.rmtree(root / "build", ignore_errors=True)
    return root


def contents(folder):
    paths = [path for path in folder.rglob("*") if "__pycache__" not in path.parts]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


@dataclass
class Output:
    root: Path

    @property
    def package(self):
        [folder] = (self.root / "python").iterdir()
        return folder

    @property
    def library(self):
        [path] = self.package.glob("*.so")
        return path

    @property
    def wheel(self):
        [path] = (self.root / "dist").iterdir()
        return path

    @property
    def variants(self):
        return sorted(path.name for path in (self.root / "build").iterdir())

    @property
    def metadata(self):
        return json.loads((self.package / "metadata.json").read_text())

    @property
    def record(self):
        return json.loads((self.package / "build-record.json").read_text())


def build(project, *flags, backend="cpu"):
    """Builds with the default folders."""
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["build", str(project), "--backend", backend, "-j1", *map(str, flags)]) == 0
    return Output(project / "build" / backend)


def refusal(capfd, *arguments, code=1):
    """Runs a command that must fail with one line, and returns that line."""
    capfd.readouterr()
    assert main(list(map(str, arguments))) == code
    out, err = capfd.readouterr()
    [line] = err.splitlines()
    assert line.startswith("error: ") and not out
    return line


def failure(capfd, project, *flags):
    """Runs a build that must fail after it has compiled, and returns its last line."""
    capfd.readouterr()
    assert main(["build", str(project), *map(str, flags)]) == 1
    line = capfd.readouterr().err.splitlines()[-1]
    assert line.startswith("error: ")
    return line


def import_folder(folder):
    name = f"built_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def environment(**changes):
    """The environment for a child that imports attnix. None removes a variable."""
    merged = {**os.environ, "PYTHONPATH": REPOSITORY / "python", **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}
