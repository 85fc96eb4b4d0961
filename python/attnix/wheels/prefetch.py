"""Hashing a wheel by downloading it into the Nix store, where a later build finds it."""

from __future__ import annotations

import math
import mmap
import os
import re
import shutil
import subprocess
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path

from attnix.errors import AttnixError
from attnix.wheels.releases import sri_hash

# GitHub takes no larger file.
MAX_WHEEL_BYTES = 2**31
_TIMEOUTS_PER_WHEEL = 100
_OUTPUT = re.compile(r"(\w{52})(?:\s+(.+))?")


def prefetch(url: str, name: str, timeout: float) -> str:
    """Return the SRI hash of the wheel at `url`. Nix shows its own progress on a terminal."""
    program = shutil.which("nix-prefetch-url")
    if program is None:
        raise AttnixError(
            f"GitHub has no digest for {name}, and hashing it needs nix-prefetch-url; install Nix"
        )
    # Without --name, Nix takes the name from the URL and rejects its `%`.
    command = [program, "--type", "sha256", "--print-path", "--name", name]
    for option in ("connect-timeout", "stalled-download-timeout"):
        command += ["--option", option, str(math.ceil(timeout))]
    output = _OUTPUT.fullmatch(_download(command, url, timeout))
    if not output:
        raise AttnixError(f"nix-prefetch-url could not download {url}; the lock is unchanged")
    # The path of a remote or relocated store cannot be opened here.
    if output[2] and Path(output[2]).is_file() and not zipfile.is_zipfile(output[2]):
        raise AttnixError(f"{url} is not a wheel, perhaps an error page; the lock is unchanged")
    return sri_hash(from_nix_base32(output[1]))


def from_nix_base32(text: str) -> bytes:
    """Decode a SHA-256 as Nix prints it. Unlike `nix hash`, this command suits every Nix."""
    command = ["nix-hash", "--type", "sha256", "--to-base16", text]
    try:
        return bytes.fromhex(subprocess.check_output(command, text=True))
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise AttnixError(f"nix-hash cannot convert a hash ({error}); reinstall Nix") from None


def _download(command: list[str], url: str, timeout: float) -> str:
    """What Nix prints, or nothing if it fails. Nix itself limits neither time nor size."""
    deadline = time.monotonic() + _TIMEOUTS_PER_WHEEL * timeout
    with tempfile.TemporaryDirectory(prefix="attnix-") as scratch:
        environment = {**os.environ, "TMPDIR": scratch}
        with subprocess.Popen([*command, url], stdout=subprocess.PIPE, env=environment) as nix:
            try:
                while time.monotonic() < deadline:
                    with suppress(subprocess.TimeoutExpired):
                        output = os.fsdecode(nix.communicate(timeout=0.1)[0])
                        return "" if nix.returncode else output.strip()
                    if _bytes_held(nix.pid, Path(scratch)) > MAX_WHEEL_BYTES:
                        raise AttnixError(f"{url} is larger than any wheel can be; check --mirror")
            finally:
                nix.kill()
    raise AttnixError(f"{url} timed out; try again, or raise --timeout (now {timeout:g} s)")


def _bytes_held(pid: int, scratch: Path) -> int:
    """Nix keeps a file on disk, and the body of an error or a redirect in memory."""
    disk = memory = 0
    with suppress(OSError):
        disk = sum(path.stat().st_size for path in scratch.rglob("*"))
    with suppress(OSError):
        memory = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
    return max(disk, memory)
