"""Running real Nix on copies of the repository, and serving files on loopback."""

import contextlib
import functools
import http.server
import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CPU = "packages.x86_64-linux.paged-attention-cpu"


def nixw(*arguments, cwd=ROOT, check=True, **variables):
    command = [ROOT / "nixw", *map(str, arguments)]
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stderr
    return result


def build(*arguments, **options):
    """The output's store path."""
    result = nixw("build", "--no-link", "--json", *arguments, **options)
    return Path(json.loads(result.stdout)[0]["outputs"]["out"])


def evaluate(expression, **options):
    """Evaluate with `attnix` bound to the functions in nix/."""
    applied = ["--file", ROOT / "nix", "--apply", f"attnix: {expression}"]
    return nixw("eval", "--impure", "--json", *applied, **options)


def with_flake(expression, **options):
    """Evaluate with `flake` bound to this one's outputs, and `stub` to the stand-in for nixpkgs."""
    inputs = '{ self = flake; nixpkgs-darwin = throw "nixpkgs was fetched"; }'
    flake = f"(import {ROOT}/flake.nix).outputs {inputs} // {{ outPath = {ROOT}; }}"
    stub = f"import {ROOT}/tests/flake/nixpkgs_stub.nix"
    return evaluate(f"let flake = {flake}; stub = {stub}; in {expression}", **options)


def value_of(expression):
    return json.loads(with_flake(expression).stdout)


def refusal(expression):
    result = with_flake(expression, check=False)
    assert result.returncode != 0
    return result.stderr


def copy_repository(folder):
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    for name in filter(None, listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def stored_names(store):
    """What a store at that root holds, without hashes or derivations."""
    paths = (store / "nix/store").iterdir()
    return {path.name[33:] for path in paths if path.suffix != ".drv" and path.name[0] != "."}


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(folder):
    handler = functools.partial(QuietHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
