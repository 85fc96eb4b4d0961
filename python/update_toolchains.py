"""Solve nix/toolchains.toml and rewrite the locks in nix/locks/toolchains/."""

import sys
from pathlib import Path

# `python -I`, `python -P` and an embedded Python leave this folder off the path.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from attnix.toolchain.update import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
