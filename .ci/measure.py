"""Build flake outputs anew, and print the download, build time and size of each."""

import argparse
import json
import subprocess
import time
from pathlib import Path

from machine import ROOT, Machine, this_machine

HEADER = "| Output | Download | Build | Size | Wheel |\n|---|---:|---:|---:|---:|"


def download_bytes(machine: Machine, output: str) -> int:
    """The seed, and each locked package that the output is built from."""
    derivations = json.loads(machine.run("show-derivation", "--recursive", f".#{output}"))
    names = {derivation["env"]["name"] for derivation in derivations.values()}
    sizes = {}
    for lock in (ROOT / "nix/locks/toolchains").iterdir():
        lists = json.loads(lock.read_text())
        for row in (row for kind in ("conda", "wheels", "sources") for row in lists.get(kind, [])):
            if lock.stem == "seed" or row["file"] in names:
                sizes[lock.stem == "seed", row["file"]] = row["size"]
    return sum(sizes.values())


def build_inputs(machine: Machine, output: str) -> None:
    derivation = machine.run("eval", "--raw", f".#{output}.drvPath")
    query = ["nix-store", "--query", "--references", derivation]
    inputs = subprocess.check_output(query, text=True).split()
    realise = ["nix-store", "--no-gc-warning", "--realise", *inputs]
    subprocess.run(realise, stdout=subprocess.DEVNULL, check=True)


def megabytes(size: int) -> str:
    return f"{size / 1e6:.{0 if size >= 1e8 else 1}f} MB"


def file_bytes(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def measure(machine: Machine, output: str) -> str:
    """One row of the table. An output that exists is rebuilt, and must come out the same."""
    cells = [f"`{output}`", megabytes(download_bytes(machine, output))]
    if output.startswith(("devShells.", "toolchains.")):
        return f"| {' | '.join(cells)} | | | |"
    build_inputs(machine, output)
    folder = machine.path(output)
    again = ["--rebuild"] if folder.exists() else []
    start = time.monotonic()
    machine.build(*again, f".#{output}")
    cells.append(f"{time.monotonic() - start:.0f} s")
    cells += [megabytes(file_bytes(folder, pattern)) for pattern in ("**/*", "dist/*.whl")]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outputs", nargs="+", metavar="OUTPUT", help="such as paged-attention-cpu")
    outputs = parser.parse_args().outputs
    machine = this_machine()
    print(HEADER)
    for output in outputs:
        print(measure(machine, output), flush=True)


if __name__ == "__main__":
    main()
