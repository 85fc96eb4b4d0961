"""Unpack the Nix of a newer Debian beside the host's own, without installing anything."""

import subprocess
import sys
from pathlib import Path

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
SUITES = ("trixie", "sid")  # Nix 2.26, and 2.34 or newer


def output(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=cwd).stdout


def host_mirror() -> str:
    targets = output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not targets:
        sys.exit("error: apt knows no Debian mirror; run `apt-get update`, or pass --second-nix")
    return targets[0]


def unpack_nix(folder: Path, patchelf: Path, suite: str) -> Path:
    """Return a `nix` program under `folder`, with its own glibc and libraries."""
    for name in ("lists/partial", "archives/partial", "parts"):
        (folder / name).mkdir(parents=True)
    (folder / "status").touch()
    (folder / "sources.list").write_text(
        f"deb [signed-by={KEYRING}] {host_mirror()} {suite} main\n"
    )
    private = {
        "Dir::State::Lists": folder / "lists",
        "Dir::State::Status": folder / "status",
        "Dir::Cache": folder,
        "Dir::Etc::SourceList": folder / "sources.list",
        "Dir::Etc::SourceParts": folder / "parts",
        "Debug::NoLocking": "true",
        "APT::Sandbox::User": "root",  # apt's own user cannot reach a private folder
    }
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in private.items())]
    output(*apt, "update")
    output(*apt, "install", "--yes", "--download-only", "--no-install-recommends", "nix-bin")

    root = folder / "root"
    for package in (folder / "archives").glob("*.deb"):
        output("dpkg", "-x", package, root)
    nix = root / "usr/bin/nix"
    libraries = root / "usr/lib/x86_64-linux-gnu"
    output(patchelf, "--force-rpath", "--set-rpath", f"{libraries}:{root}/usr/lib", nix)
    output(patchelf, "--set-interpreter", libraries / "ld-linux-x86-64.so.2", nix)
    return nix
