"""./nixw against stand-ins for Nix, apt-get and sudo."""

import os
import pty
import shutil
import subprocess

import pytest

from flake.support import ROOT

pytestmark = pytest.mark.host

FAKE_NIX = """
case $1 in
  --version) echo "nix (Nix) $VERSION${MORE_LINES:-}" ;;
  show-config) echo "sandbox-paths = /bin/sh=/bin/sh" ;;
  *) printf '%s\\n' "$@" "$NIX_CONFIG" ;;
esac
"""
BUILDS = "echo 'builder failed with exit code 42' >&2"


def uname(processor):
    return f'[ "$1" = -s ] && echo Linux || echo {processor}'


@pytest.fixture
def machine(tmp_path):
    """Adds programs to a PATH that has only basic tools, and runs ./nixw there."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("dirname", "env", "getent", "readlink", "sed"):
        (folder / name).symlink_to(shutil.which(name))

    def run(*arguments, stdin=subprocess.DEVNULL, variables=None, **programs):
        defaults = {"id": "echo 1000", "nix_build": BUILDS, "uname": uname("x86_64")}
        for name, body in {**defaults, **programs}.items():
            program = folder / name.replace("_", "-")
            program.write_text(f"#!/bin/sh\n{body}\n")
            program.chmod(0o755)
        environment = {"PATH": str(folder), "HOME": str(tmp_path), **(variables or {})}
        command = [ROOT / "nixw", *arguments]
        return subprocess.run(command, env=environment, stdin=stdin, capture_output=True, text=True)

    return run


def test_without_nix_or_apt_it_says_where_to_get_nix(machine):
    result = machine("build")
    assert result.returncode == 1
    assert "Nix is missing; install 2.8 or newer" in result.stderr


def test_without_a_terminal_it_never_uses_sudo(machine):
    result = machine("build", apt_get="echo RAN", sudo="echo RAN")
    assert result.returncode == 1
    assert "sudo apt-get install" in result.stderr
    assert "RAN" not in result.stdout + result.stderr


@pytest.mark.parametrize(("answer", "runs"), [("y", True), ("n", False), ("", False)])
def test_it_asks_before_sudo(machine, answer, runs):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    result = machine("build", stdin=terminal, apt_get="true", sudo='echo "RAN $*"')
    for descriptor in (keyboard, terminal):
        os.close(descriptor)
    assert "use sudo for that?" in result.stderr
    assert ("RAN apt-get update" in result.stderr) == runs


def test_an_old_nix_is_refused(machine):
    result = machine("build", nix=FAKE_NIX, variables={"VERSION": "2.3.16"})
    assert result.returncode == 1
    assert "Nix 2.3.16 is too old" in result.stderr


def test_arguments_arrive_whole_and_the_callers_settings_win(machine):
    variables = {"VERSION": "2.26.3", "NIX_CONFIG": "sandbox = relaxed"}
    lines = machine("eval", "a b", "$(c)", nix=FAKE_NIX, variables=variables).stdout.splitlines()
    assert lines[:3] == ["eval", "a b", "$(c)"]
    assert lines.index("sandbox = true") < lines.index("sandbox = relaxed")


def test_a_daemon_is_sent_no_setting_that_it_would_refuse(machine):
    variables = {"VERSION": "2.8.0", "NIX_REMOTE": "daemon"}
    printed = machine("build", nix=FAKE_NIX, variables=variables).stdout
    assert "flakes" in printed
    assert "sandbox" not in printed


@pytest.mark.parametrize("last", ["Data directory: /share", "Data directory: /x-lix-1.0/share"])
def test_the_version_is_read_from_the_first_of_lix_s_lines(machine, last):
    variables = {"VERSION": "2.93.3", "MORE_LINES": f"\nSystem type: x86_64-linux\n{last}"}
    result = machine("build", nix=FAKE_NIX, variables=variables)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("build\n")


def without_sandbox(machine, *arguments, nix_build=None, **variables):
    nix_build = nix_build or f'case "$*" in *--no-sandbox*) {BUILDS} ;; esac'
    variables = {"VERSION": "2.26.3", **variables}
    return machine(*arguments, nix=FAKE_NIX, nix_build=nix_build, variables=variables)


def test_a_sandbox_that_cannot_start_is_left_out_with_one_line(machine):
    result = without_sandbox(machine, "build")
    (line,) = result.stderr.splitlines()
    assert "sandbox cannot start" in line
    settings = result.stdout.splitlines()
    assert settings.index("sandbox = true") < settings.index("sandbox = false")


@pytest.mark.parametrize(
    ("command", "settings"),
    [("build", "sandbox = true"), ("build", "sandbox=true"), ("eval", "")],
)
def test_the_sandbox_stays_if_asked_for_or_not_needed(machine, command, settings):
    result = without_sandbox(machine, command, NIX_CONFIG=settings)
    assert not result.stderr and "sandbox = false" not in result.stdout


def test_arm_linux_gets_the_sandbox_and_keeps_the_cache_of_nixpkgs(machine):
    def on(processor):
        programs = {"nix": FAKE_NIX, "uname": uname(processor)}
        return machine("develop", **programs, variables={"VERSION": "2.26.3"}).stdout.splitlines()

    assert {"sandbox = true", "substituters =", "--override-flake"} <= set(on("x86_64"))
    assert "sandbox = true" in on("aarch64")
    assert not {"substituters =", "--override-flake"} & set(on("aarch64"))
