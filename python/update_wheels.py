"""Regenerate nix/locks/flash-attn.json from the wheel index."""

import sys
from pathlib import Path

# `python -I`, `python -P` and an embedded Python leave this folder off the path.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from attnix.cli import run_script

if __name__ == "__main__":
    sys.exit(run_script("update-wheels"))
