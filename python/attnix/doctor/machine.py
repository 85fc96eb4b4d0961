"""The Python, torch, driver and GPU that an application would run on."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from attnix.probes.child import run_child
from attnix.probes.interpreter import Interpreter, examine, shell_word

_DRIVER_PROBE = Path(__file__).with_name("driver_probe.py")


@dataclass(frozen=True)
class Machine:
    """The facts that the probes report, under the same names. `gpus` are those that torch sees."""

    executable: str
    python: str
    free_threaded: bool = False
    glibc: str | None = None
    torch: str | None = None
    torch_error: str | None = None
    cuda: str | None = None
    hip: str | None = None
    cxx11_abi: bool | None = None
    gpus: list[dict[str, Any]] = field(default_factory=list)
    gpu_error: str | None = None
    driver: str | None = None
    driver_cuda: str | None = None
    driver_gpu: str | None = None
    amdgpu: bool = False

    @property
    def device(self) -> str | None:
        """The kind of torch's first GPU: `cuda`, which includes ROCm, or `mps`."""
        return self.gpus[0]["device"] if self.gpus else None

    @property
    def toolkit(self) -> str:
        """What torch was built for."""
        if self.cuda:
            return f"CUDA {self.cuda}"
        return f"ROCm (HIP {self.hip})" if self.hip else "neither CUDA nor ROCm"

    @property
    def pip(self) -> str:
        """The pip of this Python, which a bare `pip` may not be."""
        return f"{shell_word(self.executable)} -m pip"

    @property
    def gpu_name(self) -> str:
        return ", ".join(map(_name, self.gpus[:1])) or "none"

    def why_no_gpu(self) -> str:
        """Why torch has no GPU, for a machine on which it has none."""
        if self.gpu_error:
            return f"torch cannot use the GPU ({self.gpu_error})"
        if self.cuda and self.driver_cuda and _major(self.driver_cuda) < _major(self.cuda):
            return f"the driver serves CUDA up to {self.driver_cuda}, and torch needs {self.cuda}"
        if self.driver_gpu and not self.cuda:
            return f"the driver sees {self.driver_gpu}, but there is no torch built for CUDA"
        if self.driver_gpu:
            return f"the driver sees {self.driver_gpu}, but torch does not"
        return "there is no GPU"

    def describe(self) -> dict[str, str]:
        """One line each about Python, torch, the driver and the GPU."""
        python = f"{self.python}{' free-threaded' if self.free_threaded else ''}"
        glibc = f", glibc {self.glibc}" if self.glibc else ""
        torch = f"{self.torch}, built for {self.toolkit}" if self.torch else "not installed"
        driver = "amdgpu" if self.amdgpu else "part of macOS" if self.device == "mps" else "none"
        if self.driver_cuda:
            driver = f"NVIDIA {self.driver or 'driver'}, for CUDA up to {self.driver_cuda}"
        return {
            "Python": f"{python} at {self.executable}{glibc}",
            "torch": f"fails to load: {self.torch_error}" if self.torch_error else torch,
            "driver": driver,
            "GPU": ", ".join(map(_name, self.gpus)) or self.why_no_gpu(),
        }


def examine_machine(python: Interpreter | str, timeout: float) -> Machine:
    """Ask `python` about itself, in two processes so that one crash does not hide the rest."""
    if isinstance(python, str):
        python = Interpreter(python, "--python")
    facts = examine(python, timeout)
    if "crash" in facts:
        facts["gpu_error" if "torch" in facts else "torch_error"] = f"it {facts['crash']}"
    facts |= run_child(python.command, _DRIVER_PROBE, timeout=timeout).facts
    return Machine(**{f.name: facts[f.name] for f in fields(Machine) if f.name in facts})


def _name(gpu: dict[str, Any]) -> str:
    return f"{gpu['name']} (SM{gpu['sm']})" if gpu["sm"] else str(gpu["name"])


def _major(version: str) -> int:
    return int(version.partition(".")[0])
