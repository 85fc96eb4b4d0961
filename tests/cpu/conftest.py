"""`isa` runs a test on each instruction set: on the real library, on SIMDe or under qemu."""

import pytest
from ops import backends

from cpu.driver import Driver, qemu_command, simde_command

# The command, the instruction set that is forced, and the one that must then run.
DRIVERS = {
    "simde-avx512": (simde_command, "avx512", "avx512"),
    "simde-avx512_bf16": (simde_command, "", "avx512_bf16"),
    "qemu-neon": (lambda: qemu_command("cortex-a72"), "", "neon"),
    "qemu-neon_bf16": (lambda: qemu_command("max"), "", "neon_bf16"),
}


@pytest.fixture(scope="session")
def start_driver():
    running = {}

    def start(name):
        if name not in running:
            command, forced, expected = DRIVERS[name]
            running[name] = Driver(command(), forced)
            assert running[name].isa == expected
        return running[name].activate(name)

    yield start
    for driver in running.values():
        driver.close()


def _native_names():
    """Those of the real library that this machine can run."""
    import paged_attention

    names = []
    with pytest.MonkeyPatch.context() as patch:
        for name in backends.ISAS:
            patch.setenv(backends.ISA_VARIABLE, name)
            try:
                names.append(f"cpu-{paged_attention.ops.cpu_isa()}")
            except RuntimeError:
                continue
    return names


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", [*_native_names(), *DRIVERS], indirect=True)


@pytest.fixture
def isa(request, start_driver, monkeypatch):
    name = request.param
    return start_driver(name)[0] if name in DRIVERS else backends.activate(name, monkeypatch)
