"""Print the prebuilt flash-attn wheel that fits this machine."""

import sys
from pathlib import Path

# `python -I`, `python -P` and an embedded Python leave this folder off the path.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from attnix.cli import run_script

if __name__ == "__main__":
    sys.exit(run_script("find-wheel"))
