"""Builds against the CUDA environment, which is gigabytes."""

import re
import shutil
import subprocess
import zipfile

import pytest
from flake.support import ROOT, build, nixw

from cuda_env.support import PROJECTS

pytestmark = [pytest.mark.full, pytest.mark.host]
HOPPER = f'buildExtension {{ src = {PROJECTS}/hopper; cudaArchList = "9.0"; }}'
SMALL_SETUP = """
import os
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

assert os.environ["MAX_JOBS"] == "3"
flags = {"cxx": [], "nvcc": os.environ.get("OWN_FLAGS", "").split()}
extension = CUDAExtension("small", ["small.cu"], extra_compile_args=flags)
setup(name="small", version="1", ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
"""


def installable(expression):
    return "--impure", "--expr", f"with import {ROOT}/nix; {expression}"


def failure(expression, *options):
    result = nixw("build", "-L", "--no-link", *options, *installable(expression), check=False)
    assert result.returncode != 0
    return result.stderr


def cuobjdump(*arguments):
    """That of the same toolkit: an older one takes CUDA 13's sm_90a for sm_90."""
    programs = str(build(*installable("toolchains.cuda-toolkit")) / "bin")
    return subprocess.check_output(["cuobjdump", *arguments], env={"PATH": programs}, text=True)


def device_code(library):
    lines = cuobjdump("-lelf", "-lptx", library).splitlines()
    return sorted({".".join(line.split(".")[-2:]) for line in lines})


def run_python(package, program, **variables):
    python = build(*installable("cuda.python")) / "bin/python"
    variables["PYTHONPATH"] = package / "python"
    return subprocess.check_output([python, "-Bc", program], env=variables, text=True)


def test_an_extension_holds_hopper_code_alone_and_calls_the_driver(install_driver, tmp_path):
    package = build("--cores", 1, *installable(HOPPER))
    (library,) = package.glob("python/hopper/_C.*.so")
    assert device_code(library) == ["sm_90.cubin"]
    assert "ELECT" in cuobjdump("-sass", library)
    with zipfile.ZipFile(package / "dist/hopper-1.0-cp312-cp312-linux_x86_64.whl") as wheel:
        assert wheel.read(f"hopper/{library.name}") == library.read_bytes()

    program = "import hopper; print(hopper.driver_version(), hopper.cublas_major())"
    driver = install_driver(tmp_path)
    assert run_python(package, program, LD_LIBRARY_PATH=driver) == "13042 13\n"
    # Other core counts give nvcc other process ids.
    nixw("build", "--no-link", "--rebuild", "--cores", 2, *installable(HOPPER))


@pytest.fixture
def small(tmp_path):
    (tmp_path / "small").mkdir()
    (tmp_path / "small/setup.py").write_text(SMALL_SETUP)
    (tmp_path / "small/small.cu").write_text("__global__ void empty() {}\n")
    return lambda arguments: f"buildExtension {{ src = {tmp_path}/small; {arguments} }}"


def test_each_arch_of_a_list_is_built(small):
    package = build("--cores", 3, *installable(small('cudaArchList = "8.9 9.0a+PTX";')))
    (library,) = package.glob("python/small.*.so")
    assert device_code(library) == ["sm_89.cubin", "sm_90a.cubin", "sm_90a.ptx"]


def test_a_project_that_ignores_the_list_fails(small):
    flags = "-gencode=arch=compute_90a,code=sm_90a"
    message = failure(small(f'cudaArchList = "8.9;9.0"; env.OWN_FLAGS = "{flags}";'), "--cores", 3)
    assert "asks for sm_89, but the package holds only sm_90a" in message


def test_a_kernel_on_the_full_api_is_built_for_the_locked_torch():
    arguments = f'src = {PROJECTS}/halver; backend = "cuda"; archs = [ "9.0" ];'
    package = build(*installable(f"buildKernel {{ {arguments} }}"))
    assert [path.name for path in package.glob("build/*")] == ["torch213-cxx11-cu130-x86_64-linux"]
    (library,) = package.glob("python/halver/*.so")
    assert device_code(library) == ["sm_90.cubin"]
    program = (
        "import halver, torch\n"
        "try: halver.halve(torch.ones(1))\n"
        "except RuntimeError as error: print(error)"
    )
    assert run_python(package, program) == "x must be on a GPU, got cpu\n"


def test_sageattention_passes_both_checks_and_rebuilds():
    package = build(".#sageattention")
    log = nixw("build", "-L", "--no-link", "--rebuild", ".#sageattention").stderr
    assert log.count("sm_90a with HGMMA, IGMMA") == 10
    assert log.count("% off SDPA") == 40
    assert log.count("length 256, scale 0.3: ") == 10
    assert len(list(package.glob("dist/sageattention-*.whl"))) == 1
    program = (
        "from sageattention.core import sageattn\n"
        "try: sageattn(0, 0, 0, attn_mask=1)\n"
        "except TypeError as error: print(error)"
    )
    assert run_python(package, program).startswith("sageattn would ignore attn_mask")


def launch_check(source, archs):
    """SageAttention's launch check alone, since `hider` has no Triton kernel for the other."""
    scripts = f"{ROOT}/nix/sageattention/scripts"
    script = 'python "$sageScripts/check_launches.py" "$TORCH_CUDA_ARCH_LIST"'
    return f"""buildExtension {{
      src = {source}; cudaArchList = "{archs}"; env.sageScripts = {scripts};
      check = builtins.toFile "check.sh" ''{script}'';
    }}"""


def test_a_fake_implementation_that_hides_its_op_fails_the_launch_check(tmp_path):
    source = shutil.copytree(PROJECTS / "hider", tmp_path / "hider")
    (source / "unbuilt").write_text(str(tmp_path))
    log = nixw("build", "-L", "--no-link", *installable(launch_check(source, "8.0;9.0"))).stderr
    assert (log.count("sm_80 with HMMA"), log.count("sm_90 with HMMA")) == (6, 6)

    entry = source / "sageattention/__init__.py"
    entry.write_text(
        entry.read_text().replace("def _attend_on_hopper_fake", "def attend_on_hopper")
    )
    log = failure(launch_check(source, "8.0;9.0"))
    assert log.count("sm_80 with HMMA") == 6
    assert (
        "sageattn, head size 64, not causal, length 200 launches no attention kernel for sm_90"
        in log
    )


@pytest.fixture
def released(tmp_path):
    """SageAttention's source as released."""
    archive = build(*installable("sageattention.attnixSource"))
    shutil.unpack_archive(archive, tmp_path / "source", filter="data")
    (folder,) = (tmp_path / "source").iterdir()
    return folder


def test_without_the_mend_the_accuracy_check_fails(released):
    setup = released / "setup.py"
    setup.write_text(setup.read_text().replace("1.0.6", "1.0.6+unmended"))
    log = failure(f"sageattention.override {{ src = {released}; }}")
    rows = re.findall(r"(not causal|causal), length (\d+): ([\d.]+)% off SDPA(.*)", log)
    wrong = {(mask, length) for mask, length, error, _ in rows if float(error) > 3}
    assert wrong == {("not causal", "65"), ("not causal", "200")}
    assert {rest for *_, rest in rows} == {", and changed its inputs"}


def test_a_source_of_another_version_is_refused(released):
    message = failure(f'sageattention.override {{ src = {released}; version = "9.9.9"; }}')
    assert "version is 9.9.9, but src builds" in message
