"""What Nix users expect of a package."""

import pytest

from flake.support import refusal, value_of

pytestmark = pytest.mark.host

OURS = "flake.packages.x86_64-linux"


def test_every_package_describes_itself():
    wheels = "flake.legacyPackages.x86_64-linux.flashAttnWheels"
    same = "(p.override { }).drvPath == p.drvPath"
    fields = f"{{ inherit (p) pname version meta; overridable = {same}; }}"
    packages = value_of(f"builtins.mapAttrs (_: p: {fields}) ({OURS} // {wheels})")
    assert {"attnix", "paged-attention-cuda-aarch64", "flash-attn-3"} < packages.keys()
    for name, package in packages.items():
        meta = package["meta"]
        assert package["pname"] and package["version"][0].isdigit(), name
        assert meta["description"] and meta["license"]["spdxId"], name
        assert "x86_64-linux" in meta["platforms"] and package["overridable"], name


@pytest.mark.parametrize(
    ("changed", "same"),
    [
        ('cuda.override { archs = [ "9.0" ]; }', "cuda-sm90"),
        ('cuda.override { archs = "9.0"; }', "cuda-sm90"),
        ("cuda-sm90.override { archs = null; }", "cuda"),
        ('cpu.override { backend = "rocm"; }', "rocm"),
        ('cuda.override (old: { crossSystem = "aarch64-linux"; })', "cuda-aarch64"),
    ],
)
def test_an_override_gives_the_package_of_those_arguments(changed, same):
    paths = f"[ (paged-attention-{changed}).drvPath paged-attention-{same}.drvPath ]"
    one, other = value_of(f"with {OURS}; {paths}")
    assert one == other


def test_overrides_add_up():
    first = f'{OURS}.paged-attention-cpu.override {{ backend = "cuda"; }}'
    second = f'({first}).override {{ archs = [ "8.9" "9.0" ]; }}'
    assert value_of(f"with {second}; [ backend archs ]") == ["cuda", "8.9,9.0"]


def test_an_unknown_argument_is_named():
    assert "arch'" in refusal(f'{OURS}.paged-attention-cuda.override {{ arch = "8.9"; }}')


def test_flash_attn_takes_another_lock():
    empty = "{ lock = { version = 1; targets = [ ]; wheels = { }; }; }"
    assert "the lock has no flash_attn wheel" in refusal(f"{OURS}.flash-attn.override {empty}")


@pytest.mark.parametrize(
    ("line", "version"),
    [("", "1"), ("__version__: str = '2.5rc1+mine'\r\n", "2.5rc1"), ("__version__ = f()\n", "1")],
)
def test_a_project_s_version_is_its_wheel_s(project, line, version):
    (project / "torch-ext/squared_relu/__init__.py").write_text(line)
    kernel = f"flake.lib.buildKernel {{ src = {project}; }}"
    assert value_of(f"({kernel}).name") == f"squared-relu-cpu-{version}"
