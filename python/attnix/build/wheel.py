"""Wheels, written by hatchling from a built package."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnix.build.table import dotted
from attnix.build.workspace import mirror
from attnix.errors import AttnixError

if TYPE_CHECKING:
    from attnix.build.builder import Built

# Where the loader's name for a dependency is not the one to install.
_DISTRIBUTIONS = {"tvm-ffi": "apache-tvm-ffi"}


def wheel_version(built: Built) -> str:
    """Return the package's `__version__`, or else the manifest's, with the backend as its label."""
    pattern = rb"""^__version__ *(?::[^=]*)?= *['"]([^'"+]+)"""
    match = re.search(pattern, built.package_files["__init__.py"], re.MULTILINE)
    return f"{match[1].decode() if match else built.project.version}+{built.project.backend}"


def _python_tags(python: str) -> str:
    abi = f"cp{python.replace('.', '')}"
    return f"{abi.removesuffix('t')}-{abi}" if python else "py3-none"


def make_wheel(built: Built) -> tuple[str, bytes]:
    """Return a wheel's file name and contents."""
    try:
        from hatchling.builders.wheel import WheelBuilder
    except ImportError:
        raise AttnixError("a wheel needs hatchling; install it, or pass --no-wheel") from None

    class TaggedBuilder(WheelBuilder):
        def get_default_build_data(self) -> dict[str, Any]:
            own = {
                "tag": f"{_python_tags(built.python)}-{built.platform}",
                "pure_python": built.platform == "any",
            }
            return super().get_default_build_data() | own

    project = built.project
    oldest, newest = built.torch_bounds
    bounds = [f">={dotted(oldest)}"] if oldest else []
    bounds += [f"<{newest[0]}.{newest[1] + 1}"] if newest else []
    depends = [_DISTRIBUTIONS.get(name, name) for name in project.python_depends]
    files = {f"{project.module}/{name}": data for name, data in built.package_files.items()}
    config = {
        "project": {
            "name": project.name,
            "version": wheel_version(built),
            "requires-python": ">=3.9",
            "dependencies": [f"torch{','.join(bounds)}", *depends],
            "entry-points": project.entry_points,
        },
        "tool": {
            "hatch": {"build": {"ignore-vcs": True, "only-include": [project.module]}},
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        mirror(files | ({"LICENSE": built.license} if built.license else {}), Path(folder))
        try:
            builder = TaggedBuilder(folder, config=config)
            wheel = Path(next(builder.build(directory=f"{folder}/dist", versions=["standard"])))
        except ValueError as error:
            raise AttnixError(f"cannot make a wheel: {str(error).splitlines()[0]}") from None
        return wheel.name, wheel.read_bytes()
