"""Put arguments.py into the SageAttention of the working directory, whatever its version."""

import sys
from pathlib import Path

HOOK = b"\n\nfrom ._arguments import guard as _guard\n\n_guard(globals())\n"


def main() -> None:
    entry = Path("sageattention/__init__.py")
    if not entry.is_file():
        sys.exit(f"error: src has no {entry}; point it at the root of SageAttention's source")
    guard = Path(__file__).with_name("arguments.py")
    entry.with_name("_arguments.py").write_bytes(guard.read_bytes())
    entry.write_bytes(entry.read_bytes().removesuffix(HOOK) + HOOK)


if __name__ == "__main__":
    main()
