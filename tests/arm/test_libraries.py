"""The libraries that are cross-built for Arm Linux."""

import shutil

import pytest
from builder.projects import TEMPLATE, refusal
from cpu.driver import ARM_COMPILER
from flake.support import ROOT, build
from gpu.outputs import output

from arm.support import assert_portable


@pytest.mark.outputs
def test_the_cpu_build():
    assert_portable(output("cpu-aarch64"), ["cpu"])


@pytest.mark.host
def test_another_project_s_cuda_build():
    arguments = f'src = {TEMPLATE}; backend = "cuda"; archs = "9.0"; crossSystem = "aarch64-linux";'
    folder = build("--impure", "--expr", f"(import {ROOT}/nix).buildKernel {{ {arguments} }}")
    assert_portable(folder, ["cu126", "cu130"])


@pytest.mark.host
@pytest.mark.full
def test_the_cuda_build():
    assert_portable(build(".#paged-attention-cuda-aarch64"), ["cu126", "cu130"])


@pytest.mark.skipif(not shutil.which(ARM_COMPILER), reason="the Arm compiler is not on PATH")
def test_a_toolkit_without_the_arm_runtime_is_named(capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", ARM_COMPILER)
    folders = ("--out", tmp_path / "out", "--build-dir", tmp_path / "objects")
    line = refusal(capfd, "build", TEMPLATE, "--backend", "cuda", *folders)
    assert "has no runtime for it under targets/sbsa-linux" in line
