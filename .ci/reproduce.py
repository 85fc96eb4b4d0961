"""Build every backend twice and compare the hashes.

One build is in this machine's store, with its Nix and every core. The other is in a
new store, with toolchains fetched anew and another core count, where two newer versions of Nix
share the outputs between them.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from debian_nix import SUITES, unpack_nix
from machine import Machine, this_machine
from measure import HEADER, measure

BACKENDS = ("cpu", "cuda", "rocm", "metal", "cpu-aarch64", "cuda-aarch64")


def compare(first: Machine, others: list[Machine], outputs: list[str]) -> bool:
    # The older goes first, since a newer Nix may upgrade the store.
    for index, second in enumerate(others):
        share = [f".#{output}" for output in outputs[index :: len(others)] or outputs]
        print(
            f"{second.run('--version')}, --cores {second.cores}, in a new store:",
            *share,
            flush=True,
        )
        second.run("flake", "check", "--no-build")
        second.build(*share)

    print(f"{first.run('--version')}, --cores {first.cores}\n{HEADER}", flush=True)
    for output in outputs:
        print(measure(first, output), flush=True)

    agree = True
    for output in outputs:
        one, other = (first.run("hash", "path", str(m.path(output))) for m in (first, second))
        print(f"{output:22} {one} {'equal' if one == other else f'DIFFERS from {other}'}")
        agree &= one == other
    return agree


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=BACKENDS, help="default: all")
    parser.add_argument(
        "--second-nix", type=Path, help="a nix program (default: Debian's 2.26 and newest)"
    )
    args = parser.parse_args()
    first = this_machine()

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        programs = [args.second_nix]
        if args.second_nix is None:
            first.run("build", "--file", "nix", "bootstrap", "--out-link", str(work / "tools"))
            patchelf = work / "tools/bin/patchelf"
            programs = [unpack_nix(work / suite, patchelf, suite) for suite in SUITES]
        cores = 1 if first.cores > 1 else 2
        others = [Machine(nix.absolute(), work / "store", cores) for nix in programs]
        outputs = [f"paged-attention-{backend}" for backend in args.backends]
        return 0 if compare(first, others, outputs) else 1


if __name__ == "__main__":
    sys.exit(main())
