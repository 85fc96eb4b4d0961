"""Download the newest source release that meets a requirement: source_release.py REQUIREMENT DIR.

`pip download` asks a project's build backend for its name and version. That runs setup.py, which in
a torch extension fails without torch. So this file is also the `sitecustomize` of pip's children,
where it takes the backend's place and answers from the release's PKG-INFO. The project's code never
runs. Nix runs this file alone on the seed's Python, so it imports nothing of ours.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from email.parser import BytesHeaderParser
from importlib import import_module
from pathlib import Path


def main(text: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as hooks:
        shutil.copyfile(__file__, Path(hooks, "sitecustomize.py"))
        pip = [sys.executable, "-P", "-m", "pip", "download", "--quiet", "--no-cache-dir"]
        pip += ["--no-deps", "--no-binary=:all:", "--use-pep517", "--no-build-isolation"]
        path = os.pathsep.join(filter(None, [hooks, os.environ.get("PYTHONPATH")]))
        command = [*pip, f"--dest={folder}", "--", text]
        if subprocess.run(command, env={**os.environ, "PYTHONPATH": path}).returncode:
            sys.exit(f"pip cannot download a source release of {text}")


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: object) -> str:
    """PEP 517's hook, which runs in the unpacked release."""
    if not Path("PKG-INFO").is_file():
        sys.exit("it has no PKG-INFO, so it is not a source release")
    info = BytesHeaderParser().parsebytes(Path("PKG-INFO").read_bytes())
    name, version = info["Name"], info["Version"]
    folder = Path(metadata_directory, Path(f"{name.replace('-', '_')}-{version}.dist-info").name)
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return folder.name


def _replace_backend() -> None:
    this = sys.modules[__name__]
    vars(this)["__legacy__"] = this
    sys.modules["setuptools.build_meta"] = this
    if Path("pyproject.toml").is_file():
        project = import_module("tomllib").loads(Path("pyproject.toml").read_text("utf-8"))
        if backend := project.get("build-system", {}).get("build-backend"):
            module, _, attributes = backend.partition(":")
            sys.modules[module] = this
            vars(this).update(dict.fromkeys(filter(None, attributes.split(".")), this))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
elif __name__ == "sitecustomize":
    _replace_backend()
