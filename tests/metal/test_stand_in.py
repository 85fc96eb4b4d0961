"""The stand-in for torch's MPS functions refuses what torch or Metal would."""

from ctypes import CFUNCTYPE, byref, c_int64, c_size_t, c_uint64, c_void_p

import pytest
import torch
from ops.backends import Backend

SOURCE = """
#include <metal_stdlib>
kernel void fill(device float* out [[buffer(0)]], constant long& value [[buffer(1)]],
                 uint3 position [[thread_position_in_grid]]) {
  out[position.x] = float(value);
}
kernel void hoard(device float* out [[buffer(0)]], constant long& value [[buffer(1)]]) {
  threadgroup float first[4096];
  threadgroup float second[4097];
  out[0] = first[value] + second[value];
}
kernel void diverge(device float* out [[buffer(0)]], constant long& value [[buffer(1)]],
                    uint3 position [[thread_position_in_grid]]) {
  if (position.x < value) metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
}
"""


class Torch:
    """Calls the C functions as host code would."""

    def __init__(self, library):
        self.c = library

    def tensor(self, dtype="float32"):
        handle, code = c_void_p(), getattr(self.c, f"aoti_torch_dtype_{dtype}")()
        size, stride = byref(c_int64(2048)), byref(c_int64(1))
        assert (
            self.c.aoti_torch_empty_strided(c_int64(1), size, stride, code, 0, -1, byref(handle))
            == 0
        )
        return handle

    def compile(self, source):
        library = c_void_p()
        failed = self.c.aoti_torch_mps_create_shader_library(source.encode(), byref(library))
        return None if failed else library

    def function(self, name):
        function = c_void_p()
        status = self.c.aoti_torch_mps_get_kernel_function(
            self.compile(SOURCE), name.encode(), byref(function)
        )
        assert status == 0
        return function

    def dispatch(self, name, arguments, group=32):
        """Returns whether every call succeeded."""
        function, statuses = self.function(name), []

        def encode(*_):
            statuses.append(self.c.aoti_torch_mps_start_encoding(function))
            for index, value in arguments.items():
                if isinstance(value, int):
                    statuses.append(
                        self.c.aoti_torch_mps_set_arg_int(function, index, c_int64(value))
                    )
                else:
                    statuses.append(self.c.aoti_torch_mps_set_arg_tensor(function, index, value))
            size = ((c_uint64 * 3)(group, 1, 1), c_size_t(3))
            statuses.append(
                self.c.aoti_torch_mps_dispatch_array_with_group_size(function, *size, *size)
            )

        callback = CFUNCTYPE(None, c_void_p, c_void_p)(encode)
        assert self.c.aoti_torch_mps_run_command_block(function, callback, None) == 0
        return not any(statuses)


@pytest.fixture
def shims(stand_in):
    return Torch(stand_in.library)


def test_a_right_call_passes(shims):
    assert shims.dispatch("fill", {0: shims.tensor(), 1: 7})


@pytest.mark.parametrize(
    ("kernel", "arguments", "group", "message"),
    [
        ("fill", {0: "float32"}, 32, "value is not bound"),
        ("fill", {0: "float32", 1: "int64"}, 32, "value is a constant, but is bound to a tensor"),
        ("fill", {0: 0, 1: 7}, 32, "out is writable, but is bound to bytes"),
        ("fill", {0: "float16", 1: 7}, 32, "out has another dtype"),
        ("fill", {0: "float32", 1: 7, 2: 7}, 32, "fill has no buffer 2"),
        ("fill", {0: "float32", 1: 7, 31: 7}, 32, "buffer index 31 is above 30"),
        ("fill", {0: "float32", 1: 7}, 1025, "the threadgroup is too large"),
        ("hoard", {0: "float32", 1: 7}, 32, "threadgroup memory exceeds 32 KB"),
        ("diverge", {0: "float32", 1: 7}, 32, "not every thread reaches the barrier"),
    ],
)
def test_a_wrong_call_is_refused(shims, capfd, kernel, arguments, group, message):
    bound = {i: shims.tensor(v) if isinstance(v, str) else v for i, v in arguments.items()}
    assert not shims.dispatch(kernel, bound, group)
    assert message in capfd.readouterr().err


def test_encoding_outside_a_command_block_is_refused(shims, capfd):
    assert shims.c.aoti_torch_mps_start_encoding(shims.function("fill")) != 0
    assert "outside a command block" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("buffer(1)", "buffer(31)", "buffer index 31 is above 30"),
        ("buffer(1)", "buffer(0)", "uses a buffer index twice"),
        (" [[buffer(1)]]", "", "needs an attribute"),
        ("uint3 position", "uint position", "uint cannot be a thread_position_in_grid"),
        ("constant long&", "long", "must be `device T*` or `constant T&`"),
        ("#include", "// \N{MULTIPLICATION SIGN}\n#include", "not ASCII"),
    ],
)
def test_wrong_source_is_refused(shims, capfd, old, new, message):
    assert shims.compile(SOURCE.replace(old, new)) is None
    assert message in capfd.readouterr().err


def test_tensors_refuse_what_mps_refuses(stand_in):
    backend = Backend("emulated-metal", stand_in.package, emulated=True)
    tensor = backend.put(torch.ones(2)) + 1
    for change in (torch.Tensor.double, lambda t: backend.put(t.cpu().to(torch.float8_e5m2))):
        with pytest.raises(TypeError, match="MPS has no"):
            change(tensor)
    with pytest.raises(RuntimeError, match="cannot resize"):
        tensor.untyped_storage().resize_(0)
    assert tensor.cpu().double().tolist() == [2, 2]
