"""What is decided before anything is fetched."""

import json
from pathlib import Path

import pytest
from flake.support import ROOT, evaluate, nixw

from cuda_env.support import PROJECTS

pytestmark = pytest.mark.host
LOCKED = json.loads((ROOT / "nix/locks/toolchains/sageattention.json").read_text())["sources"][0]
ARCHS = "(builtins.fromJSON (builtins.unsafeDiscardStringContext attnixArchList.settings)).text"


def extension(archs, more=""):
    return f"(attnix.buildExtension {{ src = {PROJECTS}/hopper; cudaArchList = {archs}; {more} }})"


def value_of(expression):
    return json.loads(evaluate(expression).stdout)


def refusal(expression):
    result = evaluate(f"{expression}.drvPath", check=False)
    assert result.returncode != 0
    return result.stderr


def arch_list(archs, **options):
    """Builds the step that reads the list, which needs none of the CUDA environment."""
    step = f"let attnix = import {ROOT}/nix; in {extension(archs)}.attnixArchList"
    return nixw("build", "-L", "--no-link", "--json", "--impure", "--expr", step, **options)


@pytest.mark.parametrize(
    ("archs", "exported"),
    [
        ('"8.0,9.0"', "8.0;9.0"),
        ('" 12.0A+ptx ;\\t9.0 9.0\\r\\n"', "9.0;12.0a+PTX"),
        ('[ "9.0a" "8.9;8.0+PTX" ]', "8.0+PTX;8.9;9.0a"),
    ],
)
def test_arch_lists_are_exported_in_one_spelling(archs, exported):
    (built,) = json.loads(arch_list(archs).stdout)
    assert Path(built["outputs"]["out"]).read_text() == exported


def test_a_malformed_arch_stays_text_and_is_named():
    result = arch_list('"9.0 $(id)"', check=False)
    assert 'error: cudaArchList has "$(id)", which is not one of' in result.stderr


@pytest.mark.parametrize(
    ("archs", "more", "message"),
    [
        ('" ; "', "", "cudaArchList is empty"),
        ("9.0", "", "cudaArchList must be a string or a list of strings, got a float"),
        ('"9.0"', "version = 2.2;", "version must be a string"),
        ('"9.0"', 'env.TORCH_CUDA_ARCH_LIST = "8.0";', "env cannot set TORCH_CUDA_ARCH_LIST"),
    ],
)
def test_other_bad_arguments_are_refused(archs, more, message):
    assert message in refusal(extension(archs, more))


def test_sageattention_is_the_locked_release_for_hopper():
    fields = f"[ version {ARCHS} attnixSource.outputHash ]"
    assert value_of(f"with attnix.sageattention; {fields}") == [
        LOCKED["version"],
        "9.0",
        LOCKED["sha256"],
    ]
    same = f'attnix.sageattention.override {{ version = "{LOCKED["version"]}"; }}'
    assert value_of(f"({same}).drvPath == attnix.sageattention.drvPath")


def test_a_version_that_is_not_locked_is_refused():
    message = refusal('(attnix.sageattention.override { version = "9.9.9"; })')
    assert f'version "9.9.9" is not locked. The lock has "{LOCKED["version"]}"' in message


def test_overrides_add_up():
    first = f'attnix.sageattention.override {{ src = {PROJECTS}/hopper; version = "9.9.9"; }}'
    second = f'({first}).override {{ cudaArchList = "8.9 9.0"; }}'
    fields = f"[ name {ARCHS} (baseNameOf attnixSource) ]"
    assert value_of(f"with {second}; {fields}") == ["sageattention-9.9.9", "8.9 9.0", "hopper"]


def check_target(changes):
    target = f"builtins.fromJSON (builtins.readFile {ROOT}/nix/target.json) // {{ {changes} }}"
    arguments = f"{{ inherit (attnix) readLock; target = {target}; }}"
    return evaluate(f"import {ROOT}/nix/cuda/check-target.nix {arguments} true", check=False)


def test_the_environment_is_what_the_flash_attn_wheels_are_pinned_for():
    result = check_target("")
    assert result.stdout.strip() == "true", result.stderr


def test_each_disagreement_with_the_target_is_named():
    message = check_target('python = "3.1"; torch = "2.1"; cuda = "12.9"; glibc = "2.17";').stderr
    for part in (
        "python is 3.1, but the cuda lock has python 3.",
        "torch is 2.1, but the cuda lock has torch 2.",
        "cuda is 12.9, but the cuda lock has nvidia-cuda-runtime",
        "cuda is 12.9, but the cuda-toolkit lock has cuda-nvcc-impl",
        "glibc is 2.17, but the seed lock has",
    ):
        assert part in message
