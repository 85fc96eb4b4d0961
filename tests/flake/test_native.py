"""The outputs for a Mac and for Arm Linux, evaluated against a stub of nixpkgs."""

import re
import subprocess

import pytest

from flake.support import ROOT, refusal, value_of

pytestmark = pytest.mark.host

MAC, ARM = "aarch64-darwin", "aarch64-linux"


def outputs(nix="2.26.3"):
    sets = " ".join(f'{system} = stub {{ system = "{system}"; }};' for system in (MAC, ARM))
    arguments = f'pkgsFor = {{ {sets} }}; src = toString {ROOT}; nixVersion = "{nix}";'
    return f"(import {ROOT}/nix/native/outputs.nix {{ {arguments} }})"


def attributes(path):
    return set(value_of(f"builtins.attrNames {outputs()}.{path}"))


def variables_read_by(script):
    text = (ROOT / "nix" / script).read_text()
    return set(re.findall(r"\$\{?(\w+)", text)) - set(re.findall(r"\b(\w+)=", text))


@pytest.mark.parametrize(("system", "kind"), [(MAC, "metal"), (ARM, "cpu")])
def test_the_default_package_is_the_best_for_the_machine(system, kind):
    package = f"packages.{system}.default"
    fields = "[ pname backend meta.platforms manifest src PYTHONPATH torchInclude ]"
    assert value_of(f"with {outputs()}.{package}; {fields}")[:3] == [
        f"paged-attention-{kind}",
        kind,
        [system],
    ]
    assert variables_read_by("kernel/build.sh") - attributes(package) == {"out", "NIX_BUILD_TOP"}


def test_a_backend_that_the_machine_cannot_build_is_named():
    package = f'{outputs()}.packages.{ARM}.default.override {{ backend = "cuda"; }}'
    assert f'does not build the "cuda" backend on {ARM}' in refusal(package)


def test_released_outputs_of_the_mac_remain():
    released = {"default", "paged-attention-cpu", "paged-attention-metal", "shell"}
    assert released <= attributes(f"legacyPackages.{MAC}")


@pytest.mark.parametrize("system", [MAC, ARM])
def test_flake_check_runs_the_operator_suite(system):
    check = f"checks.{system}.tests"
    assert variables_read_by("native/check.sh") - attributes(check) == {"out", "NIX_BUILD_TOP"}
    assert value_of(f"{outputs()}.{check}.kernels.backend") == "cpu"


def test_flake_check_fails_with_a_reason_where_nix_is_too_old():
    check = f"{outputs(nix='2.8.0')}.checks.{ARM}.tests"
    command = value_of(f"with {check}; [ builder ] ++ args")
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "needs Nix 2.18" in result.stderr
    assert "tests" in attributes(f"legacyPackages.{ARM}") and "build .#tests" in result.stderr


def test_listing_the_outputs_fetches_no_nixpkgs():
    names = value_of(f"builtins.attrNames flake.legacyPackages.{ARM}")
    assert {"attnix", "default", "find-wheel", "update-wheels"} <= set(names)


def test_a_command_sets_what_its_script_reads():
    text = value_of(f"{outputs()}.packages.{ARM}.find-wheel.script")
    given = {"HOME", "PATH", "XDG_CACHE_HOME", *re.findall(r"^(\w+)=", text, re.MULTILINE)}
    assert variables_read_by("apps/command.sh") <= given
    assert "subcommand='find-wheel'" in text and "morePath=':ninja/bin'" in text


@pytest.mark.parametrize("system", [MAC, ARM])
def test_the_shell_has_its_scripts_variables(system):
    read = variables_read_by("shell/checkout.sh") | variables_read_by("shell/rebuild.sh")
    given = {"HOME", "PWD", "XDG_CACHE_HOME", "ATTNIX_SOURCE", "ATTNIX_BUILD", "python"}
    shell = attributes(f"devShells.{system}.default")
    assert read - given == {"ATTNIX_TORCH_INCLUDE", "attnixFlakeSource"} <= shell
